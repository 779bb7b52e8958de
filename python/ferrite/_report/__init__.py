"""`ferrite.explain()`: what the compiler did."""

from ferrite._report.findings import Finding
from ferrite._report.recording import (
    Decisions,
    explain,
    muted,
    record,
    record_decisions,
    record_traced,
    record_uncompiled,
    recording_frame,
    stage,
)
from ferrite._report.report import KernelReport, Report, SegmentReport
from ferrite._report.slowdowns import Slowdown

__all__ = [
    "Decisions",
    "Finding",
    "KernelReport",
    "Report",
    "SegmentReport",
    "Slowdown",
    "explain",
    "muted",
    "record",
    "record_decisions",
    "record_traced",
    "record_uncompiled",
    "recording_frame",
    "stage",
]
