"""The core's graph as Python objects. A warm start has no FX graph, so nothing here needs one."""

import struct
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrite import _core, _runtime
from ferrite._values import NO_VALUE


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: str
    sizes: list[int]
    strides: list[int]


class Reading:
    """`objects` are what the graph's handles stand for."""

    def __init__(self, graph: _core.Graph, objects: Sequence[Any]) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.objects = objects
        self.producers = {
            value: origin for origin, node in enumerate(self.nodes) for value in results_of(node)
        }

    def cone(self, values: Iterable[int], given: Container[int]) -> list[int]:
        """The nodes that compute `values` from the inputs and the `given` values, in order."""
        origins: set[int] = set()
        wanted = list(values)
        while wanted:
            if (origin := self.producers.get(wanted.pop())) is not None and origin not in origins:
                origins.add(origin)
                wanted += [value for value in self.nodes[origin].operands if value not in given]
        return sorted(origins)

    def inputs_of(self, origins: Collection[int]) -> list[int]:
        made = {value for origin in origins for value in results_of(self.nodes[origin])}
        return sorted({value for origin in origins for value in self.nodes[origin].operands} - made)

    def layout(self, value: int, symbols: Sequence[int]) -> Layout | None:
        """None for what is no plain tensor."""
        if (traced := self.graph.type_of(value)) is None:
            return None
        sizes, strides = (
            [x.evaluate(symbols) for x in xs] for xs in (traced.sizes, traced.strides)
        )
        return Layout(_runtime.DTYPES[traced.dtype], str(traced.device), sizes, strides)

    def callee(self, node: _core.Node) -> Callable[..., Any]:
        found: Any = torch.ops
        if node.callee >= 0:
            found = self.objects[node.callee]
        else:
            for part in node.op.split("."):
                found = getattr(found, part)
        return found  # type: ignore[no-any-return]


def results_of(node: _core.Node) -> list[int]:
    return [value for value in node.results if value != NO_VALUE]


def by_position_and_name(
    node: _core.Node, arguments: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    cut = len(arguments) - node.keywords
    return arguments[:cut], dict(zip(node.names[cut:], arguments[cut:], strict=True))


def float_of(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])
