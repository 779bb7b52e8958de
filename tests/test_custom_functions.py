"""Custom autograd Functions give the gradients that they define."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import func, randn
from torch.testing import assert_close

import ferrite
from against_eager import compile_whole, leaf
from autograd_functions import (
    IdleCast,
    Product,
    ReturnsItsInput,
    Reversed,
    WithFlags,
    WritesItsResult,
)


@pytest.mark.witness("function_returns_an_intermediate", fixed_in="2.16")
@pytest.mark.parametrize("function", [IdleCast, WritesItsResult])
def test_the_result_is_an_intermediate_too(check, function):
    check(lambda x: function.apply(x) + 1, leaf(6, dtype=torch.float64))


@pytest.mark.witness("function_of_repeated_operand")
def test_one_tensor_is_passed_twice(check):
    check(lambda x: Product.apply(x, x), leaf(5))


def test_one_tensor_is_passed_under_two_names(check):
    check(lambda x: Product.apply(x, x.contiguous()), leaf(5))


def energy(x):
    return Reversed.apply(x).pow(3).sum()


@pytest.mark.witness("function_of_stale_operand", fixed_in="2.16")
def test_under_func_grad(check):
    check(lambda x: func.grad(energy)(x), randn(5))


def test_an_operand_that_a_write_made_differentiable(check):
    check(lambda x: ReturnsItsInput.apply(torch.ones_like(x).mul_(x)) * 2, leaf(5))


def outcome(run, x):
    x = x.clone().requires_grad_()
    result = run(x)
    return result, torch.autograd.grad(result.sum(), x) if result.requires_grad else None


@pytest.mark.witness("function_under_transform")
def test_under_vmap(device):
    def program(x):
        return func.vmap(energy)(x * 2) + 1

    x = randn(3, 5, device=device)
    assert_close(outcome(torch.compile(program, backend="ferrite"), x), outcome(program, x))


class Steep(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 5


TRANSFORMED = {
    "vjp": lambda x: func.vjp(energy, x)[1](x.new_ones(()))[0],
    "jacrev": lambda x: func.jacrev(lambda y: Reversed.apply(y).sin())(x),
    "per sample": lambda x: func.vmap(func.grad(energy))(x),
    "twice": lambda x: func.grad(lambda y: func.grad(energy)(y).square().sum())(x),
    "jvp": lambda x: func.jvp(lambda y: Steep.apply(y), (x,), (x,))[1],
    "jacfwd": lambda x: func.jacfwd(lambda y: Steep.apply(y))(x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_other_transforms(device, name):
    program, x = TRANSFORMED[name], randn(3, 2, device=device)
    assert_close(torch.compile(program, backend="ferrite")(x), program(x))


def test_vmap_without_gradients_stays_one_graph(check):
    check(lambda x: func.vmap(energy)(x), randn(3, 5))


def test_a_result_without_a_gradient(check):
    check(lambda x: torch.mul(*WithFlags.apply(x)), leaf(7))


def function_of(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Made", (torch.autograd.Function,), methods)


def is_as_in_eager(program, device):
    x = randn(3, device=device)
    assert_close(outcome(torch.compile(program, backend="ferrite"), x), outcome(program, x))


def without_zeros(ctx, x):
    ctx.set_materialize_grads(False)
    return x * 2, x * 3


def in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(2)


def marked(ctx, x):
    ctx.mark_non_differentiable(y := x * 5)
    return y


def marked_after_a_number(ctx, x):
    return 3, marked(ctx, x), x * 2


WithoutZeros = function_of(without_zeros, lambda _, a, b: a * (2 if b is None else 100))
InPlace = function_of(in_place, lambda _, gradient: gradient * 5)
Marked = function_of(marked, lambda _, gradient: gradient)
MarkedAfterANumber = function_of(marked_after_a_number, lambda _, _number, a, b: a + b * 7)
Twice = function_of(lambda _, x: (y := x * 2, y), lambda _, a, b: a * 2 + b * 10)


@pytest.mark.witness("function_context")
def test_an_unused_result_gets_none(device):
    is_as_in_eager(lambda x: WithoutZeros.apply(x)[0], device)


def test_the_report_says_why_python_applies_a_function(device):
    with ferrite.explain() as report:
        is_as_in_eager(lambda x: WithoutZeros.apply(x.sin())[0].cos(), device)
    assert "a custom Function may get None for a gradient" in str(report)
    assert {"aten.sin.default", "aten.cos.default"} <= {op for x in report.kernels for op in x.ops}


@pytest.mark.witness("context_after_a_break")
def test_the_only_result_has_no_gradient(device):
    is_as_in_eager(lambda x: Marked.apply(x) * x, device)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (y := x * 1, InPlace.apply(y))[0],
        lambda x: torch.mul(*MarkedAfterANumber.apply(x)[1:]),
        lambda x: Twice.apply(x)[0] * 3,
    ],
    ids=["dirty", "after a number", "twice"],
)
def test_what_the_forward_tells_its_context(device, program):
    is_as_in_eager(program, device)


@pytest.mark.witness("function_without_gradients")
def test_a_captured_parameter_gets_no_gradient(device):
    weight = randn(3, device=device, requires_grad=True)
    scaled = function_of(lambda _, x: x * weight, lambda _, gradient: gradient)
    compile_whole(lambda x, y: scaled.apply(x) * y)(
        weight.detach(), leaf(3).to(device)
    ).sum().backward()
    assert weight.grad is None


@pytest.mark.witness("backward_reads_a_later_value")
def test_a_scale_is_set_after_the_forward(device):
    scale, x = torch.ones(3, device=device), randn(3, device=device, requires_grad=True)
    scaled = function_of(lambda _, x: x * 1, lambda _, gradient: gradient * (scale.sum() + 3))
    y = compile_whole(lambda x: scaled.apply(x))(x)
    scale.fill_(2)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [9] * 3


STRENGTH = 1.0


def strength():
    return STRENGTH


def a_global():
    return strength, lambda value: globals().update(STRENGTH=value)


def a_cell():
    held = 1.0

    def write(value):
        nonlocal held
        held = value

    return lambda: held, write


def an_attribute(state):
    return lambda: state.strength, partial(setattr, state, "strength")


def an_item(state, key):
    return lambda: state[key], partial(state.__setitem__, key)


VARIABLES = {
    "global": a_global,
    "cell": a_cell,
    "attribute": lambda: an_attribute(SimpleNamespace()),
    "of a class": lambda: an_attribute(type("Settings", (), {})),
    "of a dictionary": lambda: an_item({}, "strength"),
    "of a list": lambda: an_item([0, 0], 1),
}


def assert_follows(write, program, compiled, device):
    def gradients(run):
        x, found = torch.arange(3.0, device=device, requires_grad=True), []
        for before, after in [(2, 2), (2, 5), (5, 3)]:
            write(before)
            y = run(x)
            write(after)
            found += torch.autograd.grad(y.square().sum(), x)
        return found

    assert_close(gradients(compiled), gradients(program))


@pytest.mark.witness("backward_reads_variables")
@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable_changes_between_the_passes(device, variable):
    read, write = VARIABLES[variable]()
    scaled = function_of(lambda _, x: x * read(), lambda _, gradient: -gradient * read())

    def program(x):
        return scaled.apply(x + 1).sin()

    assert_follows(write, program, compile_whole(program), device)


class Hooked(torch.nn.Module):
    def forward(self, x):
        y = x + 1
        y.register_hook(lambda gradient: gradient * self.strength)
        return y.sin()


class Owned(torch.nn.Module):
    function = function_of(
        lambda ctx, x, owner: (setattr(ctx, "owner", owner), x * 2)[1],
        lambda ctx, gradient: (gradient * ctx.owner.strength, None),
    )

    def forward(self, x):
        return self.function.apply(x, self).sin()


@pytest.mark.witness("backward_reads_variables")
def test_an_operand_changes_between_the_passes(device):
    module = Owned()
    compiled = torch.compile(module, backend="ferrite")
    assert_follows(an_attribute(module)[1], module, compiled, device)


@pytest.mark.witness("hook_reads_variables")
def test_what_a_hook_reads_changes_between_the_passes(device):
    module = Hooked()
    compiled = torch.compile(module, backend="ferrite")
    assert_follows(an_attribute(module)[1], module, compiled, device)


@pytest.mark.parametrize("kind", [Hooked, Owned])
def test_a_whole_graph_refuses_an_operand_that_changed(kind):
    module, x = kind(), leaf(3)
    module.strength = 2
    compiled = compile_whole(module)
    assert_close(outcome(compiled, x), outcome(module, x))
    y = compiled(x)
    module.strength = 3
    with pytest.raises(RuntimeError, match="a Python variable that has changed"):
        y.sum().backward()


def test_a_hook_sees_a_later_value_of_a_local(device):
    def program(x):
        y, scale = x + 1, 2
        y.register_hook(lambda gradient: gradient * scale)
        scale = 3
        return y * scale

    is_as_in_eager(program, device)


def test_a_backward_writes_a_buffer(device):
    total, x = torch.zeros(3, device=device), randn(3, device=device, requires_grad=True)
    noted = function_of(lambda _, x: x * 1, lambda _, gradient: (total.add_(gradient), gradient)[1])
    compiled = compile_whole(lambda x: (noted.apply(x) * 4, x * 2))
    for used in (0, 1, 0):
        compiled(x)[used].sum().backward()
    assert total.tolist() == [8] * 3


def test_a_module_under_ddp(tmp_path):
    class Squared(torch.nn.Linear):
        def forward(self, x):
            return Product.apply(y := super().forward(x), y)

    model, x = Squared(3, 3), randn(2, 3)
    want = torch.autograd.grad(model(x).sum(), model.weight)[0]
    store = torch.distributed.FileStore(str(tmp_path / "store"))
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        replicated = torch.nn.parallel.DistributedDataParallel(model)
        torch.compile(replicated, backend="ferrite")(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(model.weight.grad, want)


def test_another_backend_keeps_dynamos_own_tracing():
    graphs = []

    def backend(module, _):
        graphs.append(module.code)
        return module.forward

    torch.compile(lambda x: Product.apply(x, x), backend=backend)(leaf(3))
    assert "view_as" not in graphs[0]
