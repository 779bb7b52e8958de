"""A matmul on the CPU, by the faster of PyTorch's BLAS and oneDNN."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrite import _core, _runtime, _torch_private

_Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# A corner of a larger product runs at the same pace.
_MOST_TIMED_ROWS, _MOST_TIMED_COLUMNS = 512, 2048
_ROUNDS = 4


def _by_blas(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _by_blas_transposed(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """BLAS may be quicker with the few rows of `a` as its columns."""
    product = torch.mm(b.t(), a.t()).t()
    if bias is None:
        return product.contiguous()
    return torch.add(product, bias, out=product.new_empty(product.shape))


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """As a convolution: with AVX2, oneDNN's inner product corrupts the heap if a signal arrives."""
    rows, columns = len(a), b.shape[1]
    pixels = a.view(1, rows, 1, -1).permute(0, 3, 1, 2)
    image = torch.mkldnn_convolution(
        pixels, b.t()[..., None, None], bias, (0, 0), (1, 1), (1, 1), 1
    )
    dense = image.permute(0, 2, 3, 1).contiguous()
    # Not a view, which autograd would not let the caller change.
    result: Tensor = _torch_private.reinterpret(dense, (rows, columns), (columns, 1), 0)
    return result


_LIBRARIES: dict[str, _Multiply] = {
    "blas": _by_blas,
    "transposed": _by_blas_transposed,
    "onednn": _by_onednn,
}
_chosen: dict[Any, _Multiply] = {}


def _fastest(a: Tensor, b: Tensor, bias: Tensor | None) -> str:
    corner = b[:, :_MOST_TIMED_COLUMNS]
    corner = corner.contiguous() if b.is_contiguous() else corner
    operands = a[:_MOST_TIMED_ROWS], corner, None if bias is None else bias[:_MOST_TIMED_COLUMNS]
    seconds = dict.fromkeys(_LIBRARIES, math.inf)
    for _ in range(_ROUNDS):
        for name, multiply in _LIBRARIES.items():
            start = time.perf_counter()
            multiply(*operands)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return min(seconds, key=seconds.__getitem__)


def _choose(a: Tensor, b: Tensor, bias: Tensor | None, problem: tuple[Any, ...]) -> _Multiply:
    capability = torch.backends.cpu.get_cpu_capability()
    # oneDNN takes operands as they lie only if they are dense.
    if not (
        capability in ("AVX2", "AVX512")
        and a.is_contiguous()
        and (b.is_contiguous() or b.t().is_contiguous())
    ):
        return _by_blas
    key = f"host matmul {torch.__version__} {capability} {problem}"
    if (name := _core.recall(key, _runtime)) not in _LIBRARIES:
        _core.remember(key, name := _fastest(a, b, bias), _runtime)
    return _LIBRARIES[name]


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, convolves: bool) -> Tensor:
    if not _torch_private.may_use_onednn():
        return _by_blas(a, b, bias)
    bias = None if bias is None else bias.contiguous()
    # Each kind of call has its own flag for rounding to fewer bits.
    if not _torch_private.onednn_keeps_full_precision():
        return (_by_onednn if convolves else _by_blas)(a, b, bias)
    problem = (a.shape, a.stride(), b.shape, b.stride(), bias is None, torch.get_num_threads())
    if (multiply := _chosen.get(problem)) is None:
        multiply = _chosen[problem] = _choose(a, b, bias, problem)
    return multiply(a, b, bias)


_torch_private.define_operator(
    "host_matmul(Tensor a, Tensor b, Tensor? bias, bool convolves) -> Tensor",
    _matmul,
    lambda a, b, _bias, _convolves: a.new_empty(len(a), b.shape[1]),
)
