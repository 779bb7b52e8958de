"""The devices that the Triton target tiles for."""

from typing import NamedTuple

from ferrite._core import Family


class Chip(NamedTuple):
    name: str
    family: Family
    cores: int  # a GPU's multiprocessors, or an NPU's vector cores
    on_chip_bytes: int  # one core's registers, or its unified buffer
    vector_bytes: int


def gpu(name: str, cores: int, registers: int = 1 << 16) -> Chip:
    return Chip(name, Family.STOCK, cores, 4 * registers, 16)


def npu(name: str, cores: int) -> Chip:
    return Chip(name, Family.ASCEND, cores, 192 << 10, 32)


# What CPU tensors are tiled for when no chip is named.
STOCK = gpu("NVIDIA H100", 132)

ASCEND_FAMILIES = ("Ascend910B", "Ascend910_93")
NAMED = {
    name: npu(name, cores)
    for name, cores in {
        "Ascend910B1": 48,
        "Ascend910B2": 48,
        "Ascend910B3": 40,
        "Ascend910B4": 40,
        "Ascend910_9362": 40,
        "Ascend910_9372": 40,
        "Ascend910_9381": 48,
        "Ascend910_9391": 48,
    }.items()
}
