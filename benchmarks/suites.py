"""What each suite of measure.py runs, and the figures it takes."""

import argparse
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fifth_programs import CASES as FIFTH_CASES
from fourth_programs import CASES as FOURTH_CASES
from further_programs import CASES as FURTHER_CASES
from kernels import KERNELS, Inputs
from programs import CASES
from seventh_programs import CASES as SEVENTH_CASES
from sixth_programs import CASES as SIXTH_CASES
from third_programs import CASES as THIRD_CASES
from timing import (
    DEVICE,
    ON_GPU,
    Step,
    compiled,
    kernel_microseconds,
    microseconds,
    step_of,
    wall_seconds,
)
from widths import INPUT_BYTES, ROW_PROGRAMS, WIDTHS

if TYPE_CHECKING:
    from models import Model

Row = dict[str, object]
Program = Callable[..., object]

BATCHES = {
    "programs": CASES,
    "further": FURTHER_CASES,
    "third": THIRD_CASES,
    "fourth": FOURTH_CASES,
    "fifth": FIFTH_CASES,
    "sixth": SIXTH_CASES,
    "seventh": SEVENTH_CASES,
}

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
CPU_SHRINK = 16


@dataclass(frozen=True)
class Trial:
    """One measurement. `step` alone compiles and runs it once."""

    labels: Row
    step: Step
    figures: Callable[[Step], Row]

    def measure(self) -> Row:
        return self.figures(self.step)


@dataclass(frozen=True)
class Suite:
    names: Callable[[], list[str]]
    trials: Callable[[str, str, str], Iterator[Trial]]  # of a case, a backend and a part
    parts: tuple[str, ...] = ("",)
    times_the_device_alone: bool = True
    prepare: Callable[[], object] = tuple


def relative_error(got: list[Tensor], want: list[Tensor]) -> float:
    errors = [(g.double() - w).norm() / w.norm() for g, w in zip(got, want, strict=True)]
    return float(f"{torch.stack(errors).max().item():.2g}")


def differentiated(program: Program, arguments: tuple[Tensor, ...]) -> Step:
    return step_of(program, arguments, [a for a in arguments if a.requires_grad])


def kernel_figures(source: Program, arguments: tuple[Tensor, ...], step: Step) -> Row:
    """Times `step` and compares it with `source` run eagerly in float64."""
    wide = tuple(
        a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a
        for a in arguments
    )
    error = relative_error(step(), differentiated(source, wide)())
    return {"error": error, "us": kernel_microseconds(step)}


def bandwidth_figures(source: Program, arguments: tuple[Tensor, ...], step: Step) -> Row:
    """A row program reads and writes what a copy does, so their times compare as bandwidths."""
    row = kernel_figures(source, arguments, step)
    copy = kernel_microseconds(lambda: [arguments[0].clone()])
    return row | {"copy_us": copy, "copy_share": round(copy / row["us"], 3)}


def model_figures(parameter_bytes: int, step: Step) -> Row:
    if not ON_GPU:
        return {"us": kernel_microseconds(step)}
    torch.cuda.reset_peak_memory_stats()
    of_others = torch.cuda.memory_allocated() - parameter_bytes
    time = microseconds(wall_seconds, step)
    return {"us": time, "peak_mb": (torch.cuda.max_memory_allocated() - of_others) >> 20}


def kernels(name: str, backend: str, _part: str) -> Iterator[Trial]:
    kernel = KERNELS[name]
    rows = kernel.rows if ON_GPU else kernel.rows // CPU_SHRINK
    arguments = kernel.arguments(Inputs(DEVICE, DTYPE), rows)
    step = differentiated(compiled(kernel.program, backend, False), arguments)
    yield Trial({}, step, partial(kernel_figures, kernel.program, arguments))


def programs(name: str, backend: str, _part: str) -> Iterator[Trial]:
    program, arguments = ChainMap(*BATCHES.values())[name]
    step = differentiated(compiled(program, backend, False), arguments())
    yield Trial({}, step, lambda step: {"us": kernel_microseconds(step)})


def widths(name: str, backend: str, _part: str) -> Iterator[Trial]:
    case = ROW_PROGRAMS[name]
    input_bytes = INPUT_BYTES if ON_GPU else INPUT_BYTES // CPU_SHRINK
    for width in WIDTHS:
        arguments = case.arguments(DEVICE, input_bytes, width)
        step = differentiated(compiled(case.program, backend, False), arguments)
        yield Trial({"size": width}, step, partial(bandwidth_figures, case.program, arguments))


def model_names() -> list[str]:
    from models import MODELS  # transformers is slow to import, and only this suite needs it

    return list(MODELS)


def model_parser(description: str, backends: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backends", default=backends)
    parser.add_argument("--only", help="comma-separated model names")
    parser.add_argument("--tasks", default="train,infer")
    return parser


def chosen_models(options: argparse.Namespace) -> list[tuple[str, str, str]]:
    """A name, a backend and a task for each job that `model_parser`'s options ask for."""
    return [
        (name, backend, task)
        for task in options.tasks.split(",")
        for name in (options.only.split(",") if options.only else model_names())
        for backend in options.backends.split(",")
    ]


def import_models() -> None:
    from models import MODELS

    with torch.device("meta"):  # transformers imports a model's code when it is first built
        for spec in MODELS.values():
            spec.build()


def model_step(
    spec: "Model", task: str, compiler: Callable[..., Program]
) -> tuple[nn.Module, Step]:
    with torch.device(DEVICE):
        model = spec.build().to(DTYPE).train(task == "train")
        example = spec.example(spec.batch if ON_GPU and task != "latency" else 1)
    example = example.to(DTYPE) if example.is_floating_point() else example
    leaves = [x for x in model.parameters() if x.requires_grad] if task == "train" else []
    return model, step_of(compiler(model), (example,), leaves)


def models(name: str, backend: str, task: str) -> Iterator[Trial]:
    """Timing only: dropout is on in training, so accuracy is for model_accuracy.py."""
    from models import MODELS

    model, step = model_step(MODELS[name], task, partial(compiled, backend=backend, dynamic=False))
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    yield Trial({"task": task}, step, partial(model_figures, parameter_bytes))


SUITES = {
    "kernels": Suite(lambda: list(KERNELS), kernels),
    **{name: Suite(partial(list, cases), programs) for name, cases in BATCHES.items()},
    "widths": Suite(lambda: list(ROW_PROGRAMS), widths),
    "models": Suite(
        model_names,
        models,
        parts=("train", "infer", "latency") if ON_GPU else ("train", "infer"),
        times_the_device_alone=False,
        prepare=import_models,
    ),
}
