"""Dropout of attention's weights that a kernel can draw again, along rows or along keys.

Each row and each key gets a random odd word, and a weight is kept by the product of the two: the
multiply-shift hash. So a score costs one multiplication, and no mask is saved. The tensors here may
be proxies.
"""

from typing import Any

import torch

_DRAW_BITS = 24  # of a uniform float
_SEED_WORDS = 4  # two for the rows and two for the keys
_MULTIPLIERS = (0x61C88647, -0x7A143595, -0x3D4D51CB)  # odd: the golden ratio's, and MurmurHash3's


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
    count = rows[0]
    for size in rows[1:]:
        count = count * size
    row_words = _words(count, seed[0], seed[1], device).view([*rows, 1])
    return row_words, _words(keys, seed[2], seed[3], device)


def _words(count: Any, first: Any, second: Any, device: torch.device) -> Any:
    def folded(x: Any) -> Any:
        return x ^ ((x >> 16) & 0xFFFF)

    x = torch.arange(count, dtype=torch.int32, device=device)
    x = folded((x + first) * _MULTIPLIERS[0]) + second
    return folded(folded(x * _MULTIPLIERS[1]) * _MULTIPLIERS[2]) | 1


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
