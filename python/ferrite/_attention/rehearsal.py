"""Times the generated kernels against a library's, forward and backward together."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ferrite import _core, _torch_private
from ferrite._attention import calls, library
from ferrite._attention.problem import Problem
from ferrite._frontend.values import core_device
from ferrite._runtime import framework, targets

LIBRARY, GENERATED = "library", "generated"


def bucket_of(*shapes: Sequence[int] | None) -> str:
    """Sizes between two powers of two share a choice."""
    return ", ".join(str(x and [(size - 1).bit_length() for size in x]) for x in shapes)


def is_faster(
    device: torch.device, key: str, generated: Callable[[], object], usual: Callable[[], object]
) -> bool:
    """The library's stays unless it is clearly slower, and wherever nothing can be timed."""
    candidates = [(LIBRARY, usual), (GENERATED, generated)]
    target = targets.substitute_for(device.type) or targets.cuda_target(device)
    _core.set_cache_folder(targets.cache_folder())
    return (
        _core.choose_fastest(core_device(device), target, framework, key, candidates) == GENERATED
    )


class StandIn(NamedTuple):
    """Attention in a graph that is being compiled, whose operands do not exist yet."""

    device: torch.device
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # of the query, the key and the value
    bias: tuple[int, ...] | None
    is_causal: bool
    trains: bool
    has_bias_gradient: bool


def generated_wins(stand_in: StandIn) -> bool:
    """On a bias that hides nothing, which is the generated kernels' worst case."""
    dtype, shapes, bias, *flags = stand_in[1:]
    widths = [x[3] for x in shapes]
    key = f"rehearsal of attention {dtype} {widths} {flags}: {bucket_of(*shapes, bias)}"
    run = _Rehearsal(stand_in)
    with _torch_private.outside_any_trace(), torch.no_grad():
        return is_faster(stand_in.device, key, run.generated, run.library)


class _Rehearsal:
    """Its operands are made only if the autotuner does not know the answer."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._scale = stand_in.shapes[0][3] ** -0.5
        self._high = 0 if stand_in.is_causal else None

    @cached_property
    def _operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        device, dtype, shapes, bias = self._stand_in[:4]
        own = torch.Generator(device)  # the program's random numbers must not change

        def made_up(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=own)

        query, key, value = map(made_up, shapes)
        return query, key, value, None if bias is None else made_up(bias)

    def library(self) -> None:
        problem = Problem(*self._operands, self._scale, 0, None, self._high)
        has_bias_gradient = self._stand_in.has_bias_gradient
        _torch_private.give_the_host_a_head_start(self._stand_in.device)
        saved = library.forward(problem, has_bias_gradient, may_use_cudnn=True)
        if self._stand_in.trains:
            library.backward(problem, saved, saved.result, has_bias_gradient)

    def generated(self) -> None:
        form, operands = calls.Form(self._scale, after=self._high), calls.Operands(*self._operands)
        _torch_private.give_the_host_a_head_start(self._stand_in.device)
        saved = calls.forward(form, operands, is_rehearsal=True)
        if self._stand_in.trains:
            calls.backward(
                form, operands, saved, saved[0], self._stand_in.has_bias_gradient, is_rehearsal=True
            )
