"""topk, sort and order statistics."""

import math

import pytest
import torch
from torch import randn

from against_eager import check_calls, compile_whole, leaf
from on_cuda import check_on_cuda

# Without a GPU, this gives the CPU the kernels and the order of ties that CUDA has.
AS_CUDA = {"options": {"enable": ["topk", "sort"]}}


def distinct(rows, length, dtype=torch.float32):
    order = torch.rand(rows, length).argsort()
    return (order - length // 2).to(dtype) * (0.25 if dtype.is_floating_point else 1)


def with_ties(rows, length):
    x = torch.randint(-2, 3, (rows, length)).float()
    x[0, :5] = torch.tensor([0.0, math.nan, -0.0, math.inf, -math.inf])
    x[1, 1::2] = math.nan
    return x


def test_a_router_is_generated(check):
    def route(logits):
        weight, expert = logits.softmax(-1).topk(4)
        return weight / weight.sum(-1, keepdim=True), expert

    check(route, leaf(9, 40), **AS_CUDA)


@pytest.mark.parametrize(
    ("dtype", "k", "dim", "largest"),
    [
        (torch.bfloat16, 3, 1, False),
        pytest.param(torch.float16, 5, 0, True, marks=pytest.mark.long),
        pytest.param(torch.int32, 12, 0, False, marks=pytest.mark.long),
        pytest.param(torch.int8, 1, 1, True, marks=pytest.mark.long),
        pytest.param(torch.float32, 32, 1, True, marks=pytest.mark.long),
    ],
)
def test_topk(check, dtype, k, dim, largest):
    x = distinct(12, 70, dtype)
    check(lambda x: x.topk(k, dim, largest), x if dim else x.T, **AS_CUDA)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_takes_the_first_of_equals(device, largest):
    x = with_ties(6, 20).to(device) + 0.0
    values, indices = compile_whole(lambda x: x.topk(6, largest=largest), **AS_CUDA)(x)
    want = x.sort(descending=largest, stable=True)
    torch.testing.assert_close(values, want.values[:, :6], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(indices.sort().values, want.indices[:, :6].sort().values)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the order is that of CUDA's kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_are_in_eagers_order(dtype):
    def program(x):
        tops = x.topk(2), x.topk(8), x.topk(11, largest=False), x.topk(5, sorted=False)
        short = x[:, :7].sort(), x[:, :32].argsort(descending=True), x[:, :9].sort(stable=True)
        return tops, short, x.argsort(), x.view(30, 500).sort(descending=True), x[2:].abs().topk(40)

    check_calls(program, [[with_ties(300, 50).to(dtype)]], device="cuda", tolerance=0)


def test_a_row_shorter_than_k_is_an_error(device):
    compiled = compile_whole(lambda x: x.topk(3), dynamic=True, **AS_CUDA)
    x = randn(4, 9, device=device)
    assert torch.equal(compiled(x).indices, x.topk(3).indices)
    with pytest.raises(RuntimeError):
        compiled(randn(4, 2, device=device))


@pytest.mark.parametrize(
    ("dtype", "dim", "descending"),
    [
        (torch.float32, 1, True),
        pytest.param(torch.float64, 0, False, marks=pytest.mark.long),
        pytest.param(torch.bfloat16, 1, False, marks=pytest.mark.long),
    ],
)
def test_a_stable_sort(check, dtype, dim, descending):
    x = with_ties(7, 45).to(dtype).requires_grad_()
    check(lambda x: x.sort(dim=dim, descending=descending, stable=True), x)


@pytest.mark.long
def test_a_sorting_network(check):
    check(lambda x: x.sort(descending=True), distinct(5, 6, torch.int64), **AS_CUDA)


def test_the_cpu_keeps_its_own_order_of_ties():
    program, x = (lambda x: (x.topk(9), x.argsort())), with_ties(7, 45)
    report = check_calls(program, [[x]], device="cpu", lowered=False)
    assert len(report.fallbacks) == 2


@pytest.mark.parametrize(
    ("dtype", "rows", "length", "descending"),
    [
        (torch.float32, 3, 300, True),
        pytest.param(torch.bfloat16, 5, 1024, False, marks=pytest.mark.long),
        pytest.param(torch.float16, 2, 8192, True, marks=pytest.mark.long),
        pytest.param(
            torch.float32,
            2100 if torch.cuda.is_available() else 40,
            131,
            False,
            marks=pytest.mark.long,
        ),
        pytest.param(torch.float32, 70, 5, False, marks=pytest.mark.long),
        pytest.param(torch.int16, 9, 200, True, marks=pytest.mark.long),
    ],
)
def test_a_sort_within_a_block(dtype, rows, length, descending):
    x = (randn(rows, length) * 20).round()
    x[0, :2], x[1, :2] = torch.tensor([0.0, -0.0]), torch.tensor([-0.0, 0.0])

    def program(x):
        values, indices = x.sort(descending=descending, stable=True)
        return values, indices, torch.ones_like(values).copysign(values)

    check_on_cuda(program, x.to(dtype))


@pytest.mark.long
def test_a_sort_joins_the_work_on_its_rows():
    def nucleus(logits):
        ranked, order = logits.softmax(-1).sort(descending=True)
        return ranked.cumsum(-1) - ranked, order

    assert len(check_on_cuda(nucleus, distinct(4, 200) / 9, **AS_CUDA).kernels) == 1


@pytest.mark.long
def test_topk_of_many():
    check_on_cuda(lambda x: (x.topk(40), x.T.topk(33, 0, False)), distinct(6, 150), **AS_CUDA)


def test_order_statistics():
    x = distinct(40, 10)
    x[3, 4] = math.nan
    check_on_cuda(lambda x: (x.median(1), x.kthvalue(3, 1, True)), x)
