"""Respells the writes and checks in Dynamo's graph that AOTAutograd gets wrong or loses."""

from collections.abc import Callable
from types import BuiltinFunctionType

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ferrite import _torch_private

# Each stands for an operator whose result is contiguous, which would become the tensor's layout.
_LOSE_STRIDES = """
    scatter_ scatter_add_ scatter_reduce_ index_add_ index_copy_ index_fill_ index_reduce_ put_
    masked_fill_ masked_scatter_ tril_ triu_ cumsum_ cumprod_ renorm_ addmm_ addbmm_ baddbmm_ addr_
"""


def repair(root: fx.GraphModule) -> None:
    lose_strides = set(_LOSE_STRIDES.split())
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        repairs: list[tuple[Callable[[fx.Graph, fx.Node], None], fx.Node]] = []
        for node in module.graph.nodes:
            example = node.meta.get("example_value")
            if _writes_to_out(node):
                repairs.append((_write_out_through_copy, node))
            if node.target is F.one_hot and _torch_private.is_plain_example(example):
                repairs.append((_check_classes, node))
            elif node.target is _torch_private.assert_async and len(node.args) == 1:
                repairs.append((_give_message, node))
            if node.op != "call_method" or not _torch_private.is_plain_example(example):
                continue
            if node.target == "unfold" and _torch_private.was_mutated(example):
                repairs.append((_respell_unfold, node))
            elif node.target in lose_strides and not _is_contiguous(example):
                repairs.append((_write_through_copy, node))
        for mend, node in repairs:
            mend(module.graph, node)
        if repairs:
            module.recompile()


def _is_contiguous(example: Tensor) -> bool:
    """In the example call, which adds no guard. Copying is right for any layout."""
    step = 1
    for size, stride in zip(reversed(example.shape), reversed(example.stride()), strict=True):
        if _torch_private.hint_of(size) != 1 and _torch_private.hint_of(stride) != step:
            return False
        step *= _torch_private.hint_of(size)
    return True


def _writes_to_out(node: fx.Node) -> bool:
    """To a user's function, `out` may mean anything."""
    out = node.kwargs.get("out")
    return (
        isinstance(node.target, BuiltinFunctionType)
        and isinstance(out, fx.Node)
        and _torch_private.is_plain_example(out.meta.get("example_value"))
    )


def _write_out_through_copy(graph: fx.Graph, write: fx.Node) -> None:
    """Otherwise `out` takes the strides that a new result would have."""
    target = write.kwargs["out"]
    with graph.inserting_before(write):
        changed = graph.node_copy(write)
    with graph.inserting_before(changed):
        copy = graph.call_function(torch.clone, (target,))
    copy.meta = write.meta.copy()
    changed.update_kwarg("out", copy)
    write.op, write.target, write.args, write.kwargs = "call_method", "copy_", (target, copy), {}


def _respell_unfold(_graph: fx.Graph, windows: fx.Node) -> None:
    windows.op, windows.target = "call_function", _unfold


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A write through `unfold` itself would zero the elements that lie in no window."""
    windows = x.unfold(dimension, size, step)
    if x.dim() == 0 or step < size:  # PyTorch refuses a write to windows that overlap
        return windows
    dim = dimension % x.dim()
    count = windows.shape[dim]
    if count == 1:
        step = size
    if count * step > x.shape[dim]:  # PyTorch refuses a write to this if `x` is a view too
        return x.as_strided(windows.shape, windows.stride())
    steps: Tensor = x.narrow(dim, 0, count * step).unflatten(dim, (count, step))
    return steps.narrow(dim + 1, 0, size).movedim(dim + 1, -1)


def _write_through_copy(graph: fx.Graph, write: fx.Node) -> None:
    target, *operands = write.args
    with graph.inserting_before(write):
        copy = graph.call_function(torch.clone, (target,))
        changed = graph.call_method(str(write.target), (copy, *operands), write.kwargs)
    copy.meta, changed.meta = write.meta.copy(), write.meta.copy()
    write.target, write.args, write.kwargs = "copy_", (target, changed), {}


def _check_classes(graph: fx.Graph, one_hot: fx.Node) -> None:
    """As it is traced, a class out of range would give a row of zeros."""
    given = dict(zip(("input", "num_classes"), one_hot.args, strict=False)) | one_hot.kwargs
    count = given.get("num_classes", -1)
    if count == -1:
        return
    with graph.inserting_before(one_hot):
        device = one_hot.meta["example_value"].device
        classes = graph.call_function(torch.arange, (count,), {"device": device})
        table = graph.call_method("unsqueeze", (classes, 1))
        looked_up = graph.call_function(F.embedding, (given["input"], table))
        flags = graph.call_function(torch.eq, (looked_up, classes))
    one_hot.op, one_hot.target, one_hot.args, one_hot.kwargs = "call_method", "long", (flags,), {}


def _give_message(_graph: fx.Graph, assertion: fx.Node) -> None:
    """Without one it would be dropped as dead code."""
    if not assertion.kwargs:
        assertion.args = (*assertion.args, "Expected a tensor with a single nonzero value")
