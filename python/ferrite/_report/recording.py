"""Tells the open reports, and the log, what the compiler is doing."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import fx

from ferrite import _core, _progress, _torch_private
from ferrite._debug.watcher import Watching
from ferrite._report.compiled import CompiledGraph
from ferrite._report.report import Report
from ferrite._report.timer import Timer
from ferrite._report.wording import counted

WHOLE_GRAPH = "graph"

_logger = logging.getLogger("ferrite")

# Not per thread: autograd compiles a GPU backward on a thread of its own.
_open_reports: list[Report] = []
_is_muted = ContextVar("is_muted", default=False)


def _listening() -> list[Report]:
    return [] if _is_muted.get() else _open_reports.copy()


@contextmanager
def muted() -> Iterator[None]:
    """Reports hear nothing of what this thread compiles inside."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def record(
    program: _core.Program, operator_count: int, search: str, watching: list[Watching]
) -> None:
    """A timer joins `watching` for as long as a report measures."""
    reports = _listening()
    if not reports and not _logger.isEnabledFor(logging.INFO):
        return
    graph = CompiledGraph(program, operator_count, search)
    kinds = Counter(step.kind for step in graph.steps)
    _logger.info(
        "compiled a graph of %s to %s, %s and %s",
        counted(operator_count, "operator"),
        counted(kinds["kernel"], "kernel"),
        counted(kinds["library"], "library call"),
        counted(kinds["fallback"], "fallback"),
    )
    timer = Timer(graph, watching)
    for report in reports:
        report._add(graph, timer, watching)


@dataclass
class Decisions:
    """What was applied and declined before the core had a graph."""

    applied: Counter[str] = field(default_factory=Counter)
    declined: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and reason

    def __add__(self, other: "Decisions") -> "Decisions":
        return Decisions(self.applied + other.applied, self.declined + other.declined)


def record_decisions(decisions: Decisions) -> None:
    for report in _listening():
        report._count(decisions.applied)
        report._declined += decisions.declined


def record_traced(graph: fx.Graph) -> None:
    if frame := _torch_private.current_frame():
        for report in _listening():
            report._sites.add_graph(frame, graph)


@contextmanager
def recording_frame(frame: _torch_private.Frame) -> Iterator[None]:
    start = time.perf_counter()
    try:
        with _progress.working(f"tracing {_torch_private.function_name(frame.code)}"):
            yield
    finally:
        for report in _listening():
            report._sites.add_frame(frame, time.perf_counter() - start)
            report._gaps.note_compiling()


def record_uncompiled(reason: str, is_once: bool = False) -> None:
    for report in _listening():
        report._sites.add_uncompiled(_torch_private.current_frame(), reason, is_once)
        report.fallbacks.append(WHOLE_GRAPH)
        report._declined["compilation", reason] += 1


class _Nested(threading.local):
    seconds = 0.0  # of the stages that have ended on this thread


_nested = _Nested()


@contextmanager
def stage(name: str | None) -> Iterator[None]:
    """Counts the time inside, less that of the stages in it. None is for what times itself."""
    start, before = time.perf_counter(), _nested.seconds
    try:
        yield
    finally:
        own = time.perf_counter() - start - (_nested.seconds - before)
        _nested.seconds += own
        for report in _listening() if name else ():
            report._seconds[str(name)] += own


@contextmanager
def explain(*, measure: bool = False) -> Iterator[Report]:
    """Reports on the graphs that are compiled inside the block, backward graphs included.

    With `measure`, each kernel and call of those graphs is timed whenever it runs inside the
    block. That waits for the device after each step and suspends capture, so the block is slower.

        with ferrite.explain() as report:
            compiled(x)
        print(report)
        report.save("report.html")
    """
    report = Report()
    report._measures = measure
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)
        report._close()
