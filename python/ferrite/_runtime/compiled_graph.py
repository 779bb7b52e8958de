"""A forward, backward or inference graph between tracing and running. It can be pickled."""

import operator
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ferrite import _core, _report, _torch_private
from ferrite._debug.instrumentation import Instrumentation
from ferrite._frontend import artifacts
from ferrite._frontend.values import core_device
from ferrite._options import Options
from ferrite._runtime import build_ahead, entry, framework, targets
from ferrite._runtime.frozen import FrozenRun

_PORTABLE = (torch.dtype, torch.layout, int, complex)
# Autograd's threads may reach one backward together.
_loading = threading.RLock()


@dataclass(frozen=True)
class _OperatorName:
    name: str


@dataclass
class CompiledGraph:
    settings: Options
    graph: bytes
    objects: list[Any]
    operator_names: dict[int, str]  # of the objects that call an operator
    constants: list[torch.Tensor]
    devices: set[torch.device]
    example_sizes: dict[int, int]  # by symbol, for a reproducer
    output_count: int
    capture: torch.device | None  # whose work is replayed as device graphs
    written: dict[int, bool] = field(default_factory=dict)
    decisions: _report.Decisions = field(default_factory=_report.Decisions)
    _program: _core.Program | None = None
    _run: Callable[[list[Any]], Any] | None = None

    def program(self) -> _core.Program:
        """Compiles it if need be. A backward may never run, so it waits for its first call."""
        with _loading:
            if self._program is None:
                self._program, self._run = self._compile()
            return self._program

    def __call__(self, arguments: list[Any]) -> Any:
        arguments += self.constants
        while self._run is None:
            self.program()
        if _torch_private.function_mode_count() or _torch_private.dispatch_mode_count():
            with _torch_private.without_meddling_modes():
                return self._run(arguments)
        return self._run(arguments)

    def build_ahead(self) -> None:
        """A backward is compiled aside, as reports are to hear of it only if it runs."""

        def build() -> None:
            (self._program or self._planned(*self._parts())).build_ahead()

        build_ahead.start(build)

    def program_for_later_gpus(self) -> _core.Program | None:
        """None if it runs on no GPU. No timing here can choose a matmul for them."""
        settings = replace(self.settings, disable=self.settings.disable | {"matmul_kernel"})
        graph, objects, by_device = self._parts()
        portable = {device: x for device, own in by_device.items() if (x := own.portable())}
        if not portable:
            return None
        return replace(self, settings=settings)._planned(graph, objects, by_device | portable)

    def _parts(self) -> tuple[_core.Graph, list[Any], dict[torch.device, _core.Target]]:
        by_device = targets.targets_for(self.devices, self.settings)
        return _core.Graph.from_bytes(self.graph), list(map(_resolved, self.objects)), by_device

    def _compile(self) -> tuple[_core.Program, Callable[[list[Any]], Any]]:
        graph, objects, by_device = self._parts()
        instrumentation = Instrumentation(objects, self.settings)
        with instrumentation.compiling(graph, self.example_sizes):
            program = self._planned(graph, objects, by_device, instrumentation.trace)
        _report.record_decisions(self.decisions)
        run = instrumentation.runner(program)
        if self.written:
            run = entry.declining_overlap(run, self.written)
        return program, FrozenRun(program, run) if program.frozen_inputs() else run

    def _planned(
        self,
        graph: _core.Graph,
        objects: list[Any],
        by_device: dict[torch.device, _core.Target],
        trace: Callable[[str, str], None] | None = None,
    ) -> _core.Program:
        _core.set_cache_folder(targets.cache_folder())
        artifacts.take_loaded()
        attends = any(x.startswith("ferrite.attention") for x in self.operator_names.values())
        return _core.Program(
            graph,
            targets=[
                (core_device(device), target, targets.attention_guard(device) if attends else None)
                for device, target in by_device.items()
            ],
            options=self.settings.for_core(),
            capture=None if self.capture is None else core_device(self.capture),
            objects=objects,
            runtime=framework,
            trace=trace,
        )

    def portable(self) -> "CompiledGraph | None":
        """A copy that can be pickled. None if it calls something other than operators."""
        names = self.operator_names
        objects = [_OperatorName(names[i]) if i in names else x for i, x in enumerate(self.objects)]
        if not all(isinstance(thing, (_OperatorName, *_PORTABLE)) for thing in objects):
            return None
        return replace(self, objects=objects, _program=None, _run=None)

    def dumps(self) -> bytes | None:
        portable = self.portable()
        return None if portable is None else pickle.dumps(portable)


def _resolved(thing: Any) -> Any:
    if not isinstance(thing, _OperatorName):
        return thing
    return _torch_private.signature_of(operator.attrgetter(thing.name)(torch.ops)).call
