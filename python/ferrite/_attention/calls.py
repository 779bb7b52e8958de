"""Generated kernels outside a compiled graph, for `fusion_attention` and for the autotuner."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ferrite._attention import dropout
from ferrite._attention.tiled import Tiled, laid_out
from ferrite._frontend import standalone


class Form(NamedTuple):
    """dropout(softmax(scale * (query @ key.mT + bias))) @ value, in which query i sees the keys j
    with -before <= j - i <= after."""

    scale: float
    dropout: float = 0
    before: int | None = None
    after: int | None = None
    aligns_ends: bool = False  # counts i so that the last query is the last key
    order: tuple[int, ...] = (0, 1, 2, 3)  # of the results' dimensions in memory


class Operands(NamedTuple):
    """Of [batch, heads, rows, columns]. Packed sequences are one batch."""

    query: Tensor
    key: Tensor
    value: Tensor
    # Of packed sequences each takes the top left of its own matrix, or of the one that all share.
    bias: Tensor | None = None
    is_hidden: Tensor | None = None
    query_ends: Tensor | None = None  # of packed sequences: they never decrease
    key_ends: Tensor | None = None
    seed: Tensor | None = None  # as `dropout.draw_seed` gives it

    def letters(self) -> tuple[str, ...]:
        masks = ("b.ij", "b.ij") if self.query_ends is None else ("n.rc", "m.xy")
        return "b.i.", "b.j.", "b.j.", *masks, "s", "s", "."


def forward(form: Form, operands: Operands, *, is_rehearsal: bool = False) -> Sequence[Tensor]:
    """The result and the logsumexp. Both are zeros in a row that sees no key."""
    return standalone.run(_forward, form, operands, operands.letters(), is_rehearsal)


def backward(
    form: Form,
    operands: Operands,
    saved: Sequence[Tensor],
    gradient: Tensor,
    bias_gradient: bool,
    *,
    is_rehearsal: bool = False,
) -> Sequence[Tensor]:
    """Of the query, the key, the value and, if asked for, the bias."""
    letters = ("b.i.", "b.i", "b.i.", *operands.letters())
    return standalone.run(
        _backward, (form, bias_gradient), (*saved, gradient, *operands), letters, is_rehearsal
    )


def _forward(form: Form, *tensors: Tensor) -> Sequence[Tensor]:
    operands = Operands(*tensors)
    made = _tiled(form, operands).forward(tensors[:3], operands.query.dtype)
    return laid_out(made.result, form.order), made.logsumexp.nan_to_num(math.nan, math.inf, 0)


def _backward(
    settings: tuple[Form, bool],
    result: Tensor,
    logsumexp: Tensor,
    gradient: Tensor,
    *tensors: Tensor,
) -> Sequence[Tensor]:
    form, bias_gradient = settings
    tiled = _tiled(form, Operands(*tensors))
    made = tiled.gradients(tensors[: 3 + bias_gradient], result, logsumexp, gradient)
    return *(laid_out(x, form.order) for x in made[:3]), *made[3:]


def bias_gradient_uncompiled(
    form: Form, operands: Operands, saved: Sequence[Tensor], words: Sequence[Tensor]
) -> Tensor:
    """`saved` are the result, the logsumexp and the result's gradient."""
    assert operands.bias is not None
    return _tiled(form, operands, words).gradients([*operands[:3], operands.bias], *saved)[3]


def dropout_words(operands: Operands) -> Sequence[Tensor]:
    """Of the rows and of the keys, or none."""
    query, key = operands[:2]
    if operands.seed is None:
        return ()
    return dropout.words_of(operands.seed, [*query.shape[:3]], key.size(2), query.device)


def _tiled(form: Form, operands: Operands, words: Sequence[Tensor] | None = None) -> Tiled:
    spans = _Spans.of(operands)

    def scores_of(products: Tensor, own: Tensor | None = operands.bias) -> Tensor:
        # Scaled apart, the bias is not taken for a mask whose tiles are worth a survey.
        scores = products * form.scale
        return scores if own is None else scores + spans.part_of(own).float() * form.scale

    is_visible = spans.band(form)
    if operands.is_hidden is not None:
        is_visible = is_visible & spans.part_of(operands.is_hidden).logical_not()
    words = dropout_words(operands) if words is None else words
    factors = dropout.factors(words[0], words[1], form.dropout) if words else None
    return Tiled(operands.query.dtype, scores_of, is_visible, factors)


class _Spans(NamedTuple):
    """Positions, and for each row where its sequence's queries and keys start and end."""

    rows: Tensor
    keys: Tensor
    of_queries: tuple[Tensor | int, Tensor | int]
    of_keys: tuple[Tensor | int, Tensor | int]
    sequence: Tensor | None = None

    @staticmethod
    def of(operands: Operands) -> "_Spans":
        counts = [x.size(2) for x in operands[:2]]
        rows, keys = (
            torch.arange(x, dtype=torch.int32, device=operands.query.device) for x in counts
        )
        rows = rows[:, None]
        if operands.query_ends is None or operands.key_ends is None:
            return _Spans(rows, keys, (0, counts[0]), (0, counts[1]))
        is_earlier = operands.query_ends <= rows

        def span(ends: Tensor) -> tuple[Tensor, Tensor]:
            """Empty for a row after the last end."""
            start = torch.where(is_earlier, ends, 0).amax(-1, True)
            return start, torch.where(is_earlier, ends[-1], ends).amin(-1, True)

        sequence = is_earlier.sum(-1, True)
        return _Spans(rows, keys, span(operands.query_ends), span(operands.key_ends), sequence)

    def band(self, form: Form) -> Tensor:
        side = 1 if form.aligns_ends else 0
        diagonal = self.rows - self.of_queries[side] + self.of_keys[side]
        is_visible = self.keys.new_ones((), dtype=torch.bool)
        if form.before is not None:
            is_visible = is_visible & (self.keys >= diagonal - form.before)
        if form.after is not None:
            is_visible = is_visible & (self.keys <= diagonal + form.after)
        if self.sequence is not None:
            is_visible = is_visible & (self.keys >= self.of_keys[0]) & (self.keys < self.of_keys[1])
        return is_visible

    def part_of(self, matrices: Tensor) -> Tensor:
        if self.sequence is None:
            return matrices
        places = (self.sequence, self.rows - self.of_queries[0], self.keys - self.of_keys[0])
        by_head = matrices.transpose(0, 1)
        inside = (x.clamp(0, size - 1) for x, size in zip(places, by_head.shape[1:], strict=True))
        sequence, row, key = inside
        return by_head[:, sequence, row, key][None]
