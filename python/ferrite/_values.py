"""Describes traced values to the core: tensors' layouts, and the symbols that values bind."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ferrite import _core, _runtime
from ferrite._sizes import Sizes
from ferrite._torch_private import expression_of

NO_VALUE = -1
# Operators on tensors of more dimensions run through PyTorch.
MAX_RANK = 16

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_runtime.DTYPES)}


@dataclass(frozen=True, eq=False)
class Value:
    number: int
    example: Any
    input_base: "Value | None" = None  # the input that it is a view of


def has_strides(example: Any) -> bool:
    return (
        isinstance(example, torch.Tensor)
        and example.layout == torch.strided
        and not example.is_nested
    )


def has_kernels(example: Any) -> bool:
    """Whether its memory is plain elements of a type that the core knows."""
    return (
        has_strides(example)
        and example.dtype in _DTYPE_CODES
        and example.device.type in _runtime.DEVICE_TYPES
        and example.dim() <= MAX_RANK
        and not example.is_neg()
    )


def core_device(device: torch.device) -> _core.Device:
    return _core.Device(device.type, -1 if device.type == "cpu" else device.index or 0)


def _numbers_in(example: Any) -> Iterator[tuple[Any, _core.Source, int]]:
    if isinstance(example, torch.SymInt):
        yield example, _core.Source.INTEGER, 0
    elif has_strides(example):
        for dimension, size in enumerate(example.shape):
            yield size, _core.Source.SIZE, dimension
        for dimension, stride in enumerate(example.stride()):
            yield stride, _core.Source.STRIDE, dimension


class Values:
    def __init__(self, graph: _core.Graph) -> None:
        self.sizes = Sizes()
        self.devices: set[torch.device] = set()
        self._graph = graph

    def bindings_of(self, examples: list[Any]) -> list[list[_core.Binding]]:
        """Binds what is unknown in objects that arrive together: bare symbols, then the rest."""
        bindings: list[list[_core.Binding]] = [[] for _ in examples]
        unknown = [
            (own, *found)
            for own, example in zip(bindings, examples, strict=True)
            for found in _numbers_in(example)
            if not self.sizes.is_known(found[0])
        ]
        unknown.sort(key=lambda entry: not expression_of(entry[1]).is_Symbol)
        for own, number, source, dimension in unknown:
            if not self.sizes.is_known(number):
                own.append(self.sizes.bind(number, source, dimension))
        for own, example in zip(bindings, examples, strict=True):
            if isinstance(example, torch.SymFloat) and self.sizes.float_bits(example) is None:
                own.append(self.sizes.bind(example, _core.Source.FLOAT_BITS))
        return bindings

    def add(
        self,
        example: Any,
        bindings: list[_core.Binding],
        aliased: Value | None = None,
        offset: _core.Expr | int = 0,
    ) -> int:
        layout = None
        if has_kernels(example):
            self.devices.add(example.device)
            layout = _core.TensorType(
                _DTYPE_CODES[example.dtype],
                core_device(example.device),
                [self.sizes.convert(size) for size in example.shape],
                [self.sizes.convert(stride) for stride in example.stride()],
                offset,
            )
        return self._graph.add_value(layout, aliased.number if aliased else NO_VALUE, bindings)

    def distance(self, view: torch.Tensor, base: torch.Tensor) -> _core.Expr | int | None:
        """From the base's first element to the view's."""
        return self.sizes.convert(
            expression_of(view.storage_offset()) - expression_of(base.storage_offset())
        )
