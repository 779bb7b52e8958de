"""Writes the fused call into Dynamo's graph."""

from typing import Any

import torch
from torch import fx

from ferrite import _core, _runtime, _torch_private
from ferrite._attention import ascend, fused_operator, regions
from ferrite._attention.scores import Scores
from ferrite._attention.site import Site, evaluated
from ferrite._core import Adjust, View
from ferrite._dynamo_graph import example_of, name_of
from ferrite._options import Options

_METHODS = {View.RESHAPE: "reshape", View.PERMUTE: "permute", View.EXPAND: "expand"}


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

    def apply(self, site: Site) -> None:
        old = site.names[site.found.result.value].node
        last = old.prev
        with self._graph.inserting_before(old):
            new = self._result(site, self._fused_call(site)).node
        while (last := last.next) is not old:
            # AOTAutograd caches a method call only if its receiver has the key.
            last.meta = old.meta | {"example_value": None}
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
        if example.dtype != _runtime.DTYPES[operand.dtype]:
            tensor = tensor.to(_runtime.DTYPES[operand.dtype])
        return self._rearranged(self._safe_to_save(site, tensor, example), operand)

    def _safe_to_save(self, site: Site, tensor: Any, example: torch.Tensor) -> Any:
        """The fused backward keeps tensors that the user's operators did not."""
        changes = site.needs_gradient and _torch_private.was_mutated(example)
        return tensor.clone() if changes else tensor

    def _scores(self, site: Site) -> Scores:
        found = site.found
        scores = Scores(self._operand(site, found.query), site.dtype)
        if found.has_default_scale:
            scores.multiply_by_number(evaluated(found.sizes[4], self._symbol) ** -0.5)
        for adjustment in found.adjustments:
            kind, operand = adjustment.kind, adjustment.operand
            dtype = _runtime.DTYPES[adjustment.dtype]
            if not isinstance(operand, _core.Operand):
                number = operand if isinstance(operand, float) else evaluated(operand, self._symbol)
                scores.multiply_by_number(1 / number if kind == Adjust.DIVIDE else number)
                continue
            tensor = self._operand(site, operand)
            if kind == Adjust.ADD:
                scores.add(tensor, adjustment.number, dtype)
            elif kind in (Adjust.MULTIPLY, Adjust.DIVIDE):
                scores.multiply_by_tensor(tensor, divides=kind == Adjust.DIVIDE)
            else:
                where = tensor.bool() if kind == Adjust.FILL_WHERE else ~tensor.bool()
                scores.fill(where, adjustment.number, dtype)
        return scores

    def _fused_call(self, site: Site) -> Any:
        scores = self._scores(site)
        bias, saturated = scores.finish()
        query, filled, any_saturated = scores.query, None, None
        if saturated is not None and scores.has_addend and site.needs_gradient:
            filled, any_saturated = scores.filled, fused_operator.any_on_host(saturated)
        elif saturated is not None:
            query, saturated = torch.where(saturated, 0, query), None
        found, options = site.found, self._options
        operands = (query, self._operand(site, found.key), self._operand(site, found.value), bias)
        if ascend.serves(site.device):
            return ascend.attention(*operands[:3], scores.scale, found.dropout, found.causal)
        timed = options.search != "none" and not options.deterministic
        shapes_vary = not all(isinstance(size, int) for size in site.sizes)
        if not (site.needs_gradient or found.dropout):
            return fused_operator.attention_result(
                *operands, scores.scale, found.causal, timed, shapes_vary
            )
        return fused_operator.attention(
            *operands,
            *(saturated, filled, any_saturated),
            *(scores.scale, found.dropout, found.causal),
            *(site.needs_gradient, site.bias_needs_gradient, timed, shapes_vary),
        )[0]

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
