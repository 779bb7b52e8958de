"""A compiled function's backward is differentiated again, or gets sparse or batched gradients."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, forward_ad, functional, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ferrite
from against_eager import compile_whole
from autograd_functions import AuxiliaryLoss, NotLinear, Pair, Product, Reversed
from durations import mostly_long
from ferrite._frontend import trace_cache

compile_in_parts = partial(torch.compile, backend="ferrite")


def weighted(outputs):
    """A loss that no normalisation cancels."""
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return sum(
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).sum() for y in outputs
    )


def derivatives(loss, leaves, order=3):
    """Of the loss, then of a penalty on those, and so on."""
    seen = []
    for _ in range(order):
        if not getattr(loss, "requires_grad", False):
            break
        seen.append(grad(loss, leaves, create_graph=True, materialize_grads=True))
        loss = sum(weighted(x.sin()) for x in seen[-1])
    return seen


def from_temporaries(run, *leaves):
    """Only the compiled function could keep its inputs alive."""
    return derivatives(weighted(run(*(x * 1.5 for x in leaves))), leaves)


@pytest.fixture
def alike(device):
    """`use(run, *leaves)` gives what it saw; the leaves' gradients are compared too."""

    def compare(program, count=2, use=from_temporaries, compiler=compile_whole, **settings):
        outcomes = []
        for run in (compiler(program, **settings), program):
            torch.manual_seed(0)
            leaves = list(torch.randn(count, 4, 4, dtype=torch.float64).to(device))
            seen = use(run, *(x.requires_grad_() for x in leaves))
            outcomes.append([seen, [x.grad for x in leaves]])
        assert_close(*outcomes, equal_nan=True)

    return compare


@pytest.fixture
def models_alike(device):
    """`use(run, model)` gives what it saw; gradients and buffers are compared too."""

    def compare(make, use, compiler=compile_whole, dtype=torch.float64, close=None, **settings):
        outcomes = []
        for wrap in (partial(compiler, **settings), lambda x: x):
            torch.manual_seed(0)
            model = make().to(device, dtype)
            seen = use(wrap(model), model)
            outcomes.append([seen, [x.grad for x in model.parameters()], model.state_dict()])
        assert_close(*outcomes, **close or {})

    return compare


def sample(model, *shape):
    like = next(model.parameters())
    return torch.randn(shape, dtype=like.dtype).to(like.device)


def written(x, y):
    x.add_(y).tanh_()
    y[1] += x[0].exp()
    return (x * y).exp()


@torch.compiler.nested_compile_region
def region(x, y):
    return (x @ y).tanh()


def branching(x, y):
    if torch.compiler.is_compiling():  # uncompiled, `cond` has no second derivative
        return torch.cond(x.sum() > 0, torch.tanh, torch.sin, (x * y,))
    return (x * y).tanh() if x.sum() > 0 else (x * y).sin()


def without_gradients(x, y):
    with torch.no_grad():
        scale = y.sin()
    return (x * scale).tanh() * y.detach() * y


