"""`ferrite.explain()`: what the compiler did."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from ferrite import _core

_MOST_OPERATORS_SHOWN = 6


class KernelReport:
    """One generated kernel."""

    def __init__(self, kernel: _core.Kernel, ops: list[str]) -> None:
        self._kernel = kernel
        self._ops = ops
        self._uses = 0

    @property
    def name(self) -> str:
        """As it appears in a profile."""
        return self._kernel.name

    @property
    def source(self) -> str:
        """The code of its latest variant; empty until it has first run."""
        return self._kernel.source

    @property
    def ops(self) -> list[str]:
        """The operators fused into it, such as `aten.add.Tensor`."""
        return self._ops

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


@dataclass(frozen=True)
class SegmentReport:
    """A run of work that is replayed as one device graph, or that has to be launched."""

    ops: list[str]
    """Its operators, in order."""
    cuts: list[tuple[str, str]]
    """The operators that cannot be captured, each with the reason."""

    @property
    def captured(self) -> bool:
        """Whether it is replayed, wherever that is quicker than launching it."""
        return not self.cuts


class Report:
    """What became of each operator in the graphs compiled inside an `explain` block."""

    def __init__(self) -> None:
        self.kernels: list[KernelReport] = []
        """The distinct generated kernels."""
        self.library_calls: list[str] = []
        """Matmuls, convolutions and attention sent to a library, a name for each call."""
        self.fallbacks: list[str] = []
        """All else that ran through PyTorch, a name for each call."""
        self.rewrites: dict[str, int] = {}
        """How often each rule was applied."""
        self.segments: list[SegmentReport] = []
        """With capture on, each graph's segments in the order that they run."""
        self.operator_count = 0
        """The operators in the graphs, views included."""
        self._graph_count = 0
        self._reasons: dict[str, str] = {}
        self._declined: Counter[tuple[str, str]] = Counter()
        self._by_kernel: dict[_core.Kernel, KernelReport] = {}

    def _add(self, program: _core.Program, operator_count: int) -> None:
        self._graph_count += 1
        self.operator_count += operator_count
        for kernel, ops in program.launches():
            if kernel not in self._by_kernel:
                self._by_kernel[kernel] = KernelReport(kernel, ops)
                self.kernels.append(self._by_kernel[kernel])
            self._by_kernel[kernel]._uses += 1
        self.library_calls += [name for name, _ in program.library_calls()]
        self.fallbacks += [name for name, _ in program.fallbacks()]
        self._reasons.update(program.fallbacks())
        self._count(program.rewrites())
        self.segments += [SegmentReport(ops, cuts) for ops, cuts in program.segments()]

    def _count(self, rewrites: Mapping[str, int]) -> None:
        for rule, count in rewrites.items():
            self.rewrites[rule] = self.rewrites.get(rule, 0) + count

    def __str__(self) -> str:
        summary = (
            f"Ferrite compiled {_counted(self._graph_count, 'graph')} of "
            f"{_counted(self.operator_count, 'operator')}: "
            f"{_counted(len(self.kernels), 'kernel')}, "
            f"{_counted(len(self.library_calls), 'library call')}, "
            f"{_counted(len(self.fallbacks), 'fallback')}"
        )
        kernels = [(k.name, k._uses, _abridged(k.ops)) for k in self.kernels]
        library = [(name, count, "") for name, count in Counter(self.library_calls).items()]
        fallbacks = [
            (name, count, self._reasons[name]) for name, count in Counter(self.fallbacks).items()
        ]
        rewrites = [(name, count, "") for name, count in self.rewrites.items()]
        declined = [(rule, count, reason) for (rule, reason), count in self._declined.items()]
        segments = [
            ("captured", len(segment.ops), _abridged(segment.ops))
            if segment.captured
            else ("launched", len(segment.ops), "; ".join(map(": ".join, segment.cuts)))
            for segment in self.segments
        ]
        sections = {
            ("kernel", "uses", "operators"): kernels,
            ("library call", "uses", ""): library,
            ("fallback", "uses", "because"): fallbacks,
            ("rewrite", "uses", ""): rewrites,
            ("declined", "times", "because"): declined,
            ("segment", "ops", "holds, or is cut because"): segments,
        }
        width = max((len(row[0]) for rows in sections.values() for row in rows), default=0)
        tables = [
            "\n".join(f"{a:<{max(width, 12)}}  {b:>5}  {c}".rstrip() for a, b, c in (header, *rows))
            for header, rows in sections.items()
            if rows
        ]
        return "\n\n".join((summary, *tables))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _abridged(ops: Iterable[str]) -> str:
    names = list(dict.fromkeys(op.split(".")[1] for op in ops))
    more = len(names) - _MOST_OPERATORS_SHOWN
    return ", ".join(names[:_MOST_OPERATORS_SHOWN]) + (f" and {more} more" if more > 0 else "")


# Not per thread: autograd compiles a GPU backward on a thread of its own.
_open_reports: list[Report] = []


def record(program: _core.Program, operator_count: int) -> None:
    for report in _open_reports.copy():
        report._add(program, operator_count)


@dataclass
class Decisions:
    """Of the rewrites that come before autograd."""

    applied: Counter[str] = field(default_factory=Counter)
    declined: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and reason


def record_decisions(decisions: Decisions) -> None:
    for report in _open_reports.copy():
        report._count(+decisions.applied)
        report._declined += decisions.declined


@contextmanager
def explain() -> Iterator[Report]:
    """Reports on the graphs that are compiled inside the block, backward graphs included.

    with ferrite.explain() as report:
        compiled(x)
    print(report)
    """
    report = Report()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)
