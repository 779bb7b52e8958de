"""Recognises a vocabulary head whose loss and gradients can be taken a chunk of rows at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ferrite import _torch_private
from ferrite._rewrites.row_regions import (
    RowRegion,
    example,
    is_linear,
    is_pure,
    made_from,
    shape_of,
)

aten = torch.ops.aten

SUMS = (aten.sum.default, aten.mean.default, aten.sum.dim_IntList)


@dataclass
class Head:
    region: RowRegion
    # The nodes whose values later work needs: those of the region that have a number for each row,
    # products of its rows, and sums over them.
    results: list[fx.Node]
    of_loss: fx.Node | None  # the gradient that all the region's are multiples of
    gradients: set[fx.Node]  # all that is made from that one
    early: list[fx.Node]  # what the chunks need of the rest of the graph


def head_at(product: fx.Node) -> Head | None:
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
    inside = region.nodes | set(results) | {x for r in results for x in transposes(r, region)}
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
    return Head(region, results, of_loss, gradients, early)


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
        and (result.target is not aten.mean.default or result not in gradients)
    )


def transposes(result: fx.Node, region: RowRegion) -> list[fx.Node]:
    sources = result.all_input_nodes
    return [x for x in sources if x.target is aten.t.default and x.args[0] in region.nodes]


def _results_of(region: RowRegion) -> list[fx.Node] | None:
    """None if anything needs the whole of a wide node."""
    results = set()
    for node in region.nodes:
        for user in node.users.keys() - region.nodes:
            if not region.is_wide(node):
                results.add(node)
            elif _is_sum(user):
                results.add(user)
            elif example(node).dim() != 2:
                return None
            elif user.target is aten.t.default and all(_is_product(x, user, 0) for x in user.users):
                results.update(user.users)
            elif _is_product(user, node, 0) or _is_product(user, node, 1):
                results.add(user)
            else:
                return None
    return sorted(results)


def _is_product(node: fx.Node, operand: fx.Node, side: int) -> bool:
    return (
        node.target is aten.mm.default and node.args[side] is operand and shape_of(node) is not None
    )


def _is_sum(node: Any) -> bool:
    """Of everything, or over the rows."""
    if node.target not in SUMS or node.kwargs or not example(node).is_floating_point():
        return False
    return len(node.args) == 1 or (example(node.args[0]).dim(), node.args[1]) == (2, [0])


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

    taken = {x for result in results for x in (result, *transposes(result, region))}
    sources = {
        x for node in taken for x in ([node] if node in region.nodes else node.all_input_nodes)
    }
    sources &= region.nodes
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
