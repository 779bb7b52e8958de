"""Memory-bound programs that a tensor compiler should fuse. `rows` scales each one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Inputs:
    """Makes a program's random arguments on one device."""

    device: str
    dtype: torch.dtype

    def normal(self, *shape: int, grad: bool = False) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=grad)

    def ids(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device)


@dataclass(frozen=True)
class Kernel:
    """A program; it is also differentiated when an argument requires a gradient."""

    program: Callable[..., object]
    arguments: Callable[[Inputs, int], tuple[Tensor, ...]]
    rows: int


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = _widened(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def add_layer_norm(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + skip, weight.shape, weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(_widened(logits), labels)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return x + y.t()


def row_sum(x: Tensor) -> Tensor:
    return x.sum(-1)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def middle_sum(x: Tensor) -> Tensor:
    return x.sum(1)


def variance(x: Tensor) -> Tensor:
    return x.var()


def embedding_sum(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table).sum(1)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table) * 8.0


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def two_view_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    """DALLE2's attention rows: read as [batch, 8, 260], written as [batch * 8, 260]."""
    biased = scores + bias.permute(2, 0, 1)
    return biased.flatten(0, 1).softmax(-1)


def _layer_norm_arguments(make: Inputs, rows: int, grad: bool) -> tuple[Tensor, ...]:
    shapes = ((rows, 1024), (rows, 1024), (1024,), (1024,))
    return tuple(make.normal(*shape, grad=grad) for shape in shapes)


KERNELS = {
    "bias_gelu": Kernel(bias_gelu, lambda m, n: (m.normal(n, 4096), m.normal(4096)), 16384),
    "swiglu": Kernel(swiglu, lambda m, n: (m.normal(n, 8192),), 16384),
    "rms_norm": Kernel(rms_norm, lambda m, n: (m.normal(n, 4096), m.normal(4096)), 16384),
    "rms_norm_train": Kernel(
        rms_norm, lambda m, n: (m.normal(n, 4096, grad=True), m.normal(4096, grad=True)), 16384
    ),
    "add_layer_norm": Kernel(
        add_layer_norm, lambda m, n: _layer_norm_arguments(m, n, False), 65536
    ),
    "add_layer_norm_train": Kernel(
        add_layer_norm, lambda m, n: _layer_norm_arguments(m, n, True), 65536
    ),
    "softmax_197": Kernel(softmax, lambda m, n: (m.normal(n, 197),), 262144),
    "softmax_4k": Kernel(softmax, lambda m, n: (m.normal(n, 4096),), 16384),
    "softmax_128k": Kernel(softmax, lambda m, n: (m.normal(n, 131072),), 1024),
    "cross_entropy_train": Kernel(
        cross_entropy, lambda m, n: (m.normal(n, 50257, grad=True), m.ids(50257, n)), 4096
    ),
    "rotary": Kernel(
        rotary,
        lambda m, n: (m.normal(n, 32, 128), m.normal(n, 1, 128), m.normal(n, 1, 128)),
        16384,
    ),
    "transpose_add": Kernel(
        transpose_add, lambda m, n: (m.normal(n, 8192), m.normal(8192, n)), 8192
    ),
    "column_sum": Kernel(column_sum, lambda m, n: (m.normal(n, 1024),), 131072),
    "variance": Kernel(variance, lambda m, n: (m.normal(n, 4096),), 32768),
    "embedding_sum": Kernel(
        embedding_sum, lambda m, n: (m.normal(1_000_000, 128), m.ids(1_000_000, n, 50)), 16384
    ),
    "embedding_train": Kernel(
        embedding, lambda m, n: (m.normal(50257, 768, grad=True), m.ids(50257, n)), 65536
    ),
    "group_norm_silu": Kernel(
        group_norm_silu, lambda m, n: (m.normal(n, 320, 64, 64), m.normal(320), m.normal(320)), 64
    ),
    "two_view_softmax": Kernel(
        two_view_softmax, lambda m, n: (m.normal(n, 8, 260, 261), m.normal(260, 261, 8)), 128
    ),
}


@dataclass(frozen=True)
class Sweep:
    """One dynamic compilation, first called at `sizes[0]`, then serving every other size.

    Every axis is symbolic, unless `marked` names the arguments whose first axis alone is.
    """

    program: Callable[..., object]
    arguments: Callable[[Inputs, int], tuple[Tensor, ...]]
    sizes: Shape
    marked: Shape = ()


SWEEPS = {
    "softmax_width": Sweep(
        softmax, lambda m, n: (m.normal(4096, n),), (128, 33, 1000, 4096, 32000)
    ),
    "softmax_width_down": Sweep(
        softmax, lambda m, n: (m.normal(4096, n),), (32000, 4096, 1000, 128)
    ),
    "layer_norm_rows": Sweep(
        add_layer_norm, lambda m, n: _layer_norm_arguments(m, n, False), (8, 200, 5000, 65536)
    ),
    "row_sum_width": Sweep(row_sum, lambda m, n: (m.normal(16, n),), (500, 20000, 4_000_000)),
    "column_sum_rows": Sweep(column_sum, lambda m, n: (m.normal(n, 1024),), (16, 1000, 131072)),
    "embedding_sum_bag": Sweep(
        embedding_sum,
        lambda m, n: (m.normal(1_000_000, 128), m.ids(1_000_000, 256, n)),
        (4, 100, 4000),
    ),
    "embedding_sum_batch": Sweep(
        embedding_sum, KERNELS["embedding_sum"].arguments, (4, 200, 16384)
    ),
    "rotary_rows": Sweep(rotary, KERNELS["rotary"].arguments, (3, 300, 16384)),
    "embedding_sum_marked": Sweep(
        embedding_sum, KERNELS["embedding_sum"].arguments, (4, 132, 400, 16384), marked=(1,)
    ),
    "layer_norm_marked": Sweep(
        add_layer_norm, KERNELS["add_layer_norm"].arguments, (8, 200, 5000, 65536), marked=(0, 1)
    ),
    "middle_sum_marked": Sweep(
        middle_sum, lambda m, n: (m.normal(n, 600, 384),), (2, 40, 600), marked=(0,)
    ),
}
