"""Attention and its gradients in plain operators, written so that the core makes kernels of them.

Tensors are [batch, heads, rows, columns]. The gradients need no saved scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Results(NamedTuple):
    result: Tensor  # zeros in a row that sees no key
    logsumexp: Tensor
    greatest_score: Tensor


@dataclass(frozen=True)
class Tiled:
    dtype: torch.dtype  # of the factors and the result
    # Gives the scores from the products, and from those of its tensors that need gradients.
    scores_of: Callable[..., Tensor]
    is_visible: Tensor
    dropout: Tensor | None = None  # a factor for each weight

    @property
    def _wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def forward(self, operands: Sequence[Tensor], weighing: torch.dtype) -> Results:
        """The weights are rounded to `weighing` before they meet the values."""
        query, key, value, *learned = operands
        scores = self.scores_of(self._products(query, key, self._wide), *learned)
        scores = torch.where(self.is_visible, scores, -math.inf)
        weights = self._dropped(scores.softmax(-1)).to(weighing)
        result = weights @ self._for_each_head(value, query, weighing)
        greatest = scores.amax(-1)
        result = torch.where((greatest == -math.inf)[..., None], 0, result).to(self.dtype)
        return Results(result, scores.logsumexp(-1), greatest)

    def gradients(
        self,
        operands: Sequence[Tensor],
        result: Tensor,
        logsumexp: Tensor,
        of_result: Tensor,
        of_logsumexp: Tensor | float = 0,
    ) -> list[Tensor]:
        """Of the query, the key, the value and what is learned."""
        query, key, value, *learned = operands
        along = (of_result.to(self._wide) * result).sum(-1) - of_logsumexp
        origin = torch.where(logsumexp == -math.inf, 0, logsumexp)

        def through_scores(held_in: torch.dtype) -> tuple[Tensor, ...]:
            """The weights, and the gradients of the products and of what is learned."""
            products = self._products(query, key, held_in)
            scores, through_function = torch.func.vjp(self.scores_of, products, *learned)[:2]
            weights = (scores - origin[..., None]).exp()
            of_weights = self._dropped(self._products(of_result, value, held_in))
            of_scores = weights * (of_weights - along[..., None])
            if learned:
                of_scores = torch.where(self.is_visible, of_scores, 0)
            return self._dropped(weights), *through_function(of_scores)

        weights, of_products = (
            torch.where(self.is_visible, x, 0).to(self.dtype)
            for x in through_scores(self._wide)[:2]
        )

        def gradient_of(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
            each = left @ self._for_each_head(right, query, self.dtype)
            shared: Tensor = each.unflatten(1, (x.size(1), -1)).sum_to_size(x[:, :, None].shape)
            return shared.squeeze(2).to(x.dtype)

        return [
            gradient_of(query, of_products, key),
            gradient_of(key, of_products.mT, query),
            gradient_of(value, weights.mT, of_result),
            # No kernel gives these, so they take products of their own, which are stored a moment.
            *(through_scores(self.dtype)[2:] if learned else ()),
        ]

    def _dropped(self, x: Tensor) -> Tensor:
        return x if self.dropout is None else x * self.dropout

    def _for_each_head(self, x: Tensor, query: Tensor, held_in: torch.dtype) -> Tensor:
        batch, heads = query.shape[:2]
        x = x.to(self.dtype).to(held_in)[:, :, None].expand(batch, -1, heads // x.size(1), -1, -1)
        return x.flatten(1, 2)

    def _products(self, query: Tensor, key: Tensor, held_in: torch.dtype) -> Tensor:
        query, key = (self._for_each_head(x, query, held_in) for x in (query, key))
        return (query @ key.mT).to(self._wide)


def laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    """With its dimensions in this order in memory, the outermost first."""
    return x.permute(*order).contiguous().permute([order.index(d) for d in range(x.dim())])
