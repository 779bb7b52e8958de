"""Traces chosen nodes of Dynamo's graph to ATen, and keeps the way back to them."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ferrite import _torch_private
from ferrite._attention import regions
from ferrite._attention.recorder import Recorder, UntraceableError
from ferrite._frontend.dynamo_graph import example_of, make_call, name_of
from ferrite._frontend.values import has_strides

aten = torch.ops.aten

_FOREVER = 2**31 - 1
_SHAPE_QUERIES = {"size", "stride", "numel", "dim", "getattr", "is_contiguous", "storage_offset"}


@dataclass(eq=False)
class Name:
    """A tensor of the user's program, for as long as nothing changes it."""

    node: fx.Node
    traced: fx.Node
    tracks_gradients: bool
    start: int
    until: int = _FOREVER


class TracedRegion:
    """Whatever the other nodes read is an output of `graph`, and what they make is an input."""

    def __init__(self, program: fx.Graph, chosen: set[fx.Node]) -> None:
        self.graph = fx.Graph()
        self.names: list[Name] = []
        self._current: dict[fx.Node, Name] = {}
        self._by_storage: dict[int, list[Name]] = defaultdict(list)
        self._outputs: dict[fx.Node, None] = {}
        self._numbers: set[fx.Node] = set()
        self._grad_mode = torch.is_grad_enabled()
        self._position = 0
        with _torch_private.tracing_like(regions.tensors_of(next(iter(chosen)))[0]):
            self._walk(program, chosen)
        self.graph.output(list(self._outputs))

    def _walk(self, program: fx.Graph, chosen: set[fx.Node]) -> None:
        autocasts: dict[Any, Any] = {}
        with ExitStack() as open_autocasts:
            open_autocasts.callback(_close_all, autocasts)
            for self._position, node in enumerate(program.nodes):
                name = name_of(node)
                if name == "enter_autocast":
                    autocasts[node] = torch.autocast(*node.args).__enter__()
                elif name == "exit_autocast" and node.args[0] in autocasts:
                    autocasts.pop(node.args[0]).__exit__(None, None, None)
                elif name == "set_grad_enabled":
                    self._grad_mode = bool(node.args[0])
                elif node.op == "placeholder":
                    self._note_number(node)
                elif node in chosen and regions.values_of_max(node):
                    self._trace_maximum(node, node.next)
                elif any(x in chosen and regions.values_of_max(x) for x in node.all_input_nodes):
                    continue
                elif node not in chosen or not self._trace(node, node):
                    self._pass_over(node)

    def _note_number(self, node: fx.Node) -> None:
        if (
            isinstance(example_of(node), torch.SymInt | torch.SymFloat)
            and node not in self._numbers
        ):
            self._numbers.add(node)
            self._input(example_of(node))

    def _input(self, example: Any) -> fx.Node:
        node = self.graph.placeholder("input")
        node.meta["val"] = example
        return node

    def _name(self, node: fx.Node, traced: fx.Node) -> Name:
        name = self._current[node] = Name(node, traced, self._grad_mode, self._position)
        self.names.append(name)
        self._by_storage[_torch_private.storage_identity(example_of(node))].append(name)
        return name

    def _expose(self, tensor: torch.Tensor, node: fx.Node) -> None:
        """The node's elements are read by what is not traced."""
        name = self._current.get(node)
        if name is not None and name.until == _FOREVER:
            self._outputs[name.traced] = None
        else:
            for alias in self._by_storage[_torch_private.storage_identity(tensor)]:
                self._outputs[alias.traced] = None

    def _expire(self, tensor: torch.Tensor) -> None:
        for name in self._by_storage[_torch_private.storage_identity(tensor)]:
            name.until = min(name.until, self._position)

    def _read(self, node: fx.Node) -> fx.Node:
        name, example = self._current.get(node), example_of(node)
        # Gradients stop at a change of mode, so nothing may be followed across one.
        if name is None or name.until != _FOREVER or name.tracks_gradients != self._grad_mode:
            self._expose(example, node)
            stand_in = torch.empty_strided(
                example.shape, example.stride(), dtype=example.dtype, device=example.device
            )
            carries_gradient = example.is_floating_point() and example.requires_grad
            if name is None or name.until != _FOREVER or carries_gradient:
                traced = self._input(stand_in)
            else:
                traced = self.graph.call_function(aten.detach.default, (name.traced,))
                traced.meta["val"] = name.traced.meta["val"].detach()
            name = self._name(node, traced)
        return name.traced

    def _pass_over(self, node: fx.Node) -> None:
        if name_of(node) in _SHAPE_QUERIES and not regions.tensors_of(node):
            return
        for operand in node.all_input_nodes:
            for tensor in filter(has_strides, regions.tensors_of(operand)):
                if not _torch_private.is_plain_example(tensor):
                    continue
                self._expose(tensor, operand)
                if node.op != "output" and regions.may_write(node, tensor):
                    self._expire(tensor)

    def _trace_maximum(self, call: fx.Node, values: fx.Node) -> None:
        if not self._trace(call, values):
            self._pass_over(call)

    def _trace(self, node: fx.Node, named: fx.Node) -> bool:
        """`named` is the node, or the one that takes its first result."""
        operands = {}
        for operand in node.all_input_nodes:
            if _torch_private.is_plain_example(example_of(operand)):
                operands[operand] = self._read(operand)
            elif example_of(operand) is None or regions.tensors_of(operand):
                return False
            else:
                self._note_number(operand)
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs),
            lambda x: operands[x].meta["val"] if x in operands else example_of(x),
        )
        recorder = Recorder(self.graph, [(x.meta["val"], x) for x in operands.values()])
        try:
            result = _replay(node, args, kwargs, recorder)
            result = result if named is node else result[0]
            if recorder.node_of(result) in operands.values():
                with recorder:
                    result = aten.alias.default(result)
        except UntraceableError:
            return False
        if result.dtype != example_of(named).dtype:
            return False
        self._note_result(named, recorder.node_of(result))
        return True

    def _note_result(self, node: fx.Node, traced: fx.Node) -> None:
        target: Any = next(iter(node.args), None)
        if target not in self._current or not regions.may_write(node, example_of(target)):
            self._name(node, traced)
            return
        before = self._current[target]
        self._expire(example_of(target))
        after = self._name(node, traced)
        self._current.update({x: after for x, name in self._current.items() if name is before})


def _close_all(autocasts: dict[Any, Any]) -> None:
    for autocast in reversed(autocasts.values()):
        autocast.__exit__(None, None, None)


def _replay(node: fx.Node, args: Any, kwargs: Any, recorder: Recorder) -> Any:
    if name_of(node) != regions.DIRECT_CALL:
        with recorder:
            return make_call(node, args, kwargs)
    # Kept whole, with the casts that autocast would make.
    example = example_of(node)

    def cast(x: Any) -> Any:
        return x.to(example.dtype) if torch.is_tensor(x) and x.is_floating_point() else x

    if torch.is_autocast_enabled(example.device.type):
        with recorder:
            args, kwargs = fx.node.map_aggregate((args, kwargs), cast)
    result = torch.empty_like(example)
    recorder.add(aten.scaled_dot_product_attention.default, args, kwargs, result)
    return result
