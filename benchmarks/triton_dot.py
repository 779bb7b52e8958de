"""The Triton target's `tl.dot` kernels and Inductor's own Triton kernels, for race.py on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ferrite import _core
from race import Compile, Job
from timing import DEVICE, Step, step_of

FERRITE = {"target": "triton", "enable": ["matmul_kernel", "attention_kernel"], "search": "wide"}
INDUCTOR = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}


@dataclass(frozen=True)
class Case:
    program: Callable[[str], Callable[..., Tensor]]  # for a device
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.bfloat16
    trains: bool = False

    def operands(self, make: Callable[..., Tensor], device: str) -> tuple[Tensor, ...]:
        settings = {"dtype": self.dtype, "device": device, "requires_grad": self.trains}
        return tuple(make(shape, **settings) for shape in self.shapes)


def matmul(program: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Case:
    return Case(lambda _device: program, shapes)


def grouped(rows: int, experts: int, k: int, n: int) -> Case:
    def program(device: str) -> Callable[..., Tensor]:
        shares = torch.arange(1, experts + 1, device=device).cumsum(0)
        ends = (shares * rows // shares[-1]).int()
        return lambda x, w: torch._grouped_mm(x, w.mT, ends)

    return Case(program, ((rows, k), (experts, n, k)))


def flex(score: Callable | None, mask: Callable | None, shape: tuple[int, ...]) -> Case:
    def program(device: str) -> Callable[..., Tensor]:
        blocks = mask and create_block_mask(mask, None, None, shape[2], shape[2], device=device)
        return lambda q, k, v: flex_attention(q, k, v, score, blocks)

    return Case(program, (shape,) * 3)


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


NARROW, WIDE = (4, 16, 4096, 64), (2, 16, 4096, 128)
CASES = {
    "silu": matmul(lambda x, w: F.silu(x @ w), (8192, 768), (768, 3072)),
    "linear_gelu": matmul(lambda *x: F.gelu(F.linear(*x)), (16384, 1152), (4608, 1152), (4608,)),
    "gated": matmul(
        lambda x, w, u: F.silu(F.linear(x, w)) * F.linear(x, u), (8192, 2048), *[(8192, 2048)] * 2
    ),
    "residual": matmul(lambda x, w, y: x @ w + y, (8192, 8192), (8192, 2048), (8192, 2048)),
    "ragged": matmul(lambda x, w: (x @ w).relu(), (3001, 1000), (1000, 1528)),
    "batched": matmul(lambda x, w: (x.mT @ w).tanh(), (48, 512, 384), (48, 512, 640)),
    "grouped": grouped(16384, 16, 2048, 1408),
    "plain": flex(None, None, NARROW),
    "causal": flex(None, causal, NARROW),
    "causal_128": flex(None, causal, WIDE),
    "window": flex(None, lambda b, h, i, j: (i >= j) & (i - j <= 1024), WIDE),
    "capped": flex(lambda s, b, h, i, j: 30 * torch.tanh(s / 30), causal, WIDE),
    "alibi": flex(lambda s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1) / 2), causal, NARROW),
    "ragged_causal": flex(None, causal, (4, 12, 1500, 80)),
    "one_query": Case(
        lambda _device: lambda q, k, v: flex_attention(q, k, v),  # noqa: PLW0108
        ((32, 32, 1, 128), *[(32, 32, 1024, 128)] * 2),
    ),
}
CASES["silu_fp32"] = replace(CASES["silu"], dtype=torch.float32)
CASES |= {
    f"{x}_train": replace(CASES[x], trains=True) for x in ("causal", "capped", "ragged_causal")
}


def make(case: Case, compiler: Compile) -> Step:
    operands = case.operands(torch.randn, DEVICE)
    return step_of(compiler(case.program(DEVICE)), operands, list(operands) if case.trains else [])


def triton_compiler(backend: str) -> Compile:
    if backend == "eager":
        return lambda program: program
    # The library may not stand in for the kernel, as it may not under Inductor.
    _core.override_choices(lambda all_: all_.index("generated") if "generated" in all_ else None)
    options = FERRITE if backend == "ferrite" else INDUCTOR
    return partial(torch.compile, backend=backend, options=options, dynamic=False)


JOBS = {
    name: Job(partial(make, case), device_only=True, compiler=triton_compiler)
    for name, case in CASES.items()
}
