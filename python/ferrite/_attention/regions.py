"""Picks the nodes of Dynamo's graph that may be part of attention, by name alone.

Names only bound the work. What the nodes mean is decided on their ATen operators.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from ferrite import _torch_private
from ferrite._frontend.dynamo_graph import (
    AUGMENTED,
    argument_of,
    example_of,
    is_mutable_operator,
    name_of,
    spelling_of,
)

DIRECT_CALL = "scaled_dot_product_attention"
_SOFTMAXES = {"softmax", "safe_softmax"}
_CONTRACTIONS = {"matmul", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot"}
_LAYOUTS = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze getitem getattr narrow
    transpose t permute swapaxes swapdims movedim moveaxis expand expand_as broadcast_to
    repeat_interleave contiguous clone to type type_as float double half bfloat16
    mT mH numpy_T matrix_H adjoint
"""
_ARITHMETIC = """
    add sub rsub subtract neg sqrt abs amax max detach dropout where masked_fill tril triu
    eq ne lt le gt ge and or xor invert logical_and logical_or logical_not bitwise_not
    bool int long cumsum diff cat repeat gather index_select clamp fill zero
    arange tensor scalar_tensor full ones zeros empty
    full_like ones_like zeros_like empty_like new_full new_ones new_zeros new_empty
"""
_AROUND_OPERANDS = {*_LAYOUTS.split(), "mul", "multiply", "div", "divide", "truediv"}
_AROUND_SCORES = _AROUND_OPERANDS | set(_ARITHMETIC.split())
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_COSTLY = {"amax", "max", "cumsum", "diff", "dropout", "gather", "index_select", "sqrt"}
_READERS = _AROUND_SCORES | _SOFTMAXES | _CONTRACTIONS | {DIRECT_CALL, "split", "chunk", "unbind"}
# The examples of earlier nodes no longer describe them after these, or the graph is differentiated
# in a way that the fused operator is not.
_SPOILERS = """
    t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ as_strided_ set_
    _make_dual
"""
# Nodes followed from a softmax in each direction, before giving up on a contraction.
_MOST_NODES = 64


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in _torch_private.leaves(example_of(node)) if isinstance(x, torch.Tensor)]


def is_in_place(node: fx.Node) -> bool:
    if spelling_of(node).strip("_") in AUGMENTED:
        return True
    if name_of(node) == "dropout" and (node.kwargs.get("inplace") or node.args[3:4] == (True,)):
        return True
    return node.op == "call_method" and is_mutable_operator(node)


def values_of_max(node: fx.Node) -> fx.Node | None:
    """If the node is a `max` along a dimension and only its values are used, their node."""
    used = [x for x in node.users if x.users]
    is_taken = used == [node.next] and name_of(node.next) == "getitem" and node.next.args[1] == 0
    return node.next if name_of(node) == "max" and is_taken and len(tensors_of(node)) == 2 else None


def may_write(node: fx.Node, operand: torch.Tensor) -> bool:
    if is_in_place(node) or "out" in node.kwargs or _torch_private.is_higher_order(node.target):
        return True
    name = name_of(node)
    if name in _READERS and not is_mutable_operator(node):
        return False
    return not name or "hook" in name or _torch_private.was_mutated(operand)


def _reach(
    start: Iterable[fx.Node],
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
    names: set[str],
    seen: set[fx.Node],
) -> Iterator[fx.Node]:
    """The nodes with these names that are not yet in `seen`, and the contractions beyond them."""
    pending = list(start)
    for node in pending:
        if node in seen or not _torch_private.is_plain_example(
            example_of(values_of_max(node) or node)
        ):
            continue
        if name_of(node) in names | _CONTRACTIONS and "out" not in node.kwargs:
            seen.add(node)
            yield node
            if name_of(node) in names:
                pending += neighbours(node)


def _sources(node: fx.Node) -> list[fx.Node]:
    """With the statements that change them in place, whose own results are often unused."""
    inputs = node.all_input_nodes
    return inputs + [u for x in inputs for u in x.users if is_in_place(u) and u < node]


def _leads_to_contraction(node: fx.Node, neighbours: Callable[[fx.Node], Any]) -> bool:
    reached = _reach(neighbours(node), neighbours, _AROUND_SCORES, set())
    nearest = zip(range(_MOST_NODES), reached, strict=False)
    return any(name_of(other) in _CONTRACTIONS for _, other in nearest)


def product_around_weights(node: fx.Node) -> fx.Node | None:
    """The contraction that alone reads the node, if that is a map of a softmax."""
    source = node.all_input_nodes[0]
    while name_of(source) in _CASTS:
        source = source.all_input_nodes[0]
    while len(node.users) == 1 and name_of(node := next(iter(node.users))) in _CASTS:
        continue
    is_attention = name_of(source) in _SOFTMAXES and name_of(node) in _CONTRACTIONS
    return node if is_attention and _torch_private.is_plain_example(example_of(node)) else None


def is_computed_cheaply(node: fx.Node, elements: int) -> bool:
    """Whether it is plain arithmetic on booleans, and on tensors of fewer elements than that."""
    waiting = [node]
    for each in waiting:
        numeric = [x for x in tensors_of(each) if x.dtype != torch.bool]
        if any(_torch_private.hint_of(x.numel()) >= elements for x in numeric):
            if name_of(each) not in _AROUND_SCORES - _COSTLY:
                return False
            waiting += [x for x in each.all_input_nodes if x not in waiting]
    return True


def give_meta(old: fx.Node, after: fx.Node) -> None:
    """To the new nodes between the two."""
    while (after := after.next) is not old:
        # AOTAutograd caches a method call only if its receiver has the key.
        after.meta = old.meta | {"example_value": None}


def _users(node: fx.Node) -> list[fx.Node]:
    return list(node.users)


def _views_after(node: fx.Node) -> list[fx.Node]:
    return list(node.users) if len(node.users) == 1 else []


def candidate_nodes(graph: fx.Graph) -> set[fx.Node]:
    spoilers = set(_SPOILERS.split())
    centres = [
        node
        for node in graph.nodes
        if name_of(node) == DIRECT_CALL
        or (
            name_of(node) in _SOFTMAXES
            and _leads_to_contraction(node, _sources)
            and _leads_to_contraction(node, _users)
        )
    ]
    centres = [node for node in centres if _torch_private.is_plain_example(example_of(node))]
    if not centres or any(spelling_of(node) in spoilers for node in graph.nodes):
        return set()
    chosen = set(centres)
    ends = [node for node in centres if name_of(node) == DIRECT_CALL]
    earlier: set[fx.Node] = set()
    for centre in centres:
        if name_of(centre) == DIRECT_CALL:
            mask = argument_of(centre, 3, "attn_mask")
            start = [node for node in _sources(centre) if mask in (node, *node.args[:1])]
        else:
            start = _sources(centre)
            chosen.update(_reach(centre.users, _users, _AROUND_SCORES, set()))
        chosen.update(_reach(start, _sources, _AROUND_SCORES, earlier))
    ends += [node for node in chosen if name_of(node) in _CONTRACTIONS]
    for end in ends:
        around = [
            *_reach(_sources(end), _sources, _AROUND_OPERANDS, set()),
            *_reach(_views_after(end), _views_after, _AROUND_OPERANDS, set()),
        ]
        chosen.update(node for node in around if name_of(node) not in _CONTRACTIONS)
    return chosen
