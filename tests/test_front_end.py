"""Whatever Dynamo and AOTAutograd hand over runs, through PyTorch where it is not lowered."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn, randn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ferrite
from against_eager import assert_values_match, check_calls, compile_whole, leaf

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@torch.library.custom_op("ferrite_tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("ferrite_tests::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, x: Tensor) -> None:
    total.add_(x)


def test_custom_operator_is_listed(check):
    report = check(lambda x: cube(x + 1).sin(), leaf(5, 7), lowered=False)
    assert "ferrite_tests.cube.default" in report.fallbacks


def test_mutating_custom_operator(check):
    def program(total, x):
        before, own = total * 2, x + 1
        accumulate(total[1:], own[1:])
        accumulate(own, total)
        return before, own, total + 1

    check(program, randn(5, 7), randn(5, 7), lowered=False)


@torch.library.custom_op("ferrite_tests::write_then_read", mutates_args=("first", "last"))
def write_then_read(first: Tensor, read: list[Tensor], last: Tensor) -> None:
    first.add_(1)
    last.add_(read[0])


@pytest.mark.witness("custom_write_to_alias")
def test_custom_operator_reads_what_it_wrote(check):
    def program(x):
        own = x * 2
        write_then_read(own[0], [own[0]], own[1])
        return own

    check(program, randn(3, 3), lowered=False)


ALIASED_OPERANDS = {
    "read as well": (lambda x: (x[0], [x[0]], x[1]), True),
    "read in part": (lambda x: (x[0], [x[:, 0]], x[1]), True),
    "written under another base": (lambda x: (x[0], [x[1]], x.detach()[0]), True),
    "written twice": (lambda x: (x[0], [x[1]], x[0]), False),
    "apart": (lambda x: (x[0], [x[1]], x[2]), False),
}


@pytest.mark.parametrize("case", ALIASED_OPERANDS)
def test_custom_operator_sees_its_writes_through_an_alias(check, case):
    operands_of, runs_uncompiled = ALIASED_OPERANDS[case]

    def program(x):
        own = x * 2
        first, read, last = operands_of(own)
        torch.ops.ferrite_tests.write_then_read(first, read, last=last)
        return own

    report = check(program, randn(3, 3), lowered=False)
    assert ("graph" in report.fallbacks) == runs_uncompiled


def test_cond(device):
    def program(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos(), (x + 1,)) + 1

    calls = [((sign * torch.rand(4, 3)).requires_grad_(),) for sign in (5, -5)]
    check_calls(program, calls, device=device, lowered=False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(check, device):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device=device)

    def program(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + (j - i) / 8, mask) + 1

    operands = (randn(1, 2, 128, 16).requires_grad_(device == "cuda") for _ in range(3))
    check(program, *operands, lowered=device == "cpu", tolerance=1e-4)


def test_checkpoint(check):
    def program(x, w):
        return checkpoint(lambda y: F.gelu(y @ w).softmax(-1), x, use_reentrant=False) * 2

    check(program, leaf(5, 8), leaf(8, 8))


def test_checkpoint_draws_its_dropout_again(device):
    compiled = compile_whole(lambda x: checkpoint(F.dropout, x * 2, use_reentrant=False))
    x = torch.ones(1000, device=device, requires_grad=True)
    y = compiled(x)
    assert 400 < y.count_nonzero() < 600
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_sizes_that_depend_on_data(device):
    def program(x):
        positive = x[x > 0]
        return (positive * 2).sum(), x.nonzero() + 1, positive.exp()[:, None].expand(-1, 2) + 1

    calls = [(leaf(6, 5),), (leaf(6, 5),), (torch.zeros(6, 5, requires_grad=True),)]
    check_calls(program, calls, device=device, lowered=False)


def test_item(device):
    def program(x, count, scale):
        n = count.item()
        torch._check(n >= 0)
        return x * scale.item() + n, x.new_ones(n) * 2

    calls = [(randn(4), torch.tensor(n), torch.tensor(n / 3)) for n in (5, 0, 1, 9)]
    check_calls(program, calls, device=device, lowered=False)


def test_complex(check):
    def program(x, angle):
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2)) * 2) * torch.polar(angle**2, angle)
        return torch.view_as_real(turned.conj().resolve_conj()).flatten(-2) + 1, turned.conj().imag

    check(program, leaf(3, 8), randn(3, 4), lowered=False)


def test_fp8(check):
    check(lambda x: (x * 2).to(torch.float8_e4m3fn).float() + 1, randn(4, 9))


def test_tensor_subclass(device):
    x = TwoTensor(*(randn(4, 5, device=device) for _ in range(2)))
    got, want = compile_whole(lambda y: (y * 2).softmax(-1))(x), (x * 2).softmax(-1)
    assert_values_match(got.a, want.a)
    assert_values_match(got.b, want.b)


@needs_gpu
def test_cpu_scalar_in_a_gpu_graph():
    compiled = compile_whole(lambda x, scale: (x * (scale + 1)).sum(-1))
    for number in (0.5, 3.0):
        x, scale = randn(4, 9, device="cuda"), torch.tensor(number)
        assert_values_match(compiled(x, scale), (x * (scale + 1)).sum(-1))


def test_inference_mode(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).to(device).eval()
    with torch.inference_mode():
        x = randn(4, 8, device=device)
        assert_values_match(compile_whole(model)(x), model(x))


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_optimiser_step(device, optimiser):
    ours = nn.Sequential(nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 3)).to(device)
    eager = copy.deepcopy(ours)
    steps = [
        optimiser(m.parameters(), 0.01, weight_decay=0.1, foreach=True).step for m in (ours, eager)
    ]
    compiled = torch.compile(steps[0], backend="ferrite")
    with ferrite.explain() as report:
        for _ in range(3):
            for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
            compiled()
            steps[1]()
    for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_values_match(a, b)
    assert report.fallbacks == []
    assert 0 < len(report.kernels) <= 6


def test_generate_with_a_static_cache(device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    )
    model = model.to(device).eval()
    settings = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    settings |= {"disable_compile": True, "pad_token_id": 0, "min_new_tokens": 6}
    prompt = torch.randint(3, 64, (2, 5), device=device)
    want = model.generate(prompt, **settings)
    model.forward = compile_whole(model.forward)
    with ferrite.explain() as report:
        assert torch.equal(model.generate(prompt, **settings), want)
    assert report.kernels


@pytest.mark.parametrize("layers", [1, 30], ids=["traced", "from the cache"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_retained_graph_gives_its_gradient_again(device, mode, layers):
    def program(x):
        for _ in range(layers):
            x = (x @ x / 8).cos()
        return x

    x = torch.randn(8, 8, device=device, requires_grad=True)
    want = torch.autograd.grad(program(x).sum(), x)
    for _ in range(2):
        torch.compiler.reset()
        compiled = compile_whole(program, mode=mode)
        for _ in range(4):
            loss = compiled(x).sum()
            torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), want)
            torch.testing.assert_close(torch.autograd.grad(loss, x), want)


def test_forward_mode_keeps_its_tangent(device):
    x, tangent = torch.randn(2, 5, device=device)
    compiled = compile_whole(lambda x: x.sin())
    compiled(x)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent)))
    torch.testing.assert_close(result.tangent, x.cos() * tangent)


def test_a_lazily_negated_gradient_comes_in(device):
    x, gradient = torch.randn(2, 5, device=device)
    result = compile_whole(lambda x: x.sin())(x.requires_grad_())
    (got,) = torch.autograd.grad(result, x, gradient._neg_view())
    torch.testing.assert_close(got, -gradient * x.cos())


@pytest.mark.parametrize("trains", [False, True])
def test_a_jagged_batch(device, trains):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).to(device)
    compiled = compile_whole(model.requires_grad_(trains))
    for lengths in ((3, 5), (4, 1, 6)):
        rows = [randn(n, 32) for n in lengths]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, device=device)
        got, want = compiled(x).values(), model(x).values()
        assert_values_match(got, want)
        if trains:
            assert_values_match(
                *(torch.autograd.grad(y[0, 0], model[0].weight)[0] for y in (got, want))
            )
