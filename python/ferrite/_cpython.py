"""Spares PyTorch's tracing two costs of the interpreter's own."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_STACK_SLOTS = 1 << 16


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# CPython keeps frames in small chunks, and maps and unmaps one whenever a call crosses a chunk's
# end. A large frame gets a chunk of twice its size, whose rest then holds all of a deep recursion.
_call.__code__ = _call.__code__.replace(co_stacksize=_STACK_SLOTS)


def run_tracer(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Tracing makes many objects that all stay alive, and the collector would keep walking them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        result: T = _call(function, *args, **kwargs)
        return result
    finally:
        if was_enabled:
            gc.enable()
