"""Runs generated CUDA on CPU tensors, through the mock driver in tests/emulator."""

from functools import cache
from pathlib import Path

from ferrite import _core
from ferrite._runtime import targets

LIBRARY = str(Path(__file__).parents[1] / "build" / "libcuda_emulator.so")


@cache
def emulated_target():
    return _core.cuda_target(LIBRARY, LIBRARY, 0, LIBRARY)


def emulated_gpu():
    """Graphs compiled inside this context use the emulator for their CPU tensors."""
    return targets.substituted("cpu", emulated_target())
