"""The six models as Ferrite's packages and as AOTInductor's, for race.py.

Each model is exported at its usual batch and at a batch of one; on the CPU, only the latter.
`load_s` is the time that loading takes beyond reading the file and copying it to the device.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import ferrite
from models import MODELS
from race import Compile, Job, Row
from suites import DTYPE, import_models
from timing import DEVICE, ON_GPU, Step, step_of, wall_seconds

BACKENDS = ("eager", "aotinductor", "ferrite", *["ferrite:capture"] * ON_GPU)

# Each job's process has a file of its own here.
_folder = tempfile.TemporaryDirectory()


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return tree_leaves(self.model(x))[0]


def own_file(suffix: str) -> Path:
    return Path(_folder.name, f"{os.getpid()}{suffix}")


def packaged(backend: str, model: nn.Module, x: Tensor) -> Callable[..., object]:
    if backend == "eager":
        return model
    program = torch.export.export(model, (x,))
    if backend == "aotinductor":
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(own_file(".pt2")), inductor_configs={"freezing": True}
        )
        return torch._inductor.aoti_load_package(path)
    path = ferrite.export(program, own_file(".ferrite")).path
    return ferrite.load(path, capture=backend.endswith("capture"))


@torch.no_grad()
def inference(name: str, batch: int, package: Compile) -> Step:
    with torch.device(DEVICE):
        model, x = FirstResult(MODELS[name].build()).to(DTYPE).eval(), MODELS[name].example(batch)
    x = x.to(DTYPE) if x.is_floating_point() else x
    return step_of(package(model, x), (x,), [])


def loading() -> Row:
    path = own_file(".ferrite")
    if not path.exists():
        return {}
    size = path.stat().st_size
    reading = wall_seconds(
        lambda: [torch.from_file(str(path), size=size, dtype=torch.uint8).to(DEVICE, copy=True)], 1
    )
    return {"load_s": round(wall_seconds(lambda: [ferrite.load(path)], 1) - reading, 2)}


import_models()
JOBS = {
    f"{name}_{batch}": Job(
        partial(inference, name, batch),
        BACKENDS,
        compiler=lambda backend: partial(packaged, backend),
        more_figures=loading,
    )
    for name, model in MODELS.items()
    for batch in ((model.batch, 1) if ON_GPU else (1,))
}
