"""One attention that the core found, seen in the user's program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ferrite import _core, _runtime
from ferrite._attention.excerpt import Name
from ferrite._core import Adjust, Atom
from ferrite._dynamo_graph import example_of

# Scores seldom reach this, so they are lost in adding to a number whose last place is larger.
_USUAL_SCORES = 32


def absorbing_magnitude(dtype: torch.dtype) -> float:
    return _USUAL_SCORES / torch.finfo(dtype).eps


def evaluated(size: _core.Expr, symbol: Callable[[int], Any]) -> Any:
    functions: dict[Atom, Callable[..., Any]] = {
        Atom.SYMBOL: symbol,
        Atom.FLOOR_DIV: lambda a, b: a // b,
        Atom.MOD: lambda a, b: a % b,
        Atom.MIN: torch.sym_min,
        Atom.MAX: torch.sym_max,
    }
    return size.fold(lambda kind, *operands: functions[kind](*operands))


@dataclass(frozen=True)
class Site:
    found: _core.Attention
    names: dict[int, Name]
    numbers: dict[int, Any]

    def example(self, operand: _core.Operand) -> torch.Tensor:
        tensor: torch.Tensor = example_of(self.names[operand.value].node)
        return tensor

    @property
    def device(self) -> torch.device:
        return self.example(self.found.result).device

    @property
    def dtype(self) -> torch.dtype:
        return _runtime.DTYPES[self.found.result.dtype]

    @property
    def sizes(self) -> list[Any]:
        """Batch, heads, queries, keys, the keys' width and the values' width."""
        return [evaluated(size, self.numbers.__getitem__) for size in self.found.sizes]

    @property
    def needs_gradient(self) -> bool:
        return self.example(self.found.result).requires_grad

    @property
    def addends(self) -> list[_core.Adjustment]:
        return [a for a in self.found.adjustments if a.kind == Adjust.ADD]

    @property
    def fills(self) -> list[_core.Adjustment]:
        kinds = (Adjust.FILL_WHERE, Adjust.FILL_UNLESS)
        return [a for a in self.found.adjustments if a.kind in kinds]

    @property
    def bias_needs_gradient(self) -> bool:
        """A scale that is applied after a bias becomes part of it."""
        has_bias = False
        for adjustment in self.found.adjustments if self.needs_gradient else ():
            has_bias |= adjustment.kind not in (Adjust.MULTIPLY, Adjust.DIVIDE)
            operand = adjustment.operand
            if (
                has_bias
                and isinstance(operand, _core.Operand)
                and self.example(operand).requires_grad
            ):
                return True
        return False
