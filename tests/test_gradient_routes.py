"""A graph with several outputs behaves as eager's autograd graph, whichever of them are used."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ferrite
from against_eager import compile_whole
from autograd_functions import AuxiliaryLoss, IgnoresItsGradient, NotLinear, Pair
from ferrite._frontend import trace_cache


@pytest.fixture
def alike(device):
    """`use(run, *leaves)` gives what it saw; the leaves' gradients are compared too."""

    def compare(program, use, count=1, compiler=compile_whole, calls=1, **settings):
        outcomes = []
        for run in (compiler(program, **settings), program):
            torch.manual_seed(0)
            for _ in range(calls):
                leaves = [
                    torch.randn(3, 4, device=device, requires_grad=True) for _ in range(count)
                ]
                seen = use(run, *leaves)
            outcomes.append([seen, [x.grad for x in leaves]])
        assert_close(*outcomes)

    return compare


def first_only(run, *leaves):
    run(*leaves)[0].sum().backward()


@pytest.mark.witness("gradient_routes")
def test_an_unused_output_with_an_infinite_slope(alike):
    alike(lambda x: (x * 2, (x * 0).square().sum(1).sqrt()), first_only)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_an_unused_head_is_not_decayed(device, mode):
    def trained(wrap):
        torch.manual_seed(0)
        heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(2)).to(device)
        optimiser = torch.optim.AdamW(heads.parameters(), lr=0.1, weight_decay=0.1)
        run = wrap(lambda x: [head(x) for head in heads])
        for step, x in enumerate(torch.randn(20, 3, 4, device=device)):
            optimiser.zero_grad()
            run(x)[int(step % 7 > 0)].square().sum().backward()
            optimiser.step()
        return list(heads.parameters())

    assert_close(trained(lambda f: compile_whole(f, mode=mode)), trained(lambda f: f))


def test_a_graph_break_leaves_an_output_unused(alike):
    def program(x):
        y = x.relu()
        size = (y * 0).square().mean(1).sqrt()
        if size.max() > 1e3:
            print("large activations:", size)
        return [y]

    alike(program, first_only, compiler=lambda f: torch.compile(f, backend="ferrite"))


def test_the_hook_of_an_unreached_input_is_not_called(alike):
    def use(run, x, y):
        y.register_hook(lambda gradient: gradient.clamp(max=1))
        first_only(run, x, y)

    alike(lambda x, y: (x.sin(), x * y), use, 2)
    alike(lambda x, y: (x * y.detach(),), use, 2)


def test_a_function_before_an_unreached_input_does_not_run(alike):
    alike(
        lambda x, y: (x.sin(), x * y), lambda run, x, y: first_only(run, x, NotLinear.apply(y)), 2
    )


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: (x + y, NotLinear.apply(x)),
        lambda x, y: (x + y, IgnoresItsGradient.apply(x)),
        lambda x, y: (x + y, AuxiliaryLoss.apply(x, y * 2)),
        lambda x, y: ((z := AuxiliaryLoss.apply(x, y * 2)).sin(), z.cos() * y),
        lambda x, y: Pair.apply(x, y)[::-1],
        lambda x, y: [part.sin() for part in (x * y).split(2, 1)],
        lambda x, y: (x * y.pow(0), y.sin()),
        lambda x, y: (x * 2, torch.complex(x, y).square()),
    ],
    ids=["clamped", "ignored", "unused", "auxiliary", "pair", "split", "zeros", "complex"],
)
def test_each_node_runs_whole_or_not_at_all(alike, program):
    alike(program, first_only, 2)


def test_an_unused_factor_of_a_degenerate_matrix(alike):
    def program(x):
        u, s, _ = torch.linalg.svd(torch.eye(4, device=x.device) + x.T @ x * 0)
        return s * x, u

    alike(program, first_only)


def test_an_unused_write_to_an_input(alike):
    def program(x, total):
        total += (x * 0).square().sqrt()
        return [x * 2]

    alike(program, lambda run, x, y: first_only(run, x, y * 1), 2)


def features_and_loss(x, w):
    first = (x * w).sin()
    second = first.tanh() + x
    return first, second, (second * first * w).sum()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("watched", [[0], [1], [0, 1]], ids=str)
def test_a_hook_on_a_returned_intermediate(alike, watched, dynamic):
    def use(run, x, w):
        outputs = run(x, w)
        for position in watched:
            outputs[position].register_hook(lambda gradient: gradient.clamp(max=0.1))
        loss = outputs[2] + outputs[0].sum()
        del outputs
        loss.backward()

    alike(features_and_loss, use, 2, dynamic=dynamic)


