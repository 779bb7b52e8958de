"""Scattered maxima and minima, bags of embeddings, and scans."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

import ferrite
from against_eager import check_calls, compile_whole, leaf
from on_cuda import check_on_cuda

long = pytest.mark.long


@pytest.mark.parametrize(
    ("dtype", "reduce", "include_self"),
    [
        (torch.float32, "amax", False),
        (torch.bfloat16, "amin", True),
        pytest.param(torch.float64, "amin", False, marks=long),
        pytest.param(torch.int64, "amin", False, marks=long),
        pytest.param(torch.uint8, "amax", False, marks=long),
    ],
)
def test_scattered_extremes(check, dtype, reduce, include_self):
    def program(x, index, source):
        places = index[:, None].expand(-1, 10)
        return (
            x.scatter_reduce(0, places, source, reduce, include_self=include_self),
            x.T.index_reduce(1, index, source.T, reduce, include_self=include_self),
        )

    x, source = randn(9, 10) * 9, randn(30, 10) * 9
    if dtype.is_floating_point:
        x[0, :2] = x[8, :2] = source[3, 2:4] = tensor([math.nan, -math.nan])
        source[:, 4], source[:, 5] = math.inf, -math.inf
    check(program, x.to(dtype), randint(7, (30,)), source.to(dtype))


@long
def test_the_gradient_of_a_scattered_maximum(check):
    def program(x, index, source):
        return x.scatter_reduce(1, index, source.relu(), "amax")

    check(program, leaf(3, 5), randint(5, (3, 12)), leaf(3, 12))


@pytest.mark.parametrize(
    ("dtype", "padding"), [(torch.float32, None), pytest.param(torch.float64, 3, marks=long)]
)
def test_bags_of_one_length(check, dtype, padding):
    def program(table, ids):
        return F.embedding_bag(ids, table, mode="mean", padding_idx=padding).tanh()

    check(program, leaf(9, 12, dtype=dtype), randint(9, (7, 6)))


# The CPU would leave bags of unequal lengths to PyTorch.
RAGGED = {"options": {"enable": ["_embedding_bag", "_embedding_bag_forward_only"]}}
# Among short and empty bags, two that outgrow what is gathered at once.
OFFSETS = tensor([0, 0, 3, 60, 61, 61, 62, 64, 65, 70, 71, 99, 100])


def test_ragged_weighted_bags(check):
    def program(table, ids, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    check(program, leaf(20, 8), randint(20, (100,)), OFFSETS, leaf(100), **RAGGED)


@long
def test_ragged_bags_of_any_size(device):
    def program(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=2)

    calls = [
        [leaf(7, 5), randint(7, (members,)).int(), OFFSETS[:bags].int()]
        for members, bags in ((100, 13), (300, 4))
    ]
    check_calls(program, calls, device=device, dynamic=True, **RAGGED)


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [([1, 4, 2], [0, 1, 2]), ([1, 0, 2], [1, 1, 2]), ([1, 0, 2], [0, 2, 4])],
    ids=["id", "first_offset", "last_offset"],
)
def test_an_invalid_bag_is_an_error(ids, offsets):
    compiled = compile_whole(lambda *arguments: F.embedding_bag(*arguments), **RAGGED)
    table = randn(4, 3)
    compiled(tensor([1, 0, 2]), table, tensor([0, 1, 2]))
    with pytest.raises(IndexError):
        compiled(tensor(ids), table, tensor(offsets))


def test_logcumsumexp(check):
    x = randn(6, 70) * 30
    x[0, :9], x[1, 4:6], x[2, 50] = -math.inf, math.inf, math.nan
    check(lambda x: (x.logcumsumexp(0), x.logcumsumexp(1)), x)


@long
def test_the_gradient_of_logcumsumexp(check):
    check(lambda x: x.logcumsumexp(1), leaf(5, 40, dtype=torch.float64))


def test_scans_merge_with_their_neighbours(check):
    def program(x):
        edges = x.softmax(-1).cumsum(-1)
        return (edges.cummax(-1).values * x).sum(-1), edges - x

    assert len(check(program, randn(5, 300)).kernels) == 1


@long
def test_a_long_scan_can_still_be_cut_into_chunks(check):
    report = check(lambda x: (x / x.abs().sum()).logcumsumexp(0) + x, randn(70_000).double())
    assert len(report.kernels) == 2


def test_a_scatter_of_a_few_is_a_map(check):
    def program(x, index, source):
        return x.scatter(0, index, 7).scatter_add(0, index, source).sum(0)

    index = tensor([[0, 3, 3], [4, 3, 1]])
    assert len(check(program, randn(9, 3), index, randn(4, 5)).kernels) == 1


SUMS_BY_ID = {
    "index_add": lambda x, ids, source: x.index_add(1, ids, source, alpha=2),
    "scatter_add": lambda x, ids, source: x.scatter_add(1, ids[:, None].expand_as(source), source),
    "index_put": lambda x, ids, source: torch.ops.aten.index_put(
        x, [None, ids.view(64, -1) - x.shape[1]], source.unflatten(1, (64, -1)), True
    ),
}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("index_add", 700),
        pytest.param("scatter_add", 5000, marks=long),
        pytest.param("index_put", 50, marks=long),
    ],
)
def test_large_sums_by_id_are_gathered(device, name, count):
    """The ids are skewed, so that some outgrow their slots. Small integers make the sums exact."""
    ids = (torch.rand(8192, device=device) ** 3 * count).long()
    x, source = (randint(-3, 4, (2, n, 128), device=device).bfloat16() for n in (count, len(ids)))
    with ferrite.explain() as report:
        got = compile_whole(SUMS_BY_ID[name])(x, ids, source)
    assert torch.equal(got, SUMS_BY_ID[name](x.float(), ids, source.float()).bfloat16())
    assert len(report.kernels) > 3


def test_two_sums_of_one_gather_share_it(check):
    def program(table, ids):
        return table[ids].sum(1), table[ids].square().sum(1)

    assert len(check(program, randn(500, 16), randint(500, (7, 9))).kernels) == 1


@pytest.mark.parametrize(
    ("reduce", "initial", "by_offsets"),
    [
        ("mean", 1.5, False),
        pytest.param("sum", None, True, marks=pytest.mark.long),
        pytest.param("mean", None, True, marks=pytest.mark.long),
        pytest.param("max", None, False, marks=pytest.mark.long),
        pytest.param("min", -1, True, marks=pytest.mark.long),
    ],
)
def test_segment_reduce(check, reduce, initial, by_offsets):
    lengths = torch.tensor([3, 0, 1, 61, 2, 0, 5, 4, 0, 1, 1, 2])
    data = torch.randn(80 + 7 * by_offsets, 2, 3)
    data[70, 0, 0] = torch.nan
    bounds = torch.cat((lengths.new_zeros(1), lengths.cumsum(0))) + 4 if by_offsets else lengths

    def program(data, bounds):
        given = {"offsets" if by_offsets else "lengths": bounds}
        return torch.segment_reduce(data, reduce, initial=initial, **given)

    check(program, data.requires_grad_(reduce in ("sum", "mean")), bounds)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [[2, 2], [7, -2]])
def test_lengths_that_do_not_cover_the_data_are_an_error(lengths):
    compiled = compile_whole(lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths))
    with pytest.raises((RuntimeError, IndexError)):
        compiled(torch.ones(5, 3), torch.tensor(lengths))


def test_only_sums_from_zero_skip_their_zeros():
    def program(x, index, source):
        onto_x = x.scatter_add(0, index, source)
        return onto_x.signbit(), torch.zeros_like(x).index_add(0, index[:, 0], source)

    index, source = torch.randint(3, (9, 8)), torch.randn(9, 8).relu()
    source[:, 0] = source[2] = 0
    check_on_cuda(program, torch.full((3, 8), -0.0), index, source, lowered=False)
