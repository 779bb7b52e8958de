"""Traces an exported program at one point of its range, and finds where else the trace holds."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from ferrite import _backend, _core, _repairs, _torch_private
from ferrite._cpython import run_tracer
from ferrite._export.dimensions import Conditions, Dimension, Point
from ferrite._export.program import FlatProgram, dense_strides
from ferrite._frontend import roles
from ferrite._frontend.dynamo_graph import example_of, modules_of
from ferrite._frontend.graph_compiler import GraphCompiler
from ferrite._frontend.sizes import INT64
from ferrite._frontend.snapshot import Snapshot
from ferrite._options import Options
from ferrite._runtime.compiled_graph import CompiledGraph


class InvalidSizesError(RuntimeError):
    """The program itself fails at these sizes."""


@dataclass(frozen=True)
class Traced:
    graph: CompiledGraph  # takes the inputs, the weights, and then its own constants
    written: set[int]  # by position among those


class _Examples(fx.Interpreter):
    """Notes each node's fake result, as Dynamo does."""

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, fx.GraphModule):
            return lambda *operands: _examples_of(result, operands)
        n.meta["example_value"] = result
        return result


def _examples_of(module: fx.GraphModule, operands: Sequence[Any]) -> Any:
    interpreter = _Examples(module)
    interpreter.extra_traceback = False
    return interpreter.run(*operands)


def _guard_assertions(module: fx.GraphModule) -> None:
    """What is asserted of the inputs' sizes is checked before a call, rather than within it."""
    for node in _torch_private.scalar_assertions(module.graph):
        claim: Any = node.args[0]
        claim = example_of(claim) if isinstance(claim, fx.Node) else claim
        if _torch_private.has_hints(claim):
            if not claim:
                raise InvalidSizesError(node.args[1])
            module.graph.erase_node(node)
    module.recompile()


class _InferenceCompiler(GraphCompiler):
    def __init__(self, settings: Options, program: FlatProgram) -> None:
        super().__init__(settings)
        self._program = program
        self.traced: Traced | None = None

    def forward(self, graph: fx.Graph, public_outputs: int | None) -> Callable[[list[Any]], Any]:
        """A package has none of AOTAutograd's wrappers, so they must have nothing to do."""
        first, count = len(self._program.inputs), self._program.weight_count
        outputs: Any = graph.output_node().args[0]
        inputs = graph.find_nodes(op="placeholder")
        if len(inputs) != first + count or len(outputs) != self._program.output_count:
            raise RuntimeError(
                "cannot export a program that has ordered effects, such as printing, or that "
                "changes the sizes or strides of an input"
            )
        roles.mark_parameters(graph, range(first, first + count))
        written = {i for i, is_written in _torch_private.written_inputs().items() if is_written}
        made: Any = super().forward(graph, public_outputs)
        self.traced = Traced(made, written)
        return made  # type: ignore[no-any-return]


class Trace:
    """A dimension that is 1 is traced as that, since PyTorch treats it unlike any other size."""

    def __init__(self, program: FlatProgram, dimensions: Sequence[Dimension], point: Point) -> None:
        self._program, self._dimensions, self._point = program, dimensions, point
        self._trace = _torch_private.SymbolicTrace()
        self._sizes: list[Any] = [
            self._trace.new_size(value, max(x.low, 2), None if x.high == INT64.max else x.high)
            if value > 1 and x.high > max(x.low, 2)
            else value
            for x, value in zip(dimensions, point, strict=True)
        ]
        self._symbols = [
            sympy.Dummy(integer=True) if isinstance(x, int) else _torch_private.expression_of(x)
            for x in self._sizes
        ]

    def conditions(self) -> list[_core.Expr]:
        """Where it would have gone as it has so far, to success or to failure."""
        bounds = []
        for symbol, size in zip(self._symbols, self._sizes, strict=True):
            low, high = (size, size) if isinstance(size, int) else _torch_private.bounds_of(size)
            bounds += [] if low is None else [symbol >= low]
            bounds += [] if high is None else [symbol <= high]
        conditions = Conditions(self._dimensions, self._symbols)
        return [conditions.truth(x) for x in (*bounds, *self._trace.guards())]

    def compile(self, settings: Options) -> Traced:
        module = self._program.new_module()
        try:
            with self._trace.faking():
                tensors = self._new_tensors()
                self._program.check_guards(tensors)
                _examples_of(module, tensors)
            for part in modules_of(module):
                _guard_assertions(part)
            if doubt := _repairs.rehearse(module):
                self._run_eagerly(module, doubt)
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise InvalidSizesError(f"the exported program fails: {error}") from error
        with self._trace.faking():
            tensors = self._new_tensors()  # the program may have written to the first ones
        compiler = _InferenceCompiler(settings, self._program)
        try:
            with self._trace.compiling():
                snapshot = Snapshot(module)
                _repairs.check_calls(module)
                run_tracer(_backend.trace, snapshot, tensors, settings, compiler)
        except (_repairs.Declined, _torch_private.TracingError) as reason:
            raise RuntimeError(f"cannot export the program, because {reason}") from reason
        assert compiler.traced is not None
        return compiler.traced

    def real_inputs(self) -> list[torch.Tensor] | None:
        """The export's examples, cut to this point's sizes. None if they are too small."""
        tensors = []
        for given in self._program.inputs:
            sizes = [self._evaluate(size, self._point) for size in given.example.shape]
            if given.real is None or any(map(operator.gt, sizes, given.real.shape)):
                return None
            strides = dense_strides(given.example, sizes)
            part = given.real[tuple(map(slice, sizes))]
            tensors.append(part.new_empty_strided(sizes, strides).copy_(part))
        return tensors

    def _run_eagerly(self, module: fx.GraphModule, doubt: str) -> None:
        """Eager raises its own error, or shows that the program is valid after all."""
        if (inputs := self.real_inputs()) is None:
            raise RuntimeError(doubt)
        weights = self._program.weights.tensors
        module.forward(*inputs, *(x.clone() for x in weights))

    def _new_tensors(self) -> list[torch.Tensor]:
        weights = self._program.weights.tensors
        tensors = []
        for like in (*(x.example for x in self._program.inputs), *weights):
            sizes = [self._evaluate(size, self._sizes) for size in like.shape]
            strides = dense_strides(like, sizes)
            tensors.append(
                torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
            )
        return tensors

    def _evaluate(self, size: Any, values: Sequence[Any]) -> Any:
        known = {x.symbol: value for x, value in zip(self._dimensions, values, strict=True)}
        return _value_of(sympy.sympify(_torch_private.expression_of(size)), known)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


def _value_of(expr: Any, known: dict[sympy.Symbol, Any]) -> Any:
    if expr.is_Integer or expr.is_Symbol:
        return known[expr] if expr.is_Symbol else int(expr)
    if (operation := _OPERATIONS.get(type(expr).__name__)) is None:
        raise RuntimeError(f"cannot export an input whose size is {expr}")
    return functools.reduce(operation, (_value_of(part, known) for part in expr.args))
