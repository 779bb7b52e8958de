"""Custom autograd Functions, which Dynamo rebuilds from traces of their forward and backward."""

from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NoReturn

import torch
from torch import fx

from ferrite import _report, _torch_private
from ferrite._frontend.dynamo_graph import example_of
from ferrite._repairs.registry import CALL, DYNAMO, repair
from ferrite._repairs.storages import Storages
from ferrite._runtime.backward.own_function import OWN_FUNCTION, OwnFunction
from ferrite._runtime.backward.variables import (
    VARIABLES,
    VARIABLES_OF_HOOKS,
    Search,
    is_library,
    objects_named_by,
)
from ferrite._torch_private import CONTEXT_METHOD, FUNCTION_APPLY, HOOK_REGISTRATION

Apply = Callable[..., Any]


def _examples(arguments: list[Any]) -> list[tuple[Any, torch.Tensor]]:
    nodes = map(_torch_private.tensor_node, arguments)
    return [(x, example_of(node)) for x, node in zip(arguments, nodes, strict=True) if node]


@repair(DYNAMO, FUNCTION_APPLY)
def function_under_transform(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Dynamo sees no need for a derivative there, and inlines the forward without the backward."""
    transforms = _torch_private.active_transforms()
    examples = [example for _, example in _examples([*args, *kwargs.values()])]
    is_differentiated = "Jvp" in transforms or (
        torch.is_grad_enabled() and any(map(_torch_private.needs_gradient_at_any_level, examples))
    )
    if transforms and transforms != ["Grad"] and is_differentiated:
        _leave_to_python("is under vmap, jvp or nested transforms")
    return usual(function, translator, args, kwargs)


@repair(DYNAMO, FUNCTION_APPLY)
def function_of_stale_operand(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Dynamo notes once whether a tensor needs a gradient, and `torch.func.grad` changes that."""
    for variable, example in _examples([*args, *kwargs.values()]):
        variable.realize().requires_grad = example.requires_grad
    return usual(function, translator, args, kwargs)


@repair(DYNAMO, FUNCTION_APPLY)
def function_of_repeated_operand(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Of the gradients for a tensor that is passed twice, only the last would count."""
    seen, distinct = set(), list(args)
    for position, operand in enumerate(args):
        for _, example in _examples([operand]):
            if id(example) in seen and example.requires_grad:
                distinct[position] = operand.call_method(translator, "view_as", [operand], {})
            seen.add(id(example))
    return usual(function, translator, distinct, kwargs)


@repair(DYNAMO, FUNCTION_APPLY)
def function_without_gradients(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Its forward is inlined with gradients on, and would pass one to a tensor that it captured."""
    if any(example.requires_grad for _, example in _examples([*args, *kwargs.values()])):
        return usual(function, translator, args, kwargs)
    with _torch_private.tracing_without_gradients(translator):
        return usual(function, translator, args, kwargs)


@repair(DYNAMO, FUNCTION_APPLY)
def function_context(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """The rebuilt Function forgets or misplaces much of what the forward tells its context."""
    if not torch.is_grad_enabled():
        return usual(function, translator, args, kwargs)
    first = len(_torch_private.traced_code())
    try:
        result = usual(function, translator, args, kwargs)
    except AssertionError:
        _leave_to_python("returns one tensor twice, or only one without a gradient")
    names = {name for code in _torch_private.traced_code()[first:] for name in code.co_names}
    results = _torch_private.items_of(result)
    tensors = len(_examples(results))
    if "mark_dirty" in names:
        _leave_to_python("marks an input as dirty")
    if "set_materialize_grads" in names and tensors > 1:
        _leave_to_python("may get None for a gradient")
    if "mark_non_differentiable" in names and tensors < len(results):
        _leave_to_python("marks a result, and returns more than tensors")
    return result


@repair(DYNAMO, FUNCTION_APPLY)
def function_differentiated_twice(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Its backward is traced with gradients off, so a replay needs the program's own class."""
    graph = _torch_private.graph_in_progress(translator)
    kind = _torch_private.function_class(function)
    try:
        operands = [_torch_private.frozen(translator, x) for x in args]
        keywords = {name: _torch_private.frozen(translator, x) for name, x in kwargs.items()}
    except NotImplementedError:
        operands = None
    last = next(iter(reversed(graph.nodes)), None)
    result = usual(function, translator, args, kwargs)
    if (call := _application_after(last, graph)) is None:
        return result
    if operands is None:
        call.meta[OWN_FUNCTION] = (
            f"{kind.__name__} takes an object that is neither a tensor nor a constant. "
            "Apply it in a function with torch.compiler.disable"
        )
    else:
        results = map(_torch_private.tensor_node, _torch_private.items_of(result))
        call.meta[OWN_FUNCTION] = OwnFunction(kind, call, (operands, keywords), results)
    return result


def _application_after(last: fx.Node | None, graph: fx.Graph) -> fx.Node | None:
    added = takewhile(lambda x: x is not last, reversed(graph.nodes))
    return next(filter(_torch_private.applies_function, added), None)


@repair(DYNAMO, FUNCTION_APPLY)
def backward_reads_variables(
    usual: Apply, function: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """It would get the values that Python variables had in the forward."""
    graph = _torch_private.graph_in_progress(translator)
    last = next(iter(reversed(graph.nodes)), None)
    result = usual(function, translator, args, kwargs)
    kind, search = _torch_private.function_class(function), Search()
    if is_library(kind.backward) or (call := _application_after(last, graph)) is None:
        return result
    operands, has_closure = _torch_private.objects_in(translator, [*args, *kwargs.values()])
    call.meta[VARIABLES] = search.variables_behind(
        [kind.backward, *objects_named_by(kind.forward), *operands]
    )
    # A replay cannot take such operands, and each call may bring others.
    if _torch_private.may_break(translator) and (has_closure or search.variables_behind(operands)):
        _leave_to_python("reads Python variables of its operands in the backward")
    return result


@repair(DYNAMO, HOOK_REGISTRATION)
def hook_reads_variables(usual: Apply, tensor: Any, translator: Any, name: str, hook: Any) -> Any:
    """Likewise. Dynamo traces the hook of an intermediate; that of an input stays Python's."""
    if tensor.source is not None or (node := _torch_private.tensor_node(tensor)) is None:
        return usual(tensor, translator, name, hook)
    objects, has_closure = _torch_private.objects_in(translator, [hook])
    variables = Search().variables_behind(objects)
    if _torch_private.may_break(translator) and (has_closure or variables):
        _leave_to_python("reads Python variables", "a hook")
    node.meta.setdefault(VARIABLES_OF_HOOKS, []).extend(variables)
    return usual(tensor, translator, name, hook)


@repair(DYNAMO, CONTEXT_METHOD)
def context_after_a_break(
    usual: Apply, context: Any, translator: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    """Where Python applies the Function, Dynamo still compiles its forward, and drops this call."""
    if name == "mark_non_differentiable" and context.source is not None:
        _leave_to_python("marks a result, and is applied by Python")
    return usual(context, translator, name, *args, **kwargs)


def _leave_to_python(because: str, subject: str = "a custom Function") -> NoReturn:
    reason = f"{subject} {because}"
    _report.record_decisions(_report.Decisions(declined=Counter({("tracing", reason): 1})))
    _torch_private.break_graph(reason, "Its traced form would have other gradients.")


@repair(CALL)
def function_returns_an_intermediate(call: fx.Node, _: Storages) -> bool:
    """The traced forward returns its intermediates too, whose gradients the backward ignores.

    One that is the result itself, as before an idle cast or a write, would take its gradient.
    """
    if (bodies := _torch_private.function_bodies(call)) is None:
        return False
    forward, backward = bodies
    end = forward.graph.output_node()
    returned: Any = end.args[0]
    results, saved = returned
    gradients = backward.graph.find_nodes(op="placeholder")
    distinct = list(results)
    for position, result in enumerate(distinct):
        if gradients[position].name.startswith("unused") and isinstance(
            example_of(result), torch.Tensor
        ):
            with forward.graph.inserting_before(end):
                distinct[position] = forward.graph.call_method("detach", (result,))
    end.args = ((tuple(distinct), saved),)
    forward.recompile()
    return False
