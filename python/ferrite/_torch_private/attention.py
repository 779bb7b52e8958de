"""The switches of PyTorch's attention kernels, and the workings of `flex_attention`."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE
from torch.utils._python_dispatch import _disable_current_modes

WHOLE_BLOCK = _LARGE_SPARSE_BLOCK_SIZE  # the size of a block where no mask is given

_FLASH, _EFFICIENT, _MATH, _CUDNN = (
    int(getattr(SDPBackend, name).value)
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "CUDNN_ATTENTION")
)
# On recent GPUs PyTorch puts cuDNN first by itself, in the first call.
_OWN_ORDERS = ([_FLASH, _EFFICIENT, _MATH, _CUDNN], [_CUDNN, _FLASH, _EFFICIENT, _MATH])

_CHECKS = {
    "cudnn": torch.backends.cuda.can_use_cudnn_attention,
    "flash": torch.backends.cuda.can_use_flash_attention,
    "efficient": torch.backends.cuda.can_use_efficient_attention,
}


def flash_serves_width(width: int, device: torch.device) -> bool:
    """Wider heads need more shared memory in the backward than other chips have."""
    roomy = torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0))
    return width <= (256 if roomy else 192)


def allows_attention(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float
) -> bool:
    if kernel == "flash" and not flash_serves_width(query.shape[3], query.device):
        return False
    is_grouped = query.shape[1] != key.shape[1]
    parameters = torch.backends.cuda.SDPAParams(query, key, value, bias, dropout, False, is_grouped)
    return _CHECKS[kernel](parameters)


def has_default_attention_kernels() -> bool:
    """Whether the user has left the choice to PyTorch, but for perhaps ruling out cuDNN."""
    cuda = torch.backends.cuda
    order = [x for x in torch._C._get_sdp_priority_order() if x in _OWN_ORDERS[0]]
    switches = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled())
    return all(switches) and order in _OWN_ORDERS


def masks_through_cudnn(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether eager would, for these counts of queries and keys and widths of keys and values."""
    queries, keys, width, value_width = sizes
    shapes = (queries, width), (keys, width), (keys, value_width)
    with unset_fake_temporarily():
        query, key, value = (torch.empty(1, 1, *x, dtype=dtype, device=device) for x in shapes)
        mask = torch.empty(1, 1, 1, keys, dtype=torch.bool, device=device)
        return torch._fused_sdp_choice(query, key, value, mask) == _CUDNN


def outside_any_trace() -> AbstractContextManager[object]:
    """New tensors are real."""
    return _disable_current_modes()


def give_the_host_a_head_start(device: torch.device) -> None:
    """Keeps the GPU busy while Python launches what is to be timed."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(1_000_000)


def indexing_by_scalars() -> AbstractContextManager[object]:
    """Under `vmap`, `table[i]` would otherwise ask for the number in `i`."""
    return TransformGetItemToIndex()
