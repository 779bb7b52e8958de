import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

import ferrite
from against_eager import TOLERANCE, compile_whole, leaf

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
ALL = [torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_cast_to_every_type(check, dtype):
    check(lambda x: [x.to(target) for target in ALL], (torch.arange(67) * 1.75).to(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps(check, dtype):
    def program(x, y):
        return (
            x + y,
            x - y,
            x * y,
            -x,
            x.abs(),
            x // y,
            x % y,
            (x * y).sum(1),
            x.amax(0),
            x.argmin(1),
        )

    limits = torch.iinfo(dtype)
    x = randint(limits.min, limits.max, (5, 37), dtype=dtype)
    check(program, x, randint(1, 100, (37,), dtype=dtype))


def test_promotion(check):
    def program(flag, byte, small, long, half, brain, scalar):
        integral = (
            flag + flag,
            flag * 3,
            byte + small,
            small + long,
            long / 3,
            long * 0.5,
            small.exp(),
        )
        return integral, half + long, half + brain, half * scalar, long + scalar, byte > small

    integers = [
        randint(-5, 5, (33,)).to(t) for t in (torch.bool, torch.uint8, torch.int8, torch.int64)
    ]
    check(
        program, *integers, randn(33).half(), randn(33).bfloat16(), tensor(1.5, dtype=torch.float64)
    )


def test_float_to_integer_truncates(check):
    check(lambda x: (x.int(), x.long(), x.to(torch.int8), x.bool()), torch.arange(-20, 21) / 4)


def test_int64_keeps_bits_that_a_double_would_lose(check):
    check(
        lambda x: (x + (2**60 + 1), x // 3, x.sum(), x.max(), x == 2**60), 2**60 + torch.arange(5)
    )


def test_float64_keeps_its_precision(check):
    def program(x):
        return x * 0.1 + 1e-9, x.exp(), x.softmax(1), x.var(0), F.layer_norm(x, (33,))

    check(program, leaf(5, 33, dtype=torch.float64))


def test_reduction_into_another_type(check):
    def program(x, i):
        return (
            x.sum(1, dtype=torch.float64),
            x.half().softmax(1, dtype=torch.float32),
            i.sum(0, dtype=torch.int8),
        )

    check(program, randn(5, 33), randint(100, (9, 4)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(device, check, dtype):
    def program(x, w, b, labels):
        with torch.autocast(device, dtype):
            logits = F.linear(F.layer_norm(x, (32,)), w, b)
            return logits, logits.softmax(-1), F.cross_entropy(logits, labels)

    weight = (randn(10, 32) / 6).requires_grad_()
    # The gradients are fp32, but have been through the half type.
    check(program, leaf(8, 32), weight, leaf(10), randint(10, (8,)), tolerance=TOLERANCE[dtype])


def test_autocast_around_the_compiled_call(device, check):
    with torch.autocast(device, torch.bfloat16):
        check(lambda x, w: (x @ w).relu() * 2, randn(8, 16), randn(16, 8))


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_is_widened_exactly(device, kind):
    def widened(x):
        return x.float(), x[1::3].to(torch.bfloat16), x[5].double()

    x = torch.arange(256 + 3).to(device, torch.uint8).view(kind)
    with ferrite.explain() as report:
        results = compile_whole(widened)(x)
    assert report.fallbacks == []
    for got, want in zip(results, widened(x), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit() & ~want.isnan(), want.signbit() & ~want.isnan())


def test_a_cast_between_fp8_types_still_rounds(check):
    def program(x):
        return x.to(torch.float8_e4m3fn).to(torch.float8_e5m2).to(torch.float8_e4m3fn).float()

    check(program, torch.randn(99))


def assert_same_fp8(got, want):
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    is_number = ~want.float().isnan()
    assert torch.equal(~got.float().isnan(), is_number)
    assert torch.equal(got.view(torch.uint8)[is_number], want.view(torch.uint8)[is_number])


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_fp8_rounds_and_overflows_as_in_eager(device, kind):
    def narrowed(x):
        return x.to(kind), x[1::3].double().to(kind)

    every_bf16 = torch.arange(1 << 16, dtype=torch.int32) << 16  # so each tie, and its neighbours
    x = torch.cat([every_bf16 + step for step in (-1, 0, 1)]).view(torch.float32).to(device)
    with ferrite.explain() as report:
        results = compile_whole(narrowed)(x)
    assert report.fallbacks == []
    for got, want in zip(results, narrowed(x), strict=True):
        assert_same_fp8(got, want)


@pytest.mark.parametrize("shape", [(128, 192), (100, 72)])
def test_one_kernel_quantises_to_fp8_both_ways_round(device, shape):
    def quantised(x, scale):
        codes = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, codes.t().contiguous()

    arguments = randn(shape, device=device).bfloat16(), torch.tensor(0.005, device=device)
    with ferrite.explain() as report:
        results = compile_whole(quantised)(*arguments)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    for got, want in zip(results, quantised(*arguments), strict=True):
        assert_same_fp8(got, want)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64])
def test_integer_arithmetic_wraps_before_it_is_widened(check, dtype):
    def program(a, b):
        parts = a + b, a * b - 3, (a << 3) >> 2, (a ^ b) >> 5, (a >> 33) & 7, (a & 63) * 5
        narrowed = (a * 3).to(torch.int8), torch.where(a > b, a - b, b).to(torch.uint8)
        return [x.to(kind) for x in parts + narrowed for kind in (torch.float32, torch.bfloat16)]

    limits = torch.iinfo(dtype)
    check(program, *torch.randint(limits.min, limits.max, (2, 301), dtype=dtype))


@pytest.mark.parametrize("entries", [4, 13, 16, 32, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_codes_pick_from_a_table(check, entries, dtype):
    mask = min(1 << entries.bit_length() - 1, 256) - 1
    table = (torch.randn(entries + 1) * 99).to(dtype)
    codes = torch.randint(256, (203,), dtype=torch.uint8)
    check(lambda table, codes: table[1:][(codes & mask).long()], table, codes)
