"""`fusion_attention` on the generated kernels, and where it takes those."""

from collections.abc import Callable

import torch
from torch import Tensor

from ferrite import _core
from ferrite._attention import calls, dropout, generated, rehearsal
from ferrite._attention.packed import Packed
from ferrite._attention.problem import Saved, empty_states
from ferrite._attention.request import (
    BAND,
    CAUSAL_BOTTOM_RIGHT,
    MASK_ALONE,
    PACKED,
    WINDOW,
    Request,
    as_4d,
)
from ferrite._frontend.parse_options import parse_options

_GENERATED = _core.ATTENTION_KERNELS + 1  # in place of a kernel's number
_FARTHEST = 2**30  # positions: a window that reaches so far has no edge
_ORDERS = {"BNSD": (0, 1, 2, 3), "SBH": (2, 0, 1, 3)}  # else rows come before heads
_ROUND_LENGTH = 128


def are_chosen(request: Request, through_library: Callable[[], object]) -> bool:
    """`through_library` runs both passes."""
    query, key, value = request.operands()
    (batch, heads, queries, depth), keys = query.shape, key.size(2)
    ends = request.actual_seq_qlen if request.layout == PACKED else None
    sequences = 1 if ends is None else len(ends)
    if (
        not generated.is_on_a_gpu(query.device)
        or batch * heads * queries * keys * depth < generated.FEWEST_MULTIPLICATIONS * sequences
        or sequences == 0
        or min(queries, keys) < generated.SHORTEST_IN_TRAINING
    ):
        return False
    sizes = (queries, keys, depth, value.size(3))
    if not generated.has_tiled_kernels(query.device, query.dtype, sizes, parse_options(None, None)):
        return False
    if torch.are_deterministic_algorithms_enabled():
        return True
    if request.keep_prob < 1:
        return generated.is_measured(query.device)  # a seed must always give the same mask
    form, masks = _form_of(request), (request.pse, request.mask)
    is_round = queries % _ROUND_LENGTH == keys % _ROUND_LENGTH == 0
    is_plain = form.before is None and (form.after is None or (form.after == 0 and queries == keys))
    if is_round and is_plain and request.layout != PACKED and all(x is None for x in masks):
        return False  # cuDNN's

    def through_kernels() -> None:
        saved = forward(request)
        backward(request, saved, saved.result, False)

    shapes = (query.shape, value.shape, [sequences], *(x if x is None else x.shape for x in masks))
    name = f"fusion_attention {query.dtype} {request.layout} {depth} {form._replace(scale=1)}"
    return rehearsal.is_faster(
        query.device, f"{name}: {rehearsal.bucket_of(*shapes)}", through_kernels, through_library
    )


def have_made(saved: Saved) -> bool:
    return bool(saved.host_state.view(-1)[0] == _GENERATED)


def forward(request: Request) -> Saved:
    is_packed = request.layout == PACKED
    rows = [Packed(request).state_rows] if is_packed else []
    device_state, host_state = (x.zero_() for x in empty_states(request.query, *rows))
    host_state.view(-1)[0] = _GENERATED
    if request.keep_prob < 1:
        _seed_in(device_state).copy_(dropout.draw_seed(request.query.device))
    result, logsumexp = calls.forward(_form_of(request), _operands_of(request, device_state))
    return Saved(result, logsumexp, device_state, host_state)


def backward(request: Request, saved: Saved, gradient: Tensor, pse_gradient: bool) -> list[Tensor]:
    """Those of the operands by head, then that of `pse` with four dimensions."""
    form, operands = _form_of(request), _operands_of(request, saved.device_state)
    at_once = pse_gradient and request.layout != PACKED
    gradients = [*calls.backward(form, operands, saved[:2], gradient, at_once)]
    if pse_gradient and not at_once:
        gradients.append(_packed_pse_gradient(request, operands, saved, gradient))
    return gradients


def _packed_pse_gradient(
    request: Request, operands: calls.Operands, saved: Saved, gradient: Tensor
) -> Tensor:
    """A sequence at a time: all at once would store the square of their total length."""
    assert operands.bias is not None
    packed, words = Packed(request), calls.dropout_words(operands)
    total = torch.zeros_like(operands.bias, dtype=torch.float32)
    for sequence in packed.sequences():
        rows, keys = sequence.rows, sequence.keys
        share = packed.part_of("pse", total, sequence)
        share += calls.bias_gradient_uncompiled(
            _form_of(request),
            calls.Operands(*packed.operands_of(sequence)),
            [x[:, :, rows] for x in (*saved[:2], gradient)],
            words and (words[0][:, :, rows], words[1][keys]),
        )
    return total


def _seed_in(device_state: Tensor) -> Tensor:
    return device_state.view(-1)[:1].view(torch.int32)


def _form_of(request: Request) -> calls.Form:
    def edge(reach: int) -> int | None:
        return None if reach >= _FARTHEST else max(reach, -_FARTHEST)

    edges = (None, None if request.mode == MASK_ALONE else 0)
    return calls.Form(
        request.scale,
        1 - request.keep_prob,
        *(
            (edge(request.pre_tockens), edge(request.next_tockens))
            if request.mode in (WINDOW, BAND)
            else edges
        ),
        aligns_ends=request.mode in (CAUSAL_BOTTOM_RIGHT, BAND),
        order=_ORDERS.get(request.layout, (0, 2, 1, 3)),
    )


def _operands_of(request: Request, device_state: Tensor) -> calls.Operands:
    pse, mask = (None if x is None else as_4d(x) for x in (request.pse, request.mask))
    operands = calls.Operands(*request.operands(), pse, mask)
    if request.keep_prob < 1:
        operands = operands._replace(seed=_seed_in(device_state))
    if request.layout != PACKED:
        return operands
    query_ends, key_ends = Packed(request).checked_ends()
    return operands._replace(query_ends=query_ends, key_ends=key_ends)
