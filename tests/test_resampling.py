"""Resizing, and sampling at computed positions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import assert_as_accurate_as_eager, check_calls, leaf

long = pytest.mark.long


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 5, 9), {"mode": "bilinear", "scale_factor": 2}),
        ((2, 3, 5, 9), {"scale_factor": (2, 3)}),
        pytest.param((2, 3, 7, 9), {"mode": "nearest", "size": (16, 4)}, marks=long),
        pytest.param((2, 3, 7), {"mode": "nearest-exact", "size": 17}, marks=long),
        pytest.param((1, 2, 3, 1, 2), {"mode": "nearest-exact", "size": (6, 20, 2)}, marks=long),
        pytest.param((1, 2, 14, 6), {"mode": "bicubic", "size": (5, 17)}, marks=long),
        pytest.param((2, 2, 1, 2), {"mode": "bilinear", "size": (20, 31)}, marks=long),
        pytest.param((2, 3, 13), {"mode": "linear", "scale_factor": 1.7}, marks=long),
        pytest.param((2, 3, 13), {"mode": "linear", "size": 1, "align_corners": True}, marks=long),
        pytest.param(
            (1, 2, 3, 4, 5),
            {"mode": "trilinear", "size": (7, 4, 3), "align_corners": True},
            marks=long,
        ),
    ],
)
def test_interpolate(check, shape, settings):
    report = check(lambda x: F.interpolate(x, **settings), leaf(*shape))
    assert report.rewrites["interpolation"] == 1


@long
def test_a_resized_half_image_stays_channels_last(device):
    def program(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x = randn(2, 8, 5, 6).bfloat16().contiguous(memory_format=torch.channels_last)
    check_calls(program, [[x]], device=device)
    assert_as_accurate_as_eager(program, x.requires_grad_(), device=device)


@long
def test_a_nan_gradient_reaches_only_its_taps(check):
    def program(x, scale):
        return F.interpolate(x, size=(9, 14), mode="bilinear") * scale

    scale = torch.ones(9, 14)
    scale[0, 0] = scale[5, 7] = math.nan
    check(program, leaf(1, 2, 4, 7), scale)


@long
def test_symbolic_sizes_stay_symbolic(device):
    def program(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    with torch._dynamo.config.patch(error_on_recompile=True):
        check_calls(program, [[randn(2, 3, n, 7)] for n in (5, 9)], device=device, dynamic=True)


@pytest.mark.parametrize(
    ("mode", "padding", "aligns"),
    [
        ("bilinear", "zeros", False),
        pytest.param("bilinear", "border", True, marks=long),
        pytest.param("nearest", "zeros", True, marks=long),
        pytest.param("nearest", "border", False, marks=long),
    ],
)
def test_grid_sample(check, mode, padding, aligns):
    grid = randn(2, 5, 11, 2)
    grid[0, 0, :4, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e20])
    image = randn(2, 7, 6, 3).permute(0, 3, 1, 2)
    check(lambda image, grid: F.grid_sample(image, grid, mode, padding, aligns), image, grid)


@pytest.mark.parametrize(
    ("mode", "padding", "aligns"),
    [
        ("bilinear", "border", False),
        pytest.param("bilinear", "zeros", True, marks=long),
        pytest.param("nearest", "zeros", False, marks=long),
    ],
)
def test_the_gradients_of_grid_sample(check, mode, padding, aligns):
    check(
        lambda image, grid: F.grid_sample(image, grid, mode, padding, aligns),
        leaf(2, 6, 7, 9),
        leaf(2, 5, 11, 2),
        options={"enable": ["grid_sampler_2d_backward"]},
    )


@long
def test_the_gradients_of_a_half_grid_sample_are_accurate(device):
    assert_as_accurate_as_eager(
        lambda image, grid: F.grid_sample(image, grid, align_corners=False),
        leaf(2, 6, 40, 40, dtype=torch.bfloat16),
        leaf(2, 30, 4, 2, dtype=torch.bfloat16),
        device=device,
        options={"enable": ["grid_sampler_2d_backward"]},
    )
