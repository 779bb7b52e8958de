"""Runs a vocabulary head and its loss on a few chunks of rows in turn, so that the logits of only
one exist at a time.

Computing them again in the backward would cost a fourth matmul. So the forward also takes each
chunk's gradients, as if the loss's own were 1, and the backward only scales them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx

from ferrite import _torch_private
from ferrite._options import Options
from ferrite._rewrites.row_regions import (
    ALONG_ROWS,
    PRODUCTS,
    REDUCTIONS,
    RESHAPES,
    SLICES,
    RowRegion,
    example,
    is_linear,
    is_pure,
    made_from,
    shape_of,
)

aten = torch.ops.aten

_FEWEST_LOGITS = 1 << 26
_FEWEST_ROWS = 1024  # of a chunk, for its matmuls to run at full speed
_MOST_CHUNKS = 4  # the weight's gradient is rounded once for each
_ROW_GRAIN = 128

# The partitioner would leave to the backward whatever the forward has no use for.
_pin = _torch_private.define_operator("pin(Tensor early) -> ()", lambda _: None, lambda _: None)
fx.node.has_side_effect(_pin)


def chunk(graph: fx.Graph, options: Options) -> int:
    """Takes a joint or an inference graph. Returns how many heads it changed."""
    count = 0
    for product in [x for op in PRODUCTS for x in graph.find_nodes(op="call_function", target=op)]:
        # An earlier head may have taken it.
        chunks = _chunks_for(product, "chunked_loss" in options.enable) if product.users else 1
        head = _head_at(product) if chunks > 1 else None
        if head is not None:
            _Chunking(head, chunks).apply()
            count += 1
    return count


def unpin(partition: _torch_private.Partition, _: Options) -> int:
    for graph in (partition.joint, partition.forward.graph):
        for node in graph.find_nodes(op="call_function", target=_pin):
            graph.erase_node(node)
    return 0


def _chunks_for(product: Any, is_forced: bool) -> int:
    """A chunk is no smaller than the weight, whose gradient now exists beside it."""
    shapes = [shape_of(x) for x in (product, product.args[-2])]
    if shapes[0] is None or shapes[1] is None or _torch_private.autograd_origin(product)[1]:
        return 1
    (rows, width), depth = shapes[0], shapes[1][1]
    if is_forced:
        return min(rows, _MOST_CHUNKS) if width > depth else 1
    if rows * width < _FEWEST_LOGITS or width < 8 * depth:
        return 1
    return min(rows // max(depth, _FEWEST_ROWS), _MOST_CHUNKS)


@dataclass
class _Head:
    region: RowRegion
    # The nodes whose values later work needs: those of the region that have a number for each row,
    # products of its rows, and sums over them.
    results: list[fx.Node]
    of_loss: fx.Node | None  # the gradient that all the region's are multiples of
    gradients: set[fx.Node]  # all that is made from that one
    early: list[fx.Node]  # what the chunks need of the rest of the graph


def _head_at(product: fx.Node) -> _Head | None:
    if not is_pure(product) or product.kwargs:
        return None
    if product.target is aten.addmm.default and example(product.args[0]).dim() != 1:
        return None
    region = RowRegion(product)
    results = _results_of(region)
    if not results or region.width in (region.rows, region.all_rows):
        return None
    inputs = product.graph.find_nodes(op="placeholder")
    backward = made_from([x for x in inputs if _torch_private.is_incoming_gradient(x)])
    inside = region.nodes | set(results) | {x for r in results for x in _transposes(r, region)}
    later = made_from([product])
    of_loss = None
    if not backward.isdisjoint(inside):
        of_loss = _gradient_of_loss(inside, backward, later)
        # Before a loss scale is applied, most of the logits' gradients would vanish in fp16.
        if of_loss is None or example(product).dtype == torch.float16:
            return None
    gradients = made_from([of_loss]) if of_loss is not None else set()
    early = _needs(inside, of_loss)
    if (
        not all(is_linear(x, gradients) for x in region.nodes & gradients)
        or not all(_can_assemble(x, region, inside, gradients) for x in results)
        or not (later - gradients).isdisjoint(early)
        or not all(is_pure(x) or x < product for x in early)
        or not _fits_shift(region, results, gradients)
    ):
        return None
    return _Head(region, results, of_loss, gradients, early)


def _can_assemble(
    result: fx.Node, region: RowRegion, inside: set[fx.Node], gradients: set[fx.Node]
) -> bool:
    """Whether its value can be put together from the chunks', after the last of them."""
    if not example(result).is_contiguous():
        return False
    operands = [x for x in result.args if isinstance(x, fx.Node)]
    return result in region.nodes or (
        inside.isdisjoint(result.users)
        and sum(x in inside for x in operands) == 1
        and sum(x in gradients for x in operands) <= 1
    )


