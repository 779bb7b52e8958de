"""The function that `torch.compile(backend="ferrite")` calls."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from ferrite import _core, _decompositions, _options, _report, _runtime, _targets, _torch_private
from ferrite._attention.rewrite import fuse_attention
from ferrite._capture import marks, rules
from ferrite._import_graph import ImportedGraph
from ferrite._values import core_device

_stages = logging.getLogger("ferrite.stages")


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = _options.parse(mode, options)
    if settings.check_accuracy:
        warnings.warn("this version of Ferrite runs without `check_accuracy`", stacklevel=1)
    decisions = fuse_attention(module, settings)
    stages = _torch_private.Stages(
        decompositions=_decompositions_for(settings),
        traced=marks.mark if settings.capture else lambda _graph, _settled: None,
        partitioned=marks.mark_public_outputs,
        compile=partial(_compile_aten, settings=settings),
    )
    compiled = _torch_private.through_autograd(module, example_inputs, stages)
    # Only now, as AOTAutograd may have had Dynamo start again.
    _report.record_decisions(decisions)
    return compiled


def _decompositions_for(settings: _options.Options) -> dict[Any, Callable[..., Any]]:
    """An operator that a rule keeps out of capture has to stay whole."""
    return {
        op: function
        for op, function in _decompositions.table().items()
        if not (settings.disable and _options.short_name(str(op)) in settings.disable)
        and not (settings.capture and rules.is_named_by_user(op))
    }


def _compile_aten(
    module: fx.GraphModule, *, settings: _options.Options
) -> Callable[[list[Any]], Any]:
    imported = ImportedGraph(module.graph)
    kinds = {device.type for device in imported.devices}
    if settings.target is not None and kinds and settings.target not in kinds:
        raise ValueError(
            f"Ferrite's {settings.target} target cannot run tensors on {', '.join(sorted(kinds))}"
        )
    _core.set_cache_folder(_targets.cache_folder())
    program = _core.Program(
        imported.graph,
        targets=[(core_device(device), _targets.target_for(device)) for device in imported.devices],
        options=settings.for_core(),
        capture=marks.request_for(module.graph, imported.constants) if settings.capture else None,
        objects=imported.objects,
        runtime=_runtime,
        trace=partial(_stages.debug, "after %s:\n%s")
        if _stages.isEnabledFor(logging.DEBUG)
        else None,
    )
    _report.record(program, imported.operator_count)
    constants = imported.constants

    def run(arguments: list[Any]) -> Any:
        arguments += constants
        return program.run(arguments)

    return run
