"""Compiles an exported program until its range of sizes is covered, and writes the package."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ferrite import _core, _torch_private
from ferrite._export.dimensions import Conditions, Point, dimensions_of, holds, probes_of
from ferrite._export.program import FlatProgram, dense_strides
from ferrite._export.stored import StoredWeights
from ferrite._export.tracing import InvalidSizesError, Trace, Traced
from ferrite._frontend.parse_options import parse_options
from ferrite._frontend.values import core_device
from ferrite._options import Options, as_flag
from ferrite._runtime import framework, targets

logger = logging.getLogger("ferrite")

MOST_SPECIALIZATIONS = 16
_MOST_FAILED_TRACES = 64


def _settings_for(options: Mapping[str, Any] | None, device: torch.device) -> Options:
    shared = dict(options or {})
    isa = str(shared.pop("isa", None) or "")
    settings = parse_options(None, shared)
    if settings.target == "triton" or targets.platform_of(device.type) == "rocm":
        raise ValueError("Ferrite exports only with its cpu and cuda targets, not with triton")
    if settings.check_accuracy:
        raise ValueError("Ferrite's option check_accuracy does not apply to a package")
    if not settings.freeze and shared.get("freeze") is not None:
        raise ValueError('an export always freezes; disable=["constant_folding"] folds nothing')
    disabled = settings.disable | {"trace_cache"}
    # The plan allows capture, which `load` then turns on or leaves off.
    return replace(settings, freeze=True, capture=True, tune_ahead=False, disable=disabled, isa=isa)


class PackageBuilder:
    def __init__(
        self, exported: torch.export.ExportedProgram, options: Mapping[str, Any] | None
    ) -> None:
        self._program = FlatProgram(exported)
        self._dimensions = dimensions_of(self._program)
        self._manifest = _core.Manifest()
        self._manifest.convention = self._program.convention.dumps()
        tensors = [*(x.example for x in self._program.inputs), *self._program.weights.tensors]
        self._device = torch.device("cpu")
        self._use_devices({x.device for x in tensors})
        shared = dict(options or {})
        self._nvrtc = targets.nvrtc_library() if as_flag("ptx", shared.pop("ptx", True)) else ""
        self._settings = _settings_for(shared, self._device)
        self._written: set[int] = set()  # by position among the inputs
        self._stored = StoredWeights(self._program)
        self.specializations = 0

    def write(self, path: Path) -> _core.Manifest:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            _torch_private.without_autocast(),
            _torch_private.without_meddling_modes(),
        ):
            self._cover_range()
            self._describe()
            elements = [x.cpu().contiguous() for x in self._stored.weights.tensors]
            self._manifest.write(path, elements, framework)
        return self._manifest

    def _use_devices(self, devices: set[torch.device]) -> None:
        accelerators = {x for x in (*devices, self._device) if x.type != "cpu"}
        if len(accelerators) > 1:
            names = " and ".join(sorted(map(str, accelerators)))
            raise RuntimeError(f"cannot export a program that runs on {names}")
        self._device = next(iter(accelerators), self._device)

    def _cover_range(self) -> None:
        """A trace holds only under its guards, so sizes that break them all get another."""
        regions: list[list[_core.Expr]] = []  # where a trace succeeded, or the program failed
        for point in probes_of(self._dimensions):
            if any(holds(region, point) for region in regions):
                continue
            failures = len(regions) - self.specializations
            if self.specializations == MOST_SPECIALIZATIONS or failures == _MOST_FAILED_TRACES:
                logger.warning(
                    "The package will refuse some sizes, such as dynamic dimensions of %s, as they "
                    "need too many traces. Narrow the dimensions' ranges, or make some static",
                    list(point),
                )
                return
            trace = Trace(self._program, self._dimensions, point)
            try:
                traced = trace.compile(self._settings)
            except InvalidSizesError as error:
                if not regions:
                    raise
                logger.debug("No trace for dynamic dimensions of %s: %s", list(point), error)
                regions.append(trace.conditions())
                continue
            regions.append(trace.conditions())
            self._add(trace, traced, regions[-1], point)

    def _add(
        self, trace: Trace, traced: Traced, conditions: list[_core.Expr], point: Point
    ) -> None:
        logger.debug("Exporting at dynamic dimensions of %s, where %s", list(point), conditions)
        graph, weights = traced.graph, self._program.weights
        self._use_devices(graph.devices)
        self._written |= traced.written
        first = len(self._program.inputs)
        weights.check_separate({i - first for i in traced.written if i >= first})

        def parts_of(compiled: _core.Program) -> tuple[Any, Any, Any, Any]:
            sources = self._stored.sources_for(traced, compiled)
            return graph.example_sizes, conditions, sources, framework.has_operator

        parts = parts_of(graph.program())
        # Into a manifest that is dropped, so that the run finds every kernel tuned.
        graph.program().add_to(_core.Manifest(), *parts)
        self._choose_libraries(trace, traced)
        graph.program().add_to(self._manifest, *parts)
        if self._nvrtc and (portable := graph.program_for_later_gpus()):
            portable.add_to(self._manifest, *parts_of(portable), self._nvrtc)
        self.specializations += 1

    def _choose_libraries(self, trace: Trace, traced: Traced) -> None:
        """Libraries' candidates are timed as they run. The user's state is left as it was."""
        if (inputs := trace.real_inputs()) is None:
            return
        compiled = traced.graph.program()
        tensors = [*inputs, *self._program.weights.tensors, *traced.graph.constants]
        for position in (i for i in traced.written if i >= len(inputs)):
            x = tensors[position]
            strides = dense_strides(x, list(x.shape))
            tensors[position] = x.new_empty_strided(x.shape, strides).copy_(x)
        # An example that was cut smaller may hold indices that are out of range.
        errors = (IndexError, RuntimeError) if self.specializations else ()
        with suppress(*errors):
            folded = compiled.folding().run([tensors[i] for i in compiled.frozen_inputs()])
            compiled.run(tensors + folded)

    def _describe(self) -> None:
        program, manifest = self._program, self._manifest
        sizes = Conditions(self._dimensions, [x.symbol for x in self._dimensions])
        manifest.producer = f"PyTorch {torch.__version__}"
        manifest.device = core_device(self._device)
        manifest.dimensions = [x.for_core() for x in self._dimensions]
        manifest.output_count = program.output_count
        manifest.inputs = [
            _core.PackageInput(
                x.name,
                framework.DTYPES.index(x.example.dtype),
                core_device(x.example.device),
                [sizes.size(_torch_private.expression_of(size)) for size in x.example.shape],
                position in self._written,
            )
            for position, x in enumerate(program.inputs)
        ]
        named = zip(self._stored.weights.names, self._stored.weights.tensors, strict=True)
        manifest.weights = [
            _core.PackageWeight(
                name,
                framework.DTYPES.index(x.dtype),
                core_device(x.device),
                x.shape,
                dense_strides(x, list(x.shape)),
                number in self._stored.written,
            )
            for number, (name, x) in enumerate(named)
        ]
