"""Has the backward of spelled-out attention compute its scores again, where it would save them.

The core then makes kernels of both passes, as it does of `flex_attention`'s.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._attention import generated
from ferrite._attention.joint import (
    BMM,
    CAST,
    FILLS,
    MUL,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    JointAttention,
    attention_around,
    example_of,
    is_copy,
    is_elementwise,
    logsumexp_of,
    sizes_of,
)
from ferrite._options import Options

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_PERMUTES = (aten.permute.default, aten.transpose.int)
# A score that is added this has no weight, if its row has one above half of it.
_MASKED = 0.9 * torch.finfo(torch.float32).min


def recompute(joint: fx.Graph, options: Options) -> int:
    """Returns how many attentions it changed."""
    count = 0
    for gradient in joint.find_nodes(op="call_function", target=SOFTMAX_BACKWARD):
        found = attention_around(gradient)
        if found is not None and _gets_kernels(found, options):
            _Recomputation(found).apply()
            count += 1
    return count


def _gets_kernels(found: JointAttention, options: Options) -> bool:
    query, result = example_of(found.product.args[0]), example_of(found.result)
    sizes = (*example_of(found.product).shape[1:], query.size(-1), result.size(-1))
    return (
        min(sizes_of(found.product)[1:]) >= generated.SHORTEST_IN_TRAINING
        and query.dtype == result.dtype
        and generated.has_tiled_kernels(result.device, result.dtype, sizes, options)
    )


def _is_rearranged(node: Any) -> bool:
    """Whether it is a view of a copy that the forward made. Kernels read the original as well."""
    while is_copy(node) and node.target is not CAST:
        if node.target is aten.clone.default:
            return not _torch_private.autograd_origin(node)[1]
        node = node.args[0]
    return False


def _is_drawn(node: fx.Node) -> bool:
    """Whether it is a map of random numbers, as dropout's words are."""
    waiting = [node]
    for each in waiting:
        if each.target is aten.rand.default:
            return True
        if is_elementwise(each):
            waiting += [x for x in each.all_input_nodes if x not in waiting]
    return False


def _number_in(node: fx.Node) -> Any:
    """That a factory fills its tensor with, or None."""
    if node.target in (aten.new_zeros.default, aten.new_ones.default):
        return int(node.target is aten.new_ones.default)
    fills = (aten.scalar_tensor.default, aten.full.default, aten.new_full.default)
    return node.args[-1] if node.target in fills else None


