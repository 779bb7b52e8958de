"""Finds the calls in Dynamo's graph that AOTAutograd would trace to other results than eager's.

A verdict that rests on a symbolic size adds a guard for it.
"""

import math

import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ferrite._dynamo_graph import (
    AUGMENTED,
    argument_of,
    end_of,
    example_of,
    is_mutable_operator,
    is_resize,
    is_written,
    may_overlap,
    modules_of,
    span_of,
    spelling_of,
    storage_of,
)
from ferrite._torch_private import Signature, base_of, custom_signatures, hint_of, leaves

_AS_STRIDED = ("as_strided", "as_strided_copy", "as_strided_scatter")
_NOT_WRITES = ("requires_grad_", "unsqueeze_", "squeeze_")


def objection_to(root: fx.GraphModule) -> str | None:
    for module in modules_of(root):
        for node in module.graph.nodes:
            spelling = spelling_of(node)
            if spelling in _AS_STRIDED and _may_read_lost_memory(node):
                return "as_strided may reach outside a tensor whose storage is written"
            if spelling == "unfold" and _spaces_windows_over_gaps(node):
                return "unfold spaces its windows over a written tensor that has gaps of its own"
            if _writes_through_expansion(node):
                return "it writes through an expanded tensor that has another use"
            if is_resize(node) and _ignores_its_scale(node):
                return "interpolate's fractional scale leaves a size unchanged or doubled"
            if any(_writes_an_alias(node, x) for x in custom_signatures(node.target)):
                return f"{node.target} writes to a tensor that another of its operands may overlap"
    return None


def _may_read_lost_memory(node: fx.Node) -> bool:
    """A write leaves a new tensor in the trace, without what lay around or between its elements."""
    base = example_of(argument_of(node, 0, "input"))
    if not is_written(base):
        return False
    has_offset = argument_of(node, 3, "storage_offset") is not None
    return not (
        spelling_of(node) == "as_strided"  # the others' results do not show what they reach
        and (not has_offset or guard_or_false(base.storage_offset() == 0))
        and _is_dense(base)
        and guard_or_false(end_of(example_of(node)) <= end_of(base))
    )


def _spaces_windows_over_gaps(node: fx.Node) -> bool:
    """Its repair may need `as_strided`."""
    base = example_of(argument_of(node, 0, "input"))
    if node.target is F.unfold or not is_written(base):
        return False
    size, step = fx.node.map_arg(
        (argument_of(node, 2, "size"), argument_of(node, 3, "step")), example_of
    )
    return not guard_or_false(step <= size) and not _is_dense(base)


def _writes_through_expansion(node: fx.Node) -> bool:
    """In the trace, the write gives each repeat its own memory, as other users would see."""
    view = argument_of(node, 0, "input")
    if not _is_in_place(node) or (storage := storage_of(view)) is None:
        return False
    # An earlier write has answered for the views behind it.
    while not _is_in_place(view) and storage_of(source := argument_of(view, 0, "input")) == storage:
        steps = zip(example_of(view).shape, example_of(view).stride(), strict=True)
        repeats = any(hint_of(size) > 1 and hint_of(step) == 0 for size, step in steps)
        if repeats and len(view.users) > 1:
            return True
        view = source
    return False


def _is_in_place(node: fx.Node) -> bool:
    spelling = spelling_of(node)
    is_write = is_mutable_operator(node) or spelling in AUGMENTED or spelling == "setitem"
    if not is_write or spelling in _NOT_WRITES:
        return False
    target = argument_of(node, 0, "input")
    return isinstance(target, fx.Node) and is_written(example_of(target))


def _writes_an_alias(call: fx.Node, signature: Signature) -> bool:
    """In the trace it writes to copies, one for each base, so other operands miss its writes."""
    given = dict(zip((p.name for p in signature.parameters), call.args, strict=False)) | call.kwargs
    tensors = [
        (parameter.written, example_of(operand))
        for parameter in signature.parameters
        for operand in leaves(given.get(parameter.name))
        if storage_of(operand) is not None
    ]
    return any(
        not (other_is_written and base_of(x) is base_of(other)) and may_overlap(x, other)
        for is_written_here, x in tensors
        if is_written_here
        for other_is_written, other in tensors
    )


def _is_dense(x: Tensor) -> bool:
    return guard_or_false(span_of(x) == x.numel())


def _ignores_its_scale(node: fx.Node) -> bool:
    """Where a size stays or doubles, some of eager's kernels copy. The traced form resamples."""
    images = [x for x in map(example_of, node.all_input_nodes) if isinstance(x, Tensor)]
    return any(
        not guard_or_false(size >= math.ceil(1 / (scale % 1))) and not guard_or_false(size == 1)
        for scale in leaves((node.args, node.kwargs))
        if isinstance(scale, float) and 1 < scale < 3 and scale != 2
        for image in images
        for size in image.shape[2:]
    )
