import math

import pytest
import torch
import torch.nn.functional as F

import ferrite
from against_eager import compile_whole


def assert_share(flags, expected):
    """Within five standard deviations of independent draws."""
    deviation = math.sqrt(expected * (1 - expected) / flags.numel())
    assert flags.double().mean().item() == pytest.approx(expected, abs=5 * deviation)


@pytest.fixture
def ones(device):
    return torch.ones(257, 391, device=device)


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_rate_and_scale(ones, rate):
    with ferrite.explain() as report:
        result = compile_whole(lambda x: F.dropout(x, rate))(ones)
    assert_share(result == 0, rate)
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert report.fallbacks == []


def test_neighbours_are_independent(ones):
    kept = compile_whole(lambda x: F.dropout(x, 0.5))(ones).flatten() != 0
    for distance in (1, 2, 4, 8, 32, 391, 1024):
        assert_share(kept[distance:] == kept[:-distance], 0.5)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_both_passes_use_one_mask(ones, dynamic):
    ones.requires_grad_()
    compiled = compile_whole(lambda x: F.dropout(x.t() * 3, 0.5), dynamic=dynamic)
    with ferrite.explain() as report:
        result = compiled(ones)
        compiled(ones)  # a later draw must not disturb the first one's backward
        result.sum().backward()
    assert torch.equal(ones.grad.t(), result)
    assert_share(result == 0, 0.5)
    assert report.fallbacks == []


def test_all_readers_see_one_mask(ones):
    def program(x):
        dropped = F.dropout(x, 0.5)
        return dropped, dropped.sum(0), dropped.sum(1)

    dropped, columns, rows = compile_whole(program)(ones)
    assert torch.equal(columns, dropped.sum(0))
    assert torch.equal(rows, dropped.sum(1))


def test_follows_manual_seed_and_is_fresh_each_call(ones):
    compiled = compile_whole(lambda x: F.dropout(x, 0.5))

    def two_draws(seed):
        torch.manual_seed(seed)
        return torch.stack((compiled(ones), compiled(ones)))

    first, again, other = two_draws(1), two_draws(1), two_draws(2)
    assert torch.equal(first, again)
    assert_share(first[0] == first[1], 0.5)
    assert_share(first == other, 0.5)


def test_two_layers_draw_different_masks(ones):
    first, second = compile_whole(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)))(ones)
    assert_share(first == second, 0.5)


def test_rates_zero_and_one_and_evaluation(check):
    def program(x):
        return F.dropout(x, 0.0) + 1, F.dropout(x, 1.0), F.dropout(x, 0.5, training=False) + 1

    check(program, torch.randn(50))


def test_the_rate_may_be_a_tensor(ones):
    compiled = torch.compile(
        lambda x: torch.dropout(x, torch.tensor(0.25), True), backend="ferrite"
    )
    assert_share(compiled(ones) == 0, 0.25)


def test_uniform_and_normal_distributions(ones):
    uniform, normal = compile_whole(lambda x: (torch.rand_like(x), torch.randn_like(x)))(ones)
    assert 0 <= uniform.min() <= uniform.max() < 1
    for point in (0.01, 0.5, 0.9):
        assert_share(uniform < point, point)
    for point in (-2.0, 0.0, 1.0):
        assert_share(normal < point, (1 + math.erf(point / math.sqrt(2))) / 2)
