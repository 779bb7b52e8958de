"""Spells `flex_attention` out in plain operators, of which the core then makes kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._attention import generated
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
    wide = torch.promote_types(dtype, torch.float32)
    # A matrix unit is fast only if the weights are rounded too, as eager's are.
    weighing = dtype if is_tiled else wide
    call = _Call(
        dtype, wide, weighing, order, score_mod, block_mask, scale, score_tensors, mask_tensors
    )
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
    wide: torch.dtype  # of the scores
    weighing: torch.dtype  # of the weights, as they meet the values
    order: list[int]
    score_mod: Callable[..., Tensor]
    block_mask: Sequence[Any]
    scale: float
    score_tensors: Sequence[Any]
    mask_tensors: Sequence[Any]

    def for_each_head(self, x: Tensor, query: Tensor, held_in: torch.dtype) -> Tensor:
        batch, heads = query.shape[:2]
        x = x.to(self.dtype).to(held_in)[:, :, None].expand(batch, -1, heads // x.size(1), -1, -1)
        return x.flatten(1, 2)

    def products(self, query: Tensor, key: Tensor, held_in: torch.dtype) -> Tensor:
        query, key = (self.for_each_head(x, query, held_in) for x in (query, key))
        return (query @ key.mT).to(self.wide)

    def modified(self, products: Tensor, positions: Sequence[Tensor], *learned: Tensor) -> Tensor:
        """If `learned` are given, they stand for the captured tensors that need gradients."""
        given = iter(learned)
        captured = [next(given, x) if _is_learned(x) else x for x in self.score_tensors]
        scores = (products * self.scale,)
        return _at_each_score(self.score_mod, positions, scores, captured).to(self.wide)

    def visibility(self, positions: Sequence[Tensor], states: Tensor | None) -> Tensor:
        is_visible = _at_each_score(self.block_mask[-1], positions, (), self.mask_tensors)
        if states is None:
            return is_visible
        block_rows, block_keys = map(int, self.block_mask[-3:-1])
        states = states[..., None, :, None].expand(-1, -1, -1, block_rows, -1, block_keys)
        states = states.flatten(-2).flatten(-3, -2)[
            ..., : positions[2].size(0), : positions[3].size(0)
        ]
        return (states != _EMPTY) & ((states == _FULL) | is_visible)


def _attend(
    call: _Call, query: Tensor, key: Tensor, value: Tensor, *_learned: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's logsumexp and greatest score."""
    with torch.autocast(query.device.type, enabled=False):
        products = call.products(query, key, call.wide)
        positions = [torch.arange(size, device=query.device) for size in products.shape]
        is_visible = call.visibility(positions, _block_states(call.block_mask, products.shape))
        scores = torch.where(is_visible, call.modified(products, positions), -math.inf)
        weights = scores.softmax(-1).to(call.weighing)
        result = weights @ call.for_each_head(value, query, call.weighing)
    greatest = scores.amax(-1)
    result = torch.where((greatest == -math.inf)[..., None], 0, result).to(call.dtype)
    order = call.order
    result = result.permute(order).contiguous().permute([order.index(d) for d in range(4)])
    return result, scores.logsumexp(-1), greatest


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

    result, logsumexp, query, key, value, *learned = map(late, saved)
    shape = torch.Size([*query.shape[:3], key.size(2)])
    # Spelled as in the forward, these would be saved by it, and then be loaded and not known.
    positions = [late(torch.arange(0, size, 1, device=query.device)) for size in shape]
    states = _block_states(call.block_mask, shape)
    is_visible = call.visibility(positions, None if states is None else late(states))
    along = (of_result.to(call.wide) * result).sum(-1) - of_logsumexp

    def through_scores(held_in: torch.dtype) -> tuple[Tensor, ...]:
        """The weights, and the gradients of the products and of what is learned."""
        products = call.products(query, key, held_in)
        scores, through_score_mod = torch.func.vjp(
            lambda x, *others: call.modified(x, positions, *others), products, *learned
        )[:2]
        weights = (scores - torch.where(logsumexp == -math.inf, 0, logsumexp)[..., None]).exp()
        of_scores = weights * (call.products(of_result, value, held_in) - along[..., None])
        if learned:
            of_scores = torch.where(is_visible, of_scores, 0)
        return weights, *through_score_mod(of_scores)

    weights, of_products = (
        torch.where(is_visible, x, 0).to(call.dtype) for x in through_scores(call.wide)[:2]
    )

    def gradient_of(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        each = left @ call.for_each_head(right, query, call.dtype)
        shared: Tensor = each.unflatten(1, (x.size(1), -1)).sum_to_size(x[:, :, None].shape)
        return shared.squeeze(2).to(x.dtype)

    return [
        gradient_of(query, of_products, key),
        gradient_of(key, of_products.mT, query),
        gradient_of(value, weights.mT, of_result),
        # No kernel gives these, so they take products of their own, which are stored for a moment.
        *(through_scores(call.dtype)[2:] if learned else ()),
    ]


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
