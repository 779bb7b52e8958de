"""Ferrite's own compile time and memory on long graphs, without PyTorch's front end.

    python scaling.py [--sizes 5000,50000]

Prints one JSON line per shape of graph, with the first call's figures at each size. Each is taken
in a process of its own, with the kernels already in the cache.
"""

import argparse
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ferrite._frontend import graph_compiler
from ferrite._frontend.parse_options import parse_options

aten = torch.ops.aten

Add = Callable[..., fx.Node]
WIDTH = 16


def chain(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    for _ in range(layers):
        x = add(aten.tanh.default, add(aten.mul.Tensor, x, 1.5))
    return [x]


def network(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    weight = x
    for _ in range(layers // 3):
        hidden = add(aten.gelu.default, add(aten.mm.default, x, add(aten.t.default, weight)))
        x = add(aten._softmax.default, add(aten.add.Tensor, hidden, x), 1, False)
        x = add(aten.mul.Tensor, x, weight)
    return [x]


def reductions(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    for layer in range(layers):
        x = add(aten.sub.Tensor, x, add(aten.mean.dim, x, [layer // 4 % 2], True))
    return [x]


def fan(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    """As an optimiser's step is: many outputs that share an input."""
    outputs = [x]
    for _ in range(layers):
        outputs.append(add(aten.add.Tensor, add(aten.sin.default, outputs[-1]), x))
    return outputs[1:]


def views(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    for _ in range(layers):
        x = add(aten.t.default, add(aten.t.default, x))
    return [add(aten.sin.default, x)]


def shuffles(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    for _ in range(layers):
        x = add(aten.roll.default, add(aten.flip.default, x, [1]), [3])
    return [x]


def products(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    """A long sum, which fusion would have keep every operand alive."""
    total = rows = add(aten.repeat.default, x, [16, 1])
    for _ in range(layers // 2):
        x = add(aten.sin.default, x)
        total = add(aten.add.Tensor, total, add(aten.relu.default, add(aten.mm.default, rows, x)))
    return [total]


def cat(add: Add, x: fx.Node, layers: int) -> list[fx.Node]:
    """Of an input for each operator that was asked for, with 50 different lengths."""
    pieces = [x]
    for number in range(1, 2 * layers):
        pieces.append(x.graph.placeholder(f"x{number}"))
        pieces[-1].meta["val"] = torch.rand(2 + number % 50, WIDTH)
    return [add(aten.cat.default, pieces)]


SHAPES = {
    shape.__name__: shape
    for shape in (chain, network, reductions, fan, views, shuffles, products, cat)
}


def built(shape: str, operators: int, example: torch.Tensor) -> fx.GraphModule:
    graph = fx.Graph()

    def add(op: Any, *arguments: Any) -> fx.Node:
        node = graph.call_function(op, arguments)
        node.meta["val"] = op(*fx.node.map_arg(arguments, lambda x: x.meta["val"]))
        return node

    x = graph.placeholder("x")
    x.meta["val"] = example
    graph.output(SHAPES[shape](add, x, operators // 2))
    return fx.GraphModule({}, graph)


def resident_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(shape: str, operators: int) -> dict[str, float]:
    module = built(shape, operators, torch.rand(WIDTH, WIDTH))
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    memory, start = resident_megabytes(), time.process_time()
    graph_compiler.GraphCompiler(parse_options(None, None)).forward(module.graph, None)(inputs)
    seconds = time.process_time() - start
    return {"seconds": round(seconds, 3), "peak_mb": round(resident_megabytes() - memory, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="5000,50000")
    parser.add_argument("--only", default=",".join(SHAPES))
    options = parser.parse_args()
    sizes = [int(size) for size in options.sizes.split(",")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for shape in options.only.split(","):
            pool.apply(measure, (shape, sizes[0]))
            figures = {size: pool.apply(measure, (shape, size)) for size in sizes}
            ratio = round(figures[sizes[-1]]["seconds"] / figures[sizes[0]]["seconds"], 1)
            print(json.dumps({"case": shape, "ratio": ratio} | figures), flush=True)


if __name__ == "__main__":
    main()
