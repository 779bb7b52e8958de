"""Operators that are traced as simpler ones. The hot composites are lowered in the core instead.

Log-softmax and the losses are here so that the partitioner can save the logits and recompute the
rest, rather than keep a tensor of probabilities; it cannot recompute through `detach`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ferrite import _torch_private

aten = torch.ops.aten

_MEAN = 1  # at::Reduction::Mean

_WITH_BACKWARD = """
    elu hardtanh hardswish hardsigmoid leaky_relu softplus mish glu logit _prelu_kernel
    mse_loss smooth_l1_loss huber_loss soft_margin_loss cudnn_batch_norm _fused_rms_norm
"""
_OTHERS = """
    celu hardshrink softshrink log_sigmoid_forward log_sigmoid_backward
    _log_softmax _log_softmax_backward_data _safe_softmax
    nll_loss_forward nll_loss2d_forward binary_cross_entropy_with_logits
    nan_to_num frac xlogy logaddexp sinc heaviside isposinf isneginf deg2rad rad2deg
    linalg_vector_norm norm nansum count_nonzero aminmax trace
    detach stack unfold_backward index_fill diag_embed pixel_shuffle pixel_unshuffle
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _weight_norm_interface
"""
# Their lists are walked in step; the core then bundles the small kernels.
_FOREACH = """
    add sub mul div neg abs sqrt rsqrt reciprocal exp log sign pow lerp addcmul addcdiv
    maximum minimum clamp_min clamp_max
"""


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
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
    }
    for name in _FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            if not overload.endswith("out"):
                own[getattr(packet, overload)] = partial(_for_each, name)
    return stock | own
