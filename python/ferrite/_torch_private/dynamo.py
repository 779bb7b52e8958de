"""Dynamo while it traces a frame for Ferrite: its guards, and the steps that repairs replace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from types import CellType, FunctionType
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo import graph_break_hints
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    PythonModuleVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    builtin,
)
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.ctx_manager import GradModeVariable
from torch._dynamo.variables.functions import (
    BaseUserFunctionVariable,
    NestedUserFunctionVariable,
    UserFunctionVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.higher_order_ops import InvokeSubgraphHigherOrderVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable, AutogradFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._functorch.autograd_function import autograd_function_apply
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch.autograd import forward_ad

_functorch: Any = torch._C._functorch


@dataclass(frozen=True)
class Step:
    """A method of Dynamo's, which takes its variable, the translator, arguments and keywords."""

    owner: type
    name: str

    def intercept(self, own: Callable[..., Any], backend: Callable[..., Any]) -> None:
        """`own` gets the method before its arguments, but only in frames for that backend."""
        usual = getattr(self.owner, self.name)

        @wraps(usual)
        def either(*args: Any, **kwargs: Any) -> Any:
            if _current_backend() is backend:
                return own(usual, *args, **kwargs)
            return usual(*args, **kwargs)

        setattr(self.owner, self.name, either)


FUNCTION_APPLY = Step(AutogradFunctionVariable, "call_apply")
CONTEXT_METHOD = Step(AutogradFunctionContextVariable, "call_method")  # with a name first
BUILTIN_CALL = Step(BuiltinVariable, "call_function")
REGION_CALL = Step(InvokeSubgraphHigherOrderVariable, "call_function")
# Calls of `getattr` and `hasattr`, which newer releases take in classes of their own.
ATTRIBUTE_QUESTIONS = {
    Step(getattr(builtin, x, BuiltinVariable), "call_function")
    for x in ("GetAttrBuiltinVariable", "HasAttrBuiltinVariable")
}
HOOK_REGISTRATION = Step(TensorVariable, "_method_register_hook")  # takes a name and the hook
INLINED_CALL = Step(BaseUserFunctionVariable, "call_function")
ITEM_OF_DICTIONARY = Step(ConstDictVariable, "getitem_const_raise_exception_if_absent")  # of a key
# These take only a name. The method's own name differs between releases.
_GETATTR = next(x for x in ("var_getattr", "tp_getattro_impl") if x in vars(TensorVariable))
TENSOR_ATTRIBUTE = Step(TensorVariable, _GETATTR)
OBJECT_ATTRIBUTE = Step(UserDefinedObjectVariable, _GETATTR)
CLASS_ATTRIBUTE = Step(UserDefinedClassVariable, _GETATTR)

is_literal: Callable[[Any], bool] = ConstantVariable.is_literal


def _current_backend() -> Any:
    translator = getattr(tls, "current_tx", None)
    return backend_inside(translator and translator.output.compiler_fn)


def backend_inside(backend: Any) -> Any:
    """The function that Dynamo's wrappers call in the end."""
    while True:
        splitter = getattr(backend, "__self__", None)  # under DDP
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        if (inner := inner or getattr(splitter, "backend_compile_fn", None)) is None:
            break
        backend = inner
    return getattr(backend, "compiler_fn", backend)


def calculate(translator: Any, operation: Callable[..., Any], *operands: Any) -> Any:
    """Traces one of `operator`'s functions, of variables and plain integers."""
    variables = [ConstantVariable.create(x) if isinstance(x, int) else x for x in operands]
    return SourcelessBuilder.create(translator, operation).call_function(translator, variables, {})


def break_graph(what: str, why: str) -> NoReturn:
    """Python runs this one call, or the transform that it is in."""
    unimplemented(
        gb_type=what, context="ferrite", explanation=why, hints=[*graph_break_hints.SUPPORTABLE]
    )


@contextmanager
def tracing_without_gradients(translator: Any) -> Iterator[None]:
    mode = GradModeVariable.create(translator, False)
    mode.enter(translator)
    try:
        yield
    finally:
        mode.exit(translator)


@contextmanager
def specializing_floats() -> Iterator[None]:
    """The floats that Dynamo meets inside become constants, with guards."""
    with torch._dynamo.config.patch(specialize_float=True):
        yield


def items_of(variable: Any) -> list[Any]:
    return list(variable.items) if isinstance(variable, BaseListVariable) else [variable]


