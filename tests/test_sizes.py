"""Empty, zero-dimensional, unaligned and symbolic sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

from against_eager import check_calls, compile_whole, leaf


def test_empty_tensors(check):
    def program(x, y):
        return x + 1, x.sum(0), x.mean(0), x.amax(1), x.softmax(1), x.cumsum(0), torch.cat((x, y))

    check(program, leaf(0, 5), leaf(2, 5))


def test_empty_index(check):
    check(
        lambda x, i: (x[i], x.index_add(0, i, x[i])), leaf(4, 3), torch.zeros(0, dtype=torch.long)
    )


def test_single_elements(check):
    check(lambda s, x: (s * x, s.sum(), x.amax(1), x.softmax(0), x.argmax()), leaf(), leaf(1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_later_call_is_not_aligned(device, dtype):
    memory = randn(16 * 64 + 3).to(dtype)
    calls = [(memory[offset : offset + 16 * 64].view(16, 64),) for offset in (0, 1, 3)]
    check_calls(lambda x: (x * 2, x.softmax(1)), calls, device=device)


def test_symbolic_rows_and_columns(device):
    def program(x, w):
        return (x * w).softmax(1), x.mean(0), F.layer_norm(x, w.shape, w)

    calls = [(leaf(n, m), leaf(m)) for n, m in [(8, 64), (3, 7), (130, 33), (5, 3001)]]
    check_calls(program, calls, device=device, dynamic=True)


def test_symbolic_views(device):
    def program(x, y):
        joined = torch.cat((x, y), 1)
        return joined.transpose(0, 1).flatten()[1::2] * 2, F.pad(joined, (1, 2)).flip(1).sum(0)

    calls = [(randn(a, b, 4), randn(a, c, 4)) for a, b, c in [(3, 5, 6), (7, 2, 9), (2, 16, 16)]]
    check_calls(program, calls, device=device, dynamic=True)


def test_sizes_used_as_values(device):
    def program(x, shift):
        rows, columns = x.shape
        position = torch.arange(columns, device=x.device)
        return x / columns + position * (rows // 2) + shift, x * columns**-0.5, rows * columns

    check_calls(program, [(randn(4, 9), 3), (randn(7, 20), -5)], device=device, dynamic=True)


def test_symbolic_embedding_and_loss(device):
    def program(table, ids):
        return F.cross_entropy(F.embedding(ids, table).flatten(0, 1), ids.flatten())

    calls = [(leaf(12, 20), randint(12, shape)) for shape in [(3, 5), (7, 31)]]
    check_calls(program, calls, device=device, dynamic=True)


def test_sizes_zero_and_one_after_a_symbolic_compilation(device):
    calls = [(randn(n, 6),) for n in (5, 1, 0, 2)]
    check_calls(lambda x: (x + 1, x.sum(0)), calls, device=device, dynamic=True)


def test_new_sizes_need_no_new_graph(device):
    compiled = compile_whole(lambda x: (x * 2).sum(1), dynamic=True)
    compiled(torch.ones(4, 8, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in [(2, 3), (300, 17), (3, 100_000)]:
            assert (
                compiled(torch.ones(rows, columns, device=device)).tolist() == [2 * columns] * rows
            )


def test_results_survive_the_next_call(device):
    compiled = compile_whole(lambda x: (x - x.mean()).abs())
    first = compiled(tensor([1.0, 3.0], device=device))
    second = compiled(tensor([0.0, 8.0], device=device))
    assert (first.tolist(), second.tolist()) == ([1, 1], [4, 4])


def test_halves_of_a_symbolic_width_fuse(device):
    def rotated(x):
        low, high = x.chunk(2, dim=-1)
        return x + torch.cat((-high, low), dim=-1)

    report = check_calls(rotated, [(randn(3, 8),), (randn(5, 11),)], device=device, dynamic=True)
    assert len(report.kernels) == 1
