"""Times the JOBS of some files under several backends, and prints JSON lines for score.py.

    python race.py jobs.py [--only a,b] [--backends eager,inductor,ferrite] [--processes 15]

Each job and backend has a process of its own. They compile side by side, and all the others are
paused while one is timed. A job names its own backends; --backends keeps those that start with one
of the given names. `distance` is the first result's, from eager's. On the CPU sizes shrink.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from timing import ON_GPU, Step, compiled, device_seconds, wall_seconds

Row = dict[str, Any]
Compile = Callable[..., Any]

SAMPLED_ELEMENTS = 4093
TIMED_SECONDS = 0.05


def torch_compiler(backend: str, dynamic: bool | None = False) -> Compile:
    return partial(compiled, backend=backend, dynamic=dynamic)


@dataclass(frozen=True)
class Job:
    make: Callable[[Compile], Step]
    backends: tuple[str, ...] = ("eager", "inductor", "ferrite")
    device_only: bool = False  # leaves the host's time out
    compiler: Callable[[str], Compile] = torch_compiler
    more_figures: Callable[[], Row] = dict


def sample(results: list[Tensor]) -> np.ndarray:
    flat = [result.detach().flatten() for result in results]
    return torch.cat([x[:: 1 + len(x) // SAMPLED_ELEMENTS].double() for x in flat]).cpu().numpy()


def figures(job: Job, step: Step) -> Row:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    calls = max(1, min(10, int(TIMED_SECONDS / wall_seconds(step, 2))))
    clock = device_seconds if job.device_only and ON_GPU else wall_seconds
    row: Row = {"us": round(statistics.median(clock(step, calls) for _ in range(5)) * 1e6, 1)}
    if ON_GPU:
        row["peak_mb"] = torch.cuda.max_memory_allocated() >> 20
    return row | job.more_figures()


def work(job: Job, backend: str, parent: Connection) -> None:
    os.setpgid(0, 0)  # so that its compile workers pause with it
    try:
        torch.manual_seed(0)
        step = job.make(job.compiler(backend))
        torch.cuda.empty_cache()
        first = sample(step())
        wall_seconds(step, 4)
        parent.send(None)
        parent.recv()
        parent.send({"sample": first} | figures(job, step))
    except Exception as error:
        traceback.print_exc()
        parent.send({"failed": " ".join(str(error).split())[:300]})


def tell(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def finish(pipe: Connection, others: list[int]) -> Row:
    try:
        if (row := pipe.recv()) is None:
            tell(others, signal.SIGSTOP)
            time.sleep(0.15)  # for what they have queued
            pipe.send(True)
            row = pipe.recv() if pipe.poll(60) else {"failed": "timing took over a minute"}
    except EOFError:
        row = {"failed": "the process died"}
    finally:
        tell(others, signal.SIGCONT)
    return row


def race(jobs: dict[str, Job], queue: list[tuple[str, str]], processes: int) -> Iterator[Row]:
    context = multiprocessing.get_context("fork")
    running: dict[Connection, tuple[int, Row]] = {}
    try:
        while queue or running:
            while queue and len(running) < processes:
                name, backend = queue.pop(0)
                ours, theirs = context.Pipe()
                process = context.Process(target=work, args=(jobs[name], backend, theirs))
                process.start()
                theirs.close()
                running[ours] = process.pid, {"case": name, "backend": backend}
            for pipe in wait(list(running)):
                group, labels = running.pop(pipe)
                yield labels | finish(pipe, [other for other, _ in running.values()])
                tell([group], signal.SIGKILL)
    finally:
        tell([group for group, _ in running.values()], signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", help="comma-separated job names")
    parser.add_argument("--backends", default="")
    parser.add_argument("--processes", type=int, default=15 if ON_GPU else 1)
    options = parser.parse_args()
    importlib.import_module("torch._inductor.compile_fx")  # slow, so once, before forking
    sys.path += [str(path.parent) for path in options.files]
    jobs = {}
    for path in options.files:
        jobs |= importlib.import_module(path.stem).JOBS
    names = options.only.split(",") if options.only else list(jobs)
    if unknown := [name for name in names if name not in jobs]:
        parser.error(f"unknown job {', '.join(unknown)}; choose from {', '.join(jobs)}")
    wanted = tuple(options.backends.split(","))
    queue = [(name, x) for name in names for x in jobs[name].backends if x.startswith(wanted)]
    queue.sort(key=lambda entry: "autotune" not in entry[1])  # the longest first
    rows = sorted(race(jobs, queue, options.processes), key=lambda row: names.index(row["case"]))
    eagers = {row["case"]: row.get("sample") for row in rows if row["backend"] == "eager"}
    for row in rows:
        got, want = row.pop("sample", None), eagers.get(row["case"])
        if got is not None and want is not None:
            row["distance"] = float(f"{np.linalg.norm(got - want) / np.linalg.norm(want):.2g}")
        print(json.dumps(row), file=sys.stderr if "failed" in row else sys.stdout)
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
