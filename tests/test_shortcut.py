"""Skipping AOTAutograd's wrappers leaves out nothing that they would have done."""

import pytest
import torch

from against_eager import compile_whole
from ferrite._torch_private import autograd


@pytest.fixture
def shortcuts(monkeypatch):
    taken, original = [], autograd.unwrapped
    monkeypatch.setattr(autograd, "unwrapped", lambda *a: taken.append(a) or original(*a))
    return taken


def test_results_need_no_gradient_and_the_mode_is_kept(shortcuts):
    def program(x):
        with torch.no_grad():
            return x @ x

    assert not compile_whole(program)(torch.randn(3, 3, requires_grad=True)).requires_grad
    assert torch.is_grad_enabled()
    assert len(shortcuts) == 1


def test_the_next_graph_learns_which_sizes_vary(shortcuts):
    first = compile_whole(lambda x: x + 1, dynamic=True)
    second = compile_whole(lambda x: x * 2)
    for size in (5, 6):
        second(first(torch.randn(size)))
    assert len(shortcuts) == 2


def test_a_mutation_is_seen_by_autograd(shortcuts):
    x = torch.randn(3)
    y = (torch.randn(3, requires_grad=True) * x).sum()
    compile_whole(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    assert shortcuts == []


def test_a_change_of_mode_outlasts_the_call(shortcuts):
    def program(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compile_whole(program)(torch.randn(3))
        assert not torch.is_grad_enabled()
    assert shortcuts == []
