"""Runs a program as a repeatable step, and times it."""

import importlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FunctionType

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Step = Callable[[], list[Tensor]]

# Otherwise asking starts CUDA, which does not survive a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HEAD_START_CYCLES = (20_000_000, 80_000_000, 320_000_000)
MOST_WAITING = 0.05
PATIENCE_SECONDS = 120

_copies = itertools.count()


def own_copy(program: Callable[..., object]) -> Callable[..., object]:
    """torch.compile keeps its graphs on the code, where one compilation would find another's."""
    if not isinstance(program, FunctionType):
        return own_copy(lambda *arguments: program(*arguments))  # noqa: PLW0108
    # Sizes that have changed are remembered by the function's name.
    code = program.__code__.replace(co_name=f"{program.__name__}_{next(_copies)}")
    return FunctionType(code, program.__globals__, closure=program.__closure__)


def compiled(
    program: Callable[..., object], backend: str, dynamic: bool | None
) -> Callable[..., object]:
    if backend == "eager":
        return program
    name, *settings = backend.split(":")
    if name == "ferrite":
        importlib.import_module(name)  # registers the backend where no entry point is installed
    pairs = (setting.split("=") for setting in settings if "=" in setting)
    options = {key: {"true": True, "false": False}.get(value, value) for key, value in pairs}
    mode = settings[0] if settings and not options else None
    return torch.compile(
        own_copy(program), backend=name, mode=mode, options=options or None, dynamic=dynamic
    )


def require_vectorised_inductor() -> None:
    """Inductor silently emits scalar code when its probe fails, which would flatter any rival."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        raise SystemExit("Inductor found no vector instructions here: it is not a fair baseline")


def step_of(
    program: Callable[..., object], arguments: tuple[Tensor, ...], leaves: list[Tensor]
) -> Step:
    """One forward call, and one backward call where there are `leaves` to differentiate."""
    seeds: list[Tensor] = []

    def step() -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(bool(leaves)):
            out = tree_leaves(program(*arguments))[0]
        if not leaves:
            return [out]
        if not seeds:
            generator = torch.Generator(DEVICE).manual_seed(0)
            seeds.append(torch.randn(out.shape, generator=generator, device=DEVICE).to(out.dtype))
        gradients = torch.autograd.grad(out, leaves, seeds[0], allow_unused=True)
        return [out.detach(), *(x for x in gradients if x is not None)]

    return step


def wall_seconds(step: Step, calls: int) -> float:
    """Per call, host and device together."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def device_seconds(step: Step, calls: int) -> float:
    """Per call, with the GPU held back until the host has queued every call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles in HEAD_START_CYCLES:
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(calls):
            step()
        end.record()
        if not start.query():
            break
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def microseconds(clock: Callable[[Step, int], float], step: Step) -> float:
    calls = 10 if ON_GPU else 1
    wall_seconds(step, 3)
    return round(statistics.median(clock(step, calls) for _ in range(5)) * 1e6, 1)


def seconds_kept_waiting() -> float:
    """How long this process's threads have been ready to run, but without a core."""
    waits = (
        int(path.read_text().split()[1]) for path in Path("/proc/self/task").glob("*/schedstat")
    )
    return sum(waits) / 1e9


def undisturbed_microseconds(step: Step) -> float:
    """Measures again if other work took a core: one thread held up stalls all at the barrier."""
    deadline = time.perf_counter() + PATIENCE_SECONDS
    while True:
        waited, start = seconds_kept_waiting(), time.perf_counter()
        figure = microseconds(wall_seconds, step)
        now = time.perf_counter()
        if seconds_kept_waiting() - waited < MOST_WAITING * (now - start):
            return figure
        if now > deadline:
            print("the machine is busy: this figure is disturbed", file=sys.stderr)
            return figure
        time.sleep(0.25)


def kernel_microseconds(step: Step) -> float:
    return microseconds(device_seconds, step) if ON_GPU else undisturbed_microseconds(step)
