"""Finds the invalid calls that PyTorch's fake kernels take.

Those check fewer types, ranks, arguments and overlaps than the real ones, and a lowering or a
decomposition never reaches a real one. So each distinct call is rehearsed on small stand-ins. What
varies with symbolic sizes or with values is for the lowerings to check.
"""

import re
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _core, _options, _torch_private
from ferrite._frontend import decompositions
from ferrite._frontend.dynamo_graph import (
    example_of,
    is_mutable_operator,
    make_call,
    modules_of,
    name_of,
    spelling_of,
    storage_of,
)
from ferrite._repairs.registry import REHEARSAL, Declined, repair
from ferrite._repairs.stand_ins import MOST_ELEMENTS, Call
from ferrite._repairs.storages import COPY_IF_NEEDED
from ferrite._torch_private import has_hints, hint_of, is_plain_example

# Overlap shows only at the true sizes.
_MOST_OVERLAPPING_ELEMENTS = 1 << 22
_HALF = (torch.float16, torch.bfloat16)
_FUNCTION_MODULES = (
    "torch.functional",
    "torch.nn.functional",
    "torch.nn.init",
    "torch.masked._ops",
    "torch._tensor",
)

_WITH_EFFECTS = frozenset(
    {
        "backward",
        "cuda",
        "pin_memory",
        "record_stream",
        "register_hook",
        "share_memory_",
        "to",
        "type",
    }
)
# The backends that are enabled for a GPU may leave the CPU none.
_CHOOSING_BACKENDS = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
# No stand-in has lengths that sum to the data's.
_NOT_REHEARSED = _WITH_EFFECTS | _CHOOSING_BACKENDS | {"segment_reduce"}
_RESHAPING_IN_PLACE = re.compile(r"(as_strided|resize\w*|set|(un)?squeeze|swap\w+|t|transpose)_")
_TAKING_MASKS = frozenset({"setitem", "index_put"})
# Their lowerings check the sizes, which shrinking would spoil unnoticed by the fake kernels.
_ONLY_AT_TRUE_SIZES = frozenset({*COPY_IF_NEEDED, "slice_scatter", "select_scatter"})
# These are rewritten, or traced as other operators before Ferrite sees them.
_ALSO_REPLACED = re.compile(
    r"b?mm|addmm|baddbmm|convolution|native_batch_norm|_?upsample_.*|multi(label)?_margin_loss.*"
    r"|complex|polar"
)


@repair(REHEARSAL)
def invalid_calls(root: fx.GraphModule) -> None:
    modules = modules_of(root)
    casts = _torch_private.uses_autocast(modules)
    seen: set[tuple[Any, str]] = set()
    nodes = [x for module in modules for x in module.graph.nodes]
    # Such an example shows only its last shape.
    reshaped = {id(example_of(x)) for x in nodes if _RESHAPING_IN_PLACE.fullmatch(spelling_of(x))}
    with _torch_private.running_eagerly():
        for node in filter(_is_rehearsable, nodes):
            if any(id(example_of(x)) in reshaped for x in node.all_input_nodes):
                continue
            call = Call.of(*fx.node.map_arg((node.args, node.kwargs), example_of))
            if (key := (node.target, repr(call))) in seen:
                continue
            seen.add(key)
            if error := _error_in_eager(node, call.with_types(_widened) if casts else call):
                cause = str(error).strip().partition("\n")[0]
                raise Declined(f"{name_of(node)} fails on stand-ins for its operands: {cause}")


def _is_rehearsable(node: fx.Node) -> bool:
    spelling = spelling_of(node)
    if not spelling or spelling in _NOT_REHEARSED or not _only_computes(node):
        return False
    operands = [example_of(x) for x in node.all_input_nodes]
    has_tensors = any(isinstance(x, Tensor | list | tuple) for x in (*operands, example_of(node)))
    return has_tensors and all(map(_has_stand_in, operands))


def _only_computes(node: fx.Node) -> bool:
    if node.op == "call_method" or _torch_private.operator_name(node.target):
        return True
    if isinstance(node.target, BuiltinFunctionType):
        return _torch_private.is_operator_binding(node.target)
    return node.target.__module__ in _FUNCTION_MODULES


