"""Seeded matmuls of a few rows and attention of a few queries, against float64.

On the CPU an even seed takes CUDA's kernels, through the emulator.
"""

import math
import random
import sys
from contextlib import nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import torch
import torch.nn.functional as F

import ferrite
from against_eager import compile_whole, copy_arguments, relative_error
from emulated_gpu import emulated_gpu
from quantised import LAYERS

PLAIN = {
    "linear": (lambda n, k, dtype: [torch.randn(n, k).to(dtype)], F.linear),
    "columns": (lambda n, k, dtype: [torch.randn(k, n).to(dtype)], torch.matmul),
    "inside": (lambda n, k, dtype: [torch.randn(n, k + 3).to(dtype)[:, 1:-2]], F.linear),
}
EPILOGUES = {
    "none": lambda y, again, r: y,
    "residual": lambda y, again, r: y + r,
    "gate": lambda y, again, r: F.silu(y) * again(),
    "halves": lambda y, again, r: y[:, : y.size(1) // 2] * y[:, -(y.size(1) // 2) :],
    "norm": lambda y, again, r: F.rms_norm(y + r, y.shape[1:]),
    "transposed": lambda y, again, r: y.t().contiguous(),
    "best": lambda y, again, r: y.amax(1),
    "column_sums": lambda y, again, r: y.float().sum(0),
}
MASKS = ["j <= n + i", "(j <= n + i) & (j > n - 40)", "j >= n", "(j + h) % 3 != 0", "j // 50 == i"]
FILLS = {
    "infinite": lambda s, seen: s.masked_fill(~seen, -math.inf),
    "least": lambda s, seen: torch.where(seen, s, torch.finfo(torch.float32).min),
    "added": lambda s, seen: s + torch.where(seen, 0, s.new_full((), torch.finfo(s.dtype).min)),
}
NORMS = {
    "none": lambda x, gain: x * gain,
    "rms": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    "layer": lambda x, gain: F.layer_norm(x, gain.shape, gain, gain.flip(0)),
    "softmax": lambda x, gain: (x * gain).softmax(-1),
    "centred": lambda x, gain: x - x.mean(-1, keepdim=True) * gain,
}


def random_matmul(pick, dtype):
    name, epilogue = pick([*LAYERS, *PLAIN, *PLAIN]), pick(list(EPILOGUES))
    make, layer = (LAYERS | PLAIN)[name]
    rows = pick([1, 1, 2, 3, 4, 8, 9, 16, 25, 64])
    n, k = pick([(8, 2048), (64, 64), (136, 192), (264, 320), (1024, 64)])
    if name in PLAIN:
        n, k = pick([(n, k), (259, 263), (5, 14001), (1100, 66), (260, 268)])
    first, second = make(n, k, dtype), make(n, k, dtype)

    def program(x, r, *weights):
        x = x / 64
        y = layer(x, *weights[: len(first)])
        return EPILOGUES[epilogue](y, lambda: layer(x, *weights[len(first) :]), r)

    x = pick([torch.randn(rows, k), torch.randn(k, rows).t()]).to(dtype)
    return program, [x, torch.randn(rows, n).to(dtype), *first, *second], (name, epilogue)


def random_projections(pick, dtype):
    name, norm = pick(list(LAYERS)), pick(list(NORMS))
    make, layer = LAYERS[name]
    rows, k = pick([1, 1, 2, 3, 4, 9]), pick([128, 384, 1152])
    widths = [pick([64, 128, 512, 72]) for _ in range(pick([1, 2, 3, 5]))]
    epilogues = [pick([torch.relu, torch.neg, lambda y: y, lambda y: y + y[:, :1]]) for _ in widths]

    def program(x, gain, *weights):
        x, each = NORMS[norm](x, gain) / 64, len(weights) // len(widths)
        products = [layer(x, *weights[i : i + each]) for i in range(0, len(weights), each)]
        return torch.cat([f(y) for f, y in zip(epilogues, products, strict=True)], -1)

    weights = [x for n in widths for x in make(n, k, dtype)]
    return (
        program,
        [torch.randn(rows, k).to(dtype), torch.randn(k).to(dtype), *weights],
        (name, norm),
    )


def random_attention(pick, dtype):
    form, mask = pick(["call", "call", *FILLS]), pick(MASKS)
    batch, heads, group = pick([1, 2]), pick([1, 2]), pick([1, 2, 4, 7])
    queries, keys = pick([1, 1, 2, 5, 16]), pick([128, 131, 320, 600, 2500])
    depth, width = pick([(32, 32), (64, 64), (40, 24), (33, 7), (80, 80), (128, 128)])
    keys = min(keys, 600) if depth > 32 else keys
    is_capped = pick([False, False, True])
    is_seen = eval(f"lambda h, i, j, n: {mask}")

    def program(q, k, v, n):
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        h, i, j = (torch.arange(x, device=q.device) for x in (*q.shape[1:3], k.size(2)))
        seen = is_seen(h[:, None, None], i[:, None], j, n).expand(*q.shape[:3], -1)
        if form == "call":
            return F.scaled_dot_product_attention(q, k, v, seen)
        scores = ((q * depth**-0.5) @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
        scores = 5 * torch.tanh(scores / 5) if is_capped else scores
        return FILLS[form](scores, seen).softmax(-1).to(v.dtype) @ v

    q = torch.randn(batch, queries, heads * group, depth).to(dtype).transpose(1, 2)
    k, v = (torch.randn(batch, heads, keys, x).to(dtype) for x in (depth, width))
    return program, [q, k, v, torch.randint(keys + 20, (batch, 1, 1, 1))], (form, mask)


def check(seed, device):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    torch.compiler.reset()
    dtype = pick([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    program, arguments, choices = pick([random_matmul, random_projections, random_attention])(
        pick, dtype
    )
    arguments, dynamic = copy_arguments(arguments, device), pick([False, False, False, True])
    is_emulated = device == "cpu" and seed % 2 == 0
    settings = {"options": {"search": "none"}} if is_emulated else {}
    try:
        with emulated_gpu() if is_emulated else nullcontext(), ferrite.explain() as report:
            got = compile_whole(program, dynamic=dynamic, **settings)(*arguments)
        eager = program(*arguments)
        exact = program(*(x.double() if x.is_floating_point() else x for x in arguments))
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        assert torch.equal(got.isnan(), eager.isnan())
        got, eager, exact = (x.masked_fill(~eager.isfinite(), 0) for x in (got, eager, exact))
        if exact.any():
            assert relative_error(got, exact) <= max(2 * relative_error(eager, exact), 1e-6)
        else:
            assert not got.any()
    except Exception as error:
        error.add_note(str([*choices, dtype, dynamic, *(x.shape for x in arguments)]))
        raise
    return report
