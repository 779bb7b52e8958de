"""The places where Ferrite steps into AOTAutograd. Each lasts for a block, on its own thread."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch import compile_utils, partitioners
from torch._functorch._aot_autograd import graph_capture, graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.utils import simple_wraps
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ferrite._torch_private.engine import TracedFunction

Block = AbstractContextManager[Any]
autograd_settings: Callable[..., Block] = torch._functorch.config.patch


@contextmanager
def on_this_thread(owner: Any, name: str, own: Callable[..., Any]) -> Iterator[None]:
    """`own` is called in place of the function, with that function before its arguments."""
    usual, thread = getattr(owner, name), threading.current_thread()

    @wraps(usual)
    def either(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return own(usual, *args, **kwargs)
        return usual(*args, **kwargs)

    with mock.patch.object(owner, name, either):
        yield


def _part_count(tangent: Any) -> int:
    return sum(map(_part_count, tangent.attrs.values())) if hasattr(tangent, "attrs") else 1


@dataclass(frozen=True)
class TracedForward:
    """Results are by their position among the forward's."""

    inputs: Sequence[Any]
    outputs: dict[int, Tensor]  # those that take a tangent
    part_counts: list[int]  # by tangent: a subclass has several tensors
    # Those that AOTAutograd makes again from their base: a result, or else an unwritten input.
    views: dict[int, tuple[Tensor, int | None]]


def _views_among(results: Sequence[Any], metadata: Any) -> dict[int, tuple[Tensor, int | None]]:
    views: dict[int, tuple[Tensor, int | None]] = {}
    written = list(metadata.mutated_inp_runtime_indices)
    first = len(written)
    for position, info in enumerate(metadata.output_info, first):
        kind, view = info.output_type.name, results[position]
        if not (kind.startswith("alias_of") and view.requires_grad):
            continue
        if kind != "alias_of_input":
            skipped = 0 if kind.endswith("user_output") else metadata.num_outputs
            views[position] = view, first + skipped + info.base_idx
        elif info.base_idx not in written:
            views[position] = view, None
        elif not metadata.input_info[info.base_idx].mutates_metadata:
            views[position] = view, written.index(info.base_idx)
    return views


def around_the_traced_forward(
    block: Callable[[], Block], note: Callable[[TracedForward], Any]
) -> Block:
    """A forward that has a backward is traced inside `block`, and `note` is called between the two.

    What `note` returns is kept with the trace, in the cache too, for `around_the_function`.
    """

    def prepared(usual: Any, function: Any, descriptions: Any, metadata: Any, *more: Any) -> Any:
        forward = usual(function, descriptions, metadata, *more)

        @simple_wraps(forward)
        def noted(*inputs: Any) -> Any:
            with block():
                returned = forward(*inputs)
            (results, takes_tangent), _ = returned
            outputs = {i: x for i, x in enumerate(results) if takes_tangent[i]}
            counts = list(map(_part_count, metadata.subclass_tangent_meta))
            traced = TracedForward(inputs, outputs, counts, _views_among(results, metadata))
            metadata.ferrite_note = note(traced)
            return returned

        return noted

    return on_this_thread(graph_capture, "fn_prepped_for_autograd", prepared)


def around_the_function(wrap: Callable[[TracedFunction, Any], Callable[..., Any]]) -> Block:
    """`wrap` gets AOTAutograd's Function and the note, and gives what to call for its `apply`."""

    def finished(usual: Any, wrapper: Any, apply: Any, *args: Any, runtime_metadata: Any) -> Any:
        if wrapper.trace_joint:
            traced = TracedFunction(
                apply.__self__, runtime_metadata, wrapper.indices_of_inps_to_detach
            )
            wrapper = replace(wrapper, indices_of_inps_to_detach=[])
            apply = wrap(traced, runtime_metadata.ferrite_note)
            runtime_metadata = traced.metadata
        return usual(wrapper, apply, *args, runtime_metadata=runtime_metadata)

    return on_this_thread(runtime_wrappers.RuntimeWrapper, "post_compile", finished)


def around_each_node(own: Callable[[fx.Node, Callable[[], Any]], Any]) -> Block:
    """`own` gets each node of Dynamo's graph, or of a body in it, and what traces that node."""

    def run_node(usual: Any, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        return own(node, lambda: usual(interpreter, node))

    return on_this_thread(fx.Interpreter, "run_node", run_node)


def around_each_operator(own: Callable[[Any, Any, Any, Callable[[], Any]], Any]) -> Block:
    """`own` gets each call as autograd passes it on, with its arguments, and what traces it."""

    def dispatch(
        usual: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return own(op, args, kwargs or {}, lambda: usual(mode, op, types, args, kwargs))

    return on_this_thread(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def before_dead_code_goes(edit: Callable[[fx.Graph], None]) -> Block:
    def traced(usual: Any, *args: Any, **kwargs: Any) -> Any:
        module = usual(*args, **kwargs)
        edit(module.graph)
        return module

    return on_this_thread(graph_capture, "_create_graph", traced)


def around_tensorify(block: Callable[[fx.Graph], Block]) -> Block:
    """The tensorify pass turns arithmetic on symbolic floats into operators on tensors."""

    def tensorify(usual: Any, module: fx.GraphModule, *args: Any) -> None:
        with block(module.graph):
            usual(module, *args)
        module.recompile()

    return on_this_thread(graph_compile, "tensorify_python_scalars", tensorify)


def always_saving(nodes_of: Callable[[fx.Graph], list[fx.Node]]) -> Block:
    """If the backward needs one of these, the partitioner saves it."""

    def chosen(usual: Any, joint: fx.Graph, *args: Any, **kwargs: Any) -> list[fx.Node]:
        return list(dict.fromkeys([*usual(joint, *args, **kwargs), *nodes_of(joint)]))

    return on_this_thread(partitioners, "choose_saved_values_set", chosen)


def also_fusing(operators: Collection[Any]) -> Block:
    """Tells the partitioner that these fuse like elementwise work, and are as cheap to repeat."""

    def listed(usual: Any) -> Any:
        types = usual()
        types.fusible_ops.update(operators)
        types.recomputable_ops.update(operators)
        return types

    return on_this_thread(partitioners, "get_default_op_list", listed)


def never_merging(is_distinct: Callable[[fx.Node], bool]) -> Block:
    """Keeps such nodes from the partitioner's elimination of common subexpressions."""
    random: Collection[Any] = compile_utils.rand_ops

    def target_of(usual: Any, node: fx.Node) -> Any:
        return next(iter(random)) if is_distinct(node) else usual(node)

    return on_this_thread(compile_utils, "get_aten_target", target_of)