def _has_stand_in(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return all(map(_has_stand_in, example))
    if not isinstance(example, Tensor):
        return has_hints(example)
    is_ordinary = example.dtype.itemsize > 1 or not example.is_floating_point()
    return is_plain_example(example) and is_ordinary and has_hints(example)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALF else dtype


def _error_in_eager(node: fx.Node, call: Call) -> Exception | None:
    if name_of(node) in _TAKING_MASKS and any(
        x.dtype in (torch.bool, torch.uint8) for x in call.tensors[1:-1]
    ):
        return None  # a mask's values decide how many it takes
    results = [x for x in _torch_private.leaves(example_of(node)) if isinstance(x, Tensor)]
    largest = max([x.end for x in call.tensors] + [x.elements for x in call.tensors], default=0)
    largest = max([largest] + [hint_of(x.numel()) for x in results if is_plain_example(x)])
    shares_storage = len({x.storage for x in call.tensors}) < len(call.tensors)
    may_overlap = shares_storage and _writes(node)
    is_exact = largest <= (_MOST_OVERLAPPING_ELEMENTS if may_overlap else MOST_ELEMENTS)
    if not is_exact:
        if not call.tensors or _needs_true_sizes(node) or not all(map(is_plain_example, results)):
            return None
        call = call.shrunk(hint_of(size) for x in results for size in x.shape)
    error = _error_of(node, call)
    if isinstance(error, NotImplementedError) and any(not x.is_cpu for x in results):
        error = _error_of(node, call.with_types(_widened))  # the CPU has fewer half kernels
    if error is None or is_exact:
        return error
    # If the fake kernel now raises too, it is the shrinking that broke the call.
    with _torch_private.tracing_apart():
        return None if _error_of(node, call) else error


def _writes(node: fx.Node) -> bool:
    is_augmented = spelling_of(node).strip("_") != name_of(node)
    is_assignment = is_augmented or name_of(node) == "setitem"
    return is_assignment or is_mutable_operator(node) or "out" in node.kwargs


def _needs_true_sizes(node: fx.Node) -> bool:
    if name_of(node) == "setitem":  # shrinking would not keep a slice's length
        indices = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return any(isinstance(x, slice) and x != slice(None) for x in indices)
    if _writes(node) or not node.args:
        return False
    is_view = storage_of(node.args[0]) in _torch_private.storages_in(example_of(node))
    return is_view or spelling_of(node) in _ONLY_AT_TRUE_SIZES


def _error_of(node: fx.Node, call: Call) -> Exception | None:
    """Only one that values do not explain: an index had better be 0, and a divisor 1."""
    error = None
    for value in (0, 1):
        try:
            args, kwargs = call.arguments(value)
            with _ReplacedKernelsOnly():  # type: ignore[no-untyped-call]
                make_call(node, args, kwargs)
            make_call(node, *call.arguments(value))  # under a mode, some take a laxer path
        except _KernelRunsAnyway:
            return None
        except Exception as raised:
            error = raised
        else:
            return None
    return error


class _KernelRunsAnyway(BaseException):
    """Ends a rehearsal. It is no `Exception`, so that the rehearsed function cannot catch it."""


class _ReplacedKernelsOnly(_torch_private.DispatchMode):
    """A kernel that the compiled graph calls checks for itself, and may crash on stand-ins."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or not _is_replaced(op):
            raise _KernelRunsAnyway
        return op(*args, **(kwargs or {}))


@cache
def _is_replaced(op: Any) -> bool:
    name = _options.short_name(str(op))
    if name.startswith("as_strided"):  # it may reach beyond a stand-in's storage
        return False
    if not _torch_private.has_cpu_kernel(op):  # as `mm` with `out_dtype` has none
        return False
    # A write is traced as a new result, which cannot overlap an operand.
    is_elementwise_or_in_place = torch.Tag.pointwise in op.tags or name.endswith("_")
    if op.is_view or is_elementwise_or_in_place or _ALSO_REPLACED.fullmatch(name):
        return True
    return name in _replaced_names()


@cache
def _replaced_names() -> frozenset[str]:
    operators = (*_core.lowered_operators(), *map(str, decompositions.table()))
    return frozenset(map(_options.short_name, operators))
