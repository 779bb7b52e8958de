"""Has the backward of spelled-out attention compute its scores again, where it would save them.

The core then makes kernels of both passes, as it does of `flex_attention`'s.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._attention import generated
from ferrite._options import Options

aten = torch.ops.aten

_BMM, _SOFTMAX = aten.bmm.default, aten._softmax.default
_SOFTMAX_BACKWARD, _CAST = aten._softmax_backward_data.default, aten._to_copy.default
_MUL, _LOGSUMEXP = aten.mul.Tensor, aten.logsumexp.default
_COPIES = (_CAST, aten.clone.default, aten._unsafe_view.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_PERMUTES = (aten.permute.default, aten.transpose.int)
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
# A score that is added this has no weight, if its row has one above half of it.
_MASKED = 0.9 * torch.finfo(torch.float32).min


def recompute(joint: fx.Graph, options: Options) -> int:
    """Returns how many attentions it changed."""
    count = 0
    for gradient in joint.find_nodes(op="call_function", target=_SOFTMAX_BACKWARD):
        found = _attention_around(gradient)
        if found is not None and _gets_kernels(found, options):
            _Recomputation(found).apply()
            count += 1
    return count


@dataclass(frozen=True)
class _Attention:
    product: fx.Node  # of the queries and the keys
    softmax: fx.Node
    result: fx.Node
    of_weights: list[fx.Node]  # the product that gives their gradient, and its way to the softmax
    of_scores: fx.Node  # the softmax's backward
    forward: set[fx.Node]  # the scores, the weights and all between
    backward: set[fx.Node]  # all that is made from those, or from their gradients


def _example(node: Any) -> Tensor:
    example: Tensor = node.meta["val"]
    return example


def _is_copy(node: fx.Node) -> bool:
    return node.target in _COPIES or getattr(node.target, "is_view", False)


def _is_rearranged(node: Any) -> bool:
    """Whether it is a view of a copy that the forward made. Kernels read the original as well."""
    while _is_copy(node) and node.target is not _CAST:
        if node.target is aten.clone.default:
            return not _torch_private.autograd_origin(node)[1]
        node = node.args[0]
    return False


def _is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_plain = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_map = is_plain or _is_copy(node) or node.target in _FILLS
    return is_map and isinstance(node.meta.get("val"), Tensor)


def _is_drawn(node: fx.Node) -> bool:
    """Whether it is a map of random numbers, as dropout's words are."""
    waiting = [node]
    for each in waiting:
        if each.target is aten.rand.default:
            return True
        if _is_elementwise(each):
            waiting += [x for x in each.all_input_nodes if x not in waiting]
    return False


def _elements(node: fx.Node) -> int:
    example = node.meta.get("val")
    return _torch_private.hint_of(example.numel()) if isinstance(example, Tensor) else 0


def _reshapes_before(node: Any) -> list[fx.Node]:
    """The node, and first what it is a copy of with the elements in the same order."""
    source = node.args[0] if _is_copy(node) else None
    if source is None or _elements(source) != _elements(node):
        return [node]
    is_in_order = all(_lies_in_order(_example(x)) for x in (source, node))
    return [*_reshapes_before(source), node] if is_in_order else [node]


def _dropout_before(node: Any) -> list[fx.Node]:
    """As `_reshapes_before`, but the way may pass one multiplication by a tensor."""
    way = _reshapes_before(node)
    if way[0].target is not _MUL or not isinstance(way[0].args[1], fx.Node):
        return way
    source: Any = way[0].args[0]
    is_plain = _sizes(source) == _sizes(way[0]) and _lies_in_order(_example(way[0]))
    return [*_reshapes_before(source), *way] if is_plain else way


def _factors_on(way: list[fx.Node]) -> list[Any]:
    return [node.args[1] for node in way if node.target is _MUL]


def _lies_in_order(tensor: Tensor) -> bool:
    sizes = [_torch_private.hint_of(size) for size in tensor.shape]
    return all(
        size == 1 or _torch_private.hint_of(tensor.stride(dim)) == math.prod(sizes[dim + 1 :])
        for dim, size in enumerate(sizes)
    )


def _product_before(scores: fx.Node) -> fx.Node | None:
    waiting = [scores]
    for node in waiting:
        if node.target is _BMM:
            return node
        if _is_elementwise(node):
            same = (x for x in node.all_input_nodes if _elements(x) == _elements(scores))
            waiting += [x for x in same if x not in waiting]
    return None


