import pytest
import torch
from torch import inf, nan, randn, tensor

from against_eager import leaf


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions_over_axes(check, axes):
    def program(x):
        return x.sum(axes), x.mean(axes, keepdim=True), x.amax(axes), x.amin(axes), x.var(axes)

    check(program, leaf(6, 19, 35))


@pytest.mark.parametrize("shape", [(3000, 3), (70, 197), (33, 1024), (2, 70001)], ids=str)
def test_rows_and_columns_of_any_length(check, shape):
    check(lambda x: (x.sum(1), x.sum(0), x.argmax(1), x.var(1), x.mean()), randn(shape) + 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_with_their_indices(check, axis):
    check(lambda x: (*x.max(axis), *x.min(axis, keepdim=True), x.max(), x.argmin()), leaf(13, 41))


def test_tied_maxima_share_the_gradient(check):
    check(lambda x: x.amax(1), torch.randint(3, (5, 20)).float().requires_grad_())


def test_extremes_of_infinite_rows(check):
    x = tensor([[-inf] * 19, [inf] * 19, [1.0] * 18 + [nan]])
    check(lambda x: (x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.sum(1)), x)


def test_any_and_all(check):
    flags = torch.zeros(4, 77, dtype=torch.bool)
    flags[1], flags[2, 76] = True, True
    check(lambda p: (p.any(1), p.all(1), p.any(0), p.any(), p.all(), p.sum(1)), flags)


def test_variance_corrections(check):
    def program(x):
        return x.var(1, correction=0), x.std(0), *torch.var_mean(x, 1, correction=2, keepdim=True)

    check(program, leaf(7, 50))


def test_norms_and_logsumexp(check):
    check(lambda x: (x.norm(dim=1), x.norm(p=1, dim=0), x.logsumexp(1)), leaf(7, 50))


def test_product(check):
    check(lambda x: (x.prod(0), x.prod(1)), torch.rand(7, 20) + 0.5)


@pytest.mark.parametrize(("shape", "axis"), [((9, 197), 1), ((3, 20011), 1), ((5, 33, 12), 1)])
def test_softmax(check, shape, axis):
    check(lambda x: (x.softmax(axis), (x * 2).log_softmax(axis)), leaf(*shape))


@pytest.mark.parametrize("width", [24, 40000])
def test_softmax_of_masked_and_large_scores(check, width):
    x = randn(4, width)
    x[0, :-1], x[1] = -inf, -inf
    x[2] += 1000
    x[3, 5] = nan
    check(lambda x: (x.softmax(1), x.log_softmax(1)), x)


@pytest.mark.parametrize("shape", [(7, 45), (2, 5000)], ids=str)
def test_cumsum(check, shape):
    check(
        lambda x, i: (x.cumsum(0), (x * 2).cumsum(1) + 1, i.cumsum(1)),
        leaf(*shape),
        randn(shape) > 0,
    )


def test_running_extremes_take_the_latest_tie_and_nan(check):
    x = torch.randint(9, (5, 300)).float()
    x[1, 7] = x[1, 90] = x[3, 7] = torch.nan
    check(lambda x, i: (*x.cummax(1), *x.cummin(0), *i.cummin(1)), x, torch.randint(99, (3, 70)))


def test_chained_reductions_over_different_axes(check):
    def program(x):
        centred = x - x.mean(0)
        return (centred / centred.square().sum(1, keepdim=True)).amax(0)

    check(program, leaf(23, 31))
