"""Respells the calls in Dynamo's graph that AOTAutograd gets wrong or loses."""

from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._dynamo_graph import (
    argument_of,
    example_of,
    is_resize,
    is_written,
    modules_of,
    span_of,
    spelling_of,
    storage_of,
)
from ferrite._torch_private import hint_of
from ferrite._traced_layouts import is_contiguous

# Each stands for an operator whose result is contiguous, which would become the tensor's layout.
_WRITES_THAT_LOSE_STRIDES = """
    scatter_ scatter_add_ scatter_reduce_ index_add_ index_copy_ index_fill_ index_reduce_ put_
    masked_fill_ masked_scatter_ tril_ triu_ cumsum_ cumprod_ renorm_ addmm_ addbmm_ baddbmm_ addr_
    bernoulli_ mvlgamma_
"""
_LOSE_STRIDES = frozenset(_WRITES_THAT_LOSE_STRIDES.split())
_COPY_IF_NEEDED = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})

_Origins = dict[int, int]  # for a storage, the one that it may really be


def repair(root: fx.GraphModule) -> None:
    for module in modules_of(root):
        inputs = module.graph.find_nodes(op="placeholder")
        packed = {storage_of(x) for x in inputs if _is_written_with_gaps(example_of(x))}
        origins = _origins_of_copies(module.graph)
        repairs = [
            (mend, x) for x in module.graph.nodes if (mend := _repair_for(x, packed, origins))
        ]
        for mend, node in repairs:
            mend(module.graph, node)
        if repairs:
            module.recompile()


def _repair_for(
    node: fx.Node, packed: set[int | None], origins: _Origins
) -> Callable[[fx.Graph, fx.Node], None] | None:
    """`packed` has the storages whose gaps a write closes in the trace."""
    spelling, example = spelling_of(node), example_of(node)
    if _writes_to_out(node):
        return _write_out_through_copy
    if spelling == "_assert_async" and len(node.args) == 1 and not node.kwargs:
        return _give_message
    if (
        spelling.startswith("_foreach_")
        and spelling.endswith("_")
        and _lists_overlap(node, origins)
    ):
        return _write_one_by_one
    if not _torch_private.is_plain_example(example):
        return None
    if format_kept_by(node) is not None:
        return _keep_memory_format
    if spelling == "one_hot":
        return _check_classes
    if spelling == "unfold" and node.target is not F.unfold and is_written(example):
        return _respell_unfold
    if spelling in _LOSE_STRIDES and not is_contiguous(example):
        return _write_through_copy
    if packed and spelling in _COPY_IF_NEEDED:
        source = storage_of(argument_of(node, 0, "input"))
        return _insist_on_copy if source in packed and storage_of(node) != source else None
    return None


def format_kept_by(node: fx.Node) -> torch.memory_format | None:
    """Every upsampling kernel keeps its input's, and not every trace. None for other calls."""
    if not is_resize(node) or argument_of(node, 3, "mode") == "area":
        return None
    return _torch_private.suggested_format(example_of(argument_of(node, 0, "input")))


def _keep_memory_format(graph: fx.Graph, resize: fx.Node) -> None:
    _follow_with(graph, resize, "contiguous", memory_format=format_kept_by(resize))


def _follow_with(graph: fx.Graph, call: fx.Node, method: str, **keywords: Any) -> None:
    with graph.inserting_before(call):
        result = graph.node_copy(call)
    call.op, call.target, call.args, call.kwargs = "call_method", method, (result,), keywords


def _is_written_with_gaps(example: Any) -> bool:
    return is_written(example) and hint_of(span_of(example)) > hint_of(example.numel())


def _insist_on_copy(graph: fx.Graph, call: fx.Node) -> None:
    """Without the gaps it would be traced as a view."""
    keeps_format = spelling_of(call) == "contiguous"
    keywords = {} if keeps_format else {"memory_format": torch.contiguous_format}
    _follow_with(graph, call, "clone", **keywords)


def _writes_to_out(node: fx.Node) -> bool:
    """To a user's function, `out` may mean anything."""
    out = node.kwargs.get("out")
    return (
        isinstance(node.target, BuiltinFunctionType)
        and isinstance(out, fx.Node)
        and _torch_private.is_plain_example(example_of(out))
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
    target = write.args[0]
    with graph.inserting_before(write):
        copy = graph.call_function(torch.clone, (target,))
        changed = graph.node_copy(write)
    copy.meta = write.meta.copy()
    changed.update_arg(0, copy)
    write.op, write.target, write.args, write.kwargs = "call_method", "copy_", (target, changed), {}


def _origins_of_copies(graph: fx.Graph) -> _Origins:
    """Where Dynamo's strides are wrong, what it took for a copy may be a view."""
    origins: _Origins = {}
    for node in graph.nodes:
        if spelling_of(node) in _COPY_IF_NEEDED:
            source, result = _origin_of(argument_of(node, 0, "input"), origins), storage_of(node)
            if source is not None and result is not None:
                origins[result] = source
    return origins


def _origin_of(operand: Any, origins: _Origins) -> int | None:
    storage = storage_of(operand)
    return None if storage is None else origins.get(storage, storage)


def _lists_overlap(foreach: fx.Node, origins: _Origins) -> bool:
    """A tensor that it writes may share its storage with one at another position."""
    lists = [x for x in foreach.args if isinstance(x, list | tuple)]
    positions = defaultdict(set)
    for operands in lists:
        for position, operand in enumerate(operands):
            positions[_origin_of(operand, origins)].add(position)
    written = {_origin_of(x, origins) for operands in lists[:1] for x in operands} - {None}
    return any(len(positions[storage]) > 1 for storage in written)


def _write_one_by_one(graph: fx.Graph, foreach: fx.Node) -> None:
    """As it is traced, each position reads the values from before any write."""
    written: Any = foreach.args[0]
    with graph.inserting_before(foreach):
        for i in range(len(written)):
            part = graph.node_copy(foreach)
            part.args = tuple([x[i]] if isinstance(x, list | tuple) else x for x in foreach.args)
    foreach.target, foreach.args, foreach.kwargs = list, (written,), {}


def _check_classes(graph: fx.Graph, one_hot: fx.Node) -> None:
    """As it is traced, a class out of range would give a row of zeros."""
    count = argument_of(one_hot, 1, "num_classes")
    if count in (None, -1):
        return
    with graph.inserting_before(one_hot):
        device = example_of(one_hot).device
        classes = graph.call_function(torch.arange, (count,), {"device": device})
        table = graph.call_method("unsqueeze", (classes, 1))
        looked_up = graph.call_function(F.embedding, (argument_of(one_hot, 0, "input"), table))
        flags = graph.call_function(torch.eq, (looked_up, classes))
    one_hot.op, one_hot.target, one_hot.args, one_hot.kwargs = "call_method", "long", (flags,), {}


def _give_message(_graph: fx.Graph, assertion: fx.Node) -> None:
    """Without one it would be dropped as dead code."""
    assertion.target = _torch_private.assert_async
    assertion.args = (*assertion.args, "Expected a tensor with a single nonzero value")
