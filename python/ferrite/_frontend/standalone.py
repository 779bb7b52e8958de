"""Compiles a function of Ferrite's own without Dynamo, which may be running the caller."""

import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ferrite import _report, _torch_private

Function = Callable[..., Sequence[Tensor]]
_FIXED = "."
_MOST_REMEMBERED = 4096


class _Example(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class _Layout(NamedTuple):
    """All of a tensor that a trace depends on."""

    dtype: torch.dtype
    sizes: tuple[int | str, ...]  # a letter stands for a size that varies
    # From the innermost, each dimension with its stride, or with None if it leaves no gap.
    strides: tuple[tuple[int, int | None], ...]


def run(
    function: Function,
    settings: Hashable,
    tensors: Sequence[Tensor | None],
    letters: Sequence[str],
    is_for_once: bool,
) -> Sequence[Tensor]:
    """Gives `function(settings, *tensors)`, with no gradients.

    `letters` has one for each dimension of each tensor. Those with the same letter have one size,
    or 1, and one compilation serves all such sizes. A dot fixes the size. `is_for_once` fixes
    them all, which is quicker to compile.
    """
    given = [x.detach() for x in tensors if x is not None]
    examples = tuple(None if x is None else _Example(x.dtype, x.shape, x.stride()) for x in tensors)
    if is_for_once:
        letters = [_FIXED * len(x) for x in letters]
    return _compiled(function, settings, given[0].device, examples, tuple(letters))(*given)


@functools.lru_cache(_MOST_REMEMBERED)
def _compiled(
    function: Function,
    settings: Hashable,
    device: torch.device,
    examples: tuple[_Example | None, ...],
    letters: tuple[str, ...],
) -> Function:
    sizes: dict[str, int] = {}
    layouts = tuple(x and _layout(x, own, sizes) for x, own in zip(examples, letters, strict=True))
    traces = _traces(function, settings, device, layouts)
    trace = next((x for x in traces if x.holds_at(sizes)), None)
    if trace is None:
        # A new thread has none of the caller's modes, dispatch keys or tracing context.
        with ThreadPoolExecutor(1) as pool:
            trace = pool.submit(_Trace, function, settings, device, layouts, sizes).result()
        traces.append(trace)
    return trace.compiled


@functools.lru_cache(_MOST_REMEMBERED)
def _traces(*_key: Hashable) -> list["_Trace"]:
    return []


def forget() -> None:
    _compiled.cache_clear()
    _traces.cache_clear()


def _layout(example: _Example, letters: str, known: dict[str, int]) -> _Layout:
    sizes = tuple(
        letter if letter != _FIXED and size > 1 and known.setdefault(letter, size) == size else size
        for letter, size in zip(letters, example.sizes, strict=True)
    )
    strides, dense = [], 1
    for dim in sorted(range(len(sizes)), key=lambda d: (example.strides[d], -d)):
        size, stride = example.sizes[dim], example.strides[dim]
        if size != 1:
            strides.append((dim, None if stride == dense else stride))
            dense = stride * size or dense
    return _Layout(example.dtype, sizes, tuple(strides))


class _Trace:
    def __init__(
        self,
        function: Function,
        settings: Hashable,
        device: torch.device,
        layouts: Sequence[_Layout | None],
        sizes: dict[str, int],
    ) -> None:
        from ferrite import _backend  # which imports this, through the rewrites

        def call(*given: Tensor) -> tuple[Tensor, ...]:
            each = iter(given)
            return tuple(function(settings, *(x and next(each) for x in layouts)))

        trace = _torch_private.SymbolicTrace()
        symbols = {letter: trace.new_size(size, 2, None) for letter, size in sizes.items()}
        with trace.faking():
            tensors = [_fake(x, symbols, device) for x in layouts if x is not None]
        graph = fx.Graph()
        inputs = tuple(graph.placeholder(f"tensor{n}") for n in range(len(tensors)))
        for node, tensor in zip(inputs, tensors, strict=True):
            node.meta["example_value"] = tensor
        graph.output(graph.call_function(call, inputs))
        with trace.compiling(), _report.muted():
            self.compiled: Function = _backend.compile_own(
                fx.GraphModule(torch.nn.Module(), graph), tensors
            )
        self._symbols = {letter: _torch_private.expression_of(x) for letter, x in symbols.items()}
        self._guards = trace.guards()

    def holds_at(self, sizes: dict[str, int]) -> bool:
        """A size that tracing has fixed is no longer a symbol."""
        values = {self._symbols[letter]: size for letter, size in sizes.items()}
        return all(x.is_Symbol or x == size for x, size in values.items()) and all(
            guard.subs(values) for guard in self._guards
        )


def _fake(layout: _Layout, symbols: dict[str, Any], device: torch.device) -> Tensor:
    sizes = [symbols[x] if isinstance(x, str) else x for x in layout.sizes]
    strides: list[Any] = [1] * len(sizes)
    dense = 1
    for dim, stride in layout.strides:
        strides[dim] = dense if stride is None else stride
        dense = dense if stride == 0 else strides[dim] * sizes[dim]
    return torch.empty_strided(sizes, strides, dtype=layout.dtype, device=device)
