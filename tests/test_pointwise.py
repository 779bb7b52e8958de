import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, randn, tensor

from against_eager import compile_whole, leaf

SPECIAL = tensor([nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 30.0, -30.0, 200.0, -200.0])


def positive(*shape):
    return (torch.rand(shape) + 0.5).requires_grad_()


def test_arithmetic(check):
    def program(x, y):
        return x + y, torch.sub(x, y, alpha=3), 2 - x, x * y, x / y, 3 / y, -x, x.abs()

    check(program, leaf(5, 37), positive(37))


def test_powers_and_logarithms(check):
    def program(x, y):
        roots = x.sqrt(), x.rsqrt(), x.reciprocal(), x**2, x**3, x**-0.5, x**1.7, 2**y, x**y
        return roots, y.exp(), y.exp2(), y.expm1(), x.log(), x.log2(), x.log10(), x.log1p()

    check(program, positive(131), leaf(131))


def test_trigonometry_and_error_function(check):
    def program(x, y):
        return x.sin(), x.cos(), (y / 2).tan(), x.tanh(), x.atan(), x.atan2(y), x.erf(), x.erfc()

    check(program, leaf(131), positive(131))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activations(check, dtype):
    def program(x):
        smooth = x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x)
        kinked = x.relu(), F.leaky_relu(x, 0.2), F.elu(x), F.hardtanh(x), F.hardswish(x)
        return smooth, kinked, F.mish(x), F.logsigmoid(x)

    # On CUDA, eager's hardswish multiplies by 1/6 rounded to fp32.
    x = (3 * randn(4, 67, dtype=dtype)).requires_grad_()
    check(program, x, eager_on_cpu=dtype == torch.float64)


def test_hard_sigmoid(check):
    # Not in float64, where eager's gradient is 1/6 rounded to fp32.
    check(lambda x: F.hardsigmoid(x * 3), leaf(67))


def test_selection(check):
    def program(x, y):
        bounds = x.maximum(y), x.minimum(y), x.clamp(-0.5, 0.5), x.clamp(min=y)
        return bounds, torch.where(x > y, x, 2 * y), x.masked_fill(y < 0, 7.0), x.tril(), x.triu(2)

    check(program, leaf(9, 21), leaf(21))


def test_three_operand_operators(check):
    def program(x, y, z):
        return x.addcmul(y, z, value=0.5), x.addcdiv(y, z, value=2), x.lerp(y, 0.3), x.lerp(y, z)

    check(program, leaf(3, 1, 19), leaf(4, 1), positive(19))


def test_comparisons_with_nan_and_infinity(check):
    def program(x, y):
        order = x == y, x != y, x < y, x <= y, x > y, x >= y
        return order, x.isnan(), x.isinf(), x.isfinite(), x.maximum(y), x.minimum(y)

    check(program, SPECIAL[:, None].clone(), SPECIAL)


def test_functions_of_special_values(check):
    def program(x):
        saturating = (
            x.tanh(),
            x.sigmoid(),
            x.erf(),
            x.relu(),
            x.clamp(-1, 1),
            x.nan_to_num(0, 9, -9),
        )
        return saturating, (-x.abs()).exp(), x.exp().isinf(), x.log(), x.sqrt(), x.rsqrt(), 1 / x

    check(program, SPECIAL)


def test_rounding_takes_halves_to_even(check):
    check(
        lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x.sign()),
        torch.arange(-20, 21) / 4,
    )


def test_float_remainders_keep_their_signs(check):
    check(
        lambda x, y: (x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc")),
        torch.arange(-12, 13)[:, None] / 2,
        tensor([-3.0, -0.5, 1.5, 2.0]),
    )


def test_logical_and_bitwise_operators(check):
    def program(i, j, p, q):
        bits = i & j, i | j, i ^ j, ~i, i << j, i >> j
        return bits, p & q, p | q, p ^ q, ~p, i.logical_and(j), i.logical_or(q), j.logical_not()

    integers = torch.randint(-99, 99, (45,)), torch.randint(8, (45,))
    check(program, *integers, randn(45) > 0, randn(45) > 0)


def test_vectorised_functions_keep_special_and_exact_values(device):
    special = [0.0, -0.0, 1, -1, 2, -2, 0.5, 3, 10, 1e-30, 1e-42, 3e38, inf, -inf, nan]
    values = torch.cat((torch.tensor(special), torch.randn(49).mul(4).exp())).to(device)
    x, y = values.repeat(64), values.repeat_interleave(64)
    whole = torch.arange(16.0, device=device) % 11

    def program(x, y, whole):
        near = x.hypot(y), x.atan2(y), x**y, x.log2(), x.log10(), x**1.5, x**-1.5, x**4, x**-7
        return near, ((2**whole).log2(), (10**whole).log10(), whole ** (whole * 0 + 2))

    near, exact = compile_whole(program)(x, y, whole)
    for got, want in zip(near, program(x.double(), y.double(), whole)[0], strict=True):
        torch.testing.assert_close(got, want.float(), rtol=5e-7, atol=1e-38, equal_nan=True)
        assert torch.equal(got.signbit()[got == 0], want.signbit()[got == 0])
    if device == "cpu":
        assert [x.tolist() for x in exact] == [x.tolist() for x in (whole, whole, whole * whole)]