def _transposes(result: fx.Node, region: RowRegion) -> list[fx.Node]:
    sources = result.all_input_nodes
    return [x for x in sources if x.target is aten.t.default and x.args[0] in region.nodes]


def _results_of(region: RowRegion) -> list[fx.Node] | None:
    """None if anything needs the whole of a wide node."""
    results = set()
    for node in region.nodes:
        for user in node.users.keys() - region.nodes:
            if not region.is_wide(node):
                results.add(node)
            elif example(node).dim() != 2:
                return None
            elif user.target is aten.t.default and all(_is_product(x, user, 0) for x in user.users):
                results.update(user.users)
            elif _is_product(user, node, 0) or _is_product(user, node, 1) or _sums_rows(user):
                results.add(user)
            else:
                return None
    return sorted(results)


def _is_product(node: fx.Node, operand: fx.Node, side: int) -> bool:
    return (
        node.target is aten.mm.default and node.args[side] is operand and shape_of(node) is not None
    )


def _sums_rows(node: Any) -> bool:
    return node.target is aten.sum.dim_IntList and list(node.args[1]) == [0] and not node.kwargs


def _gradient_of_loss(
    inside: set[fx.Node], backward: set[fx.Node], later: set[fx.Node]
) -> fx.Node | None:
    """The earliest number that the gradients inside are linear in. It is likeliest to be 1."""
    frontier = {x for node in inside for x in node.all_input_nodes if x in backward} - inside
    found = None
    while frontier:
        latest = max(frontier)
        if len(frontier) == 1 and shape_of(latest) == ():
            found = latest
        others = set(latest.all_input_nodes) - backward
        if not is_linear(latest, backward) or not later.isdisjoint(others):
            break
        frontier = (frontier | set(latest.all_input_nodes)) - others - {latest}
    return found


def _needs(inside: set[fx.Node], of_loss: fx.Node | None) -> list[fx.Node]:
    """The other nodes that those need, back to the first of them."""
    first, needed, waiting = min(inside), set(), list(inside)
    while waiting:
        for source in waiting.pop().all_input_nodes:
            is_new = source not in needed and source not in inside and source is not of_loss
            if is_new and source > first:
                needed.add(source)
                waiting.append(source)
    return sorted(needed)


def _fits_shift(region: RowRegion, results: list[fx.Node], gradients: set[fx.Node]) -> bool:
    """Only the kept rows are computed, so the others must be unused, or have gradients of zero."""
    if region.shift is None:
        return True

    def has_all_rows(node: fx.Node) -> bool:
        return region.rows_of(node) == region.all_rows

    sources = [
        x
        for result in results
        for x in (
            [result]
            if result in region.nodes
            else [*result.args, *(t.args[0] for t in _transposes(result, region))]
        )
        if x in region.nodes
    ]
    given = {x for node in region.nodes for x in node.all_input_nodes} - region.nodes
    return (
        all(x in gradients and region.is_wide(x) for x in filter(has_all_rows, sources))
        and all(region.rows_of(x) == region.rows for x in given & gradients)
        and all(
            x.target is aten.slice_backward.default
            or all(has_all_rows(y) for y in gradients.intersection(x.all_input_nodes))
            for x in filter(has_all_rows, region.nodes & gradients)
        )
    )