@pytest.mark.parametrize("watched", [[], [0], [2], [0, 1, 2]], ids=str)
def test_a_hook_on_a_returned_view(alike, watched):
    def program(x, w):
        column, y = x.unsqueeze(2), x * w
        turned = y.T
        return column, y, turned, (column.sin().sum() + y.cos().sum()) * turned.exp().sum()

    def use(run, x, w):
        outputs = run(x, w)
        assert outputs[2]._base is outputs[1]
        for position in watched:
            outputs[position].register_hook(lambda gradient: gradient.clamp(max=0.1))
        (outputs[3] + outputs[2].sum()).backward()

    alike(program, use, 2)


def test_a_hook_on_the_node_of_a_returned_intermediate(alike):
    def use(run, x, w):
        first, _, loss = run(x, w)
        first.grad_fn.register_prehook(lambda gradients: (gradients[0] * 5,))
        loss.backward()

    alike(features_and_loss, use, 2)


@pytest.mark.parametrize("program", [features_and_loss, lambda x, w: [(x * w).sin().sum()]])
def test_a_compiled_step_calls_the_backward(device, program):
    def step(x, w):
        outputs = program(x, w)
        outputs[-1].backward()

    leaves = [torch.randn(3, device=device, requires_grad=True) for _ in range(2)]
    want = torch.autograd.grad(program(*leaves)[-1], leaves)
    with ferrite.explain() as report:
        torch.compile(step, backend="ferrite")(*leaves)
    assert_close([x.grad for x in leaves], list(want))
    assert len(report._graphs) == 2


def test_a_returned_intermediate_keeps_its_gradient(alike):
    def use(run, x, w):
        _, second, loss = run(x, w)
        second.retain_grad()
        loss.backward()
        return second.grad

    alike(features_and_loss, use, 2, calls=4, mode="reduce-overhead")


def test_the_edge_of_a_freed_intermediate(alike):
    def use(run, x, w):
        first, _, loss = run(x, w)
        edge = torch.autograd.graph.get_gradient_edge(first)
        del first
        return torch.autograd.grad(loss, [edge, x])

    alike(features_and_loss, use, 2)


@pytest.mark.parametrize("program", [features_and_loss, lambda x, w: [(x * w).sin().sum()]])
def test_an_input_that_has_escaped_from_a_transform(alike, program):
    def use(run, x, w):
        escaped = []
        torch.func.vjp(lambda y: escaped.append(y * x) or y, w.detach())
        run(escaped[0], w)[-1].backward()

    alike(program, use, 2)


def test_a_backward_in_two_parts(alike):
    def program(x, w):
        features = (x * w).sin()
        return features, features.square().sum()

    def use(run, x, w):
        features, loss = run(x, w)
        (gradient,) = torch.autograd.grad(loss, features)
        features.backward(gradient * 2)
        return gradient

    alike(program, use, 2)


def test_a_backward_that_nobody_watches_is_one_graph(device):
    leaves = [torch.randn(3, device=device, requires_grad=True) for _ in range(2)]
    outputs = compile_whole(features_and_loss)(*leaves)
    with ferrite.explain() as report:
        outputs[2].backward()
    assert len(report.kernels) == 1


def test_a_dropped_slice_is_made_again(alike, monkeypatch):
    monkeypatch.setattr("ferrite._runtime.backward.compiled.MOST_SLICES", 2)

    def use(run, x, w):
        for used in (0, 1, 2, 0, 2, 1):
            run(x, w)[used].sum().backward()

    alike(features_and_loss, use, 2)


def two_branches(x, y):
    return (x * 2).sin().sum(), (x * y).exp().sum()


def test_separate_branches_need_no_retained_graph(alike):
    alike(two_branches, lambda run, x, y: [loss.backward() for loss in run(x, y)], 2)


def test_a_branch_runs_once_and_from_unchanged_tensors(device):
    x, y = (torch.randn(3, device=device, requires_grad=True) for _ in range(2))
    first, second = compile_whole(two_branches)(x, y)
    first.backward()
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        second.backward()


def test_a_checkpoint_around_the_call(alike):
    def use(run, x, w):
        first, _, loss = checkpoint(run, x, w, use_reentrant=False)
        first.register_hook(lambda gradient: gradient * 2)
        loss.backward()

    alike(features_and_loss, use, 2)


def test_a_checkpoints_dropout_follows_whichever_branch_runs(device):
    def program(x):
        return [checkpoint(nn.functional.dropout, x * k, use_reentrant=False) for k in (2, 3)]

    compiled = compile_whole(program)
    for used in (0, 1, 0):
        x = torch.ones(1000, device=device, requires_grad=True)
        y = compiled(x)[used]
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_tensor_subclass_with_an_unused_output(device):
    parts = [torch.randn(4, device=device) for _ in range(4)]
    x, y = TwoTensor(*parts[:2]).requires_grad_(), TwoTensor(*parts[2:]).requires_grad_()
    results = compile_whole(lambda x, y: (x * 2, ((x * 0).square().sqrt() * y)))(x, y)
    results[0].backward(torch.ones_like(x))
    assert y.grad is None
    assert x.grad.a.tolist() == x.grad.b.tolist() == [2] * 4


