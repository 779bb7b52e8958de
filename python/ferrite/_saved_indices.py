"""Saves pooling's indices for the backward in the narrowest type that holds them."""

import math
import operator

import torch
from torch import fx

aten = torch.ops.aten

_NARROW = (torch.int16, torch.int32)


def narrow(forward: fx.GraphModule, backward: fx.GraphModule, public_outputs: int) -> None:
    arrivals = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    end = forward.graph.output_node()
    outputs = list(end.args[0])  # type: ignore[arg-type]
    for position, saved in enumerate(outputs):
        if position < public_outputs or not isinstance(saved, fx.Node):
            continue
        if saved.name not in arrivals or (dtype := _narrowest_for(saved)) is None:
            continue
        with forward.graph.inserting_after(saved):
            outputs[position] = narrowed = _cast(saved, dtype, saved)
        end.args = (tuple(outputs),)
        arrival = arrivals[saved.name]
        with backward.graph.inserting_before(min(arrival.users, default=None)):
            widened = _cast(arrival, torch.int64, saved)
        arrival.replace_all_uses_with(widened)
        widened.args = (arrival,)
        arrival.meta["val"] = narrowed.meta["val"]
        # The two passes know a saved value by its name.
        saved.name, narrowed.name = narrowed.name, saved.name
        forward.recompile()
        backward.recompile()


def _narrowest_for(node: fx.Node) -> torch.dtype | None:
    pool = node.args[0] if node.target is operator.getitem and node.args[1] == 1 else None
    if not isinstance(pool, fx.Node) or pool.target is not aten.max_pool2d_with_indices.default:
        return None
    plane = pool.all_input_nodes[0].meta["val"].shape[-2:]
    if not all(isinstance(size, int) for size in plane):
        return None
    return next((dtype for dtype in _NARROW if math.prod(plane) <= torch.iinfo(dtype).max), None)


def _cast(source: fx.Node, dtype: torch.dtype, model: fx.Node) -> fx.Node:
    node = source.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
    example = model.meta["val"]
    with example.fake_mode:
        node.meta = model.meta | {"val": example.to(dtype, copy=True)}
    return node