class _Chunking:
    def __init__(self, head: _Head, chunks: int) -> None:
        self._head, self._region = head, head.region
        self._graph = head.region.product.graph
        self._model = head.region.product  # whose source lines the new nodes get
        rows = head.region.rows
        grain = _ROW_GRAIN if rows >= chunks * _ROW_GRAIN else 1
        self._length = -(-rows // (chunks * grain)) * grain
        self._unscaled: dict[fx.Node, fx.Node] = {}  # as they are if the loss's gradient is 1
        self._matrices: dict[fx.Node, fx.Node] = {}
        self._parts: dict[fx.Node, fx.Node] = {}  # in the chunk at hand
        self._bounds = (0, 0)

    def apply(self) -> None:
        head, region = self._head, self._region
        users = [x for result in head.results for x in result.users if x not in region.nodes]
        start = min([*users, *(set(head.results) - region.nodes)])
        pieces: dict[fx.Node, list[fx.Node]] = {result: [] for result in head.results}
        with self._graph.inserting_before(start):
            self._bring_forward(start)
            for first in range(0, region.rows, self._length):
                self._parts, self._bounds = {}, (first, min(first + self._length, region.rows))
                for node in sorted(region.nodes):
                    self._parts[node] = self._restated(node)
                for result, made in pieces.items():
                    made.append(self._piece(result, made[-1] if made else None))
            wholes = {result: self._whole(result, made) for result, made in pieces.items()}
        for result, whole in wholes.items():
            self._replace(result, whole)
        transposes = [x for result in head.results for x in _transposes(result, region)]
        for node in sorted(
            {*region.nodes, *head.results, *transposes, *self._unscaled}, reverse=True
        ):
            if not node.users:
                self._graph.erase_node(node)

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        given: Any = fx.node.map_arg((args, kwargs), example)
        with _torch_private.tracing_like(example(self._model)):
            node.meta = self._model.meta | {"val": target(*given[0], **given[1])}
        _torch_private.keep_in_forward(node)
        return node

    def _bring_forward(self, start: fx.Node) -> None:
        head = self._head
        if head.of_loss is not None:
            kind = {"dtype": example(head.of_loss).dtype, "device": example(head.of_loss).device}
            self._unscaled[head.of_loss] = self._call(aten.full.default, [], 1, **kind)
        for node in head.early:
            if node in head.gradients:
                given: Any = fx.node.map_arg((node.args, node.kwargs), self._outside)
                self._unscaled[node] = self._call(node.target, *given[0], **given[1])  # type: ignore[arg-type]
            elif node > start:
                start.prepend(node)

    def _outside(self, node: fx.Node) -> fx.Node:
        return self._unscaled.get(node, node)

    def _rows(self, node: fx.Node, width: int) -> fx.Node:
        """The chunk's rows of a node outside the region, as a matrix of this width."""
        if node not in self._matrices:
            whole, shift = self._outside(node), self._region.shift
            if shift is not None and example(node).numel() == self._region.all_rows * width:
                whole = self._reshaped(whole, [*example(shift.args[0]).shape[:-1], width])
                whole = self._call(aten.slice.Tensor, whole, *shift.args[1:])
            self._matrices[node] = self._reshaped(whole, [self._region.rows, width])
        return self._call(aten.slice.Tensor, self._matrices[node], 0, *self._bounds)

    def _reshaped(self, node: fx.Node, shape: list[int]) -> fx.Node:
        if list(example(node).shape) == shape:
            return node
        if not example(node).is_contiguous():
            node = self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self._call(aten.view.default, node, shape)

    def _part(self, node: fx.Node) -> fx.Node:
        region = self._region
        if node in region.nodes:
            return self._parts[node]
        if region.is_same_in_each_row(node):
            shape = list(example(node).shape[-1:])
            return self._reshaped(self._outside(node), shape)
        return self._rows(node, region.width if region.is_wide(node) else 1)

    def _restated(self, node: Any) -> fx.Node:
        """The node for the chunk's rows, as a matrix."""
        region, rows = self._region, self._bounds[1] - self._bounds[0]
        shape = [rows, region.width if region.is_wide(node) else 1]
        self._model = node
        if node is region.product:
            *bias, x, weight = node.args
            return self._call(node.target, *bias, self._rows(x, example(x).size(1)), weight)
        if node.target in (aten.new_zeros.default, aten.zeros.default):
            kind = {"dtype": example(node).dtype, "device": example(node).device}
            return self._call(aten.zeros.default, shape, **kind)
        given: Any = fx.node.map_arg((node.args, node.kwargs), self._part)
        args, kwargs = list(given[0]), dict(given[1])
        if node.target in RESHAPES or node.target in SLICES:
            return args[0]  # type: ignore[no-any-return]
        if node.target is aten.expand.default:
            args[1] = shape
        elif node.target in REDUCTIONS or node.target is aten.argmax.default:
            kwargs.pop("keepdim", None)
            args[1:3] = [[1] if node.target in REDUCTIONS else 1, True]
        elif node.target in ALONG_ROWS:
            args[ALONG_ROWS[node.target]] = 1
        return self._call(node.target, *args, **kwargs)

    def _is_summed(self, result: fx.Node) -> bool:
        """Whether each chunk adds to all of it."""
        is_by_row = result in self._region.nodes or (
            result.target is aten.mm.default and result.args[0] in self._region.nodes
        )
        return not is_by_row

    def _piece(self, result: Any, earlier: fx.Node | None) -> fx.Node:
        """Of a product that is summed, this includes the earlier piece."""
        self._model = result
        if result in self._region.nodes:
            return self._parts[result]
        if result.target is aten.sum.dim_IntList:
            wide = torch.promote_types(example(result).dtype, torch.float32)
            return self._call(
                result.target, self._parts[result.args[0]], *result.args[1:], dtype=wide
            )
        left, right = result.args
        if not self._is_summed(result):
            return self._call(aten.mm.default, self._parts[left], self._outside(right))
        if right in self._region.nodes:
            if left not in self._matrices:
                self._matrices[left] = self._call(aten.t.default, self._outside(left))
            left, right = (
                self._rows(self._matrices[left], example(left).size(0)),
                self._parts[right],
            )
        else:
            left, right = self._parts[left.args[0]], self._rows(right, example(right).size(1))
        factors = self._call(aten.t.default, left), right
        if earlier is None:
            return self._call(aten.mm.default, *factors)
        return self._call(aten.addmm.default, earlier, *factors)

    def _whole(self, result: fx.Node, pieces: list[fx.Node]) -> fx.Node:
        self._model = result
        if result.target is aten.sum.dim_IntList and result not in self._region.nodes:
            return reduce(lambda a, b: self._call(aten.add.Tensor, a, b), pieces)
        if self._is_summed(result):
            return pieces[-1]
        whole, shift = self._call(aten.cat.default, pieces), self._region.shift
        if shift is not None and example(whole).numel() != example(result).numel():
            width = example(result).size(-1)
            kept, full = ([*example(x).shape[:-1], width] for x in (shift, shift.args[0]))
            bounds = (*shift.args[1:], 1)[:4]
            whole = self._call(
                aten.slice_backward.default, self._reshaped(whole, kept), full, *bounds
            )
        return self._reshaped(whole, list(example(result).shape))

    def _replace(self, result: fx.Node, whole: fx.Node) -> None:
        self._model, dtype = result, example(result).dtype
        if result in self._head.gradients:
            with self._graph.inserting_before(whole.next):
                pin = self._graph.call_function(_pin, (whole,))
            pin.meta = {"val": None}
            _torch_private.keep_in_forward(pin)
            with self._graph.inserting_before(result.next):
                wide = torch.promote_types(dtype, torch.float32)
                widened = self._call(aten._to_copy.default, whole, dtype=wide)
                scaled = self._call(aten.mul.Tensor, widened, self._head.of_loss)
                whole = self._call(aten._to_copy.default, scaled, dtype=dtype)
            for node in (widened, scaled, whole):
                _torch_private.keep_in_backward(node)
        elif example(whole).dtype != dtype:
            with self._graph.inserting_before(whole.next):
                whole = self._call(aten._to_copy.default, whole, dtype=dtype)
        result.replace_all_uses_with(whole, lambda user: user not in self._region.nodes)
