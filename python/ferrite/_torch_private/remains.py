"""Frees what `torch.compiler.reset()` leaves behind of each compilation."""

import weakref

from torch._dynamo.guards import CheckFunctionManager
from torch._subclasses import FakeTensorMode


def free_remains() -> None:
    """Only for a reset, once all compiled code is discarded."""
    FakeTensorMode.cache_clear()  # it has an entry for each operator at each shape
    # Guards wait for the death of what they name, and classes and modules never die.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        _, callback, *_ = finalizer.peek() or (None, None)
        method = getattr(callback, "func", None)
        if isinstance(getattr(method, "__self__", None), CheckFunctionManager):
            finalizer.detach()
