"""The Triton target against eager: interpreted on the CPU, and compiled on a GPU."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import ferrite
from against_eager import assert_as_accurate_as_eager, compile_whole, leaf
from ferrite._triton import compiler, targets
from random_programs import check_program, generate
from triton_offline import HOPPER
from triton_plans import launches_of

STOCK, ASCEND = {"target": "triton"}, {"chip": "Ascend910B1"}
on_each_description = pytest.mark.parametrize("options", [STOCK, ASCEND], ids=["stock", "ascend"])


@on_each_description
@pytest.mark.parametrize("seed", range(10))
def test_random_program(device, options, seed):
    report = check_program(generate(seed), device, lowered=options is STOCK, options=options)
    assert all("@triton.jit" in kernel.source for kernel in report.kernels)


@on_each_description
def test_layer_norm_trains(check, options):
    def program(x, weight, bias):
        return F.gelu(F.layer_norm(x, weight.shape, weight, bias), approximate="tanh")

    check(program, leaf(70, 37), leaf(37), leaf(37), options=options)


@on_each_description
def test_one_compilation_serves_several_buckets(device, options):
    compiled = compile_whole(lambda x: x.softmax(1).sum(0), dynamic=True, options=options)
    with ferrite.explain() as report:
        for shape in [(3, 5), (100, 33), (2, 40000)]:
            x = randn(shape, device=device)
            torch.testing.assert_close(compiled(x), x.softmax(1).sum(0))
    assert "compiled 1 graph" in str(report)


@on_each_description
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_loads_widen(device, options, dtype):
    operands = randn(9, 40, dtype=dtype), randn(40, dtype=dtype)
    report = assert_as_accurate_as_eager(
        lambda x, y: (x * y).sigmoid().sum(1), *operands, device=device, options=options
    )
    (kernel,) = report.kernels
    loads = [line for line in kernel.source.splitlines() if "tl.load" in line]
    assert len(loads) >= 2
    assert all(".to(tl.float32)" in line for line in loads)


def test_a_gather_fuses_on_a_gpu_and_goes_to_the_vendor_on_ascend(check):
    arguments = randn(20, 16), tensor([[3, 19, 0], [7, 7, 1]])
    assert len(check(lambda x, i: x[i].sum(1), *arguments, options=STOCK).kernels) == 1
    report = check(lambda x, i: x[i].sum(1), *arguments, options=ASCEND, lowered=False)
    assert report.fallbacks == ["aten.index.Tensor"]
    assert "does not fuse gathers" in str(report)


def test_a_bad_index_raises():
    compiled = compile_whole(lambda x, i: x[i] + 1, options=STOCK)
    with pytest.raises(IndexError, match="fused_index_add"):
        compiled(torch.zeros(6, 6), tensor([0, 6]))


@pytest.mark.parametrize("name", ["rotary", "softmax_128k", "embedding_train"])
def test_kernels_build_for_hopper(name):
    texts = {launch.text for launch in launches_of(name)}
    assert texts
    assert all(compiler.compile_module(text, HOPPER).kernel for text in texts)


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"pip install 'torch-ferrite\[triton\]'"):
        targets.target_for.__wrapped__("cpu", 0, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"chip": "Ascend310"}, "Ascend910B1"), (ASCEND | {"target": "cpu"}, "the triton target")],
)
def test_a_wrong_chip_is_refused(options, message):
    with pytest.raises(Exception, match=message):
        compile_whole(lambda x: x + 1, options=options)(randn(3))
