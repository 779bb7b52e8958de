"""Folds what a program does to its scores into the query and the bias that fused kernels take.

The tensors here are proxies, so each operation becomes a node of the user's graph.
"""

import math
from typing import Any, NamedTuple

import torch

from ferrite import _core
from ferrite._core import Adjust, StepSource
from ferrite._runtime import framework

# A row whose largest bias is this far from zero is one that a mask lowers throughout.
_FAR = 8192
# Under half a unit in the last place, as a share of a number times its type's epsilon.
_ABSORBED = 0.2
# The same share for a sum of several addends, each of which is rounded.
_ABSORBED_BY_ANY = 2.0**-60


class Step(NamedTuple):
    """An adjustment of the scores, with its operand as a proxy."""

    kind: Adjust
    source: StepSource
    dtype: torch.dtype
    number: Any
    tensor: Any = None
    is_exact: bool = True  # whether `dtype` holds the tensor's values

    def codes(self) -> tuple[int, int, int]:
        return self.kind.value, self.source.value, framework.DTYPES.index(self.dtype)


class Bias(NamedTuple):
    values: Any = None
    saturated: Any = None  # the rows whose weights should not depend on their scores
    limit: Any = None  # for each row, what the guard checks; see src/runtime/attention/job.h


class Scores:
    """Stands for scale * (query @ key.mT) + bias, or the bias alone where `filled`."""

    def __init__(self, query: Any, dtype: torch.dtype) -> None:
        self.query = query
        self.filled: Any = None
        self.has_addend = False
        self._bias: Any = None
        self._dtype = dtype
        self._wide = torch.promote_types(dtype, torch.float32)
        self._has_finite_fill = False
        self._absorbed = math.inf

    def scale(self, factor: Any, divides: bool, dtype: torch.dtype, *, is_tensor: bool) -> None:
        """A number is left to the kernel, and a tensor goes into the query."""
        if is_tensor:
            factor = factor.to(self._wide)
            self.query = self.query * (factor.reciprocal() if divides else factor)
        if self._bias is not None:
            self._set(self._bias / factor if divides else self._bias * factor, dtype)

    def add(self, addend: Any, weight: float, dtype: torch.dtype, *, is_exact: bool) -> None:
        """`is_exact` says that the sum's type holds the addend."""
        is_plain = is_exact and abs(weight) == 1 and not self.has_addend
        self._absorbed = _ABSORBED * torch.finfo(dtype).eps if is_plain else _ABSORBED_BY_ANY
        self.has_addend = True
        term = addend.to(self._wide) if weight == 1 else addend.to(self._wide) * weight
        self._set(term if self._bias is None else self._bias + term, dtype)

    def fill(self, where: Any, value: float, dtype: torch.dtype) -> None:
        self._has_finite_fill |= math.isfinite(value)
        earlier = where.new_zeros((), dtype=self._wide) if self._bias is None else self._bias
        self._set(torch.where(where, value, earlier), dtype)
        self.filled = where if self.filled is None else self.filled | where

    def _set(self, bias: Any, dtype: torch.dtype) -> None:
        """Rounded as eager's scores are, so that a mask's minimum absorbs the rest of the bias."""
        self._bias = bias if dtype == self._wide else bias.to(dtype).to(self._wide)

    def bias(self, zeroes_empty_rows: bool, has_wide_scores: bool) -> Bias:
        """Each row is shifted so that its largest bias is zero.

        Otherwise a kernel's logsumexp would absorb a mask's minimum, and a half type would lose the
        entries that matter. Beside wide scores the bias is exact as it is, and shifting would round
        it, so only the saturated rows are shifted.
        """
        if self._bias is None:
            return Bias()
        bias, filled = self._bias, self.filled
        top = bias.detach().amax(-1, keepdim=True)
        size = top.abs()
        is_finite = size < math.inf
        unusable: Any = math.nan
        if zeroes_empty_rows:
            unusable = torch.where(top == -math.inf, size, math.nan)
        limit = top.new_full((), -math.inf)
        if not self.has_addend and not self._has_finite_fill:
            return Bias(bias.to(self._dtype), None, torch.where(is_finite, limit, unusable))

        saturated = is_finite & (size >= _FAR)
        bias = bias - torch.where(saturated if has_wide_scores else is_finite, top, 0)
        if filled is not None:
            limit = torch.where(filled, bias.detach(), limit).amax(-1, True) + _core.NO_WEIGHT
            bias = torch.where(filled & ~saturated, -math.inf, bias)
        limit = torch.where(saturated, size * self._absorbed, limit)
        return Bias(bias.to(self._dtype), saturated, torch.where(is_finite, limit, unusable))
