"""Compilation stays linear in a chain's length, as no kernel grows past the limit."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import random_view_chains
import scaling
from against_eager import assert_values_match, leaf
from chains import SHAPE, chain
from durations import mostly_long
from ferrite._frontend import graph_compiler
from ferrite._frontend.parse_options import parse_options

# With its helpers. Without the limit, ten reflections take ten thousand times this.
LARGEST_SOURCE = 60_000


def assert_kernels_are_small(report):
    assert 0 < max(len(kernel.source) for kernel in report.kernels) < LARGEST_SOURCE


def test_ten_reflections(check):
    assert_kernels_are_small(check(chain("reflect", 10), randn(2, 5, 7), dynamic=True))


def test_forty_shuffles(check):
    assert_kernels_are_small(check(chain("permute", 40), randn(5, 6, 7)))


@pytest.mark.parametrize("name", ["pixel_shuffle", "roll", "repeat", "unfold", "stencil"])
def test_a_long_chain(check, name):
    report = check(chain(name, 24), randn(SHAPE))
    assert_kernels_are_small(report)
    assert sum(kernel._uses for kernel in report.kernels) <= 24


@pytest.mark.parametrize("padding", [(2, 0), (0, 3, 1, 2), (1, 1, 0, 2, 3, 1)])
def test_the_gradient_of_a_reflection_is_one_kernel(check, padding):
    x = leaf(2, *[4] * (len(padding) // 2))
    assert len(check(lambda x: F.pad(x, padding, "reflect"), x).kernels) == 2


@pytest.mark.parametrize("padding", [(4, 0), (0, 3, 1, 2), (1, 1, 0, 0, 3, 1)])
def test_circular_padding_takes_a_kernel_a_dimension(check, padding):
    rank = len(padding) // 2
    report = check(lambda x: F.pad(x, padding, "circular"), leaf(2, *[4] * rank))
    assert report.rewrites["circular_padding"] == 1
    assert len(report.kernels) <= rank + 1


def test_circular_padding_is_contiguous_and_ignores_autocast(check):
    def program(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.pad(input=x, pad=(1, 2, 0, 1), mode="circular", value=0)

    check(program, randn(2, 3, 4, 5).half().contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_the_gradient_of_a_padding_that_also_crops(check, mode):
    check(lambda x: F.pad(x, (2, -1), mode), leaf(2, 5), lowered=False)


def test_operands_that_are_each_small_enough_do_not_make_a_huge_kernel(check):
    def program(x):
        pieces = []
        for number in range(8):
            piece = x
            for step in range(40):
                piece = (piece + (number + step / 64)).abs()
            pieces.append(piece)
        return torch.cat(pieces)

    report = check(program, randn(16))
    assert 1 < len(report.kernels) < 8


@pytest.mark.long
def test_a_deep_chain_of_views_needs_no_deep_stack():
    x = randn(scaling.WIDTH, scaling.WIDTH)
    graph = scaling.built("views", 20_000, x).graph
    (result,) = graph_compiler.GraphCompiler(parse_options(None, None)).forward(graph, None)([x])
    assert_values_match(result, x.sin())


@pytest.mark.parametrize("seed", mostly_long(range(4), 1))
def test_a_random_chain(device, seed):
    assert_kernels_are_small(random_view_chains.check(seed, device))
