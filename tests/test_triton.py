"""The Triton target against eager: interpreted on the CPU, and compiled on a GPU."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import ferrite
from against_eager import assert_as_accurate_as_eager, compile_whole, leaf
from durations import mostly_long
from ferrite._triton import compiler, targets
from random_programs import check_program, generate
from triton_offline import HOPPER
from triton_plans import launches_of

STOCK, ASCEND = {"target": "triton"}, {"chip": "Ascend910B1"}
ASCEND_950 = {"chip": "Ascend950"}
on_each_description = pytest.mark.parametrize("options", [STOCK, ASCEND], ids=["stock", "ascend"])


@on_each_description
@pytest.mark.parametrize("seed", mostly_long(range(10), 4))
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


def test_an_embedding_fuses_into_its_sum_on_the_950(check):
    arguments = randn(50, 24), torch.randint(50, (9, 5))
    report = check(lambda x, i: F.embedding(i, x).sum(1), *arguments, options=ASCEND_950)
    assert [kernel.ops for kernel in report.kernels] == [
        ["aten.embedding.default", "aten.sum.dim_IntList"]
    ]


def test_gathers_and_scatters_train_on_the_950(check):
    def program(x, rows, i):
        return x.index_add(0, i[:, 0], rows.gather(1, i) * 2).scatter(1, i[:, :1], 0.5)

    check(program, leaf(11, 6), leaf(7, 13), torch.randint(6, (7, 6)), options=ASCEND_950)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_embeddings_backward_is_lowered_on_a_910_if_enabled(check, dtype):
    arguments = leaf(50, 24, dtype=dtype), torch.randint(50, (9, 5))
    forward, backward = "aten.embedding.default", "aten.embedding_dense_backward.default"
    for enable, fallbacks in [([], [forward, backward]), ([backward], [forward])]:
        options = ASCEND | {"enable": enable}
        report = check(lambda x, i: F.embedding(i, x), *arguments, options=options, lowered=False)
        assert report.fallbacks == fallbacks


def test_enable_does_not_give_a_chip_what_it_lacks(check):
    options = ASCEND | {"enable": ["exp"]}
    report = check(torch.exp, randn(5, dtype=torch.float64), options=options, lowered=False)
    assert "has no float64" in str(report)


@pytest.mark.parametrize("options", [STOCK, ASCEND_950], ids=["stock", "ascend"])
def test_a_bad_index_raises(options):
    compiled = compile_whole(lambda x, i: x[i] + 1, options=options)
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
    [
        ({"chip": "Ascend310"}, "Ascend910B1"),
        (ASCEND | {"target": "cpu"}, "the triton target"),
        (
            {"enable": ["embeding"]},
            "no rewrite or lowering 'embeding' to enable; it has: embedding",
        ),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(Exception, match=message):
        compile_whole(lambda x: x + 1, options=options)(randn(3))


@pytest.mark.long
@on_each_description
def test_selection_scattered_maxima_and_merged_scans(check, options):
    def program(x, index):
        tops = x.scatter_reduce(0, index[:, None].expand_as(x), x * 2, "amin", include_self=False)
        return x.topk(3), tops, (x.logcumsumexp(1).cumsum(1) * x).sum(1), x.sort(stable=True)

    options = options | {"enable": ["topk"]}
    check(
        program, randn(6, 20), torch.randint(4, (6,)), lowered="target" in options, options=options
    )
