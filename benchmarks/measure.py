"""Times torch.compile backends side by side and prints one JSON line per measurement.

    python measure.py kernels|widths|sweeps|models --backends eager,inductor,ferrite [--only a,b]

A backend may carry a mode or options: inductor:reduce-overhead, ferrite:search=wide.
For cold compile times give each backend a process of its own, with empty caches. peak_mb
misses captured graphs' pools: compare it in the default mode. On the CPU sizes shrink.

--warm N first runs every case once, in N processes, to fill the backends' caches on disk.
first_call_s is then a warm time, and whatever a backend tunes is tuned on a shared device.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from suites import SUITES
from timing import ON_GPU


def require_vectorised_inductor() -> None:
    """Inductor silently emits scalar code when its probe fails, which would flatter any rival."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        raise SystemExit("Inductor found no vector instructions here: it is not a fair baseline")


def run_once(suite: str, name: str, backend: str) -> None:
    for trial in SUITES[suite].trials(name, backend):
        trial.step()
    torch.cuda.empty_cache()


def warm_caches(suite: str, names: list[str], backends: list[str], processes: int) -> None:
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(run_once, suite, name, backend)
            for name in names
            for backend in backends
            if backend != "eager"
        ]
        for job in jobs:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--backends", default="eager,inductor,ferrite")
    parser.add_argument("--only", help="comma-separated case names")
    parser.add_argument("--warm", type=int, metavar="N", help="compile first, in N processes")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    known = suite.names()
    names = options.only.split(",") if options.only else known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(known)}")
    if not ON_GPU and "inductor" in options.backends:
        require_vectorised_inductor()
    backends = options.backends.split(",")
    if options.warm:
        warm_caches(options.suite, names, backends, options.warm)
    for name in names:
        for backend in backends:
            torch.manual_seed(0)
            for trial in suite.trials(name, backend):
                labels = {"suite": options.suite, "case": name, "backend": backend} | trial.labels
                print(json.dumps(labels | trial.measure()), flush=True)


if __name__ == "__main__":
    main()
