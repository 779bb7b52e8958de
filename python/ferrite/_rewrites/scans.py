"""Restates `associative_scan`, and the gradient of `cumprod`, as scans that the core generates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ferrite import _torch_private
from ferrite._frontend.dynamo_graph import (
    argument_of,
    example_of,
    modules_of,
    spelling_of,
    storage_of,
)
from ferrite._options import Options

_Scan = Callable[[Sequence[Tensor]], Tensor]

_PLAIN_SCANS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x.cumsum(0, dtype=x.dtype),
    "mul": lambda x: _running_product(x, 0) if x.requires_grad else x.cumprod(0, dtype=x.dtype),
    "maximum": lambda x: x.cummax(0).values,
    "minimum": lambda x: x.cummin(0).values,
    "logaddexp": lambda x: x.logcumsumexp(0),
}


def _shifted(x: Tensor, dim: int, by: int, fill: float = 0) -> Tensor:
    """Each element moves `by` places on, and `fill` takes the places that are left."""
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [by, -by], fill)


def _recur_by_doubling(terms: Tensor, factors: Tensor, dim: int, transposed: bool) -> Tensor:
    wide = torch.promote_types(terms.dtype, torch.float32)
    sums, factors = terms.to(wide), _shifted(factors.to(wide), dim, -1)
    factors = factors if transposed else _shifted(factors, dim, 1)
    for step in range((terms.size(dim) - 1).bit_length()):
        by = -(2**step) if transposed else 2**step
        sums = sums + factors * _shifted(sums, dim, by)
        factors = factors * _shifted(factors, dim, by)
    return torch.empty_like(terms).copy_(sums)


# h[n] = factors[n] * h[n - 1] + self[n]. Transposed, h[n] = factors[n + 1] * h[n + 1] + self[n].
linear_recurrence = _torch_private.define_operator(
    "linear_recurrence(Tensor self, Tensor factors, int dim, bool transposed) -> Tensor",
    _recur_by_doubling,
    lambda terms, *_: torch.empty_like(terms),
)


def _save_recurrence(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim, ctx.transposed = inputs[2:]
    ctx.save_for_backward(inputs[1], output)


def _differentiate_recurrence(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    factors, states = ctx.saved_tensors
    of_terms = linear_recurrence(gradient, factors, ctx.dim, not ctx.transposed)
    earlier, later = (of_terms, states) if ctx.transposed else (states, of_terms)
    return of_terms, _shifted(earlier, ctx.dim, 1) * later, None, None


torch.library.register_autograd(
    linear_recurrence, _differentiate_recurrence, setup_context=_save_recurrence
)


class _RunningProduct(torch.autograd.Function):
    """PyTorch cannot look for zeros while it traces, and so takes a step for each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        products = x.cumprod(dim)
        ctx.dim = dim
        ctx.save_for_backward(x, products)
        return products

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, products = ctx.saved_tensors
        later = linear_recurrence(gradients[0], x, ctx.dim, True)
        return _shifted(products, ctx.dim, 1, fill=1) * later, None


def _has_real_rows(x: Tensor) -> bool:
    return x.is_floating_point() and x.dim() > 0 and _torch_private.hint_of(x.numel()) > 0


def differentiate_products(root: fx.GraphModule, _: Options) -> int:
    count = 0
    for module in modules_of(root):
        for call in module.graph.nodes:
            if spelling_of(call) != "cumprod" or storage_of(call) is None:
                continue
            x, dim = argument_of(call, 0, "input"), argument_of(call, 1, "dim")
            result = example_of(call)
            is_plain = isinstance(dim, int) and example_of(x).dtype == result.dtype
            if is_plain and result.requires_grad and _has_real_rows(result):
                call.op, call.target = "call_function", _running_product
                call.args, call.kwargs = (x, dim), {}
                module.recompile()
                count += 1
    return count


def _running_product(x: Tensor, dim: int) -> Tensor:
    apply: Callable[..., Tensor] = _RunningProduct.apply
    return apply(x, dim)


def spell_out(root: fx.GraphModule, _: Options) -> int:
    count = 0
    for module in modules_of(root):
        target = _torch_private.ASSOCIATIVE_SCAN
        for call in module.graph.find_nodes(op="call_function", target=target):
            combine, operands, captured = call.args
            if captured or any(storage_of(x) is None for x in operands):
                continue
            examples = [example_of(x) for x in operands]
            scans = _scans_for(getattr(module, combine.target).graph, examples)
            if scans is None and not isinstance(examples[0].size(0), int):
                continue
            call.target = _scanner(scans)
            module.recompile()
            count += 1
    return count


def _scanner(scans: list[_Scan] | None) -> Callable[..., list[Tensor]]:
    """Any other function is applied to pairs, then to pairs of those, and so on."""

    def scan(combine: Callable[..., Any], operands: Sequence[Tensor], _: object) -> list[Tensor]:
        if scans is None:
            results = _torch_private.scan_by_halving(combine, list(operands))
        else:
            results = [each(operands) for each in scans]
        return [torch.empty_like(x).copy_(y) for x, y in zip(operands, results, strict=True)]

    return scan


def _formula(node: Any) -> Any:
    """Equal for expressions that differ only in their spelling and in the order of operands."""
    if not isinstance(node, fx.Node) or node.op == "placeholder" or node.kwargs:
        return node
    name, operands = spelling_of(node), [_formula(x) for x in node.args]
    if name == "addcmul" and len(operands) == 3:
        return _call("add", operands[0], _call("mul", *operands[1:]))
    name = {"max": "maximum", "min": "minimum"}.get(name, name)
    is_binary = name in _PLAIN_SCANS and len(operands) == 2
    return _call(name, *operands) if is_binary and len(node.all_input_nodes) == 2 else node


def _call(name: str, a: Any, b: Any) -> Any:
    return name, frozenset((a, b))


def _scans_for(combine: fx.Graph, examples: list[Tensor]) -> list[_Scan] | None:
    """For each result, unless one is neither a plain scan nor a linear recurrence."""
    inputs = combine.find_nodes(op="placeholder")
    earlier, later = inputs[: len(examples)], inputs[len(examples) :]
    results = [_formula(x) for x in _torch_private.leaves(combine.output_node().args)]
    if len(later) != len(earlier) or len(results) != len(earlier):
        return None

    def scan_for(own: int) -> _Scan | None:
        x = examples[own]
        for name, scan in _PLAIN_SCANS.items():
            if results[own] == _call(name, earlier[own], later[own]) and x.dtype != torch.bool:
                return partial(_scan_one, scan, own)
        for other, factors in enumerate(examples):
            carried = _call("mul", later[other], earlier[own])
            if (
                results[own] == _call("add", carried, later[own])
                and results[other] == _call("mul", earlier[other], later[other])
                and x.is_floating_point()
                and factors.dtype == x.dtype
            ):
                return partial(_recur, own, other)
        return None

    scans = [scan for own in range(len(examples)) if (scan := scan_for(own))]
    return scans if len(scans) == len(examples) else None


def _scan_one(scan: Callable[[Tensor], Tensor], position: int, xs: Sequence[Tensor]) -> Tensor:
    return scan(xs[position])


def _recur(of_terms: int, of_factors: int, xs: Sequence[Tensor]) -> Tensor:
    terms, factors = xs[of_terms], xs[of_factors]
    spread = factors[(slice(None), *[None] * (terms.dim() - factors.dim()))].expand_as(terms)
    states: Tensor = linear_recurrence(terms, spread, 0, False)
    return states
