"""Programs on which a plausible optimisation gives the wrong answer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from against_eager import assert_as_accurate_as_eager, compile_whole, leaf

TARGETS = {"native": {}, "triton": {"target": "triton"}, "ascend": {"chip": "Ascend910B1"}}


@pytest.fixture(params=TARGETS)
def check(check, request):
    """Ascend leaves some operators to its vendor."""
    return partial(check, options=TARGETS[request.param], lowered=request.param != "ascend")


def heads(make=randn):
    return [make(2, 3, 10, 8) for _ in range(3)]


@pytest.mark.parametrize("axis", [0, 2])
def test_softmax_over_another_axis_is_not_attention(check, axis):
    report = check(lambda q, k, v: (q @ k.mT / 4).softmax(axis) @ v, *heads())
    assert "attention" not in report.rewrites


def test_attention_scaled_by_a_tensor(check):
    def program(q, k, v, temperature, mask):
        return (q @ k.mT / temperature + mask).softmax(-1) @ v

    check(program, *heads(), tensor(2.5), torch.full((10, 10), -1e9).triu(1))


def test_added_booleans_are_numbers_and_not_a_mask(check):
    check(lambda q, k, v, p: (q @ k.mT * 0.5 + p).softmax(-1) @ v, *heads(), randn(10, 10) > 0)


def test_attention_bias_gets_its_gradient(check):
    check(lambda q, k, v, b: (b + q @ k.mT / 3).softmax(-1) @ v, *heads(leaf), leaf(3, 10, 10))


def test_attention_gradient_of_a_fully_masked_row(check):
    mask = torch.zeros(2, 1, 10, 10)
    mask[0, :, 7:] = torch.finfo(torch.float32).min
    check(lambda q, k, v, m: (q @ k.mT / 3 + m).softmax(-1) @ v, *heads(leaf), mask)


def test_lazily_negated_input(check):
    negated = randn(11, dtype=torch.complex64).conj().imag
    assert negated.is_neg()
    check(lambda x: x * 2 + 1, negated, lowered=False)


def test_floor_division_just_under_a_whole_quotient(check):
    # 1 / 0.1 rounds up to 10, but 0.1 goes into 1 only 9 times.
    check(lambda x, y: x // y, torch.arange(-6.0, 7.0)[:, None], tensor([0.1, 0.2, -0.1, 0.3]))


def test_a_number_in_a_half_precision_division(check):
    check(lambda x: x.div(0.3, rounding_mode="trunc"), tensor([2.1, -2.1, 5], dtype=torch.float16))
    check(lambda x: (0.1 // x, 0.1 % x), tensor([0.1, 0.05, 3], dtype=torch.bfloat16), tolerance=0)


@pytest.mark.parametrize("window", [2, 5])
def test_max_pooling_points_at_the_last_nan(check, window):
    image = randn(1, 2, 9, 9).masked_fill(randn(9, 9) > 0, torch.nan)
    check(lambda x: F.max_pool2d(x, window, padding=1, return_indices=True), image)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_in_every_quadrant(check, dtype):
    def program(x, y):
        return x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y)

    check(program, torch.arange(-9, 10, dtype=dtype)[:, None], tensor([-4, -1, 1, 3], dtype=dtype))


def test_smallest_integer_over_minus_one_does_not_trap(check):
    x = tensor([-(2**31), 5], dtype=torch.int32)
    check(lambda x, y: (x // y, x % y), x, torch.full_like(x, -1))


def test_integer_division_by_zero_raises_on_the_cpu():
    with pytest.raises((ZeroDivisionError, RuntimeError), match=r"(?i)zero"):
        compile_whole(lambda x, y: x // y)(tensor([4, 5]), tensor([2, 0]))


def test_flip_puts_a_negative_term_under_a_division(check):
    check(lambda x: (x * 2).t().flatten().repeat_interleave(2).flip(0), randn(4, 7), dynamic=True)


def test_index_arithmetic_beyond_32_bits(check):
    check(lambda x: torch.arange(12, device=x.device) * 500_000_000 * 5 - x, torch.arange(12))


def test_reshapes_without_a_common_refinement(check):
    check(lambda x: (x.t().reshape(10, 6) * 2).t().reshape(4, 15).sum(1), randn(10, 6))


def test_flat_argmax_counts_in_logical_order(check):
    check(
        lambda x: ((x.t() + 1).argmax(), x.t().argmin()),
        tensor([[1.0, 9.0, 2.0], [-3.0, 0.0, 4.0]]),
    )


@pytest.mark.parametrize("width", [90, 50_000])
def test_first_tie_and_first_nan_win(check, width):
    x = torch.zeros(3, width)
    x[1, [35, 64, width - 1]] = 1.0
    x[2, [17, width - 2]] = torch.nan
    check(lambda x: (x.argmax(1), x.argmin(1), x.amax(1)), x)


def test_variance_of_values_with_a_large_mean(check):
    check(lambda x: (x.var(1), x.t().contiguous().var(0)), randn(5, 2500) + 200)


def test_long_sum_does_not_drift(device):
    assert_as_accurate_as_eager(lambda x: x.sum(), torch.full((3_000_000,), 0.1), device=device)


def test_reductions_of_nothing_and_of_a_scalar(check):
    def program(empty, scalar):
        return empty.sum(0), empty.argmax(1), (scalar + 1).cumsum(0), scalar.log_softmax(0)

    check(program, randn(0, 3), tensor(-2.0))


def test_input_overwritten_from_its_own_reflection(check):
    def program(x, rows):
        x[rows] = x + 1
        return x.sub_(x.flip(1))

    check(program, randn(5, 40), torch.arange(5).flip(0))


def test_identities_still_make_fresh_tensors(check):
    check(lambda x: (x * 1, x + 0, x / 1, torch.cat([x]), F.pad(x, (0, 0))), randn(4, 6))


def test_identities_that_fail_for_nan(check):
    check(lambda x: (x * 0, x - x, x / x, x == x), tensor([torch.nan, torch.inf, 0.0, 2.0]))


def test_as_strided_reads_the_layout_eager_would_have(check):
    x = randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: (x + 1).as_strided((5, 8), (7, 2), 3) * 2, x)


@pytest.mark.parametrize("function", [torch.floor_divide, torch.copysign, torch.xlogy])
@pytest.mark.parametrize("dynamic", [False, True])
def test_first_operand_sets_the_order_of_the_result(check, function, dynamic):
    def program(x, y):
        return function(x, y), function(y, x), function(x, y[0, 0]), function(x, 3)

    check(program, randn(5, 4).abs().T, randn(4, 5).abs(), dynamic=dynamic)


def test_dropouts_backward_has_the_order_of_each_devices_kernel(check):
    backward = torch.ops.aten.native_dropout_backward
    check(lambda grad, mask: backward(grad, mask, 2.0), randn(5, 4).T, randn(4, 5) > 0)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_transposed_sequence(check, training):
    def program(x, mean, variance):
        return F.batch_norm(x.transpose(1, 2), mean, variance, training=training).relu()

    check(program, leaf(4, 7, 3), randn(3), randn(3).abs())


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_selection_from_an_extreme_of_narrow_integers(check, dtype):
    def program(x, y):
        mixed = y ^ x
        gathered = mixed.gather(1, mixed.long() % mixed.shape[1])
        most = torch.maximum(gathered, gathered.amax(1, keepdim=True))
        most[:-1] = 1
        return most

    x, y = torch.randint(99, (2, 128, 197), dtype=dtype)
    check(program, x.T.contiguous().T, y)


def test_cast_down_and_up_is_not_removed(check):
    check(lambda x: (x.half().float() * 100, x.bfloat16().float(), x.int().float()), randn(40) * 9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_maximum_is_found_among_its_own_row(check, dtype):
    def program(x):
        y = x / 7.3
        return (y == y.amax(1, keepdim=True)).any(1), (y == y.amax(0)).any(0)

    check(program, randn(12, 80).to(dtype))


def test_narrow_integers_wrap_before_a_wide_sum(check):
    check(lambda x: torch.cat((x * 3, -x)).sum(), tensor([90, 200, 255], dtype=torch.uint8))


def test_index_into_an_axis_of_one_is_still_checked():
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        compile_whole(lambda x, i: (x + 1)[i])(randn(1, 50), tensor([1]))


def test_gather_waits_for_every_scattered_update(check):
    def program(x, index):
        return x.new_zeros(3, 5).scatter_add(0, index, x * 2).gather(0, index)

    check(program, randn(21, 5), torch.randint(3, (21, 5)))


def test_beta_of_zero_ignores_a_nan_bias(check):
    bias = torch.full((5,), torch.nan)
    check(lambda b, x, w: torch.addmm(b, x, w, beta=0).tanh(), bias, randn(1, 7), randn(7, 5))


def test_identical_random_operators_are_not_merged(device):
    compiled = compile_whole(lambda x: torch.rand_like(x) - torch.rand_like(x))
    assert compiled(torch.zeros(100, device=device)).count_nonzero() > 90


def test_fresh_batch_norms_do_not_bias_a_residual_stream(device):
    def block(x, branch):
        mean, variance = x.new_zeros(8), x.new_ones(8)
        return x + torch.nn.functional.batch_norm(branch, mean, variance)

    x, branch = ((torch.rand(4096, 8, device=device) + 1).bfloat16() for _ in range(2))
    drift = compile_whole(block)(x, branch).double() - block(x.double(), branch.double())
    assert abs(drift.mean()) < 2e-4


REFUSED = {
    "a class out of range": lambda x: F.one_hot(x.long() + 3, 3),
    "a negative class": lambda x: F.one_hot(x.long() - 1, 3),
    "a failed assertion": lambda x: (torch._assert_async((x > 0).all()), x + 1),
    "a mask value too large for fp16": lambda x: x.half().masked_fill(x == 0, -1e9),
    "a fill too large for int8": lambda x: torch.full_like(x, 300, dtype=torch.int8) + x,
    "padding too large for int8": lambda x: F.pad(x.to(torch.int8), (1, 1), value=300),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_eager_refuses_is_refused(fault):
    for program in (REFUSED[fault], torch.compile(REFUSED[fault], backend="ferrite")):
        with pytest.raises((RuntimeError, IndexError), match=r"range|overflow|nonzero|Class val"):
            program(torch.zeros(4))


def test_uninitialised_memory_is_filled_when_deterministic(device):
    def program(x):
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)

    compiled = torch.compile(program, backend="ferrite", options={"deterministic": True})
    floats, integers = compiled(torch.zeros(3, device=device))
    assert floats.isnan().all()
    assert (integers == torch.iinfo(torch.int64).max).all()