def _made_from(sources: list[fx.Node], through: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The maps of the sources, and the other nodes that read one."""
    maps, readers = list(sources), set()
    for node in maps:
        for user in node.users:
            if user in through or _is_elementwise(user):
                maps += [] if user in maps else [user]
            elif user.target is not aten.sym_size.int:
                readers.add(user)
    return set(maps), readers


def _attention_around(of_scores: Any) -> _Attention | None:
    """None unless the scores and the weights serve only the products, a logsumexp and gradients."""
    softmax: Any = _reshapes_before(of_scores.args[1])[0]
    of_weights = _dropout_before(of_scores.args[0])
    if softmax.target is not _SOFTMAX or of_weights[0].target is not _BMM:
        return None
    product = _product_before(softmax.args[0])
    if product is None or (softmax.args[1] + 1) % _example(softmax).dim() != 0:
        return None
    maps, readers = _made_from([product, of_weights[0]], {softmax, of_scores})
    backward = {x for x in maps | readers if _torch_private.autograd_origin(x)[1]}
    readers -= {
        x for x in readers if x.target is _LOGSUMEXP and x.args[:2] == (softmax.args[0], [-1])
    }
    if generated.is_on_a_gpu(_example(product).device):  # which can afford this for a learned bias
        readers -= {x for x in backward if x.target is aten.sum.dim_IntList}
    if len(readers - backward) != 1 or any(x.target is not _BMM for x in readers):
        return None
    (result,) = readers - backward
    found = _Attention(product, softmax, result, of_weights, of_scores, maps - backward, backward)
    return found if _weighs_values(found) else None


def _weighs_values(found: _Attention) -> bool:
    """Whether each row of the result is the softmax's times the values, in both passes."""
    weights, values = found.result.args
    copies, result = _dropout_before(weights), _example(found.result)
    transposed: Any = found.of_weights[0].args[1]
    return (
        copies[0] is found.softmax
        and _factors_on(copies) == _factors_on(found.of_weights)
        and _sizes(weights)[-1] == _sizes(found.softmax)[-1]
        and transposed.target is aten.transpose.int
        and transposed.args == (values, 1, 2)
        and all(
            x.device == result.device and torch.promote_types(x.dtype, result.dtype) == x.dtype
            for x in map(_example, (*copies, *found.of_weights))
        )
    )


def _sizes(node: Any) -> list[int]:
    return [_torch_private.hint_of(size) for size in _example(node).shape]


def _gets_kernels(found: _Attention, options: Options) -> bool:
    query, result = _example(found.product.args[0]), _example(found.result)
    sizes = (*_example(found.product).shape[1:], query.size(-1), result.size(-1))
    return (
        min(_sizes(found.product)[1:]) >= generated.SHORTEST_IN_TRAINING
        and query.dtype == result.dtype
        and generated.has_tiled_kernels(result.device, result.dtype, sizes, options)
    )


def _number_in(node: fx.Node) -> Any:
    """That a factory fills its tensor with, or None."""
    if node.target in (aten.new_zeros.default, aten.new_ones.default):
        return int(node.target is aten.new_ones.default)
    fills = (aten.scalar_tensor.default, aten.full.default, aten.new_full.default)
    return node.args[-1] if node.target in fills else None


class _Logsumexp(NamedTuple):
    """`total` is the softmax's backward plus `gradient * exp(scores - value)`."""

    total: fx.Node
    gradient: Any
    value: Any


def _logsumexp_of(found: _Attention) -> _Logsumexp | None:
    total, *others = found.of_scores.users
    if others or total.target is not aten.add.Tensor or total.kwargs:
        return None
    term: Any = total.args[total.args[0] is found.of_scores]
    if not isinstance(term, fx.Node) or term.target is not _MUL:
        return None
    gradient, power = term.args
    if not isinstance(power, fx.Node) or power.target is not aten.exp.default:
        return None
    gap: Any = power.args[0]
    if gap.target is not aten.sub.Tensor or gap.kwargs or gap.args[0] is not found.softmax.args[0]:
        return None
    rows = [*_sizes(found.softmax)[:-1], 1]
    is_by_row = all(isinstance(x, fx.Node) and _sizes(x) == rows for x in (gradient, gap.args[1]))
    return _Logsumexp(total, gradient, gap.args[1]) if is_by_row else None


class _Recomputation:
    def __init__(self, found: _Attention) -> None:
        self._found = found
        self._graph = found.softmax.graph
        self._model = found.result  # whose source lines the new nodes get
        self._logsumexp = _logsumexp_of(found)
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
                    if is_score or node.target is not _BMM or _is_rearranged(source):
                        node.replace_input_with(source, self._repeated(source))
        self._restate_softmax_backward(weights, *statistics)
        for node in backward:
            if node.target is _BMM and node.args[1] in found.backward:
                self._put_weights_first(node)

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        given: Any = fx.node.map_arg((args, kwargs), _example)
        with _torch_private.tracing_like(_example(self._model)):
            node.meta = self._model.meta | {"val": target(*given[0], **given[1])}
        return node

    def _as_type_of(self, model: fx.Node, node: fx.Node) -> fx.Node:
        dtype = _example(model).dtype
        return node if _example(node).dtype == dtype else self._call(_CAST, node, dtype=dtype)

    def _widened(self, node: Any) -> fx.Node:
        wide = torch.promote_types(_example(node).dtype, torch.float32)
        return node if _example(node).dtype == wide else self._call(_CAST, node, dtype=wide)

    def _softmax_with_statistics(self) -> list[fx.Node]:
        """With each row's greatest score and weight: a finite fill would absorb a logsumexp."""
        softmax = self._found.softmax
        with self._graph.inserting_before(softmax):
            scores = self._widened(softmax.args[0])
            weights = self._call(_SOFTMAX, scores, -1, False)
            narrowed = self._as_type_of(softmax, weights)
        softmax.replace_all_uses_with(narrowed)
        return [
            narrowed,
            *(self._call(aten.amax.default, x, [-1], True) for x in (scores, weights)),
        ]

    def _weights(self, greatest_score: fx.Node, greatest_weight: fx.Node) -> fx.Node:
        scores = self._widened(self._repeated(self._found.softmax.all_input_nodes[0]))
        gaps = self._call(aten.sub.Tensor, scores, greatest_score)
        weights = self._call(_MUL, self._call(aten.exp.default, gaps), greatest_weight)
        is_hidden, bound = self._last_mask(scores)
        if is_hidden is None:
            return weights
        # Those weights are zero already, but this needs no product, and so lets tiles be skipped.
        rank, sizes = _example(scores).dim(), _sizes(is_hidden)
        shared = [d for d in range(-rank, 0) if d >= -2 or -d > len(sizes) or sizes[d] == 1]
        least = self._call(aten.amin.default, greatest_score, shared, True)
        is_zero = self._call(
            aten.logical_and.default, is_hidden, self._call(aten.gt.Scalar, least, bound)
        )
        return self._call(aten.masked_fill.Scalar, weights, is_zero, 0)

    def _last_mask(self, scores: Any) -> tuple[fx.Node | None, float]:
        """Where it hides a score, which has no weight if its row's greatest is above the number."""
        while scores.target is _CAST:
            scores = scores.args[0]
        follows = {self._repeats[x] for x in self._found.forward if x in self._repeats}
        others = [x for x in scores.all_input_nodes if x not in follows]
        if scores.target is aten.add.Tensor and len(others) == 1 and not scores.kwargs:
            return self._call(aten.le.Scalar, self._widened(others[0]), _MASKED), _MASKED / 2
        if scores.target in _FILLS and scores.args[0] in follows:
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
            if not isinstance(_example(fill), Tensor):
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
        example = _example(node)
        is_square = _sizes(node)[-2:] == _sizes(self._found.softmax)[-2:]
        is_factor = node in self._found.product.args
        is_positional = not example.is_floating_point() and not _is_drawn(node)
        is_cheap = _is_elementwise(node) and (is_square or is_positional)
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
            along = self._call(aten.sum.dim_IntList, self._call(_MUL, *terms), [-1], True)
            along = self._call(aten.view.default, along, self._shape_of(greatest_score))
            if self._logsumexp is not None:
                # Its gradient has exp(score - logsumexp), which is the weight times this.
                gap = self._call(aten.sub.Tensor, greatest_score, self._logsumexp.value)
                ratio = self._call(
                    aten.div.Tensor, self._call(aten.exp.default, gap), greatest_weight
                )
                along = self._call(
                    aten.sub.Tensor, along, self._call(_MUL, self._logsumexp.gradient, ratio)
                )
            of_weights = self._widened(product)
            for node in way:
                if node.target is not _CAST:
                    of_weights = self._call(node.target, of_weights, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
            gaps = self._call(aten.sub.Tensor, of_weights, along)
            restated = self._as_type_of(gradient, self._call(_MUL, gaps, weights))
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
        for source, node in reversed([*pairwise(way)]):
            if node.target is aten.permute.default:
                order: Any = [dim % _example(node).dim() for dim in node.args[1]]  # type: ignore[union-attr,operator]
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
            for dim, size in enumerate(_example(node).shape)
        ]

    def _put_weights_first(self, product: fx.Node) -> None:
        def transposed(node: Any) -> fx.Node:
            return self._call(aten.transpose.int, node, 1, 2)

        with self._graph.inserting_before(product):
            made = transposed(self._call(_BMM, *map(transposed, reversed(product.args))))
            made = self._call(aten.clone.default, made, memory_format=torch.contiguous_format)
        product.replace_all_uses_with(made)
        self._graph.erase_node(product)
