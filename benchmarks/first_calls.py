"""Times each model's first call in a new process: with empty caches, and then with warm ones.

    python first_calls.py [--backends inductor,ferrite] [--only a,b] [--tasks infer] [--lanes N]

Each backend pays for its own imports. `own_s` is its share of the call, which leaves out Dynamo and
AOTAutograd. --lanes N runs N jobs at once. --keep leaves each job's caches in a new folder.
"""

import importlib
import json
import multiprocessing
import os
import tempfile
import time
from contextlib import nullcontext
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import torch

from suites import SUITES, chosen_models, import_models, model_parser
from timing import ON_GPU, require_vectorised_inductor, wall_seconds

CACHES = ("FERRITE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
FORKING = multiprocessing.get_context("fork")
MODULES = {"inductor": "torch._inductor.compile_fx", "ferrite": "ferrite._backend"}
FRONT_END = ("dynamo", "autograd")


def first_call(labels: dict[str, str]) -> None:
    name = labels["backend"].partition(":")[0]
    start = time.perf_counter()
    importlib.import_module(MODULES[name])
    imports = time.perf_counter() - start
    # A step calls this, which a first call does not need, and which imports all of Inductor.
    torch.compiler.cudagraph_mark_step_begin = lambda: None
    (trial,) = SUITES["models"].trials(labels["case"], labels["backend"], labels["task"])
    with importlib.import_module(name).explain() if name == "ferrite" else nullcontext() as report:
        seconds = imports + wall_seconds(trial.step, 1)
    stages = report._document()["compile_seconds"] if report else {}
    own = sum(spent for stage, spent in stages.items() if stage not in FRONT_END)
    own += torch._dynamo.utils.cumulative_time_spent_ns.get("inductor_compile", 0) / 1e9
    if not ON_GPU and labels["backend"].startswith("inductor"):
        require_vectorised_inductor()
    figures = {"first_call_s": round(seconds, 2), "own_s": round(own, 2)}
    figures["imports_s"] = round(imports, 2)
    print(json.dumps(labels | figures | ({"stages": stages} if stages else {})), flush=True)


def run(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(1)


def lane(jobs: list[dict[str, str]], taken: Synchronized, scratch: Path, states: list[str]) -> None:
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(jobs):
            return
        os.environ |= {name: str(scratch / str(number) / name) for name in CACHES}
        for caches in states:
            run([FORKING.Process(target=first_call, args=(jobs[number] | {"caches": caches},))])


def main() -> None:
    parser = model_parser(__doc__, "inductor,ferrite")
    parser.add_argument("--lanes", type=int, default=1)
    parser.add_argument("--caches", choices=("cold", "cold,warm"), default="cold,warm")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir()
    import_models()
    jobs = [
        {"case": name, "task": task, "backend": backend}
        for name, backend, task in chosen_models(options)
    ]
    taken = FORKING.Value("i", 0)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (jobs, taken, options.keep or Path(scratch), options.caches.split(","))
        run([FORKING.Process(target=lane, args=arguments) for _ in range(options.lanes)])


if __name__ == "__main__":
    main()
