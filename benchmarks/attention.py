"""Times spelled-out attention against each of PyTorch's fused kernels, called directly, on a GPU.

    python attention.py [--only plain,causal] [--lengths 512,4096]

Prints one JSON line per form, length and task. `ratio` is Ferrite's device time over the fastest
direct call's, and `peak_mb` is what Ferrite allocates beyond its inputs.
"""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from timing import Step, compiled, kernel_microseconds, step_of

BATCH, HEADS, WIDTH = 8, 16, 64
FORMS = {
    "plain": {"dropout_p": 0.0, "is_causal": False},
    "causal": {"dropout_p": 0.0, "is_causal": True},
    "causal_dropout": {"dropout_p": 0.1, "is_causal": True},
}
KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def spelled_out(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool) -> Tensor:
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    if is_causal:
        position = torch.arange(q.shape[-2], device=q.device)
        scores = scores.masked_fill(position > position[:, None], -math.inf)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


def peak_megabytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def measure(form: str, length: int, trains: bool) -> dict[str, object]:
    shape = (BATCH, HEADS, length, WIDTH)
    operands = tuple(
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=trains)
        for _ in range(3)
    )

    def step(function: Callable[..., object]) -> Step:
        return step_of(partial(function, **FORMS[form]), operands, list(operands) if trains else [])

    direct = {}
    for name, backend in KERNELS.items():
        with sdpa_kernel(backend), suppress(RuntimeError):  # a kernel may not serve this chip
            direct[name] = kernel_microseconds(step(F.scaled_dot_product_attention))
    ours = step(compiled(spelled_out, "ferrite", dynamic=False))
    time = kernel_microseconds(ours)
    ratio = round(time / min(direct.values()), 3)
    return direct | {"ferrite": time, "ratio": ratio, "peak_mb": peak_megabytes(ours)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(FORMS), help="comma-separated forms")
    parser.add_argument("--lengths", default="512,1024,2048,4096")
    options = parser.parse_args()
    if unknown := [form for form in options.only.split(",") if form not in FORMS]:
        parser.error(f"unknown form {', '.join(unknown)}; choose from {', '.join(FORMS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    for form in options.only.split(","):
        for length in map(int, options.lengths.split(",")):
            for task in ("infer", "train"):
                labels = {"case": form, "length": length, "task": task}
                print(json.dumps(labels | measure(form, length, task == "train")), flush=True)


if __name__ == "__main__":
    main()
