"""Restates circular padding as a concatenation along each dimension.

PyTorch fills an empty result with a copy for each margin. Traced, each copy is a pass over the
whole result, and several more in the backward.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from ferrite._frontend.dynamo_graph import (
    argument_of,
    call_through,
    modules_of,
    name_of,
    storage_of,
)
from ferrite._options import Options


def _only_wraps(call: fx.Node) -> bool:
    if name_of(call) != "pad" or argument_of(call, 2, "mode") != "circular":
        return False
    amounts = argument_of(call, 1, "pad")
    return storage_of(call) is not None and all(isinstance(x, int) and x >= 0 for x in amounts)


def _concatenated(_pad: Callable[..., Tensor], x: Tensor, amounts: list[int]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # which has a rule for `cat`
        for dim, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            head, tail = x.narrow(-dim, x.shape[-dim] - before, before), x.narrow(-dim, 0, after)
            x = torch.cat([head, x, tail], -dim)
    return x.clone(memory_format=torch.contiguous_format)


def concatenate(root: fx.GraphModule, _options: Options) -> int:
    count = 0
    for module in modules_of(root):
        calls = [node for node in module.graph.nodes if _only_wraps(node)]
        for call in calls:
            call.args, call.kwargs = (
                (argument_of(call, 0, "input"), argument_of(call, 1, "pad")),
                {},
            )
            call_through(call, _concatenated)
        if calls:
            module.recompile()
        count += len(calls)
    return count
