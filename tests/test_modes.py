"""Modes that the caller has entered around a compiled function."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from against_eager import assert_outcomes_match, compile_whole, leaf, observe

aten = torch.ops.aten


class Doubling(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is self.function:
            args = (args[0] * 2, *args[1:])
        return function(*args, **(kwargs or {}))


CALLS = {
    "mm": (torch.mm, [(4, 5), (5, 3)]),
    "bmm": (torch.bmm, [(2, 4, 5), (2, 5, 3)]),
    "linear": (F.linear, [(4, 5), (3, 5), (3,)]),
    "fallback": (aten.renorm.default, [(4, 5)], 2, 0, 1.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_mode_acts_once(device, name):
    function, shapes, *rest = CALLS[name]

    def program(*operands):
        return function(*operands, *rest).sin()

    def twice_under_the_mode(run, *operands):
        with Doubling(function):
            return run(*operands), run(*operands)

    operands = [leaf(*shape) for shape in shapes]
    runs = compile_whole(program), program
    assert_outcomes_match(
        *(observe(partial(twice_under_the_mode, run), operands, device) for run in runs)
    )


def test_a_function_mode_acts_once_on_a_graph_that_runs_uncompiled():
    def square(x):
        return torch.bmm(x, x)

    with forward_ad.dual_level(), Doubling(torch.bmm):
        x = forward_ad.make_dual(randn(2, 4, 4), randn(2, 4, 4))
        # Newer releases of Dynamo break the graph at a dual input.
        compiled = torch.compile(square, backend="ferrite")
        got, want = (forward_ad.unpack_dual(f(x)) for f in (compiled, square))
    torch.testing.assert_close(tuple(got), tuple(want))


def test_modes_come_back_in_order_after_an_error():
    compiled = compile_whole(lambda x: torch.linalg.cholesky(x))
    keeping, _ = create_selective_checkpoint_contexts([aten.mm.default])
    x = -torch.eye(2)
    with Doubling(torch.mm), Doubling(torch.bmm), keeping:
        before = torch.overrides._get_current_function_mode_stack()
        with pytest.raises(torch.linalg.LinAlgError):
            compiled(x)
        assert torch.overrides._get_current_function_mode_stack() == before
        assert _get_current_dispatch_mode_stack() == [keeping]


def block(x, w):
    y = (x @ w).sin() * (torch.baddbmm(x[0], x[1], w.expand(2, 8, 8)) + 1).cos()
    return F.scaled_dot_product_attention(y, y, y).exp() @ w


@pytest.mark.parametrize("kept", ["mm", "baddbmm", "_scaled_dot_product"])
def test_a_selective_checkpoint_around_a_compiled_function(device, kept):
    def policy(_context, op, *_, **__):
        is_kept = op.__name__.startswith(kept)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    operands = leaf(2, 2, 6, 8), (randn(8, 8) / 3).requires_grad_()
    checkpointed = partial(
        checkpoint, compile_whole(block), use_reentrant=False, context_fn=contexts
    )
    assert_outcomes_match(*(observe(run, operands, device) for run in (checkpointed, block)))


def test_another_dispatch_mode_still_watches_above_a_checkpoints():
    a, b = leaf(4, 5), randn(5, 3)
    product = compile_whole(lambda a, b: a @ b)(a, b)
    keeping, _ = create_selective_checkpoint_contexts([aten.mm.out])
    with keeping, FlopCounterMode(display=False) as counter:
        product.backward(torch.ones_like(product))
    assert counter.get_total_flops() == 2 * 4 * 5 * 3
