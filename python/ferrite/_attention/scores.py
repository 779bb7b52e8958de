"""Folds what a program does to its scores into one scale and one bias.

The tensors here are proxies, so each operation becomes a node of the user's graph.
"""

import math
from typing import Any

import torch

from ferrite._attention.site import absorbing_magnitude


class Scores:
    """Stands for scale * (query @ key.mT) + bias, or the bias alone where `filled`."""

    def __init__(self, query: Any, dtype: torch.dtype) -> None:
        self.query = query
        self.scale: Any = 1.0
        self.bias: Any = None
        self.filled: Any = None
        self._dtype = dtype
        self._wide = torch.promote_types(dtype, torch.float32)
        self._has_finite_fill = False
        self._absorbing = math.inf

    @property
    def has_addend(self) -> bool:
        return self._absorbing < math.inf

    def multiply_by_number(self, number: Any) -> None:
        self.scale = self.scale * number
        if self.bias is not None:
            self.bias = self.bias * number

    def multiply_by_tensor(self, factor: Any, divides: bool) -> None:
        factor = factor.to(self._wide)
        query = self.query.to(self._wide)
        self.query = (query / factor if divides else query * factor).to(self._dtype)
        if self.bias is not None:
            self.bias = self.bias / factor if divides else self.bias * factor

    def add(self, addend: Any, weight: float, dtype: torch.dtype) -> None:
        self._wide = torch.promote_types(self._wide, dtype)
        self._absorbing = min(self._absorbing, absorbing_magnitude(dtype))
        term = addend.to(self._wide) if weight == 1 else addend.to(self._wide) * weight
        # Rounded as eager's sum is, so that a mask's minimum absorbs the rest of the bias.
        self.bias = (term if self.bias is None else self.bias + term).to(dtype).to(self._wide)

    def fill(self, where: Any, value: float, dtype: torch.dtype) -> None:
        self._wide = torch.promote_types(self._wide, dtype)
        self._has_finite_fill |= math.isfinite(value)
        earlier = where.new_zeros((), dtype=self._wide) if self.bias is None else self.bias
        self.bias = torch.where(where, value, earlier.to(self._wide)).to(dtype).to(self._wide)
        self.filled = where if self.filled is None else self.filled | where

    def finish(self) -> tuple[Any, Any]:
        """The bias, and the rows on which the scores have no effect; either may be None.

        Each row is shifted so that its largest bias is zero. Otherwise a kernel's saved
        logsumexp would absorb a mask's minimum, and a narrow type would lose the small entries.
        """
        if self.bias is None:
            return None, None
        if not self.has_addend and not self._has_finite_fill:
            return self.bias.to(self._dtype), None
        top = self.bias.detach().amax(-1, keepdim=True)
        top = torch.where(top > -math.inf, top, 0)
        saturated = top <= -self._absorbing if self.has_addend else self.filled.all(-1, True)
        return (self.bias - top).to(self._dtype), saturated