@pytest.mark.parametrize("watched", [0, 1])
def test_a_hook_on_a_returned_subclass_or_its_view(alike, watched):
    def program(x):
        y = x.sin()
        turned = y.T
        return y, turned, turned.exp() * y.cos().sum()

    def use(run, x, y):
        pair = TwoTensor(x.detach(), y.detach()).requires_grad_()
        outputs = run(pair)
        outputs[watched].register_hook(lambda gradient: gradient.clamp(max=0.1))
        outputs[0].retain_grad()
        (outputs[2].sum() + outputs[0].sum()).backward()
        return pair.grad.a, pair.grad.b, outputs[0].grad.b

    alike(program, use, 2)


def test_a_hook_on_a_returned_complex_view(alike):
    def program(x, y):
        turned = torch.complex(x, y).T
        return turned, turned.abs().sum()

    def use(run, x, y):
        turned, loss = run(x, y)
        turned.register_hook(lambda gradient: gradient * 2)
        loss.backward()

    alike(program, use, 2)


@pytest.mark.witness("returned_attribute_of_an_input", fixed_in="2.16")
def test_a_hook_on_a_returned_view_of_a_written_input(alike):
    def program(x):
        x.mul_(2)
        turned = x.T
        return turned, (turned.sin() @ x).sum()

    def use(run, x):
        turned, loss = run(x * 1)
        turned.register_hook(lambda gradient: gradient * 2)
        loss.backward()

    alike(program, use)


@pytest.mark.parametrize("is_view", [False, True])
def test_a_hook_on_a_written_input(alike, is_view):
    def use(run, x, y):
        total = (x * 1)[1:] if is_view else x * 1
        loss = run(total, y)
        total.register_hook(lambda gradient: gradient.clamp(max=0.1))
        (loss + total.sum()).backward()

    alike(lambda total, y: total.add_(y[0].sin()).exp().sum(), use, 2)


def test_routes_come_back_from_the_trace_cache(alike, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_FEWEST_NODES", 0)

    def use(run, x, w):
        first, second, _ = run(x, w)
        first.register_hook(lambda gradient: gradient * 2)
        second.sum().backward()

    for _ in range(2):
        torch.compiler.reset()
        alike(features_and_loss, use, 2)
    assert any((tmp_path / "aotautograd").iterdir())


@pytest.mark.parametrize("differentiates", [False, True])
def test_saved_tensors_are_freed_without_the_collector(device, differentiates):
    compiled = compile_whole(features_and_loss)
    leaves = [torch.randn(3, device=device, requires_grad=True) for _ in range(2)]
    compiled(*leaves)
    packed = []

    class Box:
        def __init__(self, tensor):
            self.tensor = tensor
            packed.append(weakref.ref(self))

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.tensor):
            outputs = compiled(*leaves)
        if differentiates:
            outputs[2].backward()
        else:
            del outputs
        assert packed
        assert not any(reference() for reference in packed)
    finally:
        gc.enable()


SHARED_GRADIENTS = {
    "a view": lambda x, y, z: (x + z.view(5, 4)).sin(),
    "a view of the tangent": lambda x, y, z: x + z.view(5, 4),
    "a view twice": lambda x, y, z: ((x + y).view(-1) + z).sin(),
    "a view of the tangent twice": lambda x, y, z: (x + y).flatten().view(-1, 4),
    "the same elements": lambda x, y, z: (x + y.t().t()).sin(),
    "a part": lambda x, y, z: (torch.cat([x, y]).view(2, 20) + z.repeat(2, 1)).sin(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SHARED_GRADIENTS)
def test_leaves_accumulate_gradients_in_memory_of_their_own(device, name, dynamic):
    program, outcomes = SHARED_GRADIENTS[name], []
    for run in (compile_whole(program, dynamic=dynamic), program):
        torch.manual_seed(0)
        leaves = [torch.randn(x, device=device, requires_grad=True) for x in ((5, 4), (5, 4), 20)]
        for _ in range(2):
            result = run(*leaves)
            (result * torch.rand_like(result)).sum().backward()
        outcomes.append([x.grad for x in leaves])
    assert_close(*outcomes)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: (inner := y.cos(), (x + inner).sin()),
        lambda x, y: (inner := y.cos(), (total := x + inner).sin(), total),
        lambda x, y: (inner := x + y.cos(), inner.sin()),
    ],
    ids=["beside a leaf", "under another output", "above a leaf"],
)
def test_a_gradient_that_a_hook_keeps_is_no_leafs_own(device, program):
    outcomes = []
    for run in (compile_whole(program), program):
        torch.manual_seed(0)
        leaves, kept = [torch.randn(5, device=device, requires_grad=True) for _ in range(2)], []
        inner, result, *_ = run(*leaves)
        inner.register_hook(kept.append)
        for _ in range(2):
            result.sum().backward(retain_graph=True)
        outcomes.append([*kept, *(x.grad for x in leaves)])
    assert_close(*outcomes)
