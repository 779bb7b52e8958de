"""Finds each device's compiler and libraries, and the cache."""

import ctypes
import os
import shlex
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from ferrite import _core, _torch_private
from ferrite._options import Options
from ferrite._triton import targets as triton_targets

_NATIVE = ("cpu", "cuda")
_substitutes: dict[str, _core.Target] = {}


def platform_of(device_type: str) -> str:
    """The type of device, but `rocm` for AMD's GPUs, which PyTorch calls `cuda` too."""
    return "rocm" if device_type == "cuda" and torch.version.hip else device_type


def has_target(device_type: str) -> bool:
    """An NPU without Triton gets an error that says what to install; other devices, PyTorch."""
    if platform_of(device_type) in (*_NATIVE, "npu"):
        return True
    return device_type != "meta" and triton_targets.drives(device_type)


def targets_for(
    devices: Collection[torch.device], settings: Options
) -> dict[torch.device, _core.Target]:
    kinds = {platform_of(device.type) for device in devices}
    if settings.target in _NATIVE and kinds and settings.target not in kinds:
        raise ValueError(
            f"Ferrite's {settings.target} target cannot run tensors on {', '.join(sorted(kinds))}"
        )
    # The few CPU tensors beside an accelerator's are not worth interpreting.
    asked = (kinds - {"cpu"} or kinds) if settings.target == "triton" else set()
    return {
        device: _target_for(device, platform_of(device.type) in asked, settings)
        for device in devices
    }


def _target_for(device: torch.device, wants_triton: bool, settings: Options) -> _core.Target:
    if device.type in _substitutes:
        return _substitutes[device.type]
    if wants_triton or platform_of(device.type) not in _NATIVE:
        return triton_targets.target_for(device.type, device.index or 0, settings.chip)
    if device.type == "cpu":
        compiler = os.environ.get("CXX") or _default_compiler()
        return _cpu_target(compiler, torch.get_num_threads(), settings.isa)
    return cuda_target(device)


def cuda_target(device: torch.device) -> _core.Target:
    if platform_of(device.type) == "rocm":
        raise RuntimeError(
            "Ferrite's CUDA kernels need an NVIDIA GPU, and this PyTorch is for ROCm"
        )
    return _cuda_target(nvrtc_library(), device.index or 0)


@cache
def attention_guard(device: torch.device) -> _core.AttentionGuard | None:
    """CUDA's is built by NVRTC under any target, and the CPU's is part of the core."""
    is_cuda = platform_of(device.type) == "cuda"
    return _core.attention_guard(cuda_target(device)) if is_cuda else None


@contextmanager
def substituted(device_type: str, target: _core.Target) -> Iterator[None]:
    """For tests: graphs compiled inside use this target, such as an emulated GPU for "cpu"."""
    before = _substitutes.copy()
    _substitutes[device_type] = target
    try:
        yield
    finally:
        _substitutes.clear()
        _substitutes.update(before)


def substitute_for(device_type: str) -> _core.Target | None:
    return _substitutes.get(device_type)


def cache_folder() -> str:
    """Empty if the user has no home."""
    if folder := os.environ.get("FERRITE_CACHE_DIR"):
        return str(Path(folder).absolute())
    if Path(base := os.environ.get("XDG_CACHE_HOME", "")).is_absolute():
        return str(Path(base, "ferrite"))
    try:
        return str(Path.home() / ".cache" / "ferrite")
    except RuntimeError:
        return ""


def nvrtc_library() -> str:
    """The one that PyTorch's wheels bring, else a name for the dynamic loader."""
    return os.environ.get("FERRITE_NVRTC") or _bundled_nvrtc()


@cache
def _bundled_nvrtc() -> str:
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"libnvrtc.so.{major}" if major else "libnvrtc.so"
    for root in (Path(torch.__file__).parents[1], *map(Path, sys.path)):
        for folder in (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib"):
            if (path := root / folder / name).exists():
                return str(path)
    return name


@cache
def _default_compiler() -> str:
    return next((name for name in ("c++", "g++", "clang++") if shutil.which(name)), "c++")


@cache
def _cpu_target(compiler: str, _threads: int, isa: str) -> _core.Target:
    """A target tiles for the threads it was made with, so each count has its own."""
    command = [compiler] if Path(compiler).exists() else shlex.split(compiler)
    parallel_for, thread_count = _torch_private.THREAD_POOL
    return _core.cpu_target(command, parallel_for, thread_count, isa)


@cache
def _cuda_target(nvrtc: str, index: int) -> _core.Target:
    return _core.cuda_target("libcuda.so.1", nvrtc, index, loaded_cublas())


def loaded_cublas() -> str:
    """The cuBLASLt that PyTorch has loaded; empty for a build that has it linked in."""
    name = f"libcublasLt.so.{(torch.version.cuda or '').partition('.')[0]}"
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return ""
    return name
