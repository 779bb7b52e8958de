"""Has `cosine_similarity` scale its operands before it broadcasts them.

PyTorch broadcasts first, so that over all pairs of two sets it takes two norms for every pair.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ferrite._frontend.dynamo_graph import call_through, modules_of, name_of, storage_of
from ferrite._options import Options


def _unit(x: Tensor, dim: int, eps: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, 2, dim, keepdim=True).clone()
    with torch.no_grad():  # as in PyTorch, whose gradient passes the bound
        norm.clamp_min_(eps)
    return x / norm


def _scaled_first(
    similarity: Callable[..., Tensor], x1: Tensor, x2: Tensor, dim: int = 1, eps: Any = 1e-8
) -> Tensor:
    is_plain = (
        x1.dtype == x2.dtype
        and x1.is_floating_point()
        and -x1.dim() <= dim < x1.dim() == x2.dim()
        and statically_known_true(x1.shape[dim] == x2.shape[dim])
        and isinstance(eps, float)
        and eps >= 0
        and not torch.is_autocast_enabled(x1.device.type)
    )
    if not is_plain:
        return similarity(x1, x2, dim, eps)
    return (_unit(x1, dim, eps) * _unit(x2, dim, eps)).sum(dim)


def _broadcasts(call: fx.Node) -> bool:
    if name_of(call) != "cosine_similarity" or storage_of(call) is None:
        return False
    operands = [x.meta["example_value"] for x in call.args[:2] if isinstance(x, fx.Node)]
    return len(operands) == 2 and any(
        statically_known_true(a == 1) != statically_known_true(b == 1)
        for a, b in zip(operands[0].shape, operands[1].shape, strict=False)
    )


def scale_first(root: fx.GraphModule, _options: Options) -> int:
    count = 0
    for module in modules_of(root):
        calls = [node for node in module.graph.nodes if _broadcasts(node)]
        for call in calls:
            call_through(call, _scaled_first)
        if calls:
            module.recompile()
        count += len(calls)
    return count
