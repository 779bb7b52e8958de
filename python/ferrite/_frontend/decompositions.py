"""Operators that are traced as simpler ones. The hot composites are lowered in the core instead.

Log-softmax and the losses are here so that the partitioner can save the logits and recompute the
rest, rather than keep a tensor of probabilities; it cannot recompute through `detach`.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    statically_known_true,
)

from ferrite import _torch_private

aten = torch.ops.aten

_MEAN = 1  # at::Reduction::Mean
_MOST_COMPARED = 64
_MOST_GATHERED_WINDOWS = 32

_WITH_BACKWARD = """
    elu hardtanh hardswish hardsigmoid leaky_relu softplus mish glu logit _prelu_kernel
    mse_loss smooth_l1_loss huber_loss soft_margin_loss cudnn_batch_norm _fused_rms_norm
"""
_OTHERS = """
    celu hardshrink softshrink log_sigmoid_forward log_sigmoid_backward
    _log_softmax _log_softmax_backward_data _safe_softmax
    nll_loss_forward nll_loss2d_forward binary_cross_entropy_with_logits
    nan_to_num xlogy logaddexp sinc heaviside isposinf isneginf deg2rad rad2deg
    linalg_vector_norm norm renorm nansum count_nonzero aminmax trace
    detach stack unfold_backward diag_embed pixel_shuffle pixel_unshuffle
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _weight_norm_interface
    affine_grid_generator _euclidean_dist rot90 special_entr special_xlog1py logaddexp2
    binary_cross_entropy_backward
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
"""
# Their lists are walked in step; the core then fuses the small kernels horizontally.
_FOREACH = """
    add sub mul div neg abs sqrt rsqrt reciprocal exp log sign pow lerp addcmul addcdiv
    maximum minimum clamp_min clamp_max
"""


def _zeros_and_scatter(shape: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    """The gradient of a tensor that `flex_attention`'s score function indexes."""
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