class _Recomputation:
    def __init__(self, found: JointAttention) -> None:
        self._found = found
        self._graph = found.softmax.graph
        self._model = found.result  # whose source lines the new nodes get
        self._logsumexp = logsumexp_of(found)
        self._repeats: dict[fx.Node, fx.Node] = {}

    def apply(self) -> None:
        found = self._found
        with self._graph.inserting_before(found.result.next):
            weighed, *statistics = self._softmax_with_statistics()
        backward = sorted(found.backward)
        self._model = backward[0]
        with self._graph.inserting_before(backward[0]):
            weights = self._weights(*statistics)
            self._repeats[weighed] = self._as_type_of(weighed, weights)
        for node in backward:
            sources = [x for x in node.all_input_nodes if x not in found.backward]
            with self._graph.inserting_before(node):
                for source in sources:
                    is_score = source in found.forward or source is weighed
                    if is_score or node.target is not BMM or _is_rearranged(source):
                        node.replace_input_with(source, self._repeated(source))
        self._restate_softmax_backward(weights, *statistics)
        for node in backward:
            if node.target is BMM and node.args[1] in found.backward:
                self._put_weights_first(node)

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        given: Any = fx.node.map_arg((args, kwargs), example_of)
        with _torch_private.tracing_like(example_of(self._model)):
            node.meta = self._model.meta | {"val": target(*given[0], **given[1])}
        return node

    def _as_type_of(self, model: fx.Node, node: fx.Node) -> fx.Node:
        dtype = example_of(model).dtype
        return node if example_of(node).dtype == dtype else self._call(CAST, node, dtype=dtype)

    def _widened(self, node: Any) -> fx.Node:
        wide = torch.promote_types(example_of(node).dtype, torch.float32)
        return node if example_of(node).dtype == wide else self._call(CAST, node, dtype=wide)

    def _softmax_with_statistics(self) -> list[fx.Node]:
        """With each row's greatest score and weight: a finite fill would absorb a logsumexp."""
        softmax = self._found.softmax
        with self._graph.inserting_before(softmax):
            scores = self._widened(softmax.args[0])
            weights = self._call(SOFTMAX, scores, -1, False)
            narrowed = self._as_type_of(softmax, weights)
        softmax.replace_all_uses_with(narrowed)
        return [
            narrowed,
            *(self._call(aten.amax.default, x, [-1], True) for x in (scores, weights)),
        ]

    def _weights(self, greatest_score: fx.Node, greatest_weight: fx.Node) -> fx.Node:
        scores = self._widened(self._repeated(self._found.softmax.all_input_nodes[0]))
        gaps = self._call(aten.sub.Tensor, scores, greatest_score)
        weights = self._call(MUL, self._call(aten.exp.default, gaps), greatest_weight)
        is_hidden, bound = self._last_mask(scores)
        if is_hidden is None:
            return weights
        # Those weights are zero already, but this needs no product, and so lets tiles be skipped.
        rank, sizes = example_of(scores).dim(), sizes_of(is_hidden)
        shared = [d for d in range(-rank, 0) if d >= -2 or -d > len(sizes) or sizes[d] == 1]
        least = self._call(aten.amin.default, greatest_score, shared, True)
        is_zero = self._call(
            aten.logical_and.default, is_hidden, self._call(aten.gt.Scalar, least, bound)
        )
        return self._call(aten.masked_fill.Scalar, weights, is_zero, 0)

    def _last_mask(self, scores: Any) -> tuple[fx.Node | None, float]:
        """Where it hides a score, which has no weight if its row's greatest is above the number."""
        while scores.target is CAST:
            scores = scores.args[0]
        follows = {self._repeats[x] for x in self._found.forward if x in self._repeats}
        others = [x for x in scores.all_input_nodes if x not in follows]
        if scores.target is aten.add.Tensor and len(others) == 1 and not scores.kwargs:
            return self._call(aten.le.Scalar, self._widened(others[0]), _MASKED), _MASKED / 2
        if scores.target in FILLS and scores.args[0] in follows:
            is_filled, fill = scores.args[1:]
        elif scores.target is aten.where.self and len(others) == 2:
            is_filled, fill = others
            if fill is scores.args[2]:
                is_filled = self._call(aten.logical_not.default, is_filled)
        else:
            return None, 0
        if is_filled in follows or fill in follows:
            return None, 0
        least_fill = -9984  # -1e4 in bf16
        if isinstance(fill, fx.Node):
            if not isinstance(example_of(fill), Tensor):
                return None, 0
            is_low = self._call(aten.le.Scalar, self._widened(fill), least_fill)
            is_filled = self._call(aten.logical_and.default, is_filled, is_low)
        elif not fill <= least_fill:
            return None, 0
        return is_filled, 0.98 * least_fill

    def _repeated(self, node: fx.Node) -> fx.Node:
        """The node's value in the backward. A mask is made again from its positions."""
        if not isinstance(node.meta.get("val"), Tensor):
            return node
        if node not in self._repeats:
            self._repeats[node] = self._repeat(node)
        return self._repeats[node]

    def _repeat(self, node: fx.Node) -> fx.Node:
        example = example_of(node)
        is_square = sizes_of(node)[-2:] == sizes_of(self._found.softmax)[-2:]
        is_factor = node in self._found.product.args
        is_positional = not example.is_floating_point() and not _is_drawn(node)
        is_cheap = is_elementwise(node) and (is_square or is_positional)
        if node in self._found.forward or _is_rearranged(node) or (is_cheap and not is_factor):
            given: Any = fx.node.map_arg((node.args, node.kwargs), self._repeated)
            return self._call(node.target, *given[0], **given[1])  # type: ignore[arg-type]
        # These are spelled as no forward would be, or the partitioner would share them with it.
        if node.target in (aten.arange.default, aten.arange.start):
            start = [0] * (2 - len(node.args))
            made = self._call(aten.arange.start_step, *start, *node.args, 1, **node.kwargs)
        elif example.dim() == 0:
            if (number := _number_in(node)) is None:
                return node
            kind = {"dtype": example.dtype, "device": example.device}
            made = self._call(aten.full.default, [1, 1], number, **kind)
            _torch_private.keep_in_backward(made)
            made = self._call(aten.squeeze.default, made)
        else:
            made = self._call(aten.permute.default, node, list(range(example.dim())))
        _torch_private.keep_in_backward(made)
        return made

    def _restate_softmax_backward(
        self, weights: fx.Node, greatest_score: fx.Node, greatest_weight: fx.Node
    ) -> None:
        """The sum over a row of the weights times their gradients needs only the result's."""
        product, *way = self._found.of_weights
        gradient = self._found.of_scores
        replaced = gradient if self._logsumexp is None else self._logsumexp.total
        with self._graph.inserting_before(replaced):
            terms = map(self._widened, (product.args[0], self._result_from_its_copy()))
            along = self._call(aten.sum.dim_IntList, self._call(MUL, *terms), [-1], True)
            along = self._call(aten.view.default, along, self._shape_of(greatest_score))
            if self._logsumexp is not None:
                # Its gradient has exp(score - logsumexp), which is the weight times this.
                gap = self._call(aten.sub.Tensor, greatest_score, self._logsumexp.value)
                ratio = self._call(
                    aten.div.Tensor, self._call(aten.exp.default, gap), greatest_weight
                )
                along = self._call(
                    aten.sub.Tensor, along, self._call(MUL, self._logsumexp.gradient, ratio)
                )
            of_weights = self._widened(product)
            for node in way:
                if node.target is not CAST:
                    of_weights = self._call(node.target, of_weights, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
            gaps = self._call(aten.sub.Tensor, of_weights, along)
            restated = self._as_type_of(gradient, self._call(MUL, gaps, weights))
        replaced.replace_all_uses_with(restated)
        for node in dict.fromkeys((replaced, gradient)):
            self._graph.erase_node(node)

    def _result_from_its_copy(self) -> fx.Node:
        """Where the result is only copied to another layout, the kernel need store only that."""
        way = [self._found.result]
        while way[-1].target is not aten.clone.default:
            users = [x for x in way[-1].users if x.target is not aten.sym_size.int]
            if len(users) != 1 or users[0].target not in (
                *_RESHAPES,
                *_PERMUTES,
                aten.clone.default,
            ):
                return way[0]
            way += users
        made = way.pop()
        _torch_private.forbid_recomputing(made)  # the next product saves it anyway
        for source, node in reversed([*pairwise(way)]):
            if node.target is aten.permute.default:
                order: Any = [dim % example_of(node).dim() for dim in node.args[1]]  # type: ignore[union-attr,operator]
                made = self._call(node.target, made, [*map(order.index, sorted(order))])
            elif node.target in _PERMUTES:
                made = self._call(aten.transpose.int, made, *node.args[1:])
            else:
                made = self._call(aten.clone.default, made, memory_format=torch.contiguous_format)
                _torch_private.keep_in_backward(made)
                made = self._call(aten.view.default, made, self._shape_of(source))
        return made

    def _shape_of(self, node: fx.Node) -> list[Any]:
        return [
            size if isinstance(size, int) else self._call(aten.sym_size.int, node, dim)
            for dim, size in enumerate(example_of(node).shape)
        ]

    def _put_weights_first(self, product: fx.Node) -> None:
        def transposed(node: Any) -> fx.Node:
            return self._call(aten.transpose.int, node, 1, 2)

        with self._graph.inserting_before(product):
            made = transposed(self._call(BMM, *map(transposed, reversed(product.args))))
            made = self._call(aten.clone.default, made, memory_format=torch.contiguous_format)
        product.replace_all_uses_with(made)
        self._graph.erase_node(product)
