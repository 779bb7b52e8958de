"""Leaves attention to the kernels that the core generates, where a device's target has them."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ferrite._attention.scores import Step
from ferrite._attention.site import SCALES, Site
from ferrite._core import Adjust
from ferrite._options import Options
from ferrite._runtime import framework, targets
from ferrite._torch_private import hint_of

_PLATFORMS = ("cuda",)  # whose libraries are slow under a mask
_SHORTEST = 512  # queries, and keys


def has_tiled_kernels(
    device: torch.device, dtype: torch.dtype, sizes: tuple[Any, ...], options: Options
) -> bool:
    """For the forward and the gradients. `sizes` count queries, keys and the elements of each head.

    The first two may be None, for any number.
    """
    queries, keys, *widths = (
        int(x) if x is not None and is_concrete_int(x) else None for x in sizes
    )
    known = [x for x in widths if x is not None]
    if not targets.has_target(device.type) or dtype not in framework.DTYPES or known != widths:
        return False
    if "attention_kernel" in options.disable or (dtype.itemsize < 4 and not options.upcast_to_fp32):
        return False
    target = targets.targets_for([device], options)[device]
    is_enabled = "attention_kernel" in options.enable
    return target.tiles_attention(
        framework.DTYPES.index(dtype), queries, keys, max(known), is_enabled
    )


def beats_the_libraries(site: Site, options: Options) -> bool:
    """They read every element of a mask that varies between queries, and skip no tile for it."""
    queries, keys = site.sizes[2:4]
    masks, found = site.masks, site.found
    operands: list[Any] = [mask.operand for mask in masks]
    return (
        "attention_kernel" in options.enable
        and targets.platform_of(site.device.type) in _PLATFORMS
        and any(hint_of(site.example(x).numel()) >= hint_of(queries * keys) > 0 for x in operands)
        and all(x >= _SHORTEST for x in (queries, keys) if isinstance(x, int))
        and len(masks) == len(site.tensor_steps)
        and site.causal_mask is None
        and not (found.zeroes_empty_rows and len(masks) > 1)
        and not found.dropout
        and (not site.needs_gradient or _has_generated_gradients(site, options))
        and has_tiled_kernels(site.device, site.dtype, tuple(site.sizes[2:]), options)
    )


def _has_generated_gradients(site: Site, options: Options) -> bool:
    return (
        not site.bias_needs_gradient
        and any(site.example(x).requires_grad for x in (site.found.query, site.found.key))
        and options.disable.isdisjoint({"attention_gradient", "recomputed_scores"})
    )


def spelled_out(site: Site, query: Any, key: Any, value: Any, steps: list[Step]) -> Any:
    """The attention in the plain operators that the core knows best. The tensors are proxies."""
    found, heads = site.found, query.size(1)
    key, value = (
        x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1, -1).flatten(1, 2)
        for x in (key, value)
    )
    scores, is_empty = query.matmul(key.transpose(2, 3)).float(), None
    if found.query_scale * found.key_scale != 1:
        scores = scores * (found.query_scale * found.key_scale)
    for step in steps:
        if step.kind in SCALES:
            scores = scores / step.number if step.kind == Adjust.DIVIDE else scores * step.number
        else:
            scores, is_empty = _masked(scores, step, found.zeroes_empty_rows)
    result = scores.softmax(-1).to(site.dtype).matmul(value)
    return result if is_empty is None else result.masked_fill(is_empty, 0)


def _masked(scores: Any, step: Step, zeroes_empty_rows: bool) -> tuple[Any, Any]:
    """Also gives the rows to zero. They see every key instead, so no NaN reaches the gradients."""
    is_empty = None
    if step.kind == Adjust.ADD:
        addend = step.tensor.float() * step.number
        if zeroes_empty_rows:
            is_empty = addend.eq(-math.inf).all(-1, True)
            addend = addend.masked_fill(is_empty, 0)
        # Rounded, so that a mask absorbs what eager's does.
        return (scores + addend).to(step.dtype).float(), is_empty
    is_hidden = step.tensor if step.kind == Adjust.FILL_WHERE else step.tensor.logical_not()
    if zeroes_empty_rows and step.number == -math.inf:
        is_empty = is_hidden.all(-1, True)
        is_hidden = is_hidden & is_empty.logical_not()
    return scores.masked_fill(is_hidden, step.number), is_empty
