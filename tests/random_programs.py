"""Checks seeded random programs against eager, and shrinks those that fail.

    python tests/random_programs.py --seeds 0:1000 [--kinds mutation] [--device cuda]

A failure is the front end's, and is listed but not counted, if `aot_eager` fails too or PyTorch
traces the wrong strides. A right program that ran uncompiled is listed too, as it tests little.
"""

import argparse
import sys
from collections import Counter
from functools import partial

import torch
from torch._subclasses import FakeTensorMode

import ferrite
import random_arithmetic
import random_decoding
import random_invalid_shapes
import random_masks
import random_mutation
import random_scores
import random_state
import random_training
import random_view_chains
import tiled_matmuls
from against_eager import (
    assert_outcomes_match,
    assert_values_match,
    compile_whole,
    observe,
    significant_strides,
)
from long_run import one_line, results_of
from program_text import shrunk

KINDS = {"arithmetic": random_arithmetic.Generator, "mutation": random_mutation.Generator}
# Each makes and checks a program of its own from a seed and a device, and returns the report.
SCENARIOS = {
    "outputs": random_training.check,
    "functions": random_training.check_functions,
    "state": random_state.check,
    "masks": random_masks.check,
    "scores": random_scores.check,
    "decoding": random_decoding.check,
    "matmuls": tiled_matmuls.check,
    "invalid_shapes": random_invalid_shapes.check,
    "view_chains": random_view_chains.check,
}


def generate(seed, kind="arithmetic"):
    return KINDS[kind](seed).program()


def _compare(program, compiled, sizes, device):
    function, arguments = program.define()
    if program.tolerances is None:
        got, want = (observe(f, arguments(sizes, "cpu"), device) for f in (compiled, function))
        assert_outcomes_match(got, want, tolerance=0)
        return
    got, want = (f(*arguments(sizes, device)) for f in (compiled, function))
    for name, ours, eager in zip(program.results, got, want, strict=True):
        assert_values_match(ours, eager, f"{name} at sizes {sizes}", program.tolerances[name])
        assert significant_strides(ours) == significant_strides(eager), f"strides of {name}"


def check_program(program, device="cpu", compiler=compile_whole, lowered=True, **settings):
    """Compares `compiler(function, dynamic=..., **settings)` with eager; returns the report."""
    torch.compiler.reset()
    try:
        with ferrite.explain() as report:
            compiled = compiler(program.define()[0], dynamic=program.dynamic, **settings)
            for sizes in program.sizes:
                _compare(program, compiled, sizes, device)
        assert not (lowered and report.fallbacks), f"fell back on {report.fallbacks}"
    except Exception as error:
        error.add_note(str(program))
        raise
    return report


def report_of(program, device, backend):
    is_arithmetic = program.tolerances is not None
    compiler = partial(torch.compile, backend=backend, fullgraph=is_arithmetic)
    return check_program(program, device, compiler, lowered=is_arithmetic and backend == "ferrite")


def failure_of(program, device, backend):
    try:
        report_of(program, device, backend)
    except Exception as error:
        return one_line(error)
    return None


def has_mistraced_strides(program):
    """PyTorch predicts a result's strides otherwise than its kernel makes them."""
    function, arguments = program.define()
    real = arguments(program.sizes[0], "cpu")
    with FakeTensorMode() as mode:
        traced = function(*map(mode.from_tensor, real))
    return list(map(significant_strides, traced)) != list(map(significant_strides, function(*real)))


def verdict_on_scenario(kind, seed, device):
    try:
        report = SCENARIOS[kind](seed, device)
    except Exception as error:
        notes = "\n".join(getattr(error, "__notes__", ()))
        return True, f"WRONG, {kind} {seed}: {one_line(error)}\n{notes}"
    return False, f"uncompiled, {kind} {seed}" if "graph" in report.fallbacks else None


def verdict_on(kind, seed, device):
    """Whether Ferrite is at fault, and what to print."""
    if kind in SCENARIOS:
        return verdict_on_scenario(kind, seed, device)
    program = generate(seed, kind)
    try:
        report = report_of(program, device, "ferrite")
        was_compiled = report.operator_count > 0 and "graph" not in report.fallbacks
        return False, None if was_compiled else f"uncompiled, {kind} {seed}"
    except Exception as error:
        failure = one_line(error)
    is_ours = not failure_of(program, device, "aot_eager")
    if not is_ours and not failure.startswith("AssertionError"):  # at least it is not silent
        return False, f"front end, {kind} {seed}: {failure}"

    def fails(x):
        if not is_ours:
            return failure_of(x, device, "aot_eager") and failure_of(x, device, "ferrite")
        return failure_of(x, device, "ferrite") and not failure_of(x, device, "aot_eager")

    program = shrunk(program, fails)
    failure = failure_of(program, device, "ferrite")
    is_ours = is_ours and not ("strides" in failure and has_mistraced_strides(program))
    return is_ours, f"{'WRONG' if is_ours else 'front end'}, {kind} {seed}: {failure}\n{program}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:200", help="first:end, the end left out")
    parser.add_argument("--kinds", default=",".join(KINDS | SCENARIOS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    seeds = range(*map(int, options.seeds.split(":")))
    jobs = [(kind, seed) for seed in seeds for kind in options.kinds.split(",")]
    failed, listed = [], Counter()
    work = partial(verdict_on, device=options.device)
    verdicts = results_of(work, jobs, options.processes, partial(work, "arithmetic", 0))
    for job, verdict in zip(jobs, verdicts, strict=True):
        is_ours, message = verdict or (True, f"CRASH, {job}")
        if message:
            print(message, flush=True)
            listed[message.partition(",")[0]] += 1
        failed += [job] if is_ours else []
    print(f"{len(jobs)} programs: {dict(listed)}; {len(failed)} fail in Ferrite {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
