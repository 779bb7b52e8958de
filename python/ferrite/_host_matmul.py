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


_LIBRARIES: dict[str, _Multiply] = {"blas": _by_blas, "onednn": _by_onednn}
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


def _suits_onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """It takes operands as they lie only if they are dense."""
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and _torch_private.onednn_convolves_in_full_precision()
        and a.dtype == torch.float32
        and a.is_contiguous()
        and (b.is_contiguous() or b.t().is_contiguous())
        and (bias is None or bias.is_contiguous())
    )


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(a, b, bias):
        return _by_blas(a, b, bias)
    problem = (a.shape, b.shape, b.stride(), bias is None, torch.get_num_threads())
    if problem not in _chosen:
        key = f"host matmul {torch.__version__} {torch.backends.cpu.get_cpu_capability()} {problem}"
        if (name := _core.recall(key, _runtime)) not in _LIBRARIES:
            _core.remember(key, name := _fastest(a, b, bias), _runtime)
        _chosen[problem] = _LIBRARIES[name]
    return _chosen[problem](a, b, bias)


_torch_private.define_operator(
    "host_matmul(Tensor a, Tensor b, Tensor? bias) -> Tensor",
    _matmul,
    lambda a, b, _bias: a.new_empty(len(a), b.shape[1]),
)
