"""Tells a wrong result from one that only rounds differently."""

from collections.abc import Callable

import torch
from torch import Tensor

_TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2 * torch.finfo(torch.float16).eps,
    torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps,
    torch.float8_e4m3fn: torch.finfo(torch.float8_e4m3fn).eps,
    torch.float8_e5m2: torch.finfo(torch.float8_e5m2).eps,
}
# Larger numbers are masks, such as -1e9, which must not set the scale for their neighbours.
_LARGEST_TYPICAL = 1e6
_SEEDS = [sign * seed for seed in range(1, 7) for sign in (1, -1)]


def _differs(got: Tensor, want: Tensor, slack: Tensor | int = 0) -> Tensor:
    dtype = got.dtype
    if got.is_floating_point():
        got, want = got.double(), want.double()  # fp8 has next to no operators
    unequal = (got != want) & ~(got.isnan() & want.isnan())
    allowed = slack
    if got.is_floating_point():
        sizes = want.abs().nan_to_num(0, posinf=0)
        typical = sizes[sizes < _LARGEST_TYPICAL].square().mean().sqrt().nan_to_num(0)
        allowed = slack + _TOLERANCES[dtype] * (sizes + typical)
    # Large integers may differ although their doubles do not.
    return unequal & ~((got.double() - want.double()).abs() < allowed)


def wrong_elements(got: Tensor, eager: Tensor, exact: Callable[[int], Tensor]) -> Tensor:
    """Those far from eager's, and further from float64's than rounding errors can carry them.

    `exact(seed)` computes in float64, with made-up rounding errors unless the seed is 0.
    """
    wrong = _differs(got, eager)
    if not wrong.any():
        return wrong
    centre = exact(0)
    for seed in (0, *_SEEDS):
        peer = exact(seed) if seed else eager
        spread = (peer.double() - centre.double()).abs().nan_to_num(0)
        wrong &= _differs(got, peer) & _differs(got, centre, 2 * spread)
        if not wrong.any():
            break
    return wrong


def describe(got: Tensor, eager: Tensor, wrong: Tensor) -> str:
    errors = (got.double() - eager.double()).abs().nan_to_num(torch.inf).masked_fill(~wrong, -1)
    worst = [int(i) for i in torch.unravel_index(errors.argmax(), errors.shape)]
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The worst, at {worst}, is "
        f"{got[tuple(worst)].item()!r} where PyTorch gives {eager[tuple(worst)].item()!r}."
    )
