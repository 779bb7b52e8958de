"""Writes the fused call, or what the core makes kernels of, into Dynamo's graph."""

from typing import Any

import torch
from torch import fx

from ferrite import _core, _torch_private
from ferrite._attention import ascend, fused_operator, library, regions, spelling
from ferrite._attention.scores import Scores, Step
from ferrite._attention.site import SCALES, Site, evaluated
from ferrite._core import Adjust, StepSource, View
from ferrite._frontend.dynamo_graph import example_of, name_of
from ferrite._options import Options
from ferrite._runtime import framework

_METHODS = {View.RESHAPE: "reshape", View.PERMUTE: "permute", View.EXPAND: "expand"}


def _product_of_scales(steps: list[Step]) -> Any:
    product = 1.0
    for step in steps:
        if step.source == StepSource.NUMBER:
            product = product / step.number if step.kind == Adjust.DIVIDE else product * step.number
    return product


def _scores_after(steps: list[Step], scores: Scores) -> Scores:
    for kind, source, dtype, number, tensor, is_exact in steps:
        if kind in SCALES:
            factor = number if tensor is None else tensor
            scores.scale(factor, kind == Adjust.DIVIDE, dtype, is_tensor=tensor is not None)
        elif source == StepSource.FUTURE:
            continue  # the kernel has a flag for it
        elif kind == Adjust.ADD:
            scores.add(tensor, number, dtype, is_exact=is_exact)
        else:
            scores.fill(tensor if kind == Adjust.FILL_WHERE else ~tensor, number, dtype)
    return scores