PROGRAMS = {
    "linear": lambda x, y: x * 2 + y,
    "only a result is saved": lambda x, y: (x + y).tanh(),
    "only a derivative is saved": lambda x, y: (x + y).sin(),
    "only a mask is saved": lambda x, y: F.leaky_relu(x + y) @ y,
    "only masks of inputs": lambda x, y: x.clamp(-0.5, 1).exp() + F.hardtanh(y.T).sin(),
    "a mask and its value": lambda x, y: (z := x + y).clamp(min=0) * (z * 2).sin() + x.abs(),
    "an input is held": lambda x, y: F.leaky_relu(z := x + y) + z.clamp(max=0.5) * 2,
    "a sum is saved": lambda x, y: F.layer_norm(x + y, (4,)),
    "views are saved": lambda x, y: (x + 1).view(2, 2, 4) @ (y - x).view(2, 2, 4).mT,
    "equal calls": lambda x, y: (x + y).exp() * (x + y).exp(),
    "other formulas": lambda x, y: F.group_norm(F.silu(x)[None], 2) * F.mish(y).prod(),
    "decomposed": lambda x, y: F.rms_norm(x, (4,), y[0]).log_softmax(1) + F.elu(y * 999),
    "a norm of zero": lambda x, y: (x * torch.arange(4, device=x.device)).norm(dim=0) + y,
    "a system": lambda x, y: torch.linalg.solve(x + 9 * torch.eye(4, device=x.device), y),
    "pooling": lambda x, y: F.max_pool2d((x + y).relu()[None], 2) @ y[:2],
    "sizes from data": lambda x, y: (x + 1)[y > 0].exp(),
    "writes": written,
    "no gradients": without_gradients,
    "several outputs": lambda x, y: ((z := (x * y).tanh()), z.T, (z * x).sum(), y.exp()),
    "views of one tensor": lambda x, y: (x * y).exp().split(2),
    "an unused input": lambda x, y: x.exp() + y.detach(),
    "checkpoint": lambda x, y: checkpoint(lambda z: (z @ y).tanh(), x + y, use_reentrant=False),
    "region": lambda x, y: region(region(x + 1, y), y),
    "cond": branching,
    "torch.func": lambda x, y: torch.vmap(torch.func.grad(lambda z: (z * y[0]).sin().sum()))(x),
    "complex": lambda x, y: torch.complex(x, y).exp().abs(),
    "attention": lambda x, y: ((x[None] @ y[None].mT) / 2).softmax(-1) @ (x + y)[None],
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_three_derivatives(alike, name, dynamic):
    alike(PROGRAMS[name], dynamic=dynamic)


class Cube(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale[0]
        return x**3 * scale[0]

    @staticmethod
    def backward(ctx, gradient):
        return Reversed.apply(ctx.saved_tensors[0]).square() * gradient * ctx.scale, None


class SavesItsResult(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class FixedWeight(Function):
    """Its weight has a gradient only in the second backward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.witness("function_differentiated_twice")
def test_a_function_whose_backward_applies_another(alike):
    alike(lambda x, y: Cube.apply(x + y, (x.shape[0], 1)), dynamic=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: SavesItsResult.apply(x + y),
        lambda x, y: FixedWeight.apply(x, y),
        lambda x, y: Product.apply(x, x) + NotLinear.apply(y).sin(),
        lambda x, y: Pair.apply(x.sin(), y),
        lambda x, y: checkpoint(lambda z: Product.apply(z, y).sin(), x, use_reentrant=False),
    ],
    ids=["result", "fixed", "repeated", "pair", "checkpointed"],
)
def test_custom_functions(alike, program):
    alike(program)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: [NotLinear.apply(NotLinear.apply(x * 9).sin() * y).exp()],
        lambda x, y: ((z := AuxiliaryLoss.apply(x, y).tanh()), (z * y).sin()),
    ],
    ids=["clamped", "auxiliary"],
)
def test_a_backward_that_is_not_linear_acts_on_the_whole_gradient(alike, program):
    def use(run, x, y):
        loss = weighted(run(x, y))
        slopes = [grad(loss, leaf, create_graph=True)[0] for leaf in (x, y)]
        (loss + weighted(slopes).square()).backward()

    alike(program, use=use)


def test_a_function_of_an_object_is_refused(device):
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x, layer):
            return x * layer.in_features

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    x = torch.randn(3, device=device, requires_grad=True)
    y = compile_whole(lambda x, layer: Scaled.apply(x, layer).sum())(x, nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="Scaled takes an object"):
        grad(y, x, create_graph=True)
    assert grad(y, x)[0].tolist() == [1] * 3


RANDOM = {
    "dropout": lambda x: F.dropout(x + 1, 0.4),
    "channels": lambda x: F.dropout1d(x + 1, 0.4),
    "noise": lambda x: x + torch.randn_like(x),
    "in place": lambda x: x * torch.empty_like(x).uniform_(1, 2),
    "slopes": lambda x: F.rrelu(x, training=True),
    "checkpointed": lambda x: checkpoint(lambda y: F.dropout(y * 2, 0.4), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_replay_has_the_forwards_random_numbers(device, name):
    compiled = compile_whole(lambda x: RANDOM[name](x).sin() * x)

    def seeded(x):
        torch.manual_seed(1)
        return compiled(x * 1)

    x = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)
    y = seeded(x).sum()
    if (name, device) == (
        "checkpointed",
        "cuda",
    ):  # a generator draws them again, not a saved state
        with pytest.raises(RuntimeError, match=r"random numbers of .* were not kept"):
            grad(y, x, create_graph=True)
        return
    state = torch.get_rng_state()
    assert_close(grad(y, x, create_graph=True), grad(y, x))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.autograd.gradgradcheck(seeded, x)


@torch.library.custom_op("second_order::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def test_a_custom_operators_draws_are_kept_or_refused(device):
    x = torch.randn(5, device=device, requires_grad=True)
    y = compile_whole(lambda x: (x * x * noise(x.detach())).sum())(x)
    assert_close(grad(y, x, create_graph=True), grad(y, x))
    y = compile_whole(lambda x: PROGRAMS["an input is held"](x, noise(x.detach())).sum())(x)
    with pytest.raises(RuntimeError, match=r"random numbers of second_order\.noise"):
        grad(y, x, create_graph=True)


def critic(*middle):
    first = [nn.Conv2d(2, 4, 3, bias=False), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(4, 4, 1)]
    return nn.Sequential(*first, *middle, nn.Softplus(), nn.Flatten(), nn.Linear(36, 1))


def wgan_steps(run, model):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for batch in (3, 3, 5):
        optimiser.zero_grad()
        real, fake, share = sample(model, 3, batch, 2, 5, 5)
        mixed = torch.lerp(real, fake, share.sigmoid()).requires_grad_()
        (slope,) = grad(run(mixed).sum(), mixed, create_graph=True)
        losses.append(
            run(fake).mean() - run(real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
        )
        losses[-1].backward()
        optimiser.step()
    return losses


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.BatchNorm2d(4)],
        lambda: [nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))],
        lambda: [nn.InstanceNorm2d(4, affine=True, track_running_stats=True)],
    ],
    ids=["batch norm", "spectral norm", "instance norm"],
)
@pytest.mark.long
def test_a_gradient_penalty(models_alike, middle):
    models_alike(lambda: critic(*middle()), wgan_steps)


def test_a_gradient_penalty_across_graph_breaks(models_alike):
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = critic(nn.BatchNorm2d(4))

        def forward(self, x):
            y = self.layers[:1](x)
            torch._dynamo.graph_break()
            y = self.layers[1:4](y)
            torch._dynamo.graph_break()
            return self.layers[4:](y + y.mean())

    models_alike(Parts, wgan_steps, compile_in_parts)


def test_an_r1_penalty_under_autocast(models_alike, device):
    def use(run, model):
        x = sample(model, 3, 2, 5, 5).requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            scores = run(x * 1)
        (slope,) = grad(scores.sum(), x, create_graph=True)
        (F.softplus(-scores).mean() + 10 * slope.square().sum()).backward()
        return slope

    models_alike(critic, use, dtype=torch.float32, close={"rtol": 2**-6, "atol": 2**-9})


def perceptron():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1))


def test_maml(models_alike):
    def use(run, model):
        weights = dict(model.named_parameters())
        for x in sample(model, 3, 5, 2):
            loss = run(weights, x)
            slopes = grad(loss, list(weights.values()), create_graph=True)
            weights = {k: w - 0.1 * g for (k, w), g in zip(weights.items(), slopes, strict=True)}
        loss.backward()

    def loss_of(model):
        return lambda weights, x: F.mse_loss(
            torch.func.functional_call(model, weights, x), x[:, :1]
        )

    def compiled(run, model):
        return use(loss_of(model) if run is model else compile_whole(loss_of(model)), model)

    models_alike(perceptron, compiled)


def test_a_pinn_inside_a_compiled_step(models_alike):
    def residual(model, points):
        u = model(points)
        (first,) = grad(u.sum(), points, create_graph=True)
        (second,) = grad(first[:, 0].sum(), points, create_graph=True)
        (first[:, 1] + u[:, 0] * first[:, 0] - second[:, 0]).square().mean().backward()

    def use(run, model):
        step = residual if run is model else compile_in_parts(residual)
        step(model, sample(model, 7, 2).requires_grad_())

    models_alike(perceptron, use)


def test_a_transformer_with_the_attention_that_its_caller_chose(models_alike):
    def use(run, model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = weighted(run(sample(model, 2, 5, 8)))
        return derivatives(loss, list(model.parameters()), 2)

    models_alike(lambda: nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), use)


def curved(x, y):
    return (x @ y).tanh().square().sum() + (x + y).exp().mean()


def features_and_loss(x, y):
    first = (x * y).tanh()
    second = first.sin() @ y
    return first, second, (second * first).exp().mean()


@pytest.mark.parametrize("program", [curved, features_and_loss])
@pytest.mark.parametrize("vectorize", [False, True])
def test_jacobians_and_hessians(alike, program, vectorize):
    def use(run, x, y):
        def loss(*given):
            return weighted(run(*given))

        return (
            functional.jacobian(run, (x, y), vectorize=vectorize),
            functional.hessian(loss, (x, y), vectorize=vectorize),
            functional.hvp(loss, (x, y), (y, x)),
            functional.jvp(run, (x, y), (y, x)),
        )

    alike(program, use=use)


@pytest.mark.parametrize("program", [curved, features_and_loss])
def test_gradgradcheck(device, program):
    leaves = torch.randn(2, 3, 3, dtype=torch.float64, device=device).div(2).requires_grad_()
    compiled = compile_whole(program)
    assert torch.autograd.gradgradcheck(compiled, list(leaves), check_batched_grad=True)


@pytest.mark.parametrize("several", [False, True])
def test_vmap_over_a_backward(alike, several):
    def use(run, x, y):
        z = run(x * 1, y)[0]
        tangents = torch.randn(3, *z.shape, dtype=z.dtype, device=z.device)
        return torch.vmap(lambda t: grad(z, (x, y), t, retain_graph=True))(tangents)

    alike(lambda x, y: [(x @ y).tanh(), x.exp()][: 1 + several], use=use)


def test_batched_gradients_through_dropout(device):
    x = torch.randn(50, device=device, requires_grad=True)
    y = compile_whole(lambda x: F.dropout(x.exp()))(x)
    (rows,) = grad(y, x, torch.eye(50, device=device), is_grads_batched=True)
    assert_close(rows, y.detach().diag())


@pytest.mark.parametrize("several", [False, True])
def test_a_sparse_gradient_arrives(alike, several):
    def use(run, x, y):
        rows = torch.tensor([3, 1, 3], device=x.device)
        weighted(F.embedding(rows, run(x, y)[0], sparse=True)).backward()
        return [x.grad.is_sparse, y.grad.is_sparse]

    alike(lambda x, y: [x * 2 + y.exp(), y.sin()][: 1 + several], use=use)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("dynamic", mostly_long([False, True], 1))
def test_a_sparse_embedding(models_alike, device, kind, dynamic):
    def use(run, model):
        for rows in ([[1, 4], [4, 0]], [[2, 2], [5, 1], [0, 3]]):
            weighted(run(torch.tensor(rows, device=device))).backward()
        assert model[0].weight.grad.is_sparse

    def make():
        return nn.Sequential(kind(9, 3, sparse=True), nn.Linear(3, 2), nn.Tanh())

    models_alike(make, use, compile_in_parts, dynamic=dynamic)


@pytest.mark.parametrize("position", [0, 1])
def test_derivatives_with_respect_to_a_returned_intermediate(alike, position):
    def use(run, x, y):
        outputs = run(x, y)
        return derivatives(outputs[2], [outputs[position], x])

    alike(features_and_loss, use=use)


@pytest.mark.parametrize("program", [features_and_loss, lambda x, y: [(x * y).tanh()]])
def test_a_hook_on_an_output_acts_in_both_backwards(alike, program):
    def use(run, x, y):
        outputs = run(x, y)
        outputs[0].register_hook(lambda gradient: gradient.clamp(max=0.1))
        (slope,) = grad(weighted(outputs), x, create_graph=True)
        (slope.square().sum() + outputs[-1].sum()).backward()

    alike(program, use=use)


def test_a_hook_on_a_freed_output_is_refused(device):
    x = torch.randn(3, device=device, requires_grad=True)
    y = compile_whole(lambda x: (x * 2).tanh())(x)
    y.register_hook(lambda gradient: gradient * 2)
    loss = y.sum()
    del y
    (slope,) = grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="that tensor had been freed"):
        slope.sum().backward()


def test_a_penalty_calls_no_hook_of_a_parameter_that_it_does_not_reach(models_alike):
    def use(run, model):
        model[-1].bias.register_hook(lambda gradient: gradient.clamp(max=1))
        x = sample(model, 3, 2).requires_grad_()
        grad(run(x).sum(), x, create_graph=True)[0].square().sum().backward()

    models_alike(perceptron, use)


def test_a_dual_tangent(alike):
    def use(run, x, y):
        z = run(x, y)
        with forward_ad.dual_level():
            (slope,) = grad(z, x, forward_ad.make_dual(x.detach(), y.detach()))
            return tuple(forward_ad.unpack_dual(slope))

    alike(lambda x, y: (x @ y).sin(), use=use)


@pytest.mark.parametrize("program", [features_and_loss, PROGRAMS["an input is held"]])
def test_a_checkpoint_around_the_call(alike, program):
    def use(run, *leaves):
        return from_temporaries(partial(checkpoint, run, use_reentrant=False), *leaves)

    alike(program, use=use)


def test_a_tensor_subclass(alike):
    def use(run, x, y):
        pair = TwoTensor(x.detach().clone(), y.detach().clone()).requires_grad_()
        (slope,) = grad(run(pair * 2, pair + 1).sum(), pair, create_graph=True)
        slope.square().sum().backward()
        return pair.grad.a, pair.grad.b

    alike(lambda x, y: (x + 1).tanh() * y.sin(), use=use)


def test_a_replay_of_a_cached_trace(alike, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_FEWEST_NODES", 0)
    for _ in range(2):
        torch.compiler.reset()
        alike(PROGRAMS["a sum is saved"])
    assert any((tmp_path / "aotautograd").iterdir())


def test_an_input_that_changed_since_the_forward_is_refused(device):
    x, shift = torch.randn(2, 3, device=device).unbind()
    x = x.clone().requires_grad_()
    y = compile_whole(lambda x, shift: PROGRAMS["an input is held"](x, shift).sum())(x, shift)
    shift.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        grad(y, x, create_graph=True)


@pytest.mark.parametrize("program", [curved, features_and_loss])
def test_a_freed_graph_is_refused(device, program):
    leaves = [torch.randn(3, 3, device=device, requires_grad=True) for _ in range(2)]
    loss = weighted(compile_whole(program)(*leaves))
    grad(loss, leaves)
    with pytest.raises(RuntimeError, match="second time"):
        grad(loss, leaves, create_graph=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: x * 2 + y,
        lambda x, y: (x + y).relu(),
        lambda x, y: F.dropout(x) + y,
        lambda x, y: F.layer_norm(x + y, (4,)),
        lambda x, y: x.bfloat16() @ y.bfloat16(),
        lambda x, y: (x - y).square().mean(),
        lambda x, y: F.leaky_relu(x + y) + x.clamp(0, 1),
    ],
    ids=["linear", "relu", "dropout", "norm", "cast", "square", "masks"],
)
def test_inputs_are_not_kept_for_a_replay(device, program):
    leaf = torch.randn(4, 4, device=device, requires_grad=True)
    inputs = [leaf * 2, leaf * 3]
    storages = [weakref.ref(x.untyped_storage()) for x in inputs]
    result = compile_whole(program)(*inputs)
    del inputs
    assert result.requires_grad
    assert not any(x() for x in storages)


@pytest.mark.parametrize("program", [curved, features_and_loss])
def test_a_penalty_leaves_nothing_to_the_collector(device, program):
    compiled = compile_whole(program)

    def step():
        leaves = [torch.randn(3, 3, device=device, requires_grad=True) for _ in range(2)]
        derivatives(weighted(compiled(*(x * 2 for x in leaves))), leaves, 2)
        return [weakref.ref(x) for x in leaves]

    step()
    gc.disable()
    try:
        leaves = step()
        # A GPU's autograd thread may hold its last task until it takes the next.
        torch.ones((), device=device, requires_grad=True).neg().backward()
        assert all(x() is None for x in leaves)
    finally:
        gc.enable()


def test_an_ordinary_backward_stays_compiled_after_a_replay(device):
    leaves = [torch.randn(3, 3, device=device, requires_grad=True) for _ in range(2)]
    loss = compile_whole(curved)(*leaves)
    grad(loss, leaves, create_graph=True)
    with ferrite.explain() as report:
        loss.backward()
    assert report.kernels
