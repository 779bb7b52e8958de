"""Complex tensors, as pairs of reals."""

import itertools
import math

import pytest
import torch
from torch import randn

import ferrite
from against_eager import assert_values_match, check_calls, compile_whole, leaf

C64, C128 = torch.complex64, torch.complex128
VIEWS = {
    f"aten.{x}.default"
    for x in ("view_as_real", "view_as_complex", "detach", "_conj", "resolve_conj")
}


def assert_only_views_fall_back(report):
    assert set(report.fallbacks) <= VIEWS


def rotary(x, angle):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turns = torch.polar(torch.ones_like(angle), angle)[1:, None]
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def test_a_rotation_between_real_tensors_calls_nothing(check):
    report = check(rotary, randn(2, 5, 3, 8).bfloat16(), randn(6, 4))
    assert len(report.kernels) <= 2  # the turns may be stored


def test_symbolic_sizes(device):
    calls = [(randn(2, n, 3, 8), randn(n + 1, 4)) for n in (5, 9)]
    check_calls(rotary, calls, device=device, dynamic=True)


PROGRAMS = {
    "arithmetic": lambda z, w, x: (z * w.conj() - 2j) / (x + w) + torch.sub(1, z, alpha=0.5j) ** 2,
    "polar": lambda z, w, x: torch.polar(z.abs(), (w * x).angle()) * torch.exp(1j * x),
    "moves": lambda z, w, x: torch.cat([z.t().flip(0), -w[:, None]], 1)[[2, 0, 2]].cumsum(1),
    "reductions": lambda z, w, x: ((z / w).sum(0), torch.where(x > 0, z, w).mean().real),
    "types": lambda z, w, x: z.to(C128) * (x > 0) + torch.complex(x, x * 2) + z.new_full((), 1j),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_and_their_gradients(name, check):
    arguments = leaf(4, 5, dtype=C64), leaf(5, dtype=C64), leaf(5)
    tolerance = 2e-5  # of complex64, which a result in complex128 has come from
    check(PROGRAMS[name], *arguments, lowered=False, tolerance=tolerance)
    report = check(
        PROGRAMS[name], *(x.detach() for x in arguments), lowered=False, tolerance=tolerance
    )
    assert_only_views_fall_back(report)


def test_infinities_and_nans_are_as_in_eager(device):
    def program(z, w):
        return z * w, z / w, z + w, z - w, z.exp(), z.abs(), z.angle(), z.reciprocal(), z * 1e300

    parts = [0.0, 1.5, -2.0, 89.0, math.inf, -math.inf, math.nan]
    numbers = torch.tensor([complex(*x) for x in itertools.product(parts, parts)], device=device)
    z, w = torch.meshgrid(numbers, numbers, indexing="ij")
    wanted = list(program(z, w))
    wanted[4] = z.cpu().exp().to(device)  # CUDA's overflows where a part is finite
    for both in zip(compile_whole(program)(z, w), wanted, strict=True):
        got, want = (torch.view_as_real(x) if x.is_complex() else x for x in both)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_other_operators_get_whole_tensors(check):
    def program(x, filter_):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * filter_.conj() + spectrum.roll(1, 0))

    report = check(program, randn(3, 16), randn(9, dtype=C64), lowered=False)
    assert not any("mul" in x or "add" in x for x in report.fallbacks)


def test_an_angle_has_eagers_strides(check):
    check(lambda z: z.angle(), randn(3, 4, dtype=C64).t(), lowered=False)


def test_an_input_may_be_conjugate_or_strided(device):
    compiled = compile_whole(lambda z: z[1:, ::2] * 1j)
    z = randn(5, 6, dtype=C128, device=device)
    for given in (z, z.conj(), z.t().conj()[1:]):
        assert_values_match(compiled(given), given[1:, ::2] * 1j)


def test_a_view_of_a_tensor_with_too_many_dimensions(check):
    check(lambda z: z.view(256, -1) * 1j, randn([2] * 16, dtype=C64), lowered=False)


def test_an_input_is_read_before_it_is_written(check):
    def program(z, x):
        before, joined = z.clone(), torch.complex(x, x)
        z.mul_(1j)
        x[0].zero_()
        return before + z, joined * 2

    check(program, randn(4, 3, dtype=C64), randn(4000, 3), lowered=False)


def test_a_result_can_be_written_to(device):
    z = leaf(3, dtype=C64).to(device)
    result = compile_whole(lambda z: z * z)(z)
    assert result._base is None
    (gradient,) = torch.autograd.grad(result.add_(1).abs().sum(), z)
    assert_values_match(gradient, torch.autograd.grad((z * z + 1).abs().sum(), z)[0])


def test_a_gradient_may_arrive_as_a_conjugate(device):
    z, incoming = leaf(3, dtype=C64).to(device), randn(3, dtype=C64, device=device).conj()
    got, want = (f(z) for f in (compile_whole(lambda z: z * z), torch.square))
    assert_values_match(*(torch.autograd.grad(x, z, incoming)[0] for x in (got, want)))


def test_it_can_be_disabled():
    with ferrite.explain() as report:
        compile_whole(rotary, options={"disable": ["complex_pairs"]})(
            randn(1, 2, 1, 4), randn(3, 2)
        )
    assert "aten.mul.Tensor" in report.fallbacks
