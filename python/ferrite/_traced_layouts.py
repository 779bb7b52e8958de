"""Operators that PyTorch traces with other strides than its kernels give.

Each is traced with copies that set the layout right, and that fuse away.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ferrite._index_order import in_eagers_order
from ferrite._torch_private import hint_of, suggested_format

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]


def is_contiguous(example: Tensor) -> bool:
    """In the example call, which adds no guard. Copying is right for any layout."""
    if statically_known_true(example.numel() == 0):
        return True
    step = 1
    for size, stride in zip(reversed(example.shape), reversed(example.stride()), strict=True):
        if hint_of(size) != 1 and hint_of(stride) != step:
            return False
        step *= hint_of(size)
    return True


def _without_expansion(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result would have the strides of an expanded `x`, which cannot hold it."""
    if not any(statically_known_true(stride == 0) for stride in x.stride()):
        return NotImplemented
    return op(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _in_the_operands_order(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As for any elementwise operator. These would take the order of some part of their formula."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if all(map(is_contiguous, tensors)):
        return NotImplemented
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    result = op(*(copy(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
    ordered = torch.empty_like(torch.eq(tensors[0], tensors[-1]), dtype=result.dtype)
    return aten.copy(ordered, result)


def _in_a_memory_format(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The kernel writes no other order."""
    if is_contiguous(x) or x.is_contiguous(memory_format=suggested_format(x)):
        return NotImplemented
    return op(x.clone(memory_format=suggested_format(x)), *args, **kwargs)


def _contiguous(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_contiguous(x):
        return NotImplemented
    return op(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _in_the_operands_format(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _contiguous(op, x, *args, **kwargs)
    if result is NotImplemented:
        return result
    return result.contiguous(memory_format=suggested_format(x))


def _rolled(op: Any, x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Any:
    return (_in_the_operands_format if dims else _contiguous)(op, x, shifts, dims)


_ANY_DEVICE = None

# By the device whose kernel the trace does not follow.
_OPERATORS: dict[tuple[Callable[..., Any], str | None], tuple[Any, ...]] = {
    (_without_expansion, _ANY_DEVICE): (
        aten.slice_scatter.default,
        aten.select_scatter.default,
        aten.diagonal_scatter.default,
    ),
    (_in_the_operands_order, _ANY_DEVICE): (
        aten.floor_divide.default,
        aten.floor_divide.Scalar,
        aten.div.Tensor_mode,
        aten.div.Scalar_mode,
        aten.copysign.Tensor,
        aten.copysign.Scalar,
        aten.xlogy.Tensor,
        aten.xlogy.Scalar_Self,
        aten.xlogy.Scalar_Other,
    ),
    (in_eagers_order, _ANY_DEVICE): (aten.index.Tensor,),
    (_in_the_operands_order, "cpu"): (aten.native_dropout_backward.default,),
    (_in_a_memory_format, "cpu"): (
        aten.native_batch_norm.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
        aten._native_batch_norm_legit_no_training.default,
        aten._batch_norm_with_update_functional.default,
        aten._batch_norm_no_update.default,
    ),
    (_in_the_operands_format, "cpu"): (
        aten.channel_shuffle.default,
        aten.reflection_pad2d.default,
        aten.reflection_pad3d.default,
        aten.replication_pad2d.default,
        aten.replication_pad3d.default,
    ),
    (_rolled, "cpu"): (aten.roll.default,),
    (_contiguous, "cpu"): (aten.log_sigmoid_forward.default,),
    (_contiguous, "cuda"): (aten.pixel_shuffle.default, aten.pixel_unshuffle.default),
}


def _traced(
    op: Any, correct: Callable[..., Any], device: str | None, table: Table, *args: Any, **more: Any
) -> Any:
    applies = device is _ANY_DEVICE or args[0].device.type == device
    result = correct(op, *args, **more) if applies else NotImplemented
    return table[op](*args, **more) if result is NotImplemented and op in table else result


def corrected(table: Table) -> Table:
    return table | {
        op: partial(_traced, op, correct, device, table)
        for (correct, device), operators in _OPERATORS.items()
        for op in operators
    }
