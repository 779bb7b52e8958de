"""Many like kernels in one launch, on a GPU or else on the emulator."""

import pytest
import torch
from torch import randn

from ferrite import _core
from ferrite._runtime import targets
from on_cuda import check_on_cuda

SIZES = [5, 64, 1000, 4100, 17, 256, 6, 8, 512, 96, 33, 2048, 700]


def test_a_clipped_update_takes_a_few_launches():
    def update(rate, *tensors):
        weights, gradients, steps = tensors[::3], tensors[1::3], tensors[2::3]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_add_(steps, 1)
        for weight, gradient, step in zip(weights, gradients, steps, strict=True):
            weight.sub_(gradient * (rate / (1 - 0.9**step)) / norm)

    tensors = [x for n in SIZES for x in (randn(n), randn(n), torch.tensor(float(n % 5)))]
    report = check_on_cuda(update, torch.tensor(0.5), *tensors)
    assert len(report.kernels) <= 5
    nvrtc = _core.offline_cuda_target(targets.nvrtc_library())
    for kernel in report.kernels:
        assert all(map(nvrtc.build, kernel.source.split("// ---- next launch ----")))


def test_an_unaligned_member_runs_apart():
    tensors = [randn(n + 1)[n % 2 :] for n in SIZES]
    report = check_on_cuda(lambda *tensors: [x.sin() for x in tensors], *tensors)
    assert report.rewrites["batched_launch"] == len(SIZES) - 1


def test_a_chain_is_not_batched():
    def chain(x):
        for _ in range(14):
            x = (x * x.amax()).tanh()
        return x

    assert "batched_launch" not in check_on_cuda(chain, randn(50_000)).rewrites


@pytest.mark.long
def test_a_long_cat_takes_a_launch_for_each_table():
    pieces = [randn(3, 2 + i % 7) for i in range(300)]
    report = check_on_cuda(lambda *pieces: torch.cat(pieces, 1), *pieces)
    assert report.rewrites["batched_launch"] == 298


@pytest.mark.long
def test_long_reductions_and_gathers_are_batched():
    def program(index, *tensors):
        return [x.square().sum() for x in tensors], [x[:9][index] for x in tensors]

    tensors = [randn(40 * n) for n in SIZES]
    report = check_on_cuda(program, torch.randint(9, (30,)), *tensors)
    assert report.rewrites["batched_launch"] >= len(SIZES) - 1
