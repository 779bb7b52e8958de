"""Times torch.compile backends side by side and prints one JSON line per measurement.

    python measure.py SUITE --backends eager,ferrite [--only a,b]

A backend may carry a mode or options: inductor:reduce-overhead, ferrite:search=wide.
For cold compile times give each backend a process of its own, with empty caches. peak_mb
misses captured graphs' pools: compare it in the default mode. On the CPU sizes shrink.

--processes N compiles side by side, while tuning and timing take turns on the device. First calls
then say nothing, and are left out. --alternate has the backends take turns call by call, for a CPU
whose pace drifts; it gives the median of --rounds calls, and the least.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from suites import SUITES
from timing import ON_GPU, require_vectorised_inductor, wall_seconds
from turns import Row, in_turns

ROUNDS = 5


def alone(suite: str, name: str, backend: str, part: str) -> Iterator[Row]:
    torch.manual_seed(0)
    for trial in SUITES[suite].trials(name, backend, part):
        labels = {"suite": suite, "case": name, "backend": backend} | trial.labels
        first_call = round(wall_seconds(trial.step, 1), 2)
        yield labels | {"first_call_s": first_call} | trial.measure()


def alternating(suite: str, name: str, backends: list[str], part: str, count: int) -> Iterator[Row]:
    for trials in zip(*(SUITES[suite].trials(name, x, part) for x in backends), strict=True):
        rounds = [[wall_seconds(trial.step, 1) for trial in trials] for _ in range(1 + count)]
        for backend, trial, first, *seconds in zip(backends, trials, *rounds, strict=True):
            labels = {"suite": suite, "case": name, "backend": backend} | trial.labels
            time = round(statistics.median(seconds) * 1e6, 1)
            yield labels | {
                "first_call_s": round(first, 2),
                "us": time,
                "least_us": round(min(seconds) * 1e6, 1),
            }


def beside_others(suite: str, name: str, backend: str, part: str) -> Iterator[Row]:
    """What the host's speed bears on is timed only once all compiling has ended."""
    torch.manual_seed(0)
    waiting = []
    for trial in SUITES[suite].trials(name, backend, part):
        labels = {"suite": suite, "case": name, "backend": backend} | trial.labels
        trial.step()
        if ON_GPU and SUITES[suite].times_the_device_alone:
            yield labels | trial.measure()
        else:
            waiting.append((labels, trial))
    del trial
    yield {}
    for labels, trial in waiting:
        yield labels | trial.measure()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--backends", default="eager,inductor,ferrite")
    parser.add_argument("--only", help="comma-separated case names")
    parser.add_argument("--tasks", help="of the models: infer, train or latency, comma-separated")
    parser.add_argument("--processes", type=int, metavar="N", default=1)
    parser.add_argument("--alternate", action="store_true")
    parser.add_argument("--rounds", type=int, metavar="N", default=ROUNDS)
    options = parser.parse_args()
    suite = SUITES[options.suite]
    known = suite.names()
    names = options.only.split(",") if options.only else known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(known)}")
    if not ON_GPU and "inductor" in options.backends:
        require_vectorised_inductor()
    parts = options.tasks.split(",") if options.tasks else suite.parts
    if unknown := [part for part in parts if part not in suite.parts]:
        parser.error(f"this suite has no task {', '.join(unknown)}")
    work = [
        (options.suite, name, backend, part)
        for name in names
        for part in parts
        for backend in options.backends.split(",")
    ]
    if options.alternate:
        cases, backends = product(names, parts), options.backends.split(",")
        rows = (
            row
            for x, part in cases
            for row in alternating(options.suite, x, backends, part, options.rounds)
        )
    elif options.processes > 1:
        jobs = [partial(beside_others, *job) for job in work]
        rows = in_turns(jobs, options.processes, suite.prepare)
    else:
        rows = (row for job in work for row in alone(*job))
    for row in rows:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
