"""Programs for the generated matmuls, a way to pick its tile, and a seeded scenario of both.

On the CPU the kernels run through the emulator.
"""

import random
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F

import ferrite
from against_eager import compile_whole, copy_arguments, relative_error
from emulated_gpu import emulated_gpu
from ferrite import _core

FORCED = {"enable": "matmul_kernel", "search": "wide"}


def generated_sources(report):
    launches = (x for k in report.kernels for x in k.source.split("// ---- next launch ----"))
    return [x for x in launches if "place_tile" in x]


@contextmanager
def generating(device, pick_tile=lambda names: names[0]):
    """Under FORCED, nothing is timed: a matmul runs as its kernel, with the tile that is picked."""

    def choose(names):
        if "generated" in names:
            return names.index("generated")
        return names.index(pick_tile(names)) if "stages=" in names[0] else 0

    _core.override_choices(choose)
    try:
        with emulated_gpu() if device == "cpu" else nullcontext():
            yield
    finally:
        _core.override_choices(None)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def rotated(y, angles):
    y = y.unflatten(-1, (-1, 64))
    turned = torch.cat((-y[..., 32:], y[..., :32]), -1)
    return y * angles[..., None, :64].cos() + turned * angles[..., None, :64].sin()


def gelu_gradients(y, before):
    grad = torch.ops.aten.gelu_backward(y, before)
    return grad, grad.flatten(0, -2).sum(0)


def with_norm(hidden, gain):
    return F.rms_norm(hidden, gain.shape, gain, 1e-6), hidden


# Each takes the product, a function that gives a second one, a tensor of its shape, and a row.
EPILOGUES = {
    "none": lambda y, again, r, v: y,
    "bias_gelu": lambda y, again, r, v: F.gelu(y + v),
    "residual": lambda y, again, r, v: r + v * y,
    "row_scale": lambda y, again, r, v: y * r[..., :1],
    "in_fp32": lambda y, again, r, v: y.to(torch.promote_types(y.dtype, torch.float32)) + r,
    "two_results": lambda y, again, r, v: (y, y.relu() * r),
    "transposed": lambda y, again, r, v: (y * r).mT.contiguous(),
    "gate": lambda y, again, r, v: F.silu(y) * again(),
    "halves": lambda y, again, r, v: F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1],
    "joined": lambda y, again, r, v: torch.cat((y * r, y + v), -1),
    "rotated": lambda y, again, r, v: rotated(y, r),
    "bias_gradient": lambda y, again, r, v: gelu_gradients(y, r),
    "row_statistics": lambda y, again, r, v: ((y + r).square().mean(-1), (y + r).amax(-1)),
    "scaled_by_maximum": lambda y, again, r, v: (y * r) / (y * r).abs().amax(),
    "norm": lambda y, again, r, v: with_norm(y + r, v),
}


_BY_BLOCKS = ("rotated", "halves", "row_statistics", "scaled_by_maximum")


def matrix(pick, *shape, dtype):
    """In either order, and perhaps inside a larger one."""
    *batch, rows, columns = shape
    is_transposed, margin = pick([False, True]), pick([0, 0, 8])
    lines, length = (columns, rows) if is_transposed else (rows, columns)
    whole = torch.randn(*batch, lines, -(-length // 8) * 8 + margin).to(dtype)
    inside = whole[..., margin : margin + length]
    return inside.mT if is_transposed else inside


def random_dense(pick, dtype, scale):
    name = pick(list(EPILOGUES))
    batch = pick([(), (), (), (2,)])
    m, k = pick([65, 128, 200, 257, 520]) * scale, pick([8, 64, 72, 200, 512])
    n = pick([192, 320] if name in _BY_BLOCKS else [66, 72, 128, 200, 264]) * scale

    form, rank = pick(["plain", "plain", "plain", "gathered", "summed", "shared"]), pick([8, k])

    def program(a, b, other, r, v):
        if form == "gathered":
            a = a[..., torch.arange(m, device=a.device).square() % m - 1, :]
        y = a @ b - 3 * (a[..., -rank:] @ other[..., :rank, :]) if form == "summed" else a @ b
        results = as_tuple(EPILOGUES[name](y, lambda: a @ other, r, v))
        return (*results, (a @ other[..., :72]).relu()) if form == "shared" else results

    b = matrix(pick, *batch, k, n, dtype=dtype)
    other = torch.empty_strided(b.shape, b.stride(), dtype=dtype).normal_()
    rest = torch.randn(*batch, m, n).to(dtype), torch.randn(n).to(dtype)
    return program, [matrix(pick, *batch, m, k, dtype=dtype), b, other, *rest], f"{form} {name}"


def grouped_product(a, b, ends):
    """`torch._grouped_mm`, and its meaning in float64, which it does not take."""
    if a.dtype != torch.float64:
        return torch._grouped_mm(a, b, ends)
    parts = [slice(*x) for x in zip([0, *ends[:-1].tolist()], ends.tolist(), strict=True)]
    if b.dim() == 2:
        return torch.stack([a[:, x] @ b[x] for x in parts])
    return torch.cat([a[x] @ weight for x, weight in zip(parts, b, strict=True)])


def random_grouped(pick, dtype, scale):
    lengths = torch.tensor([pick([0, 1, 40, 64, 130, 300]) * scale for _ in range(pick([1, 3]))])
    ends = torch.cat([lengths, torch.tensor([72])]).cumsum(0).int()
    m, n, k, dtype = int(ends[-1]), pick([128, 192]) * scale, pick([72, 128]), torch.bfloat16
    name = pick(["along_k", "along_k", "none", "residual", "row_scale", "halves", "joined"])
    if name == "along_k":
        a, b = torch.randn(m, k).to(dtype).t(), torch.randn(m, n).to(dtype)
        return grouped_product, [a, b, ends], name

    gathers = pick([False, True])

    def program(a, order, b, ends, r, v):
        return EPILOGUES[name](grouped_product(a[order] if gathers else a, b, ends), None, r, v)

    b = pick([torch.randn(len(ends), k, n), torch.randn(len(ends), n, k).mT])
    a, b, r, v = (x.to(dtype) for x in (torch.randn(m, k), b, torch.randn(m, n), torch.randn(n)))
    return program, [a, torch.randint(m, (m,)), b, ends, r, v], f"grouped {name}"


def assert_generated_accurately(program, arguments, device, pick_tile=lambda x: x[0], **settings):
    """The error against float64 is within twice eager's. Gives the report."""
    arguments = copy_arguments(arguments, device)
    with generating(device, pick_tile), ferrite.explain() as report:
        got = compile_whole(program, options=FORCED, **settings)(*arguments)
    eager = program(*arguments)
    exact = program(*(x.double() if x.is_floating_point() else x for x in arguments))
    for ours, peer, want in zip(*map(as_tuple, (got, eager, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (peer.dtype, peer.shape)
        assert relative_error(ours, want) <= max(2 * relative_error(peer, want), 1e-6)
    return report


def check(seed, device):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    torch.compiler.reset()
    dtype = pick([torch.bfloat16, torch.bfloat16, torch.float16])
    # A GPU needs more tiles than the emulator before a block takes a second one.
    scale = 1 if device == "cpu" else pick([1, 9])
    program, arguments, name = pick([random_dense] * 3 + [random_grouped])(pick, dtype, scale)
    dynamic = pick([False, False, False, True])
    try:
        return assert_generated_accurately(program, arguments, device, pick, dynamic=dynamic)
    except Exception as error:
        error.add_note(str([name, dtype, dynamic, *((x.shape, x.stride()) for x in arguments)]))
        raise
