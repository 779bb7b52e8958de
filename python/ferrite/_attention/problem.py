"""Attention over [batch, heads, rows, columns], and the layouts that the core gives its results."""

from typing import NamedTuple

import torch
from torch import Tensor

_STATE_SIZES = (2, 4)  # on the device and on the host


class Problem(NamedTuple):
    """softmax(scale * query @ key.mT + bias) @ value, in which query i sees the keys j with
    low <= j - i <= high. A row that sees none gives zeros."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float
    dropout: float
    low: int | None
    high: int | None


class Saved(NamedTuple):
    result: Tensor
    logsumexp: Tensor  # [batch, heads, queries]
    device_state: Tensor  # dropout's seed and offset, for kernels that keep them on the device
    host_state: Tensor  # the kernel's number; whether, and then which, seed and offset are here


def empty_result(query: Tensor, width: int) -> Tensor:
    """As the likeliest kernel lays it out: CUDA's for fp32 always puts heads inside rows."""
    follows_query = not (query.is_cuda and query.dtype == torch.float32)
    if follows_query and query.shape[3] == width and query.stride(3) == 1:
        return torch.empty_like(query)
    batch, heads, rows, _ = query.shape
    return query.new_empty(batch, rows, heads, width).transpose(1, 2)


def empty_states(query: Tensor, *rows: int) -> tuple[Tensor, Tensor]:
    """On the device and on the host. Packed sequences have a row for each."""
    return (
        query.new_empty(*rows, _STATE_SIZES[0], dtype=torch.int64),
        torch.empty(*rows, _STATE_SIZES[1], dtype=torch.int64, device="cpu"),
    )


def empty_saved(query: Tensor, value: Tensor, *rows: int) -> Saved:
    wide = torch.promote_types(query.dtype, torch.float32)
    logsumexp = query.new_empty(query.shape[:3], dtype=wide)
    return Saved(empty_result(query, value.shape[3]), logsumexp, *empty_states(query, *rows))
