"""Wide windows, short depthwise convolutions, sums over all pairs, and searches."""

import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import assert_as_accurate_as_eager, check_calls, compile_whole, leaf, peak_bytes
from emulated_gpu import emulated_gpu
from on_cuda import check_on_cuda

long = pytest.mark.long
DEPTHWISE = {"options": {"enable": ["convolution", "convolution_backward"]}}

POOLS = {
    "average": lambda x: F.avg_pool2d(x, 15, 1, 7),
    "without_padding": lambda x: F.avg_pool2d(x, (21, 12), (2, 1), (9, 3), True, False),
    "divisor": lambda x: F.avg_pool2d(x, 11, 1, 2, divisor_override=7),
    "volume": lambda x: F.avg_pool3d(x, (3, 7, 7), 1, (1, 3, 0)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    "maximum": lambda x: F.max_pool2d(x, 9, 1, 4),
    "dilated": lambda x: F.max_pool2d(x, 8, 1, 3, 2, return_indices=True),
}


@pytest.mark.parametrize("name", POOLS)
def test_a_wide_window(check, name):
    check(POOLS[name], leaf(2, 3, 40, 37))


def test_a_wide_maximum_keeps_nan(check):
    x = randn(1, 2, 30, 30)
    x[0, 0, 3, 29], x[0, 1] = math.nan, -math.inf
    check(POOLS["maximum"], x)


@pytest.mark.parametrize(
    ("taps", "padding", "dilation", "has_bias"),
    [
        (4, 3, 1, True),
        (1, 0, 1, False),
        (3, 9, 2, True),
        (7, 0, 3, False),
        pytest.param(31, 15, 1, True, marks=long),
    ],
)
def test_a_short_depthwise_convolution(check, taps, padding, dilation, has_bias):
    def program(x, w, bias):
        y = F.conv1d(x.mT, w, bias if has_bias else None, 1, padding, dilation, 6)
        return F.silu(y[..., :-1]), y

    report = check(program, leaf(3, 41, 6), leaf(6, 1, taps), leaf(6))
    assert report.library_calls == []


@pytest.mark.parametrize(
    ("window", "padding", "dilation", "channels"),
    [
        ((3, 3), 1, 1, 4),
        pytest.param((5, 11), (0, 5), 1, 3, marks=pytest.mark.long),
        pytest.param((4, 2), (5, 0), (2, 4), 1, marks=pytest.mark.long),
    ],
)
def test_a_depthwise_convolution_of_planes(check, window, padding, dilation, channels):
    def program(x, w, bias):
        return F.conv2d(x.square(), w, bias, 1, padding, dilation, channels).tanh()

    x, w = leaf(2, channels, 9, 24), (randn(channels, 1, *window) / 9).requires_grad_()
    assert check(program, x, w, leaf(channels)).library_calls == []


@pytest.mark.parametrize(
    ("window", "stride", "padding", "is_channels_last"),
    [
        ((3, 3), 2, 1, True),
        pytest.param((3, 3), 1, 1, True, marks=long),
        pytest.param((5, 5), 1, 2, True, marks=long),
        pytest.param((5, 4), (2, 3), (0, 3), True, marks=long),
        pytest.param((2, 5), (3, 2), 1, False, marks=long),
    ],
)
def test_a_depthwise_convolution_on_cuda(window, stride, padding, is_channels_last):
    def program(x, w, bias):
        return F.conv2d(x.square(), w, bias, stride, padding, 1, 16).tanh()

    x = randn(6, 28, 24, 16).permute(0, 3, 1, 2)
    x = (x if is_channels_last else x.contiguous()).requires_grad_()
    w = (randn(16, 1, *window) / 9).requires_grad_()
    assert check_on_cuda(program, x, w, leaf(16), tolerance=1e-4, **DEPTHWISE).library_calls == []


@long
@pytest.mark.parametrize(("side", "stride"), [(3, 2), (5, 2), (7, 1)])
def test_a_half_depthwise_convolution_is_accurate(side, stride):
    def program(x, w):
        return F.conv2d(x, w, None, stride, side // 2, 1, 32)

    has_gpu = torch.cuda.is_available()
    x = randn(64 if has_gpu else 2, 28, 28, 32).permute(0, 3, 1, 2).bfloat16().requires_grad_()
    w = randn(32, 1, side, side).bfloat16().requires_grad_()
    with nullcontext() if has_gpu else emulated_gpu():
        assert_as_accurate_as_eager(program, x, w, device="cuda" if has_gpu else "cpu", **DEPTHWISE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neighbouring_taps_share_aligned_loads_on_cuda(dtype):
    def program(x):
        padded = F.pad(x, (9, 9, 1, 0), value=2)
        taps = (padded[:, 1:, 0:32], padded[:, :-1, 8:40], padded[:, :-1, 9:41])
        return taps[0] + taps[1] * taps[2] - padded[:, 1:, 7:39] * padded[:, 1:, 12:44]

    with emulated_gpu():
        report = check_calls(program, [[randn(3, 5, 32).to(dtype)]], device="cpu")
    assert "lane_of_two" in report.kernels[0].source


@pytest.mark.parametrize(
    ("weight", "groups", "stride"),
    [
        ((2, 1, 3, 3), 1, 1),
        ((6, 2, 5), 2, 2),
        pytest.param((1, 2, 7, 7), 1, 1, marks=long),
        pytest.param((20, 1, 3, 3), 1, 1, marks=long),
        pytest.param((8, 4, 3, 3), 2, 2, marks=long),
        pytest.param((4, 3, 1, 5), 1, 1, marks=long),
    ],
)
def test_a_convolution_of_a_few_channels(weight, groups, stride):
    convolve = F.conv1d if len(weight) == 3 else F.conv2d
    x = leaf(2, weight[1] * groups, *(11, 16)[4 - len(weight) :])
    report = check_on_cuda(
        lambda x, w, bias: convolve(x.sin(), w, bias, stride, 2, 1, groups).tanh(),
        x,
        leaf(*weight),
        leaf(weight[0]),
        **DEPTHWISE,
    )
    assert report.library_calls == []


@long
@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_of_any_thin_shape_is_right_under_tf32(check, seed):
    """A lone channel, row or image lies alike in both layouts, and only some kernels look twice."""
    draw = random.Random(seed).choice
    groups, side, stride = draw([1, 1, 1, 2, 8]), draw([1, 3, 3, 7]), draw([1, 1, 2])
    x = leaf(draw([1, 4]), groups * draw([1, 1, 3, 8, 24]), draw([1, 20, 64]), draw([1, 7, 96]))
    weight = leaf(groups * draw([1, 2, 16, 72]), x.shape[1] // groups, side, side)
    layout = draw([torch.contiguous_format, torch.channels_last])
    disabled = draw([[], ["convolution", "convolution_backward"]])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        check(
            lambda x, w: F.conv2d(x * 2, w, None, stride, side // 2, 1, groups).square().sum(1),
            x.detach().contiguous(memory_format=layout).requires_grad_(),
            weight,
            tolerance=2**-7,
            options={"disable": disabled},
        )


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True),
        lambda x: F.max_pool2d(x, (7, 9), 1, 3, return_indices=True),
        lambda x: F.max_pool2d(x, 2, 2, 1, 3, True, return_indices=True),
        pytest.param(lambda x: F.max_pool3d(x, 3, 2, 1, return_indices=True), marks=long),
        pytest.param(lambda x: F.adaptive_max_pool2d(x, (4, 5), True), marks=long),
    ],
)
def test_a_maximum_chooses_as_eager_among_ties_and_nan(check, pool):
    x = torch.randint(3, (2, 3, 9, 12)).float()
    x[0, 0, 2, 3:5], x[0, 1, :6] = math.nan, -math.inf
    check(pool, x.requires_grad_())


def test_a_short_convolution_of_any_length(device):
    weight = randn(5, 1, 4, device=device)
    calls = [[leaf(2, 5, length)] for length in (9, 2, 70)]
    check_calls(lambda x: F.conv1d(x, weight, None, 1, 3, 1, 5), calls, device=device, dynamic=True)


def test_other_convolutions_stay_with_the_library(check):
    report = check(lambda x, w: F.conv1d(x, w, groups=3), randn(2, 15, 20), randn(6, 5, 3))
    assert report.library_calls == ["aten.convolution.default"]


@pytest.mark.parametrize(
    ("window", "dilation", "padding", "stride"),
    [
        ((3, 2), 1, (1, 0), (2, 3)),
        pytest.param(3, (2, 1), 2, (1, 2), marks=long),
        pytest.param(7, 1, 3, 1, marks=long),
    ],
)
def test_windows_are_unfolded_and_folded_without_atomics(device, window, dilation, padding, stride):
    def program(x):
        patches = F.unfold(x, window, dilation, padding, stride).sin()
        folded = F.fold(patches[0], x.shape[2:], window, dilation, padding, stride)
        return patches, folded, x.unfold(2, 5, 2).square()

    calls = [(leaf(2, 3, 9, 11),), (leaf(3, 3, 14, 8),)]
    report = check_calls(program, calls, device=device)
    assert not any(
        "atomic_add(" in kernel.source.rpartition("extern")[2] for kernel in report.kernels
    )


def squares(x, y):
    return (x[:, None] - y).square().sum(-1)


PAIRS = {
    "nearest": lambda x, y: squares(x, y).argmin(1),
    "both_ways": lambda x, y: (squares(x, y).amin(0), squares(x, y).neg().logsumexp(1)),
    "widest": lambda x, y: (x[:, None] - y).abs().amax(-1).max(1),
    "manhattan": lambda x, y: torch.cdist(x, y, 1) + torch.cdist(x[:1], x[:9]).sum(),
    "all": lambda x, y: (x[:, None] * y).mean(-1),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_short_sum_over_all_pairs(check, name):
    check(PAIRS[name], leaf(301, 11), leaf(259, 11), tolerance=1e-4)


def test_the_distances_are_not_stored(device):
    run = partial(compile_whole(PAIRS["nearest"]), *randn(2, 1000, 16, device=device))
    run()
    assert peak_bytes(run, device) < 1000 * 1000


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_a_search_agrees_on_ties_nan_and_disorder(check, right, length):
    sequences, values = (randn(5, n).mul(3).round() for n in (length, 33))
    sequences[:3] = sequences[:3].sort().values
    values[:, 0], values[:, 1], sequences[2, -1] = math.nan, math.inf, math.nan

    def program(sequences, values):
        narrow = torch.bucketize(values.mT, sequences[0], right=right, out_int32=True)
        return torch.searchsorted(sequences, values, right=right), narrow

    check(program, sequences, values)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_cross_product(check, dim):
    check(lambda x, y: torch.linalg.cross(x, y * 2, dim=dim), leaf(3, 9, 3), leaf(3, 1, 3))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3000, 3, 3), (3000, 3, 4)),
        pytest.param((9000, 3), (3, 3), marks=long),
        pytest.param((200, 2), (2, 300), marks=long),
    ],
)
def test_small_matmuls_are_generated(check, left, right):
    report = check(lambda x, y: (x @ y).sin(), randn(left), randn(right).mT.contiguous().mT)
    assert report.library_calls == []


