"""The fake tensors and symbolic numbers of a trace."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import is_nested_int
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

from ferrite._torch_private.devices import storage_identity

DispatchMode = TorchDispatchMode

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
leaves = _pytree.tree_leaves
is_subclass = is_traceable_wrapper_subclass
suggested_format = suggest_memory_format


def parts_of(tensor: Any) -> list[Any]:
    """The plain tensors inside a subclass, or the tensor itself."""
    if not is_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for x in inner if isinstance(x, torch.Tensor) for part in parts_of(x)]


def expression_of(number: Any) -> Any:
    """A symbolic number as a SymPy expression; a plain one as it is."""
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


def is_jagged_size(number: torch.SymInt) -> bool:
    """A jagged size names the ragged dimension of a nested tensor, and is no number."""
    return bool(is_nested_int(number))


def bounds_of(number: torch.SymInt) -> tuple[int | None, int | None]:
    known = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = (
        int(b) if isinstance(b, sympy.Integer) else None for b in (known.lower, known.upper)
    )
    return low, high


def hint_of(number: Any) -> int:
    """The number's value in the example input; 0 if it depends on data."""
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else int(number)


def has_hints(example: Any) -> bool:
    """A number, or a tensor whose sizes, are known for the example input."""
    if isinstance(example, torch.Tensor):
        return all(map(has_hints, example.shape))
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        return example.node.hint is not None
    return isinstance(example, int | float)


def is_plain_example(thing: Any) -> bool:
    """A traced tensor that is no subclass, and is not inside `vmap` or `grad`."""
    return type(thing) is FakeTensor and thing.layout == torch.strided and not thing.is_nested


def storages_in(examples: Any) -> set[int]:
    """The storages of the plain tensors among `examples`, however nested."""
    return {storage_identity(x) for x in leaves(examples) if is_plain_example(x)}


def traced_node(tensor: torch.Tensor) -> fx.Node:
    """The node of a plain tensor that AOTAutograd is tracing."""
    mode: Any = get_proxy_mode()
    inner: Any = from_fun(tensor)
    node: fx.Node = get_proxy_slot(inner, mode.tracer).proxy.node
    return node


def was_mutated(example: torch.Tensor) -> bool:
    return example.is_inference() or example._version != 0


@contextmanager
def tracing_like(example: Any) -> Iterator[None]:
    """Operators run on fake tensors of the example's kind, split as AOTAutograd splits them."""
    with example.fake_mode, enable_python_dispatcher(), torch.no_grad():
        yield


@contextmanager
def tracing_apart() -> Iterator[None]:
    """New tensors are fake, and have nothing to do with the trace that is under way."""
    # PyTorch would log the traceback of each fake kernel that raises.
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with (
            _disable_current_modes(),
            FakeTensorMode(),
            enable_python_dispatcher(),
            torch.no_grad(),
        ):
            yield
    finally:
        logger.disabled = was_disabled


_flags_of_examples: list[Any] = [None]


def forget_examples_unless(flags: Any) -> None:
    """PyTorch remembers the layout of each fake result, whatever the flags that chose it."""
    if _flags_of_examples[0] not in (None, flags):
        FakeTensorMode.cache_clear()
    _flags_of_examples[0] = flags


def constant_number(tensor: torch.Tensor) -> Any:
    """The one element of a tensor made from a literal, else None."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with _disable_current_modes():
        return real.item() if real is not None and real.numel() == 1 else None


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it as a view of, or itself."""
    return x if x._base is None else x._base
