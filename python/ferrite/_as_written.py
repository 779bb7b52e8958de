"""Runs Dynamo's graph through PyTorch, where no trace of it would be right."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import fx

from ferrite import _report

_logger = logging.getLogger("ferrite")


class OverlapError(Exception):
    """A graph that was traced for separate inputs would write to one that overlaps another."""


def because(reason: str, module: fx.GraphModule) -> Callable[..., Any]:
    _logger.warning("A graph runs through PyTorch, uncompiled, because %s", reason)
    _report.record_uncompiled(reason)
    return module


def if_inputs_overlap(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo has no guard for that, so it can change from call to call."""
    as_written = functools.cache(lambda: because("it writes to inputs that overlap", module))

    @functools.wraps(compiled)
    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except OverlapError:
            pass
        return as_written()(*arguments)

    return call
