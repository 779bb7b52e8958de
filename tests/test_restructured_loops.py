"""CUDA's tilings that unroll and jam a nest, or exchange its axes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from on_cuda import check_on_cuda

# Each needs enough points to fill the chip, and is the first choice then.
ROWS = 128 if torch.cuda.is_available() else 4
UNTIMED = {"options": {"search": "none"}}


def sources_of(report):
    return "".join(kernel.source for kernel in report.kernels)


def test_neighbouring_windows_share_their_rows():
    report = check_on_cuda(lambda x: F.avg_pool2d(x, 3, 1, 1), randn(ROWS, 8, 36, 64), **UNTIMED)
    assert "neighbours=" in sources_of(report)


@pytest.mark.long
def test_a_few_channels_share_their_softmax():
    def program(x):
        p = x.softmax(1)
        return p, p.square().sum(-1)

    assert "neighbours=" in sources_of(check_on_cuda(program, randn(ROWS, 4, 9000), **UNTIMED))


@pytest.mark.long
def test_a_transposed_cat_of_odd_width_stores_side_by_side():
    def program(x, y):
        return torch.cat((x.mT, y.mT.sin(), x.mT * 2), -1)

    report = check_on_cuda(program, randn(3, 2, 96), randn(3, 41, 96), **UNTIMED)
    assert "load_pack<4>" in sources_of(report)


@pytest.mark.long
def test_rows_that_do_not_spill_are_skipped_quickly():
    x, source = torch.zeros(1000, 128).bfloat16(), (randn(20_000, 128) > 2).bfloat16()
    ids = torch.randint(len(x), (len(source),))
    ids[:2000] = 5

    report = check_on_cuda(lambda x, *rest: x.index_add(0, *rest), x, ids, source, **UNTIMED)
    assert "jam=" in sources_of(report)


def test_work_on_boxes_is_one_kernel():
    def program(boxes):
        size = (boxes[:, 2:] - boxes[:, :2]).exp()
        area = size.prod(1, keepdim=True)
        return size, area, torch.cat((size / area, area.log(), boxes[:, :1]), 1)

    assert len(check_on_cuda(program, randn(1 << 16, 4), **UNTIMED).kernels) == 1


@pytest.mark.long
def test_the_pieces_of_a_cat_share_their_work():
    def program(x):
        return torch.cat((x.exp().sin(), x.exp().sin() * 2, x.exp()), 1)

    assert "jam=" in sources_of(check_on_cuda(program, randn(ROWS, 40, 128), **UNTIMED))


SHORT_ROWS = {
    "softmax": lambda x: x.softmax(-1),
    "scans": lambda x: x.flip(-1).cumsum(-1) - x.logcumsumexp(-1) + x.amax(-1, keepdim=True),
}


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("softmax", 5, torch.float32),
        pytest.param("softmax", 7, torch.bfloat16, marks=pytest.mark.long),
        pytest.param("scans", 6, torch.float32, marks=pytest.mark.long),
    ],
)
def test_short_rows_are_unrolled_and_move_in_whole_packs(name, length, dtype):
    x = randn(2048 * ROWS + 8, length).to(dtype)
    sources = sources_of(check_on_cuda(SHORT_ROWS[name], x, **UNTIMED))
    assert "unrolls_rows" in sources
    assert "store_run<" in sources


def test_a_scan_of_a_broadcast_is_still_cut_into_chunks():
    mask = randn(64 * ROWS, 1) > 0
    report = check_on_cuda(lambda m: m.expand(-1, 512).flatten().cumsum(0), mask, **UNTIMED)
    assert "_phase2" in sources_of(report)


@pytest.mark.long
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1)])
def test_a_transposition_of_a_few_channels(order):
    x = randn(ROWS, 4096, 3) if order[0] else randn(ROWS, 3, 4096)
    check_on_cuda(lambda x: (x * 2).permute(order).contiguous(), x, options={"search": "wide"})


@pytest.mark.long
def test_a_thread_takes_all_the_components_of_a_small_matrix():
    def program(x):
        result = x.new_zeros(len(x), 6, 3)
        for i in range(4):
            result = result + torch.select_scatter(torch.zeros_like(result), x * i, 1, i)
        return result

    report = check_on_cuda(program, randn(2048 * ROWS + 2, 3), **UNTIMED)
    assert "store_run<" in sources_of(report)


@pytest.mark.long
def test_a_correlation_cuts_its_windows_from_aligned_packs():
    def program(x):
        return (x[:, None, :64] * x.unfold(1, 64, 1)[:, 1:129]).sum(-1)

    assert "lane_of_two(" in sources_of(check_on_cuda(program, randn(ROWS, 256), **UNTIMED))


def test_a_zero_is_divided_exactly_without_the_slow_path():
    divisors = torch.tensor([0.0, -0.0, 1e-42, -3.0, math.inf, -math.inf, math.nan]).repeat(3)
    x = torch.tensor([0.0, -1.0, 2.0]).repeat_interleave(7)

    def program(x, y):
        quotient = x * (x > 0) / y
        return quotient, quotient.signbit() & (quotient == 0)

    assert "divide_sparse(" in sources_of(check_on_cuda(program, x, divisors))
