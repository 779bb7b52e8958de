"""What buckets and tuning cost, with a cold cache.

    python tuning.py entering|ahead|choosing|screening [--only a,b]

entering   the time to make a kernel's variant when a sweep reaches a new bucket
ahead      the first call with tune_ahead, and the work left for the rest of the sweep
choosing   the time to find a launch's variant
screening  a wide search with and without it, and how their winners compare
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import ferrite
from dynamic import marked
from ferrite import _core
from kernels import KERNELS, SWEEPS, Inputs
from suites import CPU_SHRINK, DTYPE, differentiated
from timing import DEVICE, ON_GPU, kernel_microseconds, own_copy

COUNTERS = ("variants", "builds", "timed_launches", "seconds_preparing", "seconds_timing")
LOOKUPS = 200_000
MOST_ARGUMENTS = 64  # symbols or buffers of one kernel


@contextmanager
def counting() -> Iterator[dict[str, float]]:
    """The dictionary is filled when the block ends."""
    before, work = _core.counters(), {}
    yield work
    after = _core.counters()
    work.update({name: getattr(after, name) - getattr(before, name) for name in COUNTERS})


def run_sweep(name: str, **options: object) -> Iterator[dict[str, float]]:
    """The work that each size takes."""
    sweep = SWEEPS[name]
    program = torch.compile(
        own_copy(sweep.program), backend="ferrite", dynamic=not sweep.marked, options=options
    )
    for size in sweep.sizes:
        with counting() as work:
            program(*marked(sweep, sweep.arguments(Inputs(DEVICE, DTYPE), size)))
        yield work


def entering(names: list[str]) -> None:
    costs = []
    for name in names:
        own = [w["seconds_preparing"] / w["variants"] for w in run_sweep(name) if w["variants"]]
        print(f"{name:24}", *(f"{seconds:.2f}" for seconds in own), flush=True)
        costs += own
    print(f"{len(costs)} buckets: median {statistics.median(costs):.2f} s, most {max(costs):.2f} s")


def ahead(names: list[str]) -> None:
    for name in names:
        first, *later = run_sweep(name, tune_ahead=True)
        print(
            f"{name:24} first call {first['seconds_preparing']:.1f} s for {first['variants']} "
            f"variants in {first['builds']} builds; later calls "
            f"{sum(work['seconds_preparing'] for work in later):.1f} s for "
            f"{sum(work['variants'] for work in later)} variants",
            flush=True,
        )


def choosing(names: list[str]) -> None:
    def nanoseconds(kernel: _core.Kernel, size: int) -> float:
        start = time.perf_counter()
        _core.choose_variants(kernel, [size] * MOST_ARGUMENTS, MOST_ARGUMENTS, LOOKUPS)
        return (time.perf_counter() - start) / LOOKUPS * 1e9

    for name in names:
        with ferrite.explain() as report:
            next(run_sweep(name))
        # The last bucket takes longest to find.
        slowest = max(
            min(nanoseconds(kernel._kernel, size) for _ in range(5))
            for kernel in report.kernels
            for size in (16, 1 << 22)
        )
        print(f"{name:24} {slowest:.0f} ns", flush=True)


def screening(names: list[str]) -> None:
    building = screened_timing = full_timing = 0.0
    ratios = []
    for name in names:
        kernel = KERNELS[name]
        rows = kernel.rows if ON_GPU else kernel.rows // CPU_SHRINK
        arguments = kernel.arguments(Inputs(DEVICE, DTYPE), rows)
        steps, works = [], []
        for disabled in ([], ["screening"]):
            options = {"search": "wide", "disable": disabled}
            program = torch.compile(own_copy(kernel.program), backend="ferrite", options=options)
            steps.append(differentiated(program, arguments))
            with counting() as work:
                steps[-1]()
            works.append(work)
        rounds = [[kernel_microseconds(step) for step in steps] for _ in range(2 if ON_GPU else 15)]
        ours, best = map(min, zip(*rounds, strict=True))
        ratios.append(ours / best)
        # Both searches need the same builds, and the second finds them done.
        screened, full = works
        building += screened["seconds_preparing"] - screened["seconds_timing"]
        screened_timing += screened["seconds_timing"]
        full_timing += full["seconds_timing"]
        print(
            f"{name:24} {screened['timed_launches']:4} launches in "
            f"{screened['seconds_timing']:.2f} s against "
            f"{full['timed_launches']:4} in {full['seconds_timing']:.2f} s; "
            f"the winner takes {ratios[-1]:.3f} of the time",
            flush=True,
        )
    print(
        f"timing is {full_timing / screened_timing:.1f}x quicker; with {building:.1f} s of builds, "
        f"the search is {(building + full_timing) / (building + screened_timing):.1f}x quicker\n"
        f"winners: geomean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}"
    )


def main() -> None:
    suites = {suite.__name__: suite for suite in (entering, ahead, choosing, screening)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--only", help="comma-separated case names")
    options = parser.parse_args()
    known = list(KERNELS if options.suite == "screening" else SWEEPS)
    names = options.only.split(",") if options.only else known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(known)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FERRITE_CACHE_DIR"] = folder
        suites[options.suite](names)


if __name__ == "__main__":
    main()
