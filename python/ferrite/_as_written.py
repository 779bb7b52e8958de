"""Runs Dynamo's graph through PyTorch, where no trace of it would be right."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import fx

from ferrite import _report, _torch_private

_logger = logging.getLogger("ferrite")


class OverlapError(Exception):
    """A graph that was traced for separate inputs would write to one that overlaps another."""


def because(reason: str, module: fx.GraphModule) -> Callable[..., Any]:
    _logger.warning("A graph runs through PyTorch, uncompiled, because %s", reason)
    _report.record_uncompiled(reason)
    return module.forward


def where_needed(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """For what Dynamo has no guard on, and so can change from call to call."""
    as_written = functools.cache(lambda reason: because(reason, module))

    @functools.wraps(compiled)
    def call(*arguments: Any) -> Any:
        if _torch_private.is_differentiating_forwards():
            return as_written("forward-mode differentiation is on")(*arguments)
        try:
            return compiled(*arguments)
        except OverlapError:
            pass
        return as_written("it writes to inputs that overlap")(*arguments)

    return call