def return_from_the_graph(variable: Any) -> None:
    """Dynamo would otherwise have Python fetch it anew from where it came from."""
    variable.source = None


def known_object(variable: Any) -> Any:
    """The program's own constant, module or function, or else None."""
    variable = variable.realize()
    if isinstance(variable, ConstantVariable | PythonModuleVariable):
        return variable.value
    return variable.fn if type(variable) is UserFunctionVariable else None


def class_of_object(variable: Any) -> type | None:
    """None for a tensor, a container, or an argument that nothing has looked at."""
    variable = variable.unwrap()
    is_object = issubclass(type(variable), UserDefinedObjectVariable)
    return type(variable.value) if is_object else None


def tensor_node(variable: Any) -> fx.Node | None:
    return variable.as_proxy().node if variable.is_tensor() else None


def is_symbolic_integer(variable: Any) -> bool:
    return isinstance(variable, SymNodeVariable) and isinstance(variable.sym_num, torch.SymInt)


def applies_function(call: fx.Node) -> bool:
    return call.target is autograd_function_apply


def function_class(function: Any) -> Any:
    return function.fn_cls


def graph_in_progress(translator: Any) -> fx.Graph:
    """Dynamo's, or that of the body which it is in."""
    graph: fx.Graph = translator.output.current_tracer.graph
    return graph


def frozen(translator: Any, variable: Any) -> Any:
    """Its value, with a node of the graph in progress for each tensor and varying number.

    Raises `NotImplementedError` if it may be another object in a later call.
    """
    variable = variable.realize()
    if variable.is_tensor() or isinstance(variable, SymNodeVariable):
        tracer, proxy = translator.output.current_tracer, variable.as_proxy()
        return tracer.maybe_lift_tracked_freevar_to_input(proxy).node
    if isinstance(variable, BaseListVariable) and variable.python_type() in (
        list,
        tuple,
        torch.Size,
    ):
        kind = list if variable.python_type() is list else tuple
        return kind(frozen(translator, x) for x in variable.items)
    return variable.as_python_constant()


def objects_in(translator: Any, variables: list[Any]) -> tuple[list[Any], bool]:
    """The program's objects among or in them, and whether a function there has local variables."""
    output, objects, has_closure = translator.output, [], False
    waiting, seen = list(variables), set()
    while waiting:
        variable = waiting.pop().realize()
        is_value = variable.is_tensor() or isinstance(variable, ConstantVariable | SymNodeVariable)
        if is_value or id(variable) in seen:
            continue
        seen.add(id(variable))
        if isinstance(variable, BaseListVariable):
            waiting += variable.items
        elif variable.source is not None:
            objects.append(_value_of(variable.source, output))
        elif isinstance(variable, NestedUserFunctionVariable):
            cells = items_of(variable.closure) if variable.closure else []
            has_closure |= bool(cells)
            waiting += map(output.side_effects.load_cell, cells)
            empty = tuple(CellType() for _ in cells)
            objects.append(FunctionType(variable.get_code(), variable.f_globals, closure=empty))
        elif isinstance(variable, UserMethodVariable):
            objects.append(variable.fn)
            waiting.append(variable.obj)
    return objects, has_closure


def _value_of(source: Any, output: Any) -> Any:
    scope = {"L": output.local_scope, "G": output.global_scope}
    return source.get_value(scope, _get_closure_vars(), {})


def may_break(translator: Any) -> bool:
    return not (translator.output.root_tx.one_graph or translator.error_on_graph_break)


def function_bodies(call: fx.Node) -> tuple[fx.GraphModule, fx.GraphModule] | None:
    """The forward and the backward, if the node applies a custom Function."""
    if not applies_function(call):
        return None
    bodies: Any = call.args[:2]
    forward, backward = (getattr(call.graph.owning_module, x.target) for x in bodies)
    return forward, backward


def active_transforms() -> list[str]:
    """Of `torch.func`, as `Grad`, `Jvp` and `Vmap`. Forward-mode differentiation is a `Jvp`."""
    names = [x.key().name for x in retrieve_all_functorch_interpreters()]
    return names + ["Jvp"] * (forward_ad._current_level >= 0)


def needs_gradient_at_any_level(example: torch.Tensor) -> bool:
    while not example.requires_grad and _functorch.is_functorch_wrapped_tensor(example):
        example = _functorch.get_unwrapped(example)
    return example.requires_grad
