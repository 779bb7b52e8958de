"""Checks `torch.compile`'s mode and options."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import torch

from ferrite import _core, _rewrites, _torch_private
from ferrite._frontend import decompositions, inductor_options
from ferrite._options import SEARCHES, Options, as_flag, short_name
from ferrite._triton import chips

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"capture": True},
    "max-autotune": {"capture": True, "search": "wide"},
    "max-autotune-no-cudagraphs": {"search": "wide"},
}
_TARGETS = ("cuda", "cpu", "triton")
_DERIVED = ("uncaptured", "isa", "matmul_flags", "has_exact_onednn")
_NAMES = [x.name for x in fields(Options) if x.name not in _DERIVED]
# What `disable` takes besides rewrites and lowerings.
_FEATURES = ("screening", "trace_cache")


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ferrite's own options, and Inductor's."""
    own, inductors = {}, {}
    for name, value in options.items():
        if name in _NAMES:
            own[name] = value
        elif (known := inductor_options.inductor_name(name)) is not None:
            inductors[known] = value
        else:
            close = difflib.get_close_matches(
                str(name), [*_NAMES, *_torch_private.inductor_names()]
            )
            hint = f". Did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(
                f"Ferrite has no option {name!r}; it has: {', '.join(_NAMES)}, and Inductor's{hint}"
            )
    return {name: value for name, value in own.items() if value is not None}, inductors


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    own, inductors = _split(options or {})
    translated = inductor_options.translate(inductors)
    given = translated | _MODES[_choice("mode", mode or "default", _MODES)] | own

    def flag(name: str, default: bool = False) -> bool:
        return as_flag(name, given.get(name, default))

    target = _choice("target", given["target"], _TARGETS) if "target" in given else None
    chip = _choice("chip", given["chip"], chips.NAMED) if "chip" in given else None
    if chip is not None and target not in (None, "triton"):
        raise ValueError(f"Ferrite tiles for chip {chip} with the triton target, not with {target}")
    return Options(
        upcast_to_fp32=flag("upcast_to_fp32", default=True),
        capture=flag("capture"),
        search=_choice("search", given.get("search", "quick"), SEARCHES),
        tune_ahead=flag("tune_ahead"),
        deterministic=flag("deterministic", torch.are_deterministic_algorithms_enabled()),
        check_accuracy=flag("check_accuracy"),
        freeze=flag("freeze"),
        disable=_disabled(given["disable"]) | _disabled(translated["disable"]),
        enable=tuple(sorted(_names("enable", given.get("enable", ()), _optional()))),
        target="triton" if chip else target,
        chip=chip,
        uncaptured=tuple(name.replace("::", ".") for name in translated["uncaptured"]),
    )


def _choice(kind: str, value: Any, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"Ferrite has no {kind} {value!r}; it has: {', '.join(valid)}")
    return value


def named_switches() -> set[str]:
    """What `disable` takes besides operators."""
    return {*_FEATURES, *_rewrites.names(), *_core.rewrite_names()}


@cache
def _switches() -> frozenset[str]:
    operators = [*_core.lowered_operators(), *map(str, decompositions.table())]
    return frozenset((*named_switches(), *map(short_name, operators)))


@cache
def _optional() -> frozenset[str]:
    """What a target may leave to the vendor's operators."""
    kernels = ("matmul_kernel", "attention_kernel", "chunked_loss")
    return frozenset((*kernels, *map(short_name, _core.lowered_operators())))


def _disabled(names: Any) -> frozenset[str]:
    return _names("disable", names, _switches())


def _names(option: str, names: Any, known: frozenset[str]) -> frozenset[str]:
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, Iterable):
        raise ValueError(f"Ferrite's option {option} must be a list of names, not {names!r}")
    given = frozenset(short_name(str(name)) for name in names)
    if unknown := sorted(given - known):
        close = difflib.get_close_matches(unknown[0], known)
        valid = ", ".join(close) + " and others" if close else ", ".join(sorted(known))
        raise ValueError(
            f"Ferrite has no rewrite or lowering {unknown[0]!r} to {option}; it has: {valid}"
        )
    return given
