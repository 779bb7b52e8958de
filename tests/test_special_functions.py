"""Functions that the lowering spells out in simpler ones."""

import math

import pytest
import torch
import torch.nn.functional as F

from against_eager import compile_whole, leaf

EDGES = [0.0, -0.0, 1.0, -1.0, -2.0, 1e-42, 3e38, math.inf, -math.inf, math.nan]


def with_edges(x):
    return torch.cat((x, torch.tensor(EDGES)))


def test_the_inverse_error_function(check):
    near_one = 1 - torch.logspace(-7, -1, 50)
    check(torch.erfinv, with_edges(torch.cat((torch.linspace(-1, 1, 999), near_one, -near_one))))


@pytest.mark.parametrize("x", [torch.logspace(-3, 6, 999), torch.arange(-300, 0) / 8 + 0.01])
def test_digamma(check, x):
    check(torch.digamma, with_edges(x)[: len(x) + 5])
    check(torch.digamma, torch.tensor(EDGES[-4:]))


def test_a_float_is_taken_apart_and_put_together(device):
    def program(x, shift):
        fraction, exponent = x.frexp()
        return fraction, exponent, x.signbit(), torch.ldexp(x, shift)

    x = with_edges(torch.randn(200) * torch.logspace(-44, 37, 200)).to(device)
    shift = torch.randint(-120, 120, x.shape, device=device)
    got, want = compile_whole(program)(x, shift), program(x, shift)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("steps", [1, 2, 7, 1000])
def test_linspace(check, steps):
    check(lambda x: x + torch.linspace(-2, 0.3, steps, device=x.device), torch.zeros(steps))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_binary_cross_entropy(check, reduction):
    def program(x, target, weight):
        return F.binary_cross_entropy(x.sigmoid(), target, weight, reduction=reduction)

    x = leaf(5, 33)
    x.data[0, :2] = torch.tensor([200.0, -200.0])
    check(program, x, torch.rand(5, 33), torch.rand(33))


def test_draws_follow_their_tensors(device):
    def program(centre):
        return torch.normal(centre, 2.0), centre.bernoulli(), centre.clone().normal_(3, 0.5)

    centre = torch.tensor([[0.0], [0.25], [1.0]], device=device).repeat(1, 40_000)
    spread, drawn, filled = compile_whole(program)(centre)
    moments = spread.mean(1), spread.std(1) - 2, drawn.mean(1), filled.mean(1) - 3, filled.std(1)
    wanted = centre[:, 0], 0, centre[:, 0], 0, 0.5
    assert all((got - want).abs().max() < 0.04 for got, want in zip(moments, wanted, strict=True))


@pytest.mark.parametrize("invert", [False, True])
def test_isin_compares_with_a_few(check, invert):
    x, tests = torch.randint(20, (7, 9)).T, torch.randint(20, (2, 3))
    check(lambda x, tests: torch.isin(x, tests, invert=invert), x, tests)
