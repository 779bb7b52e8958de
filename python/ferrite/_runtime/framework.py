"""What the executor asks of PyTorch and of the process. The core looks these up by name."""

import builtins
import logging
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ferrite import _core, _progress, _torch_private
from ferrite._runtime.capture import recording
from ferrite._triton import targets as triton_targets

# In the order of the core's DType.
DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in _core.dtype_names())
# In the order of the core's MemoryFormat.
MEMORY_FORMATS = tuple(getattr(torch, name) for name in _core.memory_format_names())
STRIDED = torch.strided
# In the order of the core's Flag.
FLAGS = _torch_private.KERNEL_FLAGS
THREAD_POOL = _torch_private.THREAD_POOL
EXCHANGE_TABLE = torch.Tensor.__dlpack_c_exchange_api__

allows_attention = _torch_private.allows_attention
device = torch.device
progress = _progress.building
reinterpret = _torch_private.reinterpret
record = recording.record
reclaim = recording.reclaim
current_stream = triton_targets.current_stream  # of a device that DLPack does not serve

logger = logging.getLogger("ferrite")


def allocator(name: str) -> Callable[..., torch.Tensor]:
    """Takes sizes, strides and a dtype, which is positional only for a built-in function."""
    device = torch.device(name)
    if device.type == "cpu" or (device.type == "cuda" and torch.cuda.device_count() == 1):
        fast: Callable[..., torch.Tensor] = _torch_private.FAST_ALLOCATORS[device.type]
        return fast
    return partial(torch.empty_strided, device=device)


def _is_idle(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.current_stream(device).query()


# Python's arithmetic on sizes and other numbers, where the core has none of its own.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"python.{function.__name__}": function
    for module, names in (
        (operator, "add sub mul truediv floordiv mod pow neg pos abs lshift rshift"),
        (operator, "eq ne lt le gt ge and_ or_ xor not_"),
        (math, "floor ceil trunc"),
        (builtins, "round"),
        (torch, "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt"),
    )
    for function in (getattr(module, name) for name in names.split())
}

_OPERATORS: dict[str, Callable[..., Any]] = {
    "ferrite.as_uint64": operator.methodcaller("view", torch.uint64),
    # The seed comes from the device's generator and stays there, so no launch waits for it.
    "ferrite.draw_seed": partial(torch.randint, -(2**63), 2**63 - 1, (), dtype=torch.int64),
    "ferrite.is_idle": _is_idle,
    # `item` is an operator, which fails under a dispatch mode on a number that autograd has saved.
    "ferrite.item": torch.Tensor.tolist,
    **ARITHMETIC,
}


def operator_named(name: str) -> Callable[..., Any]:
    if name in _OPERATORS:
        return _OPERATORS[name]
    op = operator.attrgetter(name)(torch.ops)
    if not isinstance(op, _torch_private.Operator):
        raise AttributeError(f"{name} is not an operator's overload")
    return _torch_private.signature_of(op).call


def has_operator(name: str) -> bool:
    try:
        operator_named(name)
    except AttributeError:
        return False
    return True


def log(is_warning: bool, message: bytes) -> None:
    level = logging.WARNING if is_warning else logging.DEBUG
    logger.log(level, "%s", message.decode(errors="replace"))
