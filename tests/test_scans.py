"""Linear recurrences, `associative_scan` and the gradient of `cumprod`."""

import math

import pytest
import torch
from torch import rand, randn
from torch._higher_order_ops.associative_scan import associative_scan_op

import ferrite
from against_eager import assert_values_match, check_calls, compile_whole, gradients_of, leaf
from ferrite._rewrites.scans import linear_recurrence


def one_by_one(combine, *xs):
    states = [[x[0] for x in xs]]
    for step in range(1, len(xs[0])):
        states.append(combine(*states[-1], *(x[step] for x in xs)))
    return [torch.stack(each) for each in zip(*states, strict=True)]


def recurrence(a, b, later_a, later_b):
    return a * later_a, later_b + later_a * b


def extremes(a, b, later_a, later_b):
    return torch.maximum(a, later_a), later_b + b


def latest_positive(a, b, later_a, later_b):
    return torch.where(later_a > 0, later_a, a), torch.where(later_a > 0, later_b, b)


@pytest.mark.parametrize(
    ("combine", "most_kernels"),
    [
        (recurrence, 8),
        pytest.param(extremes, 9, marks=pytest.mark.long),
        pytest.param(latest_positive, 40, marks=pytest.mark.long),
    ],
)
def test_associative_scan(device, combine, most_kernels):
    xs = [(rand(37, 20, device=device) * 2 - 1).requires_grad_() for _ in range(2)]
    with ferrite.explain() as report:
        got = compile_whole(lambda *xs: associative_scan_op(combine, xs, ()))(*xs)
        got = [*got, *gradients_of(got, xs)]
    want = one_by_one(combine, *xs)
    for ours, theirs in zip(got, [*want, *gradients_of(want, xs)], strict=True):
        assert_values_match(ours, theirs)
    assert not report.fallbacks
    assert len(report.kernels) <= most_kernels


@pytest.mark.parametrize(
    ("shape", "dim", "transposed"),
    [
        ((3, 70), 1, True),
        pytest.param((700, 64), 0, False, marks=pytest.mark.long),
        pytest.param((2, 60_001), 1, False, marks=pytest.mark.long),
    ],
)
def test_a_recurrence_ignores_its_first_factor(device, shape, dim, transposed):
    terms, factors = randn(shape, device=device), 1 - rand(shape, device=device) / 20
    factors.select(dim, 0).fill_(math.inf)
    got = compile_whole(lambda *xs: linear_recurrence(*xs, dim, transposed))(terms, factors)
    assert_values_match(
        got, linear_recurrence(terms.double(), factors.double(), dim, transposed).float()
    )
    assert got.isfinite().all()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_gradient_of_cumprod_is_one_scan(device, dynamic):
    x = leaf(5, 60)
    x.data[1, 7] = x.data[2, 0] = x.data[2, 9] = 0
    report = check_calls(lambda x: x.cumprod(-1), [[x]], device=device, dynamic=dynamic)
    assert len(report.kernels) <= 4
