"""Operators that PyTorch traces as a Python formula which does not agree with their kernels."""

from typing import Any

from torch import fx

from ferrite import _torch_private
from ferrite._frontend.dynamo_graph import (
    argument_of,
    call_through,
    example_of,
    is_resize,
    name_of,
    storage_of,
)
from ferrite._repairs.registry import CALL, repair
from ferrite._repairs.storages import Storages


@repair(CALL, "multi_margin_loss", "multilabel_margin_loss", "multilabel_margin_loss_forward")
def margin_losses(loss: fx.Node, _: Storages) -> bool:
    """The formulas count the labels after a -1, and have another gradient at the margin."""
    call_through(loss, with_kernel)
    return True


@repair(CALL)
def resized_integers(resize: fx.Node, _: Storages) -> bool:
    """The kernels round after each dimension, and the formulas once."""
    if not is_resize(resize) or storage_of(resize) is None:
        return False
    mode = argument_of(resize, 3, "mode") if name_of(resize) == "interpolate" else name_of(resize)
    if example_of(resize).is_floating_point() or "nearest" in (mode or "nearest"):
        return False
    call_through(resize, with_kernel)
    return True


def with_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch_private.without_python_kernels():
        return function(*args, **kwargs)
