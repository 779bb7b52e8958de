"""Guards that Ferrite adds to the frame that Dynamo is compiling."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import repeat
from typing import Any

from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.nn.modules import module

_ABSENT = object()


def _guard_lazily(make: Callable[[], tuple[Callable[[Any], bool], str]]) -> None:
    """`make` gives the test and its description, once the whole frame has been traced."""

    def build(builder: Any, guard: Any) -> None:
        holds, description = make()
        builder.guard_manager.root.add_lambda_guard(holds, [description], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(build))


def guard_state(read: Callable[[], Any], name: str) -> None:
    """Dynamo compiles the frame again for a call in which `read` gives something else."""
    if TracingContext.try_get() is not None:
        expected = read()
        _guard_lazily(lambda: (lambda _: read() == expected, f"{name} == {expected}"))


def _noted(translator: Any, kind: str) -> dict[tuple[int, str], Any]:
    """The holders of the attributes that the frame guards, by their identity and the name."""
    noted: dict[tuple[int, str], Any] = vars(translator.output).setdefault(f"ferrite_{kind}", {})
    return noted


def guard_attribute(translator: Any, holder: Any, name: str) -> None:
    """It is a constant, a container of constants, or absent."""
    if (id(holder), name) in (noted := _noted(translator, "attributes")):
        return
    noted[id(holder), name] = holder
    value = getattr(holder, name, _ABSENT)
    expected = value if value is _ABSENT else copy.deepcopy(value)

    def holds(_: Any) -> bool:
        now = getattr(holder, name, _ABSENT)
        return now is expected or (type(now) is type(expected) and now == expected)

    state = "is absent" if value is _ABSENT else f"== {value!r}"
    _guard_lazily(lambda: (holds, f"{holder.__name__}.{name} {state}"))


@contextmanager
def guarding_absence(translator: Any, variable: Any, name: str) -> Iterator[None]:
    """If `x.name` raises inside, the object is guarded not to have it. `hasattr` guards itself."""
    try:
        yield
    except ObservedAttributeError:
        if variable.source and translator.current_instruction.opname.startswith("LOAD_"):
            install_guard(variable.source.make_guard(_guard_of_absence(name)))
        raise


@cache
def _guard_of_absence(name: str) -> Callable[[Any, Any], None]:
    def build(builder: Any, guard: Any) -> None:
        if not hasattr(builder.get(guard), name):  # else the frame itself has deleted it
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda x: not hasattr(x, name), [f"{guard.name}.{name} is absent"], guard.user_stack
            )

    return build


def guard_global_hooks(translator: Any) -> None:
    """Those that every module runs."""
    names = ("forward", "forward_pre", "backward", "backward_pre")
    hooks = [getattr(module, f"_global_{x}_hooks") for x in names]
    if not (noted := _noted(translator, "hooks")):
        noted[id(module), "hooks"] = module
        guard_state(lambda: list(map(len, hooks)), "the numbers of global module hooks")


def guard_definition(translator: Any, holder: Any, name: str) -> None:
    """It stays the same object. A model has dozens, so one guard serves them all."""
    noted = _noted(translator, "definitions")

    def make() -> tuple[Callable[[Any], bool], str]:
        columns = list(noted.values()), [x for _, x in noted], repeat(None)
        expected = list(map(getattr, *columns))
        return (
            lambda _: all(map(operator.is_, map(getattr, *columns), expected)),
            "the methods and defaults that it traced are the same",
        )

    if not noted:
        _guard_lazily(make)
    noted[id(holder), name] = holder


def _guards_made_by(*builders: Any) -> Sequence[Any]:
    context = TracingContext.try_get()
    guards = context.guards_context.dynamo_guards if context else ()
    return [guard for guard in guards if guard.inner_create_fn() in builders]


def guard_empty_hooks() -> None:
    """Guards the empty hooks of each module that the frame calls."""
    sources = [
        x.originating_source for x in _guards_made_by(GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    ]
    empty = {(x.base, x.member) for x in sources}
    for source in sources:
        # Every guard takes time, and which hooks take keywords is moot while there are none.
        hooks = source.member.removesuffix("_with_kwargs")
        if hooks == source.member or (source.base, hooks) not in empty:
            install_guard(source.make_guard(_guard_no_hooks))


def _guard_no_hooks(builder: Any, guard: Any) -> None:
    builder.SEQUENCE_LENGTH(guard)


def guard_signs_of_zeros() -> None:
    """Guards the sign of each float that the frame is guarded to equal zero."""
    for guard in _guards_made_by(GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
        if not guard.source.is_unspecialized_nn_module():
            install_guard(guard.originating_source.make_guard(_guard_sign_of_zero))


def _guard_sign_of_zero(builder: Any, guard: Any) -> None:
    value = builder.get(guard)
    if type(value) is float and value == 0:
        sign = math.copysign(1, value)
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda x: x == 0 and math.copysign(1, x) == sign,
            [f"{guard.name} is {value}"],
            guard.user_stack,
        )
