"""Python variables that a custom Function's backward may read. Dynamo reads them in the forward."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from enum import Enum, EnumType
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

# Notes on nodes: the variables of a custom Function, and of the hooks on a tensor.
VARIABLES, VARIABLES_OF_HOOKS = "ferrite_variables", "ferrite_variables_of_hooks"

MOST_ITEMS = 256  # of a list or a dictionary that is searched item by item
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_CODE = (FunctionType, MethodType, ModuleType, type)
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton"}
_ABSENT = object()


class Variable(NamedTuple):
    holder: Any
    key: Any
    is_item: bool

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def read(self) -> Any:
        try:
            return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)
        except (AttributeError, LookupError, ValueError):
            return _ABSENT

    def write(self, value: Any) -> None:
        if self.is_item:
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class Reading(NamedTuple):
    variable: Variable
    value: Any

    def is_stale(self) -> bool:
        now = self.variable.read()
        is_plain = type(now) is type(self.value) and isinstance(now, _PLAIN)
        return now is not self.value and not (is_plain and now == self.value)


def readings_of(variables: Iterable[Variable]) -> list[Reading]:
    return [Reading(x, x.read()) for x in variables]


@contextmanager
def restored(readings: Iterable[Reading]) -> Iterator[None]:
    """The variables have those values inside, and their present ones afterwards."""
    readings = list(readings)
    present = readings_of(x.variable for x in readings)
    try:
        _write(readings)
        yield
    finally:
        _write(present)


def _write(readings: list[Reading]) -> None:
    for reading in filter(Reading.is_stale, readings):
        with suppress(IndexError):  # the list has shrunk
            if reading.value is not _ABSENT:
                reading.variable.write(reading.value)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


def is_library(x: Any) -> bool:
    name = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES


def _outer_variables(function: FunctionType) -> list[Variable]:
    names = sorted(_names_in(function.__code__) & function.__globals__.keys())
    cells = [Variable(x, "cell_contents", False) for x in function.__closure__ or ()]
    return cells + [Variable(function.__globals__, x, True) for x in names]


def objects_named_by(function: Any) -> list[Any]:
    if not isinstance(function, FunctionType):
        return []
    values = [x.read() for x in _outer_variables(function)]
    return [x for x in values if not isinstance(x, FunctionType)]


class Search:
    """Follows every name in the code that it meets, through every object that it meets."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def variables_behind(self, roots: list[Any]) -> list[Variable]:
        while True:
            known, found = len(self._names), list(self._walk(roots))
            if len(self._names) == known:
                return found

    def _walk(self, roots: list[Any]) -> Iterator[Variable]:
        waiting, seen = list(roots), {}
        while waiting:
            x = waiting.pop()
            if id(x) in seen or isinstance(x, (*_PLAIN, Tensor, Enum, EnumType)):
                continue
            seen[id(x)] = x
            waiting += _fixed_parts(x)
            for variable in self._variables_in(x):
                waiting.append(value := variable.read())
                if not (_is_frozen(x) or _is_definition(value)):
                    yield variable

    def _variables_in(self, x: Any) -> list[Variable]:
        if isinstance(x, _CODE) and is_library(x):
            return []
        if isinstance(x, FunctionType):
            self._names |= _names_in(x.__code__)
            return _outer_variables(x)
        if isinstance(x, list):
            return [Variable(x, i, True) for i in range(min(len(x) + 1, MOST_ITEMS))]
        if isinstance(x, dict):
            keys = x if len(x) <= MOST_ITEMS else sorted(self._names & x.keys())
            return [Variable(x, key, True) for key in keys]
        own = {*getattr(x, "__dict__", ()), *getattr(x, "__slots__", ())}
        return [Variable(x, name, False) for name in sorted(self._names & own)]


def _is_frozen(x: Any) -> bool:
    return is_dataclass(x) and x.__dataclass_params__.frozen  # type: ignore[union-attr]


def _is_definition(x: Any) -> bool:
    return callable(x) or isinstance(x, ModuleType) or hasattr(type(x), "__get__")


def _fixed_parts(x: Any) -> list[Any]:
    if isinstance(x, tuple):
        return list(x[:MOST_ITEMS])
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, partial):
        return [x.func, x.args, *x.keywords.values()]
    if isinstance(x, type):
        return list(x.__bases__)
    return [type(x), *(x.children() if isinstance(x, nn.Module) else ())]
