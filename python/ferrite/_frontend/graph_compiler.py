"""Imports the forward, backward and inference graphs that AOTAutograd makes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ferrite import _report, _rewrites, _torch_private
from ferrite._core import Saved
from ferrite._frontend import roles
from ferrite._frontend.import_graph import ImportedGraph
from ferrite._frontend.values import has_memory
from ferrite._options import Options
from ferrite._runtime import build_ahead, entry, targets
from ferrite._runtime.backward.compiled import CompiledBackward
from ferrite._runtime.capture import marks
from ferrite._runtime.compiled_graph import CompiledGraph


def _imported(graph: fx.Graph) -> ImportedGraph:
    with _report.stage("import"):
        return ImportedGraph(graph)


class GraphCompiler:
    """Compiles the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(self, settings: Options) -> None:
        self._settings = settings
        self._saved: dict[str, Saved] = {}  # by name
        self._saved_orders: dict[str, list[int]] = {}
        self._decisions = _report.Decisions()

    def differentiated(self, joint: fx.Graph) -> None:
        self._decisions += _rewrites.apply(_rewrites.Stage.JOINT, joint, self._settings)

    def partitioned(self, partition: _torch_private.Partition) -> None:
        self._decisions += _rewrites.apply(_rewrites.Stage.PARTITION, partition, self._settings)

    def forward(self, graph: fx.Graph, public_outputs: int | None) -> Callable[[list[Any]], Any]:
        """Outputs after the public ones are only saved for the backward."""
        if public_outputs is None:
            self._decisions += _rewrites.apply(_rewrites.Stage.INFERENCE, graph, self._settings)
        imported = _imported(graph)
        if public_outputs is not None:
            imported.graph.public_outputs = public_outputs
        made = self._compiled_from(graph, imported, {}, is_training=public_outputs is not None)
        made.decisions, made.written = self._decisions, entry.written_inputs(graph)
        outputs: Any = graph.output_node().args[0]
        saved = () if public_outputs is None else outputs[public_outputs:]
        shared = imported.input_aliases
        self._saved = {
            node.name: Saved.SHARED if node.name in shared else Saved.DONATED
            for node in saved
            if isinstance(node, fx.Node)
        }
        orders = made.program().output_orders()
        self._saved_orders = {outputs[position].name: order for position, order in orders.items()}
        self._begin(made, imported)
        return made

    def backward(self, graph: fx.Graph) -> Callable[[list[Any]], Any]:
        """A saved tensor whose strides differ from these is copied on entry."""
        imported = _imported(graph)
        imported.graph.input_orders = {
            position: self._saved_orders[node.name]
            for position, node in enumerate(graph.find_nodes(op="placeholder"))
            if node.name in self._saved_orders
        }
        made = self._compiled_from(graph, imported, self._saved, is_training=True)
        inputs = graph.find_nodes(op="placeholder")
        tangents = [i for i, node in enumerate(inputs) if _torch_private.is_incoming_gradient(node)]
        in_memory = [i for i in tangents if has_memory(inputs[i].meta.get("val"))]
        compiled = CompiledBackward(made, tangents, in_memory)
        self._begin(compiled, imported)
        return compiled

    def _begin(self, made: CompiledGraph | CompiledBackward, imported: ImportedGraph) -> None:
        types = {targets.platform_of(device.type) for device in imported.devices}
        if build_ahead.is_worthwhile(imported.graph.operator_count, types, self._settings):
            made.build_ahead()

    def _compiled_from(
        self,
        graph: fx.Graph,
        imported: ImportedGraph,
        saved: Mapping[str, Saved],
        *,
        is_training: bool,
    ) -> CompiledGraph:
        roles.assign(imported.graph, graph, saved)
        return CompiledGraph(
            replace(self._settings, freeze=False) if is_training else self._settings,
            imported.graph.to_bytes(),
            imported.objects,
            imported.operator_names,
            imported.constants,
            imported.devices,
            {
                symbol: _torch_private.hint_of(x)
                for symbol, x in imported.numbers.items()
                if isinstance(x, torch.SymInt)
            },
            len(graph.output_node().args[0]),  # type: ignore[arg-type]
            marks.recordable_device(graph) if self._settings.capture else None,
        )
