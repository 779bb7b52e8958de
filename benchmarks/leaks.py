"""Whether memory stays flat over many calls, and over many compilations that are dropped.

python leaks.py [--calls 100000] [--cycles 500]

Prints the anonymous MiB that are resident, plus those reserved on a GPU, after each fifth.
"""

import argparse
import ctypes
import gc
import json
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from timing import DEVICE, ON_GPU, compiled

PARTS = 5


def megabytes() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    pages = resident - of_files
    on_device = torch.cuda.memory_reserved() if ON_GPU else 0
    return round((pages * resource.getpagesize() + on_device) / 2**20, 1)


def by_fifth(work: Callable[[int], None], count: int) -> Iterator[tuple[int, float]]:
    for number in range(count):
        work(number)
        if (number + 1) % (count // PARTS) == 0:
            yield number + 1, megabytes()


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)).to(DEVICE)


def calls(backend: str, count: int) -> Iterator[tuple[int, float]]:
    program = compiled(network(32), backend, dynamic=True)

    def call(number: int) -> None:
        program(torch.randn(2 + number % 50, 32, device=DEVICE)).sum().backward()

    return by_fifth(call, count)


def cycles(backend: str, count: int) -> Iterator[tuple[int, float]]:
    """Each has kernels of its own, as its width is new."""

    def cycle(number: int) -> None:
        program = compiled(network(8 + number), backend, dynamic=False)
        program(torch.randn(4, 8 + number, device=DEVICE)).sum().backward()
        torch.compiler.reset()

    return by_fifth(cycle, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ferrite", help="aot_eager shows PyTorch's own growth")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=500)
    options = parser.parse_args()
    for case, count in ((calls, options.calls), (cycles, options.cycles)):
        for done, figure in case(options.backend, count):
            print(json.dumps({"case": case.__name__, "after": done, "mb": figure}), flush=True)


if __name__ == "__main__":
    main()
