"""Python state that Dynamo bakes into a graph with no guard, so that a change would be ignored."""

import inspect
import os
from collections.abc import Callable
from enum import Enum, EnumType
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from ferrite import _torch_private
from ferrite._repairs.registry import DYNAMO, repair
from ferrite._runtime.backward.variables import is_library

Usual = Callable[..., Any]


@repair(DYNAMO, _torch_private.CLASS_ATTRIBUTE)
def attribute_of_a_class(usual: Usual, variable: Any, translator: Any, name: str) -> Any:
    """Such as `Settings.scale`."""
    kind = variable.value
    if not (is_library(kind) or isinstance(kind, EnumType)):
        for each in vars(kind) if name == "__dict__" else [name]:
            value = inspect.getattr_static(kind, each, None)
            is_dynamic = value is None and getattr(kind, each, None) is not None  # of a metaclass
            if not is_dynamic and (isinstance(value, Enum) or _torch_private.is_literal(value)):
                _torch_private.guard_attribute(translator, kind, each)
    return usual(variable, translator, name)


@repair(DYNAMO, *_torch_private.ATTRIBUTE_QUESTIONS)
def absent_attribute(
    usual: Usual, builtin: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Of a module or a function, as in `getattr(settings, "scale", 1)`."""
    if (builtin.as_python_constant(), len(args)) in ((hasattr, 2), (getattr, 3)):
        holder, name = map(_torch_private.known_object, args[:2])
        is_own = isinstance(holder, FunctionType | ModuleType) and not is_library(holder)
        if is_own and isinstance(name, str) and not hasattr(holder, name):
            _torch_private.guard_attribute(translator, holder, name)
    return usual(builtin, translator, args, kwargs)


@repair(DYNAMO, _torch_private.OBJECT_ATTRIBUTE)
def caught_attribute_error(usual: Usual, variable: Any, translator: Any, name: str) -> Any:
    with _torch_private.guarding_absence(translator, variable, name):
        return usual(variable, translator, name)


@repair(DYNAMO, _torch_private.INLINED_CALL)
def later_global_hooks(
    usual: Usual, variable: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """A hook for all modules that is added after the first call would never run."""
    if getattr(getattr(variable, "fn", None), "__name__", "") == "forward":
        _torch_private.guard_global_hooks(translator)
    return usual(variable, translator, args, kwargs)


@repair(DYNAMO, _torch_private.ITEM_OF_DICTIONARY)
def absent_key(usual: Usual, dictionary: Any, translator: Any, key: Any) -> Any:
    """A lookup that raises `KeyError`, as in `os.environ.get`."""
    if key not in dictionary:
        dictionary.call_method(translator, "__contains__", [key], {})
    return usual(dictionary, translator, key)


@repair(DYNAMO, _torch_private.INLINED_CALL)
def environment_variable(
    usual: Usual, variable: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """Dynamo guards nothing that a function of the standard library reads."""
    if getattr(variable, "fn", None) is os.getenv:
        name = _torch_private.known_object(args[0] if args else kwargs["key"])
        _torch_private.guard_state(partial(os.getenv, str(name)), f"os.getenv({name!r})")
    return usual(variable, translator, args, kwargs)


@repair(DYNAMO, _torch_private.INLINED_CALL)
def replaced_method(
    usual: Usual, variable: Any, translator: Any, args: list[Any], kwargs: Any
) -> Any:
    """A class gets another `forward`, or a function other defaults."""
    if isinstance(function := getattr(variable, "fn", None), FunctionType):
        name, is_own = function.__name__, not is_library(function)
        defaults = function.__defaults__ if is_own else None
        if defaults and _torch_private.is_literal(defaults) and list in map(type, defaults):
            _torch_private.guard_attribute(translator, function, "__defaults__")
        elif defaults:
            _torch_private.guard_definition(translator, function, "__defaults__")
        if (is_own or name == "forward") and (operands := [*variable.self_args(), *args]):
            kind = _torch_private.class_of_object(operands[0])
            for each in _names_of(function, kind) if kind else ():
                _torch_private.guard_definition(translator, kind, each)
    return usual(variable, translator, args, kwargs)


def _names_of(method: FunctionType, kind: type) -> list[str]:
    if getattr(kind, method.__name__, None) is method:
        return [method.__name__]
    return [name for base in kind.__mro__ for name, x in vars(base).items() if x is method]
