"""Spells `flex_attention` out in plain operators, of which the core then makes kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._attention import generated
from ferrite._attention.tiled import Tiled, laid_out
from ferrite._frontend.dynamo_graph import example_of, modules_of
from ferrite._options import Options

_FLEX_ATTENTION = torch.ops.higher_order.flex_attention
_EMPTY, _PARTIAL, _FULL = range(3)


def spell_out(root: fx.GraphModule, options: Options) -> int:
    """Where the target has such a kernel."""
    count = 0
    for module in modules_of(root):
        for call in module.graph.find_nodes(op="call_function", target=_FLEX_ATTENTION):
            operands = [example_of(x) for x in call.all_input_nodes if x.op != "get_attr"]
            tensors = [x for x in operands if isinstance(x, Tensor)]
            result = example_of(call)[0]
            sizes = (None, None, tensors[0].size(-1), result.size(-1))
            is_tiled = generated.has_tiled_kernels(result.device, result.dtype, sizes, options)
            if (is_tiled or result.is_cpu) and all(
                _torch_private.is_plain_example(x) and x.device == result.device for x in tensors
            ):
                order = sorted(range(4), key=lambda d: -_torch_private.hint_of(result.stride(d)))
                call.target = _flex_attention
                call.args = (result.dtype, is_tiled, order, *call.args)
                module.recompile()
                count += 1
    return count


def _flex_attention(
    dtype: torch.dtype,
    is_tiled: bool,
    order: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_tensors: Sequence[Any] = (),
    mask_tensors: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result has autocast's `dtype`, and its dimensions lie in memory in this `order`."""
    # A matrix unit is fast only if the weights are rounded too, as eager's are.
    weighing = dtype if is_tiled else torch.promote_types(dtype, torch.float32)
    call = _Call(dtype, weighing, order, score_mod, block_mask, scale, score_tensors, mask_tensors)
    learned = [x for x in score_tensors if _is_learned(x)]
    operands = (query, key, value, *learned)
    recomputes = is_tiled and any(x.requires_grad for x in operands)
    attend = _Recomputing.apply if recomputes else _attend
    result, logsumexp, greatest = attend(call, *operands)
    return result, logsumexp / math.log(2), greatest / math.log(2)


def _is_learned(captured: object) -> bool:
    return isinstance(captured, Tensor) and captured.requires_grad


@dataclass(frozen=True)
class _Call:
    dtype: torch.dtype
    weighing: torch.dtype  # of the weights, as they meet the values
    order: list[int]
    score_mod: Callable[..., Tensor]
    block_mask: Sequence[Any]
    scale: float
    score_tensors: Sequence[Any]
    mask_tensors: Sequence[Any]

    def tiled(self, positions: Sequence[Tensor], states: Tensor | None) -> Tiled:
        def scores_of(products: Tensor, *learned: Tensor) -> Tensor:
            """`learned` stand for the captured tensors that need gradients."""
            given = iter(learned)
            captured = [next(given) if _is_learned(x) else x for x in self.score_tensors]
            scores = (products * self.scale,)
            return _at_each_score(self.score_mod, positions, scores, captured).to(products.dtype)

        return Tiled(self.dtype, scores_of, self._visibility(positions, states))

    def _visibility(self, positions: Sequence[Tensor], states: Tensor | None) -> Tensor:
        is_visible = _at_each_score(self.block_mask[-1], positions, (), self.mask_tensors)
        if states is None:
            return is_visible
        block_rows, block_keys = map(int, self.block_mask[-3:-1])
        states = states[..., None, :, None].expand(-1, -1, -1, block_rows, -1, block_keys)
        states = states.flatten(-2).flatten(-3, -2)[
            ..., : positions[2].size(0), : positions[3].size(0)
        ]
        return (states != _EMPTY) & ((states == _FULL) | is_visible)


def _shape_of_scores(operands: Sequence[Tensor]) -> torch.Size:
    return torch.Size([*operands[0].shape[:3], operands[1].size(2)])


def _attend(call: _Call, *operands: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's logsumexp and greatest score."""
    shape, device = _shape_of_scores(operands), operands[0].device
    with torch.autocast(device.type, enabled=False):
        positions = [torch.arange(size, device=device) for size in shape]
        tiled = call.tiled(positions, _block_states(call.block_mask, shape))
        result, logsumexp, greatest = tiled.forward(operands, call.weighing)
    return laid_out(result, call.order), logsumexp, greatest


class _Recomputing(torch.autograd.Function):
    """Saves no scores: the backward has the weights again from the logsumexp."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        result, logsumexp, greatest = _attend(call, *operands)
        ctx.call = call
        ctx.save_for_backward(result, logsumexp, *operands)
        ctx.mark_non_differentiable(greatest)
        return result, logsumexp, greatest

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(gradients[0].device.type, enabled=False):
            return None, *_gradients(ctx.call, ctx.saved_tensors, *gradients[:2])


def _gradients(
    call: _Call, saved: Sequence[Tensor], of_result: Tensor, of_logsumexp: Tensor
) -> list[Tensor]:
    def late(x: Tensor) -> Tensor:
        """What follows from a gradient can be neither moved to the forward nor shared with it."""
        return of_result.new_empty(x.shape, dtype=x.dtype).copy_(x)

    result, logsumexp, *operands = map(late, saved)
    shape = _shape_of_scores(operands)
    # Spelled as in the forward, these would be saved by it, and then be loaded and not known.
    positions = [late(torch.arange(0, size, 1, device=result.device)) for size in shape]
    states = _block_states(call.block_mask, shape)
    tiled = call.tiled(positions, None if states is None else late(states))
    return tiled.gradients(operands, result, logsumexp, of_result, of_logsumexp)


def _at_each_score(
    function: Callable[..., Tensor],
    positions: Sequence[Tensor],
    scores: Sequence[Tensor],
    captured: Sequence[Any],
) -> Tensor:
    for dim in reversed(range(4)):
        own = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, (*[0] * len(scores), *own, *[None] * len(captured)))
    with _torch_private.indexing_by_scalars():
        return function(*scores, *positions, *captured)


def _block_states(block_mask: Sequence[Any], shape: torch.Size) -> Tensor | None:
    """For each block, whether it is empty, partial or full. None if there is one block."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    block_keys = int(block_mask[-2])
    if block_keys == _torch_private.WHOLE_BLOCK:
        return None
    # A spare column takes the entries of the lists that are not in use. With it and a spare row,
    # no length fills its blocks exactly, which would be a case for a guard.
    spare = shape[3] // block_keys + 1
    blocks = (*counts.shape[:2], counts.size(2) + 1, spare + 1)
    states: Tensor = indices.new_full(blocks, _EMPTY, dtype=torch.int32)
    columns, kinds = [], []
    for state, count, listed in ((_PARTIAL, counts, indices), (_FULL, full_counts, full_indices)):
        if listed is not None:
            is_used = torch.arange(listed.size(-1), device=indices.device) < count[..., None]
            columns.append(torch.where(is_used, listed.long().clamp(max=spare), spare))
            kinds.append(states.new_full(listed.shape, state))
    states = states.scatter(-1, torch.cat(columns, -1), torch.cat(kinds, -1))
    for dim in (0, 1):  # PyTorch's kernels go round a mask of another size
        if states.size(dim) not in (1, shape[dim]):
            places = torch.arange(shape[dim], device=indices.device) % states.size(dim)
            states = states.index_select(dim, places)
    return states
