"""Finds the work on a wide product, in both passes, that treats each of its rows by itself."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _torch_private

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default)
RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)
SLICES = (aten.slice.Tensor, aten.slice_backward.default)
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.logsumexp.default)
# With the position of the dimension among their arguments.
ALONG_ROWS = {
    aten._softmax.default: 1,
    aten._log_softmax.default: 1,
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
    aten.gather.default: 1,
    aten.scatter_add.default: 1,
    aten.scatter.value: 1,
    aten.argmax.default: 1,
}
_MAPS = (aten._to_copy.default, aten.masked_fill.Scalar, aten.expand.default)

# By operator, the sets of its arguments that it is linear in.
_FIRST, _EITHER, _BOTH = [{0}], [{0}, {1}], [{0, 1}]
_LINEAR_IN: dict[Any, list[set[int]]] = {
    **dict.fromkeys(
        (*RESHAPES, *_MAPS, *SLICES, aten.neg.default, aten.select_backward.default), _FIRST
    ),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar, aten.mul.Scalar), _FIRST),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.tanh_backward.default), _FIRST),
    aten._softmax_backward_data.default: _FIRST,
    aten._log_softmax_backward_data.default: _FIRST,
    aten.mul.Tensor: _EITHER,
    aten.add.Tensor: _BOTH,
    aten.sub.Tensor: _BOTH,
    aten.where.self: [{1}, {2}, {1, 2}],
    aten.scatter_add.default: [{3}, {0, 3}],
    aten.new_zeros.default: _FIRST,
}


def example(node: Any) -> Tensor:
    found: Tensor = node.meta["val"]
    return found


def shape_of(node: fx.Node) -> tuple[int, ...] | None:
    """None unless it is a tensor of fixed sizes."""
    found = node.meta.get("val")
    is_fixed = isinstance(found, Tensor) and all(isinstance(size, int) for size in found.shape)
    return tuple(example(node).shape) if is_fixed else None


def made_from(sources: list[fx.Node]) -> set[fx.Node]:
    reached, waiting = set(sources), list(sources)
    while waiting:
        new = waiting.pop().users.keys() - reached
        reached |= new
        waiting += new
    return reached


def is_pure(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (is_random or node.is_impure() or _torch_private.is_checkpointed(node))


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    is_filled = value.target is aten.scalar_tensor.default and _is_zero(value.args[0])
    return is_filled or value.target in (aten.zeros.default, aten.new_zeros.default)


def is_linear(node: fx.Node, varying: set[fx.Node]) -> bool:
    """Whether scaling its arguments that vary scales its result alike."""
    places = {i for i, x in enumerate(node.args) if isinstance(x, fx.Node) and x in varying}
    added: dict[Any, set[int]] = {
        aten.where.self: {1, 2},
        aten.masked_fill.Scalar: {2},
        aten.scatter_add.default: {0},
    }
    return (
        places in _LINEAR_IN.get(node.target, [])
        and example(node).is_floating_point()
        and all(_is_zero(node.args[i]) for i in added.get(node.target, set()) - places)
    )


@dataclass
class RowRegion:
    """Each of its nodes has a row, or one number, for each of the product's rows.

    A slice may drop some of the rows, as the shift before a language model's loss does.
    """

    product: fx.Node
    nodes: set[fx.Node] = field(default_factory=set)
    shift: fx.Node | None = None

    def __post_init__(self) -> None:
        self.all_rows, self.width = example(self.product).shape
        self.rows = self.all_rows
        self.nodes.add(self.product)
        for node in sorted(made_from([self.product])):
            if not self.nodes.isdisjoint(node.all_input_nodes) and self._keeps_rows(node):
                self.nodes.add(node)
        # What fills whole rows, such as the one-hot labels, would otherwise be as large.
        waiting = [x for node in self.nodes - {self.product} for x in node.all_input_nodes]
        for node in waiting:
            is_large = any(map(self.is_wide, (node, *node.all_input_nodes)))
            if node not in self.nodes and is_large and self._keeps_rows(node):
                self.nodes.add(node)
                waiting += node.all_input_nodes

    def is_wide(self, node: fx.Node) -> bool:
        shape = shape_of(node)
        return bool(shape) and self.rows_of(node) > 0 and example(node).size(-1) == self.width

    def rows_of(self, node: fx.Node) -> int:
        """0 unless it has a row or a number for each of all the rows, or of those that are kept."""
        shape = shape_of(node)
        if not shape:
            return 0
        count = example(node).numel() // (self.width if shape[-1] == self.width else 1)
        return count if count in (self.rows, self.all_rows) else 0

    def is_same_in_each_row(self, node: fx.Node) -> bool:
        shape = shape_of(node)
        return (
            shape is not None
            and all(size == 1 for size in shape[:-1])
            and (example(node).numel() in (1, self.width))
        )

    def _keeps_rows(self, node: Any) -> bool:
        if node.op != "call_function" or shape_of(node) is None or not is_pure(node):
            return False
        if node.target in SLICES:
            return self._takes_slice(node)
        if not self.rows_of(node):
            return False
        if node.target in (aten.new_zeros.default, aten.zeros.default):
            return self.is_wide(node)
        sources = node.all_input_nodes
        if node.target in RESHAPES:
            return self.is_wide(node) == self.is_wide(sources[0]) and self.rows_of(sources[0]) > 0
        if node.target in REDUCTIONS or node.target in ALONG_ROWS:
            return self._runs_along_rows(node)
        is_map = node.target in _MAPS or torch.Tag.pointwise in getattr(node.target, "tags", ())
        return is_map and all(self._lines_up(x, node) for x in sources)

    def _runs_along_rows(self, node: Any) -> bool:
        source, place = node.args[0], ALONG_ROWS.get(node.target, 1)
        if not self.is_wide(source) or len(node.args) <= place or "dim" in node.kwargs:
            return False
        rank, dims = example(source).dim(), node.args[place]
        dims = list(dims) if isinstance(dims, list | tuple) else [dims]
        return dims in ([-1], [rank - 1]) and all(
            self._lines_up(x, source) and example(x).dim() == rank and self.rows_of(x) > 0
            for x in node.all_input_nodes
        )

    def _lines_up(self, operand: fx.Node, result: fx.Node) -> bool:
        """Whether broadcasting gives each of the result's rows the operand's own, or its only."""
        own, whole = shape_of(operand), shape_of(result) or ()
        if own in (whole, (*whole[:-1], 1) if self.is_wide(result) else whole):
            return True
        is_number = own is not None and example(operand).numel() == 1
        return is_number or (self.is_wide(result) and self.is_same_in_each_row(operand))

    def _takes_slice(self, node: Any) -> bool:
        source = node.args[0]
        if not self.is_wide(source) or example(node).size(-1) != self.width:
            return False
        if shape_of(source) == shape_of(node):
            return True
        if node.target is aten.slice.Tensor and self.shift is None and source in self.nodes:
            self.shift, self.rows = node, example(node).numel() // self.width
            return True
        shift: Any = self.shift
        return (
            node.target is aten.slice_backward.default
            and shift is not None
            and (shape_of(node), shape_of(source)) == (shape_of(shift.args[0]), shape_of(shift))
            and tuple(node.args[2:]) == (*shift.args[1:], 1)[:4]
        )
