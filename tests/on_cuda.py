"""Checks what only CUDA's target does: on a GPU, or else on the emulator."""

from contextlib import nullcontext

import torch

from against_eager import check
from emulated_gpu import emulated_gpu


def check_on_cuda(program, *arguments, **settings):
    has_gpu = torch.cuda.is_available()
    with nullcontext() if has_gpu else emulated_gpu():
        return check(program, *arguments, device="cuda" if has_gpu else "cpu", **settings)