@long
def test_the_gradient_of_a_small_transform_is_generated(check):
    assert check(torch.mm, leaf(9000, 3), leaf(3, 4), tolerance=1e-4).library_calls == []


@long
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((900, 40), (40, 3)),
        ((2000, 40), (40,)),
        pytest.param((3, 5000), (5000, 20), marks=long),
        pytest.param((9, 300, 33), (9, 33, 2), marks=long),
    ],
)
def test_a_thin_product_is_a_reduction(left, right):
    options = {"enable": ["mm", "bmm", "mv"]}
    report = check_on_cuda(lambda a, b: a.sin() @ b, randn(left), randn(right), options=options)
    assert report.library_calls == []


def test_a_small_linear_layer_is_generated_with_its_bias(check):
    report = check(lambda *given: F.linear(*given).sin(), randn(999, 3), randn(32, 3), randn(32))
    assert report.library_calls == []


@pytest.mark.parametrize("dim", [-1, 0])
def test_cosines_of_all_pairs_take_each_norm_once(check, dim):
    x, y = leaf(9, 1, 9), leaf(1, 7, 9)
    x.data[2], y.data[0, 3] = 0, 1e-9

    report = check(lambda x, y: F.cosine_similarity(x, y, dim), x, y)
    assert report.rewrites["cosine_similarity"] == 1


def test_a_long_sequence_is_convolved_channels_last():
    def program(x, w, bias, v):
        return F.conv1d(F.conv1d(x, w, bias, 2, 1).relu(), v, dilation=2)

    shapes = (2, 8, 66_000), (16, 8, 3), (16,), (16, 16, 2)
    operands = [torch.randint(-1, 2, shape).bfloat16().requires_grad_() for shape in shapes]
    assert check_on_cuda(program, *operands).rewrites["sequence_as_image"] == 4
