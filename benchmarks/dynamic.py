"""Times one dynamic compilation at many shapes.

    python dynamic.py [sweeps] [models] [--backends eager,inductor,ferrite] [--only a,b]

Each measurement is a JSON line, which report.py can tabulate; a summary goes to stderr. `sweeps`
also compiles for each exact size. `models` runs bert and llama on random (batch, length) pairs;
there eager runs as aot_eager, to count the graphs that PyTorch's own guards force.
"""

import argparse
import json
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch._inductor.config
from torch import Tensor

from ferrite import _core
from kernels import SWEEPS, Inputs, Sweep
from score import case_of, speedups
from suites import DTYPE, import_models, relative_error
from timing import (
    DEVICE,
    ON_GPU,
    Step,
    compiled,
    kernel_microseconds,
    require_vectorised_inductor,
    step_of,
    wall_seconds,
)
from turns import Row, compilations, in_turns

# The largest batch and length.
MODELS = {"bert": (16, 512), "llama": (8, 1024)} if ON_GPU else {"bert": (4, 64), "llama": (4, 64)}
# A CPU is shared with other work, so its compilations alternate and each keeps its best round.
ROUNDS = 1 if ON_GPU else 5


def marked(sweep: Sweep, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The mark stays on a tensor, so it goes on an alias."""
    aliases = tuple(argument.detach() for argument in arguments)
    for position in sweep.marked:
        torch._dynamo.mark_dynamic(aliases[position], 0)
    return aliases


def sweep_job(name: str, backend: str) -> Iterator[Row]:
    torch._inductor.config.compile_threads = 1  # the jobs fill the cores themselves
    sweep = SWEEPS[name]
    dynamic = compiled(sweep.program, backend, not sweep.marked)
    exact_sizes = () if backend == "eager" else sweep.sizes
    static = {size: compiled(sweep.program, backend, False) for size in exact_sizes}

    def prepare(size: int) -> tuple[tuple[Tensor, ...], dict[bool, Step]]:
        torch.manual_seed(0)
        arguments = sweep.arguments(Inputs(DEVICE, DTYPE), size)
        steps = {True: step_of(dynamic, marked(sweep, arguments), [])}
        if size in static:
            steps[False] = step_of(static[size], arguments, [])
        return arguments, steps

    def measure(size: int) -> Iterator[Row]:
        arguments, steps = prepare(size)
        exact = sweep.program(*(a.double() if a.is_floating_point() else a for a in arguments))
        errors = [relative_error(step(), [exact]) for step in steps.values()]
        rounds = [[kernel_microseconds(step) for step in steps.values()] for _ in range(ROUNDS)]
        for is_dynamic, error, *times in zip(steps, errors, *rounds, strict=True):
            labels = {"suite": "sweeps", "case": name, "backend": backend, "size": size}
            yield labels | {"dynamic": is_dynamic, "error": error, "us": min(times)}

    if not ON_GPU:  # a GPU's time is not disturbed while others compile
        for size in exact_sizes:
            [step() for step in prepare(size)[1].values()]
        yield {}
    for size in sweep.sizes:
        yield from measure(size)


def model_job(name: str, backend: str, pairs: int) -> Iterator[Row]:
    import models  # transformers is slow to import

    with torch.device(DEVICE):
        torch.manual_seed(0)
        model = models.MODELS[name].build().to(DTYPE).eval()
        draw, (most_batch, most_length) = random.Random(0), MODELS[name]
        shapes = [(draw.randint(1, most_batch), draw.randint(8, most_length)) for _ in range(pairs)]
        batches = [torch.randint(1000, shape) for shape in shapes]
    program = compiled(lambda ids: model(ids).logits, backend, True)
    steps = [step_of(program, (ids,), []) for ids in batches]
    graphs = len(compilations)
    stalls = []
    for step in steps:
        before, graphs_before = _core.counters(), len(compilations)
        step()
        after = _core.counters()
        if len(compilations) == graphs_before and after.variants > before.variants:
            stalls.append(after.seconds_preparing - before.seconds_preparing)
    graphs = len(compilations) - graphs
    yield {}

    def one_pass() -> list[Tensor]:
        for step in steps:
            step()
        return []

    seconds = min(wall_seconds(one_pass, 1) for _ in range(3))
    checks = [
        (step(), step_of(model, (ids,), [])())
        for step, ids in zip(steps[:3], batches, strict=False)
    ]
    yield {
        "suite": "models",
        "case": name,
        "backend": backend,
        "us": round(seconds * 1e6),
        "graphs": graphs,
        "from_eager": max(relative_error(got, [want[0].double()]) for got, want in checks),
        "new_bucket_calls": len(stalls),
        "longest_stall_s": round(max(stalls, default=0), 2),
    }


def summary_of(ratios: dict[str, float], worst_is: Callable[..., str]) -> str:
    worst = worst_is(ratios, key=ratios.get)
    geomean = statistics.geometric_mean(ratios.values())
    return f"geomean {geomean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"


def summarise(rows: list[Row]) -> Iterator[str]:
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    for backend in backends:
        own = [row for row in rows if row["backend"] == backend]
        static = {case_of(row): row["us"] for row in own if row.get("dynamic") is False}
        if static:
            ratios = {case_of(r): r["us"] / static[case_of(r)] for r in own if r["dynamic"]}
            yield f"{backend}, dynamic time over static: {summary_of(ratios, max)}"
    if "ferrite" in backends and {"eager", "aot_eager"} & set(backends):
        yield f"ferrite over the fastest peer: {summary_of(speedups('ferrite', rows), min)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=("sweeps", "models"))
    parser.add_argument("--backends", default="eager,inductor,ferrite")
    parser.add_argument("--only", help="comma-separated case names")
    parser.add_argument("--pairs", type=int, default=50, help="of (batch, length), for models")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    # Models take longest to compile, so they start first.
    known = [*(MODELS if "models" in options.suites else ())]
    known += SWEEPS if "sweeps" in options.suites else ()
    names = options.only.split(",") if options.only else known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(known)}")
    if not ON_GPU and "inductor" in options.backends:
        require_vectorised_inductor()
    jobs = [
        partial(sweep_job, name, backend)
        if name in SWEEPS
        else partial(model_job, name, "aot_eager" if backend == "eager" else backend, options.pairs)
        for name in names
        for backend in options.backends.split(",")
    ]
    rows = []
    prepare = import_models if MODELS.keys() & set(names) else tuple
    for row in in_turns(jobs, options.processes, prepare):
        rows.append(row)
        print(json.dumps(row), flush=True)
    for suite in options.suites:
        for line in summarise([row for row in rows if row["suite"] == suite]):
            print(f"{suite}: {line}", file=sys.stderr)


if __name__ == "__main__":
    main()
