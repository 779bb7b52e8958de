"""Runs a vocabulary head and its loss on a few chunks of rows in turn, so that the logits of only
one exist at a time.

Computing them again in the backward would cost a fourth matmul. So the forward also takes each
chunk's gradients, as if the loss's own were 1, and the backward only scales them.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import fx

from ferrite import _torch_private
from ferrite._options import Options
from ferrite._rewrites.loss_heads import SUMS, Head, head_at, transposes
from ferrite._rewrites.row_regions import (
    ALONG_ROWS,
    PRODUCTS,
    REDUCTIONS,
    RESHAPES,
    SLICES,
    example,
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
        head = head_at(product) if chunks > 1 else None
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
    """The weight's gradient now exists beside a chunk, so the logits must be twice its size."""
    shapes = [shape_of(x) for x in (product, product.args[-2])]
    if shapes[0] is None or shapes[1] is None or _torch_private.autograd_origin(product)[1]:
        return 1
    (rows, width), depth = shapes[0], shapes[1][1]
    if is_forced:
        return min(rows, _MOST_CHUNKS) if width > depth else 1
    if rows * width < _FEWEST_LOGITS or width < 8 * depth or rows < 2 * depth:
        return 1
    return min(rows // _FEWEST_ROWS, _MOST_CHUNKS)


class _Chunking:
    def __init__(self, head: Head, chunks: int) -> None:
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
        turned = [x for result in head.results for x in transposes(result, region)]
        for node in sorted({*region.nodes, *head.results, *turned, *self._unscaled}, reverse=True):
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
        if node.target in PRODUCTS:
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
        if result.target in SUMS:
            target = aten.sum.default if result.target is aten.mean.default else result.target
            wide = torch.promote_types(example(result).dtype, torch.float32)
            return self._call(target, self._parts[result.args[0]], *result.args[1:], dtype=wide)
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
        if result.target in SUMS and result not in self._region.nodes:
            total = reduce(lambda a, b: self._call(aten.add.Tensor, a, b), pieces)
            if result.target is not aten.mean.default:
                return total
            return self._call(aten.div.Scalar, total, example(result.args[0]).numel())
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
