"""Mends or declines what Dynamo and AOTAutograd would trace to other results than eager's."""

from ferrite._repairs import (  # noqa: F401  (importing a module declares its repairs)
    aliases,
    checkpoints,
    checks,
    compiled_autograd,
    custom_functions,
    dead_code,
    formulas,
    global_state,
    gradients,
    idle_dropout,
    kernel_layouts,
    layouts,
    python_state,
    recomputation,
    regions,
    rehearsal,
    resize,
    result_types,
    scalars,
    streams,
    stride_questions,
    user_kernels,
    writes,
)
from ferrite._repairs.as_written import AsWritten, OverlapError, announce_uncompiled
from ferrite._repairs.gradients import mending_loaded_autograd
from ferrite._repairs.registry import Declined
from ferrite._repairs.stages import (
    check_calls,
    check_frame,
    corrected,
    intercept_dynamo,
    mend_partition,
    mend_trace,
    mending_autograd,
    rehearse,
    respell_calls,
)

__all__ = [
    "AsWritten",
    "Declined",
    "OverlapError",
    "announce_uncompiled",
    "check_calls",
    "check_frame",
    "corrected",
    "intercept_dynamo",
    "mend_partition",
    "mend_trace",
    "mending_autograd",
    "mending_loaded_autograd",
    "rehearse",
    "respell_calls",
]
