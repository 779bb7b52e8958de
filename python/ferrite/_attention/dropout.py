"""Dropout of attention's weights that a kernel can draw again, along rows or along keys.

Each row and each key gets a random odd word, and a weight is kept by the product of the two: the
multiply-shift hash. So a score costs one multiplication, and no mask is saved. The tensors here may
be proxies.
"""

import functools
import operator
from typing import Any

import torch

_DRAW_BITS = 24  # of a uniform float
_SEED_WORDS = 2
_MULTIPLIERS = (0x61C88647, -0x7A143595)  # odd: the golden ratio's, and MurmurHash3's


def draw_seed(device: torch.device, tracer: Any = None) -> Any:
    """A proxy, if it is given a tracer."""
    shape, kind = (_SEED_WORDS,), {"dtype": torch.float32, "device": device}
    if tracer is None:
        draws = torch.rand(shape, **kind)  # type: ignore[call-overload]
    else:
        draws = tracer.create_proxy("call_function", torch.rand, shape, kind)
    return (draws * 2**_DRAW_BITS).int()


def words_of(seed: Any, rows: list[Any], keys: Any, device: torch.device) -> tuple[Any, Any]:
    """For the rows, in a shape of these sizes and a last one of 1, and for the keys."""

    def folded(x: Any) -> Any:
        return x ^ ((x >> 16) & 0xFFFF)

    count = functools.reduce(operator.mul, rows)
    x = torch.arange(keys + count, dtype=torch.int32, device=device)
    x = folded((x + seed[0]) * _MULTIPLIERS[0]) + seed[1]
    words = folded(x * _MULTIPLIERS[1]) | 1
    return words.narrow(0, keys, count).view([*rows, 1]), words.narrow(0, 0, keys)


def factors(row_words: Any, key_words: Any, rate: float) -> Any:
    """What each weight is multiplied by, in fp32."""
    is_kept = row_words * key_words >= int((rate - 0.5) * 2**32)
    scale, zero = (is_kept.new_full((), x, dtype=torch.float32) for x in (1 / (1 - rate), 0))
    return torch.where(is_kept, scale, zero)


def dropped(weights: Any, rank: int, rate: float, device: torch.device) -> Any:
    """Of a proxy, in fp32."""
    *rows, keys = (weights.size(dim) for dim in range(rank))
    words = words_of(draw_seed(device, weights.tracer), rows, keys, device)
    return weights.float() * factors(*words, rate)
