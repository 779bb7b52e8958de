"""Storages: who holds one, and whether it may have been written."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

_C: Any = torch._C

# The same number as `storage_identity`, without a Python object for the storage.
storage_address: Callable[[torch.Tensor], int] = _C._storage_address
# Unlike `data_ptr`, it does not count as a write.
data_address: Callable[[torch.Tensor], int] = _C._data_address
is_marked_unwritten: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def mark_unwritten(tensor: torch.Tensor) -> bool:
    """The mark lasts until anything asks for the storage's address in order to write to it.

    A version counter misses writes through `.data` and by fused optimisers. This makes the storage
    copy-on-write with no other owner, so the next write takes the memory back and copies nothing.
    It fails for memory that PyTorch's allocator does not own.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    if not tensor.is_cpu:
        unmark_written_lists()
    return is_marked_unwritten(tensor)


@cache
def unmark_written_lists() -> torch.library.Library:
    """A GPU's foreach operators and fused optimisers write through read-only addresses."""
    library = torch.library.Library("aten", "IMPL")
    for schema in _C._jit_get_all_schemas():
        written = [
            (position, x.name)
            for position, x in enumerate(schema.arguments)
            if x.alias_info and x.alias_info.is_write and x.type == _C.ListType.ofTensors()
        ]
        namespace, _, name = schema.name.partition("::")
        if written and namespace == "aten" and name.startswith(("_foreach", "_fused", "_amp")):
            op = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            library.impl(op, partial(_unmarking, op, written), "BackendSelect", with_keyset=True)
    return library


def _unmarking(
    op: Any, written: list[tuple[int, str]], keys: Any, *args: Any, **kwargs: Any
) -> Any:
    for position, name in written:
        for tensor in args[position] if position < len(args) else kwargs[name]:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_marked_memory(tensor):
                tensor.data_ptr()
    return op.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args, **kwargs)


def _is_marked_memory(tensor: torch.Tensor) -> bool:
    return _C._has_storage(tensor) and is_marked_unwritten(tensor)


def is_sole_holder(tensor: torch.Tensor) -> bool:
    """An array that was made from it holds it, or another tensor on its storage."""
    storage = tensor.untyped_storage()  # which is a holder too
    return bool(
        _C._storage_Use_Count(storage._cdata) == 2 and _C.TensorBase._use_count(tensor) == 1
    )


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements in a storage that does not own them, and leaves the mark alone."""
    storage = _C._construct_storage_from_data_pointer(
        data_address(tensor), tensor.device, tensor.untyped_storage().nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
