"""`ferrite.explain()`: what the compiler did."""

from ferrite._report.recording import (
    Decisions,
    explain,
    record,
    record_decisions,
    record_uncompiled,
    stage,
)
from ferrite._report.report import KernelReport, Report, SegmentReport

__all__ = [
    "Decisions",
    "KernelReport",
    "Report",
    "SegmentReport",
    "explain",
    "record",
    "record_decisions",
    "record_uncompiled",
    "stage",
]
