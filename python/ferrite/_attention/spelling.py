"""Writes found attention in the plain operators that the core makes kernels of.

The tensors here are proxies, of [batch, heads, rows, columns].
"""

import math
from typing import Any

import torch

from ferrite._attention import dropout
from ferrite._attention.scores import Step
from ferrite._attention.site import SCALES, Site
from ferrite._core import Adjust, StepSource


def spelled_out(site: Site, operands: tuple[Any, Any, Any], steps: list[Step], sink: Any) -> Any:
    found, (query, *others) = site.found, operands
    key, value = (
        x.unsqueeze(2).expand(-1, -1, query.size(1) // x.size(1), -1, -1).flatten(1, 2)
        for x in others
    )
    wide = torch.promote_types(site.dtype, torch.float32)
    scores = query.matmul(key.transpose(2, 3)).to(wide)
    if found.query_scale * found.key_scale != 1:
        scores = scores * (found.query_scale * found.key_scale)
    steps = [_with_tensor(step, scores, site.device, wide) for step in steps]
    is_empty = None
    if site.masks and (found.zeroes_empty_rows or sink is not None):
        is_empty = _empty_rows(steps)
    for step in steps:
        scores = _adjusted(scores, step, is_empty).to(wide)
    weights = scores.softmax(-1)
    if found.dropout:
        weights = dropout.dropped(weights, 4, found.dropout, site.device)
    result = weights.to(site.dtype).matmul(value)
    if sink is not None:
        result = (result * _share_beside(sink.to(wide), scores.logsumexp(-1, True))).to(site.dtype)
    return result if is_empty is None else result.masked_fill(is_empty, 0)


def _with_tensor(step: Step, scores: Any, device: torch.device, wide: torch.dtype) -> Step:
    """Any mask as a tensor that is added, or as one that says where to fill."""
    if step.source == StepSource.FUTURE:
        rows, keys = (torch.arange(scores.size(dim), device=device) for dim in (2, 3))
        step = step._replace(tensor=keys > rows.unsqueeze(1))
        is_hidden, adds = step.tensor, step.kind == Adjust.ADD
    elif step.kind in SCALES:
        return step
    elif step.kind == Adjust.ADD:
        return step._replace(tensor=step.tensor.to(wide) * step.number)
    else:
        is_hidden = step.tensor if step.kind == Adjust.FILL_WHERE else step.tensor.logical_not()
        adds = step.kind == Adjust.ADD_UNLESS and step.number != -math.inf
    if not adds:
        return step._replace(kind=Adjust.FILL_WHERE, tensor=is_hidden)
    zero = is_hidden.new_zeros((), dtype=wide)
    return step._replace(kind=Adjust.ADD, tensor=torch.where(is_hidden, step.number, zero))


def _empty_rows(steps: list[Step]) -> Any:
    """Those whose scores are all -inf by the masks alone, or None if there can be none."""
    is_hidden = None
    for step in steps:
        if step.kind == Adjust.ADD:
            own = step.tensor.eq(-math.inf)
        elif step.kind not in SCALES and step.number == -math.inf:
            own = step.tensor
        else:
            if step.kind not in SCALES and is_hidden is not None:  # a finite fill comes on top
                is_hidden = is_hidden & step.tensor.logical_not()
            continue
        is_hidden = own if is_hidden is None else is_hidden | own
    return None if is_hidden is None else is_hidden.all(-1, True)


def _adjusted(scores: Any, step: Step, is_empty: Any) -> Any:
    """An empty row sees every key instead, so that no NaN reaches the gradients."""
    if step.kind in SCALES:
        factor = step.number if step.tensor is None else step.tensor
        return scores / factor if step.kind == Adjust.DIVIDE else scores * factor
    mask = step.tensor
    if step.kind == Adjust.ADD:
        addend = mask if is_empty is None else mask.masked_fill(is_empty, 0)
        # Rounded, so that a mask absorbs what eager's does.
        return (scores + addend).to(step.dtype)
    return scores.masked_fill(
        mask if is_empty is None else mask & is_empty.logical_not(), step.number
    )


def _share_beside(sink: Any, logsumexp: Any) -> Any:
    """Of the weight that a row's keys have together, in a softmax that takes in the sink too."""
    greatest = torch.maximum(sink, logsumexp).detach()
    own = (logsumexp - greatest).exp()
    return own / (own + (sink - greatest).exp())
