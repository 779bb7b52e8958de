"""Runs a part of the core's graph in PyTorch, one operator at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrite import _core
from ferrite._debug.reading import Reading, results_of
from ferrite._frontend.values import NO_VALUE
from ferrite._runtime import framework

_GROUPED_MM = "aten._grouped_mm.default"
_WITHOUT_FLOAT64 = (_GROUPED_MM, "aten._scaled_mm.default")
_DROPOUT = "aten.native_dropout.default"
# How many units in the last place a sum's order, or a fast `exp`, may be worth.
_ULPS = 16


def _rearranged(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    copy = tensor.new_empty_strided(sizes, strides)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


class UnpredictableError(Exception):
    """The value depends on random numbers that the kernel drew and did not store."""


def rebuilt(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of the whole storage, so that views of it find the same elements."""
    flat = tensor.new_empty(0).set_(tensor.untyped_storage())
    copy = flat.to(dtype or tensor.dtype, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_uninitialized(node: _core.Node) -> bool:
    """Whether some of its result may hold anything."""
    return node.op.startswith(("aten.empty", "aten.new_empty", _GROUPED_MM))


def _uninitialized_part(node: _core.Node, arguments: list[Any], result: Tensor) -> Tensor:
    """Of a grouped matmul, that is the rows or columns past its last group."""
    if node.op != _GROUPED_MM:
        return result
    a, _, ends = arguments[:3]
    if result.dim() == 3:
        return result[:0]
    return result[ends[-1] :] if a.dim() == 2 else result[:, ends[-1] :]


def _is_real(thing: Any) -> bool:
    return isinstance(thing, Tensor) and thing.is_floating_point()


class Eager:
    """Runs nodes through PyTorch, in the types that the graph has."""

    filler = 0  # what `empty` holds

    def __init__(self, reading: Reading, symbols: Sequence[int], given: Mapping[int, Any]) -> None:
        self._reading = reading
        self._symbols = symbols
        self._given = given
        self._values: dict[int, Tensor] = {}

    def compute(self, value: int, origins: Sequence[int]) -> Tensor:
        """`origins` end with the value's own node."""
        for node in map(self._reading.nodes.__getitem__, origins):
            is_view = node.kind == _core.NodeKind.VIEW
            results = self._views(node) if is_view else self._call(node)
            for number, result in zip(node.results, results, strict=True):
                if number != NO_VALUE and (number == value or number not in self._given):
                    self._values[number] = result if is_view else self._as_traced(number, result)
        return self._values[value]

    def _views(self, node: _core.Node) -> list[Tensor]:
        """A view is its layout: one that a rewrite made has no operator that says as much."""
        base = self._value(node.operands[0])
        layouts = (self._reading.layout(value, self._symbols) for value in node.results)
        return [
            base.as_strided(x.sizes, x.strides, base.storage_offset() + x.offset) for x in layouts
        ]

    def _call(self, node: _core.Node) -> list[Any]:
        arguments = node.arguments(lambda kind, content: self._leaf(node, kind, content))
        if node.op == _DROPOUT and node.results[1] in self._given:
            rate, mask = arguments[1], self._given[node.results[1]]
            return [arguments[0] * mask * (0 if rate == 1 else 1 / (1 - rate)), mask]
        if node.random:
            raise UnpredictableError(node.op)
        results = self._reading.call(node, self._adapted(node, arguments))
        if is_uninitialized(node):
            _uninitialized_part(node, arguments, results[0]).fill_(self.filler)
        return results

    def _value(self, value: int) -> Tensor:
        if value not in self._values:
            self._values[value] = self._received(self._given[value])
        return self._values[value]

    def _leaf(self, node: _core.Node, kind: str, content: Any) -> Any:
        if kind != "value":
            return self._reading.constant(kind, content, self._symbols)
        operand = self._operand(node, content, self._value(content))
        return rebuilt(operand) if content in node.mutated else operand

    def _as_traced(self, value: int, result: Any) -> Any:
        """The views that follow rest on the traced strides."""
        layout = self._reading.layout(value, self._symbols)
        if list(result.stride()) != layout.strides and list(result.shape) == layout.sizes:
            return _rearranged(result, layout.sizes, layout.strides)
        return result

    def _received(self, thing: Any) -> Any:
        return thing

    def _operand(self, node: _core.Node, value: int, thing: Any) -> Any:
        return thing

    def _adapted(self, node: _core.Node, arguments: list[Any]) -> list[Any]:
        return arguments


class Exact(Eager):
    """In float64. With a seed, each operand is off by about as much as rounding may put it off.

    Opposite seeds err in opposite directions, so one of the two tips any near tie.
    """

    def __init__(
        self, reading: Reading, symbols: Sequence[int], given: Mapping[int, Any], seed: int = 0
    ) -> None:
        super().__init__(reading, symbols, given)
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def _received(self, thing: Any) -> Any:
        is_narrow = _is_real(thing) and thing.dtype != torch.float64
        return rebuilt(thing, torch.float64) if is_narrow else thing

    def _as_traced(self, value: int, result: Any) -> Any:
        return super()._as_traced(value, self._received(result))

    def _adapted(self, node: _core.Node, arguments: list[Any]) -> list[Any]:
        def widened(name: str, argument: Any) -> Any:
            if isinstance(argument, torch.dtype) and argument.is_floating_point:
                return torch.float64
            return False if name == "half_to_float" else argument

        if node.op in _WITHOUT_FLOAT64:
            return arguments
        return [widened(*pair) for pair in zip(node.names, arguments, strict=True)]

    def _operand(self, node: _core.Node, value: int, thing: Any) -> Any:
        if node.op in _WITHOUT_FLOAT64:
            return rebuilt(thing, self._dtype(value))
        if not self._seed or not _is_real(thing):
            return thing
        is_given = self._reading.graph.root_of(value) in self._given
        # A comparison of stored numbers leaves no room for doubt.
        if is_given and not self._dtype(results_of(node)[0]).is_floating_point:
            return thing
        dtype = self._dtype(value)
        reach = _ULPS * min(torch.finfo(x).eps for x in (dtype, torch.float32))
        if not is_given:
            reach = max(reach, torch.finfo(dtype).eps)
        if thing.device not in self._generators:
            generator = torch.Generator(thing.device).manual_seed(abs(self._seed))
            self._generators[thing.device] = generator
        noise = thing.new_empty(thing.shape).uniform_(
            -1, 1, generator=self._generators[thing.device]
        )
        return thing * (1 + noise * (reach if self._seed > 0 else -reach))

    def _dtype(self, value: int) -> torch.dtype:
        return framework.DTYPES[self._reading.type_of(value).dtype]