class Replacement:
    def __init__(self, graph: fx.Graph, numbers: dict[int, Any], options: Options) -> None:
        self._graph = graph
        self._tracer = fx.proxy.GraphAppendingTracer(graph)
        self._numbers = numbers
        self._options = options
        self._replaced: dict[fx.Node, fx.Node] = {}
        # The first place where each symbolic number appears: a node, and a dimension of it.
        self._places: dict[Any, tuple[fx.Node, int | None]] = {}
        for node in graph.nodes:
            example = example_of(node)
            if isinstance(example, torch.SymInt | torch.SymFloat):
                self._places.setdefault(_torch_private.expression_of(example), (node, None))
            elif isinstance(example, torch.Tensor):
                for dim, size in enumerate(example.shape):
                    self._places.setdefault(_torch_private.expression_of(size), (node, dim))

    def apply(self, site: Site, is_generated: bool) -> None:
        old = site.names[site.found.result.value].node
        last = old.prev
        with self._graph.inserting_before(old):
            new = self._result(site, self._fused_call(site, is_generated)).node
        regions.give_meta(old, after=last)
        self._replace(old, new)
        # Unused random numbers would still be drawn.
        if dropout := site.names.get(site.found.after_dropout):
            source: Any = dropout.node.all_input_nodes[0]
            self._replace(dropout.node, source)

    def remove_unused(self, candidates: set[fx.Node]) -> None:
        """Only saves tracing them: AOTAutograd drops dead operators too."""
        for node in reversed(self._graph.nodes if self._replaced else []):
            if node in self._replaced or node in candidates:
                tensors = [x for y in node.all_input_nodes for x in regions.tensors_of(y)]
                has_effects = any(regions.may_write(node, x) for x in tensors)
                is_random = name_of(node) in ("dropout", regions.DIRECT_CALL)
                if not node.users and (node in self._replaced or not (has_effects or is_random)):
                    self._graph.erase_node(node)

    def _replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self._replaced[old] = new

    def _proxy(self, node: fx.Node) -> Any:
        return fx.Proxy(self._replaced.get(node, node), self._tracer)

    def _symbol(self, symbol: int) -> Any:
        node, dim = self._places[_torch_private.expression_of(self._numbers[symbol])]
        return self._proxy(node) if dim is None else self._proxy(node).size(dim)

    def _rearranged(self, tensor: Any, operand: _core.Operand) -> Any:
        for step in operand.steps:
            arguments = [evaluated(size, self._symbol) for size in step.arguments]
            tensor = getattr(tensor, _METHODS[step.kind])(arguments)
        return tensor

    def _operand(self, site: Site, operand: _core.Operand) -> Any:
        tensor, example = self._proxy(site.names[operand.value].node), site.example(operand)
        if example.device != site.device:
            tensor = tensor.to(site.device)
        if example.dtype != framework.DTYPES[operand.dtype]:
            tensor = tensor.to(framework.DTYPES[operand.dtype])
        return self._rearranged(self._safe_to_save(site, tensor, example), operand)

    def _safe_to_save(self, site: Site, tensor: Any, example: torch.Tensor) -> Any:
        """The fused backward keeps tensors that the user's operators did not."""
        changes = site.needs_gradient and _torch_private.was_mutated(example)
        return tensor.clone() if changes else tensor

    def _steps(self, site: Site) -> list[Step]:
        found, steps = site.found, []
        if found.has_default_scale:
            scale = evaluated(found.sizes[4], self._symbol) ** -0.5
            wide = torch.promote_types(site.dtype, torch.float32)
            steps.append(Step(Adjust.MULTIPLY, StepSource.NUMBER, wide, scale))
        for adjustment in found.adjustments:
            kind, operand = adjustment.kind, adjustment.operand
            dtype = framework.DTYPES[adjustment.dtype]
            if isinstance(operand, _core.Operand):
                tensor, own = self._operand(site, operand), framework.DTYPES[operand.dtype]
                if kind not in (*SCALES, Adjust.ADD):
                    tensor = tensor.bool()
                    if kind == Adjust.ADD_UNLESS and site.empty_rows_see_every_key:
                        tensor = tensor | ~tensor.any(-1, keepdim=True)
                elif not own.is_floating_point:
                    tensor = tensor.to(dtype)
                is_exact = torch.promote_types(own, dtype) == dtype
                step = Step(kind, StepSource.TENSOR, dtype, adjustment.number, tensor, is_exact)
            elif isinstance(operand, _core.Future):
                step = Step(kind, StepSource.FUTURE, dtype, adjustment.number)
            else:
                number = operand if isinstance(operand, float) else evaluated(operand, self._symbol)
                step = Step(kind, StepSource.NUMBER, dtype, number)
            steps.append(step)
        return steps

    def _fused_call(self, site: Site, is_generated: bool) -> Any:
        found, options = site.found, self._options
        query, key, value = (self._operand(site, x) for x in (found.query, found.key, found.value))
        steps = self._steps(site)
        if is_generated:
            sink = None if found.sink is None else self._operand(site, found.sink)
            return spelling.spelled_out(site, (query, key, value), steps, sink)
        if ascend.serves(site.device):
            scale = _product_of_scales(steps) * found.query_scale * found.key_scale
            return ascend.attention(query, key, value, scale, found, site.causal_mask is not None)
        scores = _scores_after(steps, Scores(query, site.dtype))
        bias = scores.bias(found.zeroes_empty_rows, found.has_wide_scores)
        fused_query, filled, any_saturated = scores.query, None, None
        if bias.saturated is not None and scores.has_addend and site.needs_gradient:
            filled, any_saturated = scores.filled, fused_operator.any_on_host(bias.saturated)
        elif bias.saturated is not None:
            fused_query = torch.where(bias.saturated, 0, fused_query)
        call = fused_operator.Call(
            *(fused_query, key, value, bias.values),
            spelled_query=None if fused_query is query else query.detach(),
            saturated=bias.saturated,
            limit=bias.limit,
            operands=[step.tensor.detach() for step in steps if step.tensor is not None],
            steps=[code for step in steps for code in step.codes()],
            numbers=[found.query_scale, found.key_scale, *(step.number for step in steps)],
            zeroes_empty_rows=found.zeroes_empty_rows,
            timed=options.search != "none" and not options.deterministic,
            shapes_vary=not all(isinstance(size, int) for size in site.sizes),
        )
        if site.needs_gradient or not found.is_direct:
            library.prepare_guard(site.device, site.dtype, False)
        if site.needs_gradient:
            library.prepare_guard(site.device, site.dtype, True)
        if not (site.needs_gradient or found.dropout):
            return fused_operator.attention_result(*call)
        training = fused_operator.Training(
            filled, any_saturated, found.dropout, site.needs_gradient, site.bias_needs_gradient
        )
        return fused_operator.attention(*call, *training)[0]

    def _result(self, site: Site, fused: Any) -> Any:
        """With the strides of the tensor that it replaces."""
        example = site.example(site.found.result)
        result = self._rearranged(fused, site.found.result)
        strides = [_torch_private.hint_of(stride) for stride in example.stride()]
        order = sorted(range(example.dim()), key=lambda dim: -strides[dim])
        if order == sorted(order):
            result = result.contiguous()
        else:
            result = result.permute(order).contiguous().permute([*map(order.index, sorted(order))])
        return self._safe_to_save(site, result, example)
