"""Finds spelled-out attention and its backward in a joint graph."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._attention import generated

aten = torch.ops.aten

BMM, SOFTMAX = aten.bmm.default, aten._softmax.default
SOFTMAX_BACKWARD, CAST = aten._softmax_backward_data.default, aten._to_copy.default
MUL, _LOGSUMEXP = aten.mul.Tensor, aten.logsumexp.default
_COPIES = (CAST, aten.clone.default, aten._unsafe_view.default)
FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)


@dataclass(frozen=True)
class JointAttention:
    product: fx.Node  # of the queries and the keys
    softmax: fx.Node
    result: fx.Node
    of_weights: list[fx.Node]  # the product that gives their gradient, and its way to the softmax
    of_scores: fx.Node  # the softmax's backward
    forward: set[fx.Node]  # the scores, the weights and all between
    backward: set[fx.Node]  # all that is made from those, or from their gradients


def example_of(node: Any) -> Tensor:
    example: Tensor = node.meta["val"]
    return example


def is_copy(node: fx.Node) -> bool:
    return node.target in _COPIES or getattr(node.target, "is_view", False)


def is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_plain = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_map = is_plain or is_copy(node) or node.target in FILLS
    return is_map and isinstance(node.meta.get("val"), Tensor)


def _elements(node: fx.Node) -> int:
    example = node.meta.get("val")
    return _torch_private.hint_of(example.numel()) if isinstance(example, Tensor) else 0


def _reshapes_before(node: Any) -> list[fx.Node]:
    """The node, and first what it is a copy of with the elements in the same order."""
    source = node.args[0] if is_copy(node) else None
    if source is None or _elements(source) != _elements(node):
        return [node]
    is_in_order = all(_lies_in_order(example_of(x)) for x in (source, node))
    return [*_reshapes_before(source), node] if is_in_order else [node]


def _dropout_before(node: Any) -> list[fx.Node]:
    """As `_reshapes_before`, but the way may pass one multiplication by a tensor."""
    way = _reshapes_before(node)
    if way[0].target is not MUL or not isinstance(way[0].args[1], fx.Node):
        return way
    source: Any = way[0].args[0]
    is_plain = sizes_of(source) == sizes_of(way[0]) and _lies_in_order(example_of(way[0]))
    return [*_reshapes_before(source), *way] if is_plain else way


def _factors_on(way: list[fx.Node]) -> list[Any]:
    return [node.args[1] for node in way if node.target is MUL]


def _lies_in_order(tensor: Tensor) -> bool:
    sizes = [_torch_private.hint_of(size) for size in tensor.shape]
    return all(
        size == 1 or _torch_private.hint_of(tensor.stride(dim)) == math.prod(sizes[dim + 1 :])
        for dim, size in enumerate(sizes)
    )


def _product_before(scores: fx.Node) -> fx.Node | None:
    waiting = [scores]
    for node in waiting:
        if node.target is BMM:
            return node
        if is_elementwise(node):
            same = (x for x in node.all_input_nodes if _elements(x) == _elements(scores))
            waiting += [x for x in same if x not in waiting]
    return None


def _made_from(sources: list[fx.Node], through: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The maps of the sources, and the other nodes that read one."""
    maps, readers = list(sources), set()
    for node in maps:
        for user in node.users:
            if user in through or is_elementwise(user):
                maps += [] if user in maps else [user]
            elif user.target is not aten.sym_size.int:
                readers.add(user)
    return set(maps), readers


def attention_around(of_scores: Any) -> JointAttention | None:
    """None unless the scores and the weights serve only the products, a logsumexp and gradients."""
    softmax: Any = _reshapes_before(of_scores.args[1])[0]
    of_weights = _dropout_before(of_scores.args[0])
    if softmax.target is not SOFTMAX or of_weights[0].target is not BMM:
        return None
    product = _product_before(softmax.args[0])
    if product is None or (softmax.args[1] + 1) % example_of(softmax).dim() != 0:
        return None
    maps, readers = _made_from([product, of_weights[0]], {softmax, of_scores})
    backward = {x for x in maps | readers if _torch_private.autograd_origin(x)[1]}
    readers -= {
        x for x in readers if x.target is _LOGSUMEXP and x.args[:2] == (softmax.args[0], [-1])
    }
    if generated.is_on_a_gpu(
        example_of(product).device
    ):  # which can afford this for a learned bias
        readers -= {x for x in backward if x.target is aten.sum.dim_IntList}
    if len(readers - backward) != 1 or any(x.target is not BMM for x in readers):
        return None
    (result,) = readers - backward
    found = JointAttention(
        product, softmax, result, of_weights, of_scores, maps - backward, backward
    )
    return found if _weighs_values(found) else None


def _weighs_values(found: JointAttention) -> bool:
    """Whether each row of the result is the softmax's times the values, in both passes."""
    weights, values = found.result.args
    copies, result = _dropout_before(weights), example_of(found.result)
    transposed: Any = found.of_weights[0].args[1]
    return (
        copies[0] is found.softmax
        and _factors_on(copies) == _factors_on(found.of_weights)
        and sizes_of(weights)[-1] == sizes_of(found.softmax)[-1]
        and transposed.target is aten.transpose.int
        and transposed.args == (values, 1, 2)
        and all(
            x.device == result.device and torch.promote_types(x.dtype, result.dtype) == x.dtype
            for x in map(example_of, (*copies, *found.of_weights))
        )
    )


def sizes_of(node: Any) -> list[int]:
    return [_torch_private.hint_of(size) for size in example_of(node).shape]


class _Logsumexp(NamedTuple):
    """`total` is the softmax's backward plus `gradient * exp(scores - value)`."""

    total: fx.Node
    gradient: Any
    value: Any


def logsumexp_of(found: JointAttention) -> _Logsumexp | None:
    total, *others = found.of_scores.users
    if others or total.target is not aten.add.Tensor or total.kwargs:
        return None
    term: Any = total.args[total.args[0] is found.of_scores]
    if not isinstance(term, fx.Node) or term.target is not MUL:
        return None
    gradient, power = term.args
    if not isinstance(power, fx.Node) or power.target is not aten.exp.default:
        return None
    gap: Any = power.args[0]
    if gap.target is not aten.sub.Tensor or gap.kwargs or gap.args[0] is not found.softmax.args[0]:
        return None
    rows = [*sizes_of(found.softmax)[:-1], 1]
    is_by_row = all(isinstance(x, fx.Node) and sizes_of(x) == rows for x in (gradient, gap.args[1]))
    return _Logsumexp(total, gradient, gap.args[1]) if is_by_row else None
