"""PyTorch's global flags, in groups that are cheap enough to read in every call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_C: Any = torch._C
_precision_of = _C._get_fp32_precision_getter


def attention_flags() -> tuple[Any, ...]:
    """The flags that choose the kernel of `scaled_dot_product_attention` while it is traced."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        _C._get_sdp_priority_order(),
    )


def library_flags() -> tuple[Any, ...]:
    """The flags that pick the operator or layout of convolutions, batch norms and RNNs."""
    return (_C._get_cudnn_enabled(), _C._get_mkldnn_enabled(), _C._get_nnpack_enabled())


def precision_flags() -> tuple[Any, ...]:
    """The flags for the arithmetic of a GPU's matmuls and convolutions, which a recording keeps."""
    return (
        _precision_of("cuda", "matmul"),
        _precision_of("cuda", "conv"),
        _precision_of("cuda", "rnn"),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cudnn_deterministic(),
    )


def autocast_flags() -> tuple[Any, ...]:
    return tuple(
        (device, torch.get_autocast_dtype(device))
        for device in _C._autocast_supported_devices()
        if torch.is_autocast_enabled(device)
    )


@dataclass(frozen=True)
class MatmulFlags:
    allows_tf32: bool
    unusual: bool  # they ask for something that only PyTorch's own call does


def matmul_flags() -> MatmulFlags:
    flags = torch.backends.cuda.matmul
    splits = (
        getattr(flags, f"allow_{x}_reduced_precision_reduction_split_k", True)
        for x in ("fp16", "bf16")
    )
    precision = flags.fp32_precision
    return MatmulFlags(
        allows_tf32=precision == "tf32",
        unusual=flags.allow_fp16_accumulation
        or not all(splits)
        or precision not in ("none", "ieee", "tf32"),
    )


def _uses_cudnn() -> bool:
    return bool(_C._has_cudnn and _C._get_cudnn_enabled()) and torch.version.hip is None


def _uses_onednn() -> bool:
    return bool(_C._has_mkldnn and _C._get_mkldnn_enabled())


def _onednn_keeps_full_precision() -> bool:
    return {_precision_of("mkldnn", "conv"), _precision_of("mkldnn", "matmul")} <= {"none", "ieee"}


def has_exact_onednn() -> bool:
    """Whether it is enabled, and computes fp32 in full."""
    return _uses_onednn() and _onednn_keeps_full_precision()


@cache
def saturates_e4m3() -> bool:
    """Whether this release casts too large a number to 448, and not to NaN."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
        large = torch.full((), 1e4, device="cpu")
        return large.to(torch.float8_e4m3fn).item() == torch.finfo(torch.float8_e4m3fn).max


KERNEL_FLAGS: tuple[Callable[[], bool], ...] = (
    _uses_cudnn,
    _C._get_cudnn_benchmark,
    lambda: _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms(),
    lambda: _precision_of("cuda", "conv") == "tf32",
    _uses_onednn,
    _onednn_keeps_full_precision,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_deterministic_algorithms,
    _C._get_deterministic_algorithms_warn_only,
)