def _nll_loss_backward(
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """A selection, which fuses, in place of the stock scatter."""
    channel = min(1, scores.dim() - 1)
    target = target.reshape(scores.shape[:channel] + scores.shape[channel + 1 :]).long()
    counted = target != ignore_index
    if reduction == _MEAN:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[torch.where(counted, target, 0).unsqueeze(0)].squeeze(0)
    at_target = torch.where(counted, -grad, 0).unsqueeze(channel)
    classes = torch.arange(scores.shape[channel], device=scores.device)
    classes = classes.view(-1, *[1] * (scores.dim() - channel - 1))
    return torch.where(classes == target.unsqueeze(channel), at_target, 0)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """The stock one rounds the bounds to a half type."""
    return torch.where((_widened(x) <= low) | (_widened(x) >= high), 0, grad)


def _smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """The stock one gives 0 for NaN."""
    gap = _widened(x) - target
    slope = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    return (slope * grad / (x.numel() if reduction == _MEAN else 1)).to(x.dtype)


def _soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Eager's formula, which unlike the stock one is NaN where the loss is infinite."""
    odds = torch.exp(-_widened(x) * target)
    slope = -target * odds / (odds + 1)
    return (slope * grad / (x.numel() if reduction == _MEAN else 1)).to(x.dtype)


def _if(condition: Callable[..., bool], decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Otherwise the operator runs through PyTorch, which may raise. A test of sizes is guarded."""
    return lambda *args, **kwargs: (
        decomposition(*args, **kwargs) if condition(*args, **kwargs) else NotImplemented
    )


def _have_one_type(*args: Any) -> bool:
    return len({x.dtype for x in args if isinstance(x, Tensor)}) == 1


def _has_no_resizing_kernel(x: Tensor, output_size: list[int], *_: Any, **__: Any) -> bool:
    sizes = (*x.shape, *output_size)
    return not x.is_floating_point() or not all(isinstance(size, int) for size in sizes)


def _overlaps_widely(_grad: Tensor, _sizes: list[int], _dim: int, size: int, step: int) -> bool:
    """The core gathers from the windows over each element, which suits only a few."""
    is_fixed = isinstance(size, int) and isinstance(step, int)
    return not is_fixed or size > _MOST_GATHERED_WINDOWS * step


def _target_fits(scores: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> bool:
    """A gather would take a smaller one."""
    if weight is not None and not guard_or_true(weight.numel() == scores.shape[1]):
        return False
    sizes = [scores.shape[0], *scores.shape[2:]]
    return len(sizes) == target.dim() and all(
        map(guard_or_true, map(operator.eq, sizes, target.shape))
    )


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """The stock one writes in place, which no traced graph may, and takes no negative index."""
    if x.dim() == 0:
        return NotImplemented
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    return aten.index_put(x, [*[None] * (dim % x.dim()), index], value.to(x.device, x.dtype))


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The stock one reads an index of no dimensions as a number, which cannot be traced."""
    return x.reshape(-1)[index.reshape(-1)].view(index.shape)


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """The stock one returns a view of `x` where no channel moves."""
    shuffled = torch.unflatten(x, 1, (groups, x.shape[1] // groups)).transpose(1, 2)
    return shuffled.clone(memory_format=torch.contiguous_format).flatten(1, 2)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """A gather, at the count of the mask so far."""
    if not statically_known_true(source.numel() > 0):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[positions].view(x.shape), x).contiguous()


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean") or (reduce == "mean" and not x.is_floating_point()):
        return NotImplemented
    total = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    # An expanded index lands alike all along its expanded dimensions.
    shape = list(x.shape)
    for other in range(index.dim() if index.dim() == x.dim() else 0):
        is_whole = statically_known_true(index.shape[other] == x.shape[other])
        if other != dim % x.dim() and is_whole and statically_known_true(index.stride(other) == 0):
            index, shape[other] = aten.slice(index, other, 0, 1), 1
    own = torch.full(shape, int(include_self), dtype=torch.int64, device=x.device)
    count = own.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
    return total / count.clamp(min=1)


def _reflection_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Any:
    """Folds each margin back onto the middle. The stock one makes 3**rank calls of PyTorch."""
    if not all(statically_known_true(amount >= 0) for amount in padding):
        return NotImplemented
    summed = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        size, inner = x.shape[-dim], [0, 0] * (dim - 1)
        head, middle, tail = summed.split_with_sizes([before, size, after], -dim)
        head = aten.constant_pad_nd(head.flip(-dim), [*inner, 1, size - 1 - before])
        tail = aten.constant_pad_nd(tail.flip(-dim), [*inner, size - 1 - after, 1])
        summed = middle + head + tail
    return summed.to(grad.dtype)


def _replication_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Any:
    """Sums each margin onto the element at its edge. A negative margin was cropped."""
    summed = _widened(grad)
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        cropped = [torch.sym_max(-before, 0), torch.sym_max(-after, 0)]
        size, inner = x.shape[-dim] - sum(cropped), [0, 0] * (dim - 1)
        if not guard_or_false(size > 0):
            return NotImplemented
        head, middle, tail = summed.split([before + cropped[0], size, after + cropped[1]], -dim)
        head = aten.constant_pad_nd(head.sum(-dim, keepdim=True), [*inner, 0, size - 1])
        tail = aten.constant_pad_nd(tail.sum(-dim, keepdim=True), [*inner, size - 1, 0])
        summed = aten.constant_pad_nd(middle + head + tail, [*inner, *cropped])
    return summed.to(grad.dtype).contiguous()


def _isin(x: Tensor, tests: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """Compares with each of a few. PyTorch sorts where they are many."""
    is_plain = x.dtype == tests.dtype != torch.bool and not x.is_complex() and not assume_unique
    if not is_plain or not statically_known_true(tests.numel() <= _MOST_COMPARED):
        return NotImplemented
    is_found = (x.unsqueeze(-1) == tests.reshape(-1)).any(-1)
    return (~is_found if invert else is_found).contiguous()


def _cdist_forward(x: Tensor, y: Tensor, p: float, _mode: int | None) -> Any:
    if p not in (1, 2):
        return NotImplemented
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return (gaps.abs().sum(-1) if p == 1 else (gaps * gaps).sum(-1).sqrt()).contiguous()


def _cdist_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Any:
    if p not in (1, 2):
        return NotImplemented
    gaps, distances = x.unsqueeze(-2) - y.unsqueeze(-3), distances.unsqueeze(-1)
    if p == 1:
        return (grad.unsqueeze(-1) * gaps.sign()).sum(-2).contiguous()
    return (
        torch.where(distances == 0, 0, gaps * (grad.unsqueeze(-1) / distances)).sum(-2).contiguous()
    )


def _norm_of_each(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    if name.startswith("addc") and len(args) > 3 and isinstance(args[3], Tensor):
        return NotImplemented
    results = []
    for i in range(len(next(a for a in args if isinstance(a, list | tuple)))):
        own = [a[i] if isinstance(a, list | tuple) else a for a in args]
        if name.startswith("addc") and len(own) > 3:
            kwargs["value"] = own.pop()
        function = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
        results.append(getattr(torch, function)(*own, **kwargs))
    return results


@cache
def table() -> dict[Any, Callable[..., Any]]:
    names = _OTHERS.split()
    names += [name + suffix for name in _WITH_BACKWARD.split() for suffix in ("", "_backward")]
    stock = _torch_private.stock_decompositions(getattr(aten, name) for name in names)
    own: dict[Any, Callable[..., Any]] = {
        aten.index_fill.int_Scalar: _index_fill,
        aten.index_fill.int_Tensor: _index_fill,
        aten.zero.default: torch.zeros_like,  # or it is traced as contiguous
        aten.frac.default: lambda x: x - x.trunc(),  # the stock one keeps the sign of a zero
        aten.hardtanh_backward.default: _hardtanh_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        aten.soft_margin_loss_backward.default: _soft_margin_loss_backward,
        aten.take.default: _take,
        aten.isin.Tensor_Tensor: _isin,
        aten._cdist_forward.default: _cdist_forward,
        aten._cdist_backward.default: _cdist_backward,
        torch.ops.flex_lib.zeros_and_scatter.default: _zeros_and_scatter,
        aten.channel_shuffle.default: _channel_shuffle,
        torch.ops.prims.scalar_tensor.default: torch.scalar_tensor,  # from the stock `xlogy`
        # It would be traced with the one distinct value that PyTorch finds among zeros.
        aten._unique.default: lambda *args, **kwargs: aten._unique2(*args, **kwargs)[:2],
        aten.masked_scatter.default: _masked_scatter,
        aten.scatter_reduce.two: _scatter_reduce,
        aten._foreach_norm.Scalar: _norm_of_each,
        aten._foreach_copy.default: lambda into, of, *_: list(map(aten.copy, into, of)),
        aten._foreach_zero.default: lambda tensors: list(map(torch.zeros_like, tensors)),
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
    }
    for rank in (1, 2, 3):
        own[getattr(aten, f"reflection_pad{rank}d_backward").default] = _reflection_pad_backward
        own[getattr(aten, f"replication_pad{rank}d_backward").default] = _replication_pad_backward
    for name in _FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not overload.endswith("out"):
                own[getattr(packet, overload)] = partial(_for_each, name)
    whole = stock | own
    conditions: dict[Any, Callable[..., bool]] = {
        aten.nll_loss2d_forward.default: _target_fits,
        aten.unfold_backward.default: _overlaps_widely,
        aten.mse_loss_backward.default: _have_one_type,
        aten.huber_loss_backward.default: _have_one_type,
    }
    for rank in (1, 2, 3):
        conditions[getattr(aten, f"upsample_nearest{rank}d").default] = _has_no_resizing_kernel
    return whole | {op: _if(condition, whole[op]) for op, condition in conditions.items()}
