"""Attention over sequences laid end to end, with no padding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrite import _core, _torch_private
from ferrite._attention import library
from ferrite._attention.problem import Problem, Saved, empty_saved
from ferrite._attention.request import (
    BAND,
    CAUSAL_TOP_LEFT,
    MASK_ALONE,
    PACKED,
    Request,
    as_4d,
    refuse,
)

aten = torch.ops.aten

_IN_ONE_LAUNCH = _core.ATTENTION_KERNELS  # in place of a kernel's number
_MOST_SEQUENCES_IN_A_LAUNCH = 65535
_ALIGNMENT = 8  # the kernel reads 16 bytes at a time


def _sent_to_device(numbers: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)
    # A graph cannot copy from the host's pageable memory, but it keeps its kernels' arguments.
    tensor = torch.zeros(len(numbers), dtype=dtype, device=device)
    _torch_private.add_to_each(tensor.unbind(), numbers)
    return tensor


def _aligned(tensor: Tensor, width: int) -> Tensor:
    """With rows of this width, each contiguous and at an aligned address of its own."""
    if tensor.shape[-1] != width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    *outer, last = tensor.stride()
    if last == 1 and all(x and not x % _ALIGNMENT for x in outer) and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _boundaries(name: str, ends: Tensor, tokens: int) -> list[int]:
    given = ends.tolist()
    used = len(given)
    while used and given[used - 1] == 0:
        used -= 1
    boundaries = [0, *given[:used]]
    for start, end in pairwise(boundaries):
        if end < start:
            raise refuse(name, f"decreases from {start} to {end}")
    if boundaries[-1] > tokens:
        raise refuse(name, f"ends at {boundaries[-1]}, past the {tokens} tokens")
    return boundaries + boundaries[-1:] * (len(given) - used)


def _width(request: Request) -> int:
    return -(-max(request.key.shape[2], request.value.shape[2]) // _ALIGNMENT) * _ALIGNMENT


def _fits_one_launch(request: Request, has_equal_sides: bool) -> bool:
    """The flash kernel takes no bias, and aligns its window to the bottom right."""
    query, ends = request.query, request.actual_seq_qlen
    if not query.is_cuda or query.element_size() > 2 or not request.scale > 0:
        return False
    if request.pse is not None or request.mask is not None:
        return False
    if request.mode == BAND and min(request.pre_tockens, request.next_tockens) < 0:
        return False
    if request.mode == CAUSAL_TOP_LEFT and not has_equal_sides:
        return False
    return (
        ends is not None
        and 0 not in (query.shape[0], request.key.shape[0])
        and 0 < ends.shape[0] <= _MOST_SEQUENCES_IN_A_LAUNCH
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and _torch_private.flash_serves_width(_width(request), query.device)
    )


def waits_for_device(request: Request) -> bool:
    """Whether it reads ends back from the device. The request may hold traced tensors."""
    first, second = request.actual_seq_qlen, request.actual_seq_kvlen
    if request.layout != PACKED or first is None or second is None:
        return False
    if first.is_cpu and second.is_cpu:
        return False
    has_equal_sides = first is second and request.query.shape[0] == request.key.shape[0]
    return not _fits_one_launch(request, has_equal_sides)


class PackedSequence(NamedTuple):
    number: int
    rows: slice
    keys: slice


class Packed:
    """Tokens after the last end belong to no sequence, and get zeros."""

    def __init__(self, request: Request) -> None:
        assert request.actual_seq_qlen is not None
        assert request.actual_seq_kvlen is not None
        self._request = request
        self._ends = (request.actual_seq_qlen, request.actual_seq_kvlen)
        self._tokens = (request.query.shape[0], request.key.shape[0])
        self._known = [self._read(side) if x.is_cpu else None for side, x in enumerate(self._ends)]

    @property
    def state_rows(self) -> int:
        return max(len(self._ends[0]), 1)

    def checked_ends(self) -> tuple[Tensor, Tensor]:
        """On the device. `pse` and the mask must cover every sequence."""
        request = self._request
        named = ("pse", request.pse), ("atten_mask", request.mask)
        given = [(name, x) for name, x in named if x is not None]
        if given and (sequences := list(self.sequences())):
            rows, keys = (
                max(x.stop - x.start for x in side) for side in [*zip(*sequences, strict=True)][1:]
            )
            largest = PackedSequence(sequences[-1].number, slice(0, rows), slice(0, keys))
            for name, tensor in given:
                self.part_of(name, tensor, largest)
        return self._on_device(0)[1:], self._on_device(1)[1:]

    def _read(self, side: int) -> list[int]:
        name = ("actual_seq_qlen", "actual_seq_kvlen")[side]
        return _boundaries(name, self._ends[side], self._tokens[side])

    def forward(self) -> Saved:
        """The states have a row for each sequence."""
        request = self._request
        query, _, value = request.operands()
        _, logsumexp, *states = empty_saved(query, value, self.state_rows)
        device_state, host_state = (state.zero_() for state in states)
        if _fits_one_launch(request, self._has_equal_sides()):
            result, logsumexp, state = self._forward_at_once()
            host_state[0, 0] = _IN_ONE_LAUNCH
            if request.keep_prob < 1:
                device_state[0] = state.view(torch.int64)
            return Saved(result[None].transpose(1, 2), logsumexp[None], device_state, host_state)
        result = request.by_head(query.new_zeros(request.result_shape), request.head_num)
        logsumexp.zero_()
        for sequence in self.sequences():
            (number, rows, _), problem = sequence, self._problem_of(sequence)
            own = library.forward(problem, request.pse is not None, may_use_cudnn=False)
            result[:, :, rows], logsumexp[:, :, rows] = own[:2]
            host_state[number] = own.host_state
            if problem.dropout:
                device_state[number] = own.device_state
        return Saved(result, logsumexp, device_state, host_state)

    def backward(self, saved: Saved, gradient: Tensor, pse_gradient: bool) -> list[Tensor]:
        """Those of the operands by head, then that of the bias."""
        request = self._request
        if saved.host_state[0, 0] == _IN_ONE_LAUNCH:
            return self._backward_at_once(saved, gradient)
        totals = [torch.zeros_like(x) for x in request.operands()]
        if pse_gradient and request.pse is not None:
            wide = torch.promote_types(request.pse.dtype, torch.float32)
            totals.append(torch.zeros_like(as_4d(request.pse), dtype=wide))
        for sequence in self.sequences():
            (number, rows, columns), problem = sequence, self._problem_of(sequence)
            own = Saved(
                saved.result[:, :, rows],
                saved.logsumexp[:, :, rows].contiguous(),
                saved.device_state[number],
                saved.host_state[number],
            )
            parts = library.backward(problem, own, gradient[:, :, rows], pse_gradient)
            for total, span, part in zip(totals, (rows, columns, columns), parts, strict=False):
                total[:, :, span] = part
            if pse_gradient:
                share = self.part_of("pse", totals[3], sequence)
                share += parts[3].sum_to_size(share.shape)
        return totals

    def sequences(self) -> Iterator[PackedSequence]:
        """Those with queries and keys."""
        sides = (pairwise(known or self._read(side)) for side, known in enumerate(self._known))
        for number, (rows, keys) in enumerate(zip(*sides, strict=True)):
            if rows[0] < rows[1] and keys[0] < keys[1]:
                yield PackedSequence(number, slice(*rows), slice(*keys))

    def operands_of(
        self, sequence: PackedSequence
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """Its query, key, value, `pse` and mask."""
        request, (_, rows, keys) = self._request, sequence
        query, key, value = request.operands()
        pse, mask = (
            None if x is None else self.part_of(name, x, sequence)
            for name, x in (("pse", request.pse), ("atten_mask", request.mask))
        )
        return query[:, :, rows], key[:, :, keys], value[:, :, keys], pse, mask

    def _problem_of(self, sequence: PackedSequence) -> Problem:
        operands = self.operands_of(sequence)
        return self._request.problem(operands[:3], *operands[3:])

    def part_of(self, name: str, tensor: Tensor, sequence: PackedSequence) -> Tensor:
        """The top left of the sequence's own matrix, or of the one that all share."""
        tensor, (number, *spans) = as_4d(tensor), sequence
        needed = (number + 1, self._request.head_num, *(x.stop - x.start for x in spans))
        too_small = any(1 != own < size for own, size in zip(tensor.shape, needed, strict=True))
        if too_small or tensor.shape[1] > needed[1]:
            raise refuse(name, f"of shape {list(tensor.shape)} does not cover {list(needed)}")
        first = number if tensor.shape[0] > 1 else 0
        return tensor[first : first + 1, :, : needed[2], : needed[3]]

    def _has_equal_sides(self) -> bool:
        if None not in self._known:
            return self._known[0] == self._known[1]
        first, second = ((x.data_ptr(), x.stride(), x.dtype) for x in self._ends)
        return first == second and self._tokens[0] == self._tokens[1]

    def _on_device(self, side: int) -> Tensor:
        if (known := self._known[side]) is not None:
            return _sent_to_device(known, torch.int32, self._request.query.device)
        # They cannot be checked without waiting, so they are made safe.
        ends = self._ends[side].cummax(0).values.clamp(0, self._tokens[side])
        return F.pad(ends, (1, 0)).int()

    def _launch_arguments(self) -> tuple[list[Tensor], int, dict[str, float]]:
        request = self._request
        lengths = [
            tokens if known is None else max(end - start for start, end in pairwise(known))
            for known, tokens in zip(self._known, self._tokens, strict=True)
        ]
        # The kernel takes a window as wide as the longest key sequence for none, and a longest
        # query sequence of one to mean that none is empty.
        longest = max(*lengths, 2)
        keywords = {"scale": request.scale}
        if request.mode != MASK_ALONE:
            is_band = request.mode == BAND
            keywords["window_size_left"] = min(request.pre_tockens, longest) if is_band else -1
            keywords["window_size_right"] = min(request.next_tockens, longest) if is_band else 0
        return [self._on_device(side) for side in (0, 1)], longest, keywords

    def _cleared(self, tensor: Tensor, side: int, boundaries: Tensor) -> Tensor:
        """The kernel leaves the tokens after the last end unwritten."""
        if (known := self._known[side]) is None:
            unused = torch.arange(len(tensor), device=tensor.device) >= boundaries[-1]
            tensor.masked_fill_(unused.view(-1, *[1] * (tensor.dim() - 1)), 0)
        elif known[-1] < len(tensor):
            tensor[known[-1] :] = 0
        return tensor

    def _forward_at_once(self) -> tuple[Tensor, Tensor, Tensor]:
        request = self._request
        boundaries, longest, keywords = self._launch_arguments()
        dropout = 1 - request.keep_prob
        operands = (request.query, request.key, request.value)
        result, logsumexp, state, *_ = aten._flash_attention_forward.default(
            *(_aligned(x, _width(request)) for x in operands),
            *(*boundaries, longest, longest, dropout, False, False),
            **keywords,
        )
        self._cleared(logsumexp.t(), 0, boundaries[0])
        result = self._cleared(result, 0, boundaries[0])[..., : request.value.shape[2]]
        return result, logsumexp, state

    def _backward_at_once(self, saved: Saved, gradient: Tensor) -> list[Tensor]:
        request = self._request
        boundaries, longest, keywords = self._launch_arguments()
        operands = (request.query, request.key, request.value)
        tensors = (request.in_layout(gradient), *operands, request.in_layout(saved.result))
        gradients = aten._flash_attention_backward.default(
            *(_aligned(x, _width(request)) for x in tensors),
            *(saved.logsumexp[0], *boundaries, longest, longest, 1 - request.keep_prob, False),
            *(saved.device_state[0].view(torch.uint64), saved.device_state[0, 0]),
            **keywords,
        )
        return [
            self._cleared(wide, side, boundaries[side])[None, ..., : x.shape[2]].transpose(1, 2)
            for wide, side, x in zip(gradients, (0, 1, 1), operands, strict=True)
        ]
