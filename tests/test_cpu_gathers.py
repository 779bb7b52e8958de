"""Loads of the CPU's kernels whose lanes lie far apart."""

import pytest
import torch

import ferrite


def horner(rows, x):
    total = rows[:, 0]
    for column in range(1, rows.shape[1]):
        total = total * x + rows[:, column]
    return total


def sources_if_equal(program, *inputs):
    with ferrite.explain() as report:
        got = torch.compile(program, backend="ferrite", dynamic=False)(*inputs)
    assert torch.equal(got, program(*inputs))
    return "".join(kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(
    ("width", "dtype"), [(4, torch.float32), (7, torch.int32), (13, torch.float32)]
)
def test_neighbouring_fields_are_gathered_four_at_a_time(width, dtype):
    table, x = torch.randint(-9, 10, (203, 21)).to(dtype), torch.randint(-2, 3, (203,)).to(dtype)
    source = sources_if_equal(lambda table, x: horner(table[:, -width:], x), table, x)
    assert "= gather_quads<" in source
    assert "= gather(" not in source


def test_so_are_those_of_rows_picked_by_an_index():
    table, ids = torch.randint(-9, 10, (500, 5)).float(), torch.randint(500, (1001,))
    x = torch.randint(-2, 3, (1001,)).float()
    source = sources_if_equal(lambda table, ids, x: horner(table[ids], x), table, ids, x)
    assert "gather_quads<" in source


def test_nothing_is_read_between_or_past_the_fields():
    def program(table):
        return horner(table[:, :3], 2) + horner(table[:, -3:], 3)

    assert "gather_quads<" not in sources_if_equal(program, torch.randint(9, (64, 20)).float())
