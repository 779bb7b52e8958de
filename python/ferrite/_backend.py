"""The function that `torch.compile(backend="ferrite")` calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from ferrite import _core, _options, _repairs, _report, _rewrites, _torch_private
from ferrite._frontend import ahead_of_time, artifacts, decompositions, roles, trace_cache
from ferrite._frontend.graph_compiler import GraphCompiler
from ferrite._frontend.parse_options import parse_options
from ferrite._frontend.snapshot import Snapshot
from ferrite._runtime.capture import marks, rules


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,  # the region's label, which newer releases pass on
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    if settings.freeze:
        _torch_private.guard_state(_torch_private.has_exact_onednn, "oneDNN at full precision")
    _report.record_traced(module.graph)
    try:
        _repairs.check_frame(module)
    except _repairs.Declined as reason:
        _repairs.announce_uncompiled(str(reason))
        _torch_private.skip_frame(str(reason))
    snapshot = Snapshot(module)
    as_written = _repairs.AsWritten(snapshot)
    is_ahead = _torch_private.is_compiling_ahead()
    uncompiled = _refuse_ahead if is_ahead else as_written.because
    declined = _repairs.rehearse(module)
    try:
        _repairs.check_calls(module)
        traced = trace(snapshot, example_inputs, settings, GraphCompiler(settings))
        compiled = as_written.instead_of(traced)
        if is_ahead and declined:
            raise _repairs.Declined(declined)
        if is_ahead:
            return ahead_of_time.serializable(compiled, traced)
        return as_written.until_it_succeeds(compiled, declined) if declined else compiled
    except _repairs.Declined as reason:
        return uncompiled(str(reason))
    except _torch_private.TracingError as error:
        return uncompiled(f"tracing it failed: {error}")


def compile_own(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph that Ferrite has written, with no search: its time is in one kernel."""
    settings = parse_options(None, {"search": "none"})
    return trace(Snapshot(module), inputs, settings, GraphCompiler(settings))


def _refuse_ahead(reason: str) -> NoReturn:
    raise RuntimeError(f"aot_compile cannot take a graph that would run uncompiled: {reason}")


def _may_wait_for_the_gpu() -> bool:
    try:
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # CUDA has failed, which must not leave Dynamo's reset half done
        return False


def _free_what_was_dropped() -> None:
    _torch_private.free_remains()
    if _may_wait_for_the_gpu():
        _core.unload_dropped_modules()


# Dynamo calls it in `torch.compiler.reset()`.
compile_graph.reset = _free_what_was_dropped  # type: ignore[attr-defined]
_repairs.intercept_dynamo(compile_graph)
_torch_private.add_to_saved_artifacts(artifacts.files_to_save)
_torch_private.watch_frames(compile_graph, _report.recording_frame)


def trace(
    snapshot: Snapshot,
    example_inputs: Sequence[Any],
    settings: _options.Options,
    compiler: GraphCompiler,
) -> Callable[..., Any]:
    """Rewrites and repairs Dynamo's graph, and hands AOTAutograd's graphs of it to the compiler."""
    module = snapshot.root
    with _report.stage("attention"):
        decisions = _rewrites.apply(_rewrites.Stage.DYNAMO, module, settings)
    _repairs.respell_calls(module)
    stages = _torch_private.Stages(
        decompositions=_repairs.corrected(_decompositions_for(settings)),
        traced=functools.partial(_inspect_trace, settings),
        differentiated=compiler.differentiated,
        partitioned=functools.partial(_edit_partition, compiler),
        forward=compiler.forward,
        backward=compiler.backward,
        cache_tag=trace_cache.tag_for(module, example_inputs, settings),
    )
    with _report.stage("autograd"), _repairs.mending_autograd(snapshot):
        compiled = _torch_private.through_autograd(module, example_inputs, stages)
    # Only now, as AOTAutograd may have had Dynamo start again.
    _report.record_decisions(decisions)
    return compiled


def _inspect_trace(settings: _options.Options, graph: fx.Graph, parameters: frozenset[int]) -> None:
    _repairs.mend_trace(graph)
    roles.mark_parameters(graph, parameters)
    if settings.capture:
        marks.mark(graph, settings.uncaptured)


def _edit_partition(compiler: GraphCompiler, partition: _torch_private.Partition) -> None:
    _repairs.mend_partition(partition)
    compiler.partitioned(partition)


def _decompositions_for(settings: _options.Options) -> dict[Any, Callable[..., Any]]:
    """An operator that a rule keeps out of capture has to stay whole."""
    return {
        op: function
        for op, function in decompositions.table().items()
        if not (settings.disable and _options.short_name(str(op)) in settings.disable)
        and not (settings.capture and rules.is_named_by_user(op, settings.uncaptured))
    }
