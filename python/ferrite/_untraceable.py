"""Finds the calls in Dynamo's graph that AOTAutograd would trace to other results than eager's.

They are judged at the example's sizes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ferrite._torch_private import hint_of, is_plain_example, was_mutated


def objection_to(graph: fx.Graph) -> str | None:
    for node in (
        *graph.find_nodes(op="call_method", target="as_strided"),
        *graph.find_nodes(op="call_function", target=torch.as_strided),
    ):
        base, view = _examples_of(node)
        # A write leaves a new tensor in the trace, without what lay around the old one.
        if is_plain_example(base) and was_mutated(base) and not _lies_within(view, base):
            return "as_strided reaches outside a tensor whose storage is written"
    for node in graph.find_nodes(op="call_function", target=F.interpolate):
        if _ignores_its_scale(node):
            return "interpolate's fractional scale leaves a size unchanged or doubled"
    return None


def _examples_of(node: fx.Node) -> tuple[Any, Any]:
    return node.all_input_nodes[0].meta.get("example_value"), node.meta.get("example_value")


def _lies_within(view: Tensor, base: Tensor) -> bool:
    def ends(x: Tensor) -> tuple[int, int]:
        steps = zip(map(hint_of, x.shape), map(hint_of, x.stride()), strict=True)
        first = hint_of(x.storage_offset())
        return first, first + sum((size - 1) * stride for size, stride in steps)

    return ends(base)[0] <= ends(view)[0] and ends(view)[1] <= ends(base)[1]


def _ignores_its_scale(node: fx.Node) -> bool:
    """At these ratios some of eager's kernels copy, where the traced form resamples."""
    image, result = _examples_of(node)
    scales: Any = node.kwargs.get("scale_factor", next(iter(node.args[2:3]), None))
    if scales is None or not is_plain_example(image) or not is_plain_example(result):
        return False
    if not isinstance(scales, list | tuple):
        scales = [scales] * (image.dim() - 2)
    return any(
        isinstance(scale, float) and scale not in (1, 2) and after in (before, 2 * before)
        for scale, before, after in zip(
            scales, map(hint_of, image.shape[2:]), map(hint_of, result.shape[2:]), strict=True
        )
    )
