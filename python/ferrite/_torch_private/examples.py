"""The fake tensors and symbolic numbers of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ferrite._torch_private.devices import storage_identity

DispatchMode = TorchDispatchMode

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
leaves = _pytree.tree_leaves
suggested_format = suggest_memory_format


def expression_of(number: Any) -> Any:
    """A symbolic number as a SymPy expression; a plain one as it is."""
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


def bounds_of(number: torch.SymInt) -> tuple[int | None, int | None]:
    known = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = (
        int(b) if isinstance(b, sympy.Integer) else None for b in (known.lower, known.upper)
    )
    return low, high


def hint_of(number: Any) -> int:
    """Its value in the example input; 0 if it depends on data."""
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else int(number)


def is_plain_example(thing: Any) -> bool:
    """A traced tensor that is no subclass, and is not inside `vmap` or `grad`."""
    return type(thing) is FakeTensor and thing.layout == torch.strided and not thing.is_nested


def storages_in(examples: Any) -> set[int]:
    """Of the plain tensors among them, however nested."""
    return {storage_identity(x) for x in leaves(examples) if is_plain_example(x)}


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
    with _disable_current_modes(), FakeTensorMode(), enable_python_dispatcher(), torch.no_grad():
        yield


def constant_number(tensor: torch.Tensor) -> Any:
    """The one element of a tensor made from a literal, else None."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with _disable_current_modes():
        return real.item() if real is not None and real.numel() == 1 else None


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it as a view of, or itself."""
    return x if x._base is None else x._base
