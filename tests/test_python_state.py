"""A change to Python state between two calls takes effect, as in eager."""

import os
from enum import Enum
from functools import partial
from types import ModuleType

import pytest
import torch
from torch import nn

from against_eager import compile_whole

Level = Enum("Level", "a b c d e")


def assert_follows(read, write):
    compiled, x = compile_whole(lambda x: x * read()), torch.ones(1)
    for value in (2, 5):
        write(value)
        assert compiled(x) == x * read()


def new_class(*bases, **members):
    return type("Settings", bases, members)


@pytest.mark.witness("attribute_of_a_class", fixed_in="2.16")
@pytest.mark.parametrize(
    ("stored", "read"),
    [
        (float, lambda kind: kind.value),
        (lambda x: [x], lambda kind: kind.value[0]),
        (Level, lambda kind: kind.value.value),
        (int, lambda kind: type(kind()).get()),
        (int, lambda kind: kind.__dict__["value"]),
    ],
    ids=["number", "list", "enumeration", "class method", "dictionary"],
)
def test_an_attribute_of_a_class(stored, read):
    kind = new_class(get=classmethod(lambda cls: cls.value))
    assert_follows(lambda: read(kind), lambda x: setattr(kind, "value", stored(x)))


@pytest.mark.witness("attribute_of_a_class", fixed_in="2.16")
def test_a_list_in_a_class_is_written():
    kind = new_class(values=[1])
    assert_follows(lambda: kind.values[0], partial(kind.values.__setitem__, 0))


@pytest.mark.witness("absent_attribute", fixed_in="2.16")
def test_a_module_gains_an_attribute():
    settings = ModuleType("settings")
    assert_follows(lambda: 1 + hasattr(settings, "at_5"), lambda x: setattr(settings, f"at_{x}", x))


@pytest.mark.witness("absent_attribute")
def test_a_function_gains_an_attribute():
    def holder():
        pass

    assert_follows(lambda: getattr(holder, "at_5", 1), lambda x: setattr(holder, f"at_{x}", x))


@pytest.mark.witness("absent_key", fixed_in="2.16")
def test_a_dictionary_gains_a_key():
    settings = {}

    def read():
        try:
            return settings[5]
        except KeyError:
            return 1

    assert_follows(read, lambda x: settings.update({x: x}))


def or_one(holder):
    try:
        return holder.at_5
    except AttributeError:
        return 1


@pytest.mark.witness("caught_attribute_error")
def test_an_object_gains_an_attribute():
    holder = new_class()()
    assert_follows(lambda: or_one(holder), lambda x: setattr(holder, f"at_{x}", x))


@pytest.mark.parametrize("make", [new_class, nn.Identity])
def test_a_class_or_a_layer_gains_an_attribute(make):
    holder = make()
    assert_follows(lambda: or_one(holder), lambda x: setattr(holder, f"at_{x}", x))


@pytest.mark.witness("later_global_hooks")
def test_a_hook_for_all_modules():
    layer, x = nn.Tanh(), torch.zeros(1)
    compiled = compile_whole(lambda x: layer(x) + 1)
    compiled(x)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: result + 2):
        assert compiled(x) == 3


@pytest.mark.witness("replaced_method", fixed_in="2.16")
def test_a_default_is_written():
    def read(values=[1]):  # noqa: B006
        return values[0]

    assert_follows(read, partial(read.__defaults__[0].__setitem__, 0))


@pytest.mark.witness("environment_variable")
def test_an_environment_variable(monkeypatch):
    assert_follows(
        lambda: int(os.getenv("STRENGTH")), lambda x: monkeypatch.setenv("STRENGTH", str(x))
    )


@pytest.mark.witness("replaced_method", fixed_in="2.16")
@pytest.mark.parametrize(("base", "name"), [(object, "get"), (nn.Module, "forward")])
def test_a_method_is_replaced(base, name):
    kind = new_class(base)
    instance = kind()
    read = (lambda: instance.get()) if base is object else instance
    assert_follows(read, lambda x: setattr(kind, name, eval(f"lambda _: {x}")))


@pytest.mark.witness("replaced_method", fixed_in="2.16")
def test_a_default_is_replaced():
    def read(value=1):
        return value

    assert_follows(read, lambda x: setattr(read, "__defaults__", (x,)))


def test_unchanged_state_is_compiled_once():
    kind = new_class(nn.Module, values=[1.5], forward=lambda self, x, y=2: x * kind.values[0] + y)
    compiled = compile_whole(kind())
    compiled(torch.ones(1))
    kind.values = [1.5]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.ones(1)) == 3.5
