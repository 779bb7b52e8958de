"""Common idioms that must not be cut into needless passes over memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import ferrite
from against_eager import leaf
from on_cuda import check_on_cuda


def shifted_in_time(x):
    shifted = torch.zeros_like(x)
    shifted[:, :-1, :2] = x[:, 1:, :2]
    shifted[:, 1:, 2:4] = x[:, :-1, 2:4]
    shifted[:, :, 4:] = x[:, :, 4:]
    return (x + shifted).relu()


def test_assignments_to_slices_are_one_kernel_each_way(check):
    assert len(check(shifted_in_time, leaf(2, 5, 16, 12)).kernels) == 2


def test_slices_are_updated_in_the_kernel_that_makes_them(check):
    def program(x):
        y = x.sigmoid()
        y[..., :2] = (y[..., :2] * 2 - 0.5) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2
        return y

    assert len(check(program, randn(3, 20, 85)).kernels) == 1


@pytest.mark.parametrize(("dim", "total"), [(1, torch.mean), (2, torch.amax)])
def test_a_total_joins_the_softmax_of_its_rows(check, dim, total):
    logits, target = randn(2, 64, 40, 512)
    report = check(lambda x, y: total(y * x.log_softmax(dim)), logits, target)
    assert (report.rewrites["row_total"], len(report.kernels)) == (1, 2)


@pytest.mark.long
def test_a_total_joins_a_softmax_whose_statistics_are_saved(check):
    report = check(lambda x, y: (y * x.log_softmax(1)).mean(), leaf(2048, 512), randn(2048, 512))
    assert report.rewrites["row_total"] == 1


def test_the_steps_of_a_recurrence_store_into_their_stack(check):
    def program(x):
        states = [x[:, 0]]
        for step in range(1, 12):
            states.append(states[-1] * x[:, step].sigmoid() + 1)
        return torch.stack(states, 1)

    assert len(check(program, randn(64, 12, 128)).kernels) == 1


def test_many_narrow_pieces_of_a_cat_share_a_kernel(check):
    def program(x):
        return torch.cat([x.roll(i, 0) * i for i in range(12)], 1)

    assert len(check(program, randn(4000, 2)).kernels) == 1


def test_a_cat_that_is_read_again_waits_for_all_its_pieces(check):
    def program(x):
        joined = torch.cat([(x * i).softmax(-1) for i in range(10)], 1)
        return joined[:, :128] * 2, joined[:, 64:192] + x, joined.sum(1)

    check(program, leaf(64, 128))


@pytest.mark.parametrize("descending", [False, True])
def test_ranks_take_one_sort(check, descending):
    def program(x):
        return x.argsort(dim=0, stable=True).sort(0, descending)

    assert len(check(program, randn(100, 3)).fallbacks) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_histogram_is_summed_in_many_copies(dtype):
    def program(start, bins, weights):
        return start.scatter_add(0, bins, weights)

    bins = torch.randint(37, (150_001,))
    start, weights = (torch.randint(-3, 4, (n,)).to(dtype) for n in (37, len(bins)))
    report = check_on_cuda(program, start, bins, weights, options={"enable": ["scatter_add"]})
    assert len(report.kernels) == 3


def test_a_small_table_s_gradient_is_summed_in_many_copies():
    ids, options = torch.randint(9, (8, 2500)), {"enable": ["embedding_dense_backward"]}
    check_on_cuda(lambda table, ids: F.embedding(ids, table, 3), leaf(9, 16), ids, options=options)


@pytest.mark.long
def test_the_gradient_of_rows_gathered_from_each_batch_is_gathered_too(check):
    def program(grad, ids):
        return grad.new_zeros(32, 196, 768).scatter_add(1, ids.expand(-1, -1, 768), grad)

    ids = torch.randint(196, (32, 90, 1))
    ids[3, :20] = 7
    report = check(program, torch.randint(-2, 3, (32, 90, 768)).bfloat16(), ids)
    assert len(report.kernels) == 5


@pytest.mark.parametrize(
    ("program", "width", "kernels"),
    [
        (lambda x: x.square().mean(1).sigmoid(), 32, 2),
        (lambda x: x.square().mean(1).sigmoid(), 256, 1),
        (lambda x: x.log_softmax(1), 32, 1),
    ],
)
def test_costly_work_on_short_rows_fills_packs_on_the_cpu(program, width, kernels):
    x = randn(1025, width)
    with ferrite.explain() as report:
        got = torch.compile(program, backend="ferrite")(x)
    torch.testing.assert_close(got, program(x))
    assert len(report.kernels) == kernels
