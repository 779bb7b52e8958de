"""One attention that the core found, seen in the user's program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ferrite import _core, _torch_private
from ferrite._attention.traced_region import Name
from ferrite._core import Adjust, Atom, View
from ferrite._frontend.dynamo_graph import example_of
from ferrite._runtime import framework

SCALES = (Adjust.MULTIPLY, Adjust.DIVIDE)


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

    def shape_of(self, operand: Any) -> list[Any]:
        """Of an operand, or of an adjustment's, as attention takes it."""
        operand = operand.operand if isinstance(operand, _core.Adjustment) else operand
        shape = list(self.example(operand).shape)
        for step in operand.steps:
            given = [evaluated(size, self.numbers.__getitem__) for size in step.arguments]
            shape = [shape[dim] for dim in given] if step.kind == View.PERMUTE else given
        return shape

    @property
    def device(self) -> torch.device:
        return self.example(self.found.result).device

    @property
    def dtype(self) -> torch.dtype:
        return framework.DTYPES[self.found.result.dtype]

    @property
    def sizes(self) -> list[Any]:
        """Batch, heads, queries, keys, the keys' width and the values' width."""
        return [evaluated(size, self.numbers.__getitem__) for size in self.found.sizes]

    @property
    def needs_gradient(self) -> bool:
        return self.example(self.found.result).requires_grad

    @property
    def tensor_steps(self) -> list[_core.Adjustment]:
        return [a for a in self.found.adjustments if isinstance(a.operand, _core.Operand)]

    @property
    def masks(self) -> list[_core.Adjustment]:
        """The masks and biases that were not dropped."""
        return [a for a in self.tensor_steps if a.kind not in SCALES]

    @property
    def mask_examples(self) -> list[torch.Tensor]:
        return [self.example(a.operand) for a in self.masks]  # type: ignore[arg-type]

    @property
    def causal_mask(self) -> _core.Adjustment | None:
        steps = self.found.adjustments
        return next((a for a in steps if isinstance(a.operand, _core.Future)), None)

    @property
    def empty_rows_see_every_key(self) -> bool:
        """For cuDNN, PyTorch turns a direct call's boolean mask into a finite bias."""
        if self.device.type != "cuda" or self.found.has_strided_mask:
            return False
        sizes = [_torch_private.hint_of(size) for size in self.sizes[2:]]
        return _torch_private.masks_through_cudnn(self.device, self.dtype, *sizes)

    @property
    def bias_needs_gradient(self) -> bool:
        """A scale that is applied after a bias becomes part of it."""
        has_bias = False
        for adjustment in self.tensor_steps if self.needs_gradient else ():
            has_bias |= adjustment.kind not in SCALES
            operand: Any = adjustment.operand
            if has_bias and self.example(operand).requires_grad:
                return True
        return False
