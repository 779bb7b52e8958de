"""Writes a part of the core's graph as a script that needs only PyTorch and Ferrite."""

import base64
import io
import keyword
import math
import os
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ferrite import _core, _torch_private
from ferrite._debug import dump
from ferrite._debug.reading import Reading, by_position_and_name, float_of, results_of
from ferrite._options import Options
from ferrite._values import NO_VALUE

# Larger inputs go in a file beside the script.
MOST_EMBEDDED_BYTES = 8 << 20

# Those that bear on a kernel's code.
_OPTIONS = ("upcast_to_fp32", "search", "deterministic", "check_accuracy", "target", "chip")

_TEMPLATE = """\
{heading}
import base64
import io
from pathlib import Path

import torch

import ferrite


def program({parameters}):
{body}


{inputs}
fast = torch.compile(program, backend="ferrite", fullgraph=True, options={options!r})
fast(*inputs)
print("No fault showed.")
"""

_MADE_UP = """\
def made_up(sizes, strides, dtype, device):
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
    numbers = torch.rand(count) if dtype.is_floating_point else torch.zeros(count)
    return numbers.to(device, dtype).as_strided(sizes, strides)

"""


@dataclass(frozen=True)
class Excerpt:
    reading: Reading
    origins: Sequence[int]
    outputs: Sequence[int]
    symbols: Sequence[int]
    is_rewritten: bool = True


class _Code(str):
    """Python text, as opposed to a string argument."""


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _literal(thing: Any) -> str:
    if isinstance(thing, _Code | torch.dtype | torch.layout | torch.memory_format):
        return str(thing)
    if isinstance(thing, list):
        return f"[{', '.join(map(_literal, thing))}]"
    if isinstance(thing, torch.device):
        return f"torch.device({str(thing)!r})"
    if isinstance(thing, float) and not math.isfinite(thing):
        return f"float({str(thing)!r})"
    if thing is None or type(thing) in (bool, int, float, str):
        return repr(thing)
    raise TypeError(f"{type(thing).__name__} has no literal")


class _Listing:
    """A node that a script cannot call is left out: its results become inputs."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._reading = reading = excerpt.reading
        self._symbols = excerpt.symbols
        self._sizes: dict[str, _core.Expr] = {}  # the symbols that arguments mention, by name
        statements = {origin: self._statement(reading.nodes[origin]) for origin in excerpt.origins}
        written = [origin for origin, statement in statements.items() if statement]
        self.inputs = reading.inputs_of(written)
        needed = {*excerpt.outputs}.union(
            *(reading.nodes[origin].operands for origin in statements if not statements[origin])
        )
        made = [value for origin in written for value in results_of(reading.nodes[origin])]

        self.marks: list[tuple[int, int]] = []  # the symbolic dimensions of the inputs
        self.carriers: list[int] = []  # further inputs, of which only the length matters
        self.parameters = [f"v{value}" for value in self.inputs]
        self.body = self._bindings()
        source = ""
        for origin in written:
            if reading.nodes[origin].source not in ("", source):
                source = reading.nodes[origin].source
                self.body.append(_comment(source))
            self.body.append(statements[origin])
        self.body.append(f"return [{', '.join(f'v{value}' for value in made if value in needed)}]")

    def _bindings(self) -> list[str]:
        places: dict[str, str] = {}
        for position, value in enumerate(self.inputs):
            traced = self._reading.graph.type_of(value)
            for dimension, size in enumerate(traced.sizes if traced else ()):
                if size.symbols():
                    self.marks.append((position, dimension))
                    places.setdefault(repr(size), f"v{value}.size({dimension})")
        for name, symbol in self._sizes.items():
            number = symbol.evaluate(self._symbols)
            if name not in places and number > 1:
                self.marks.append((len(self.parameters), 0))
                self.parameters.append(f"of_length_{name}")
                self.carriers.append(number)
                places[name] = f"of_length_{name}.size(0)"
            places.setdefault(name, str(number))
        return [f"{name} = {places[name]}" for name in self._sizes]

    def _statement(self, node: _core.Node) -> str:
        parts = node.op.split(".")
        if (
            parts[0] not in ("aten", "prims")
            or not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
            or node.kind not in (_core.NodeKind.OPERATOR, _core.NodeKind.VIEW)
            or not results_of(node)
            or not all(map(self._reading.graph.type_of, node.operands + results_of(node)))
        ):
            return ""
        args, kwargs = by_position_and_name(node, node.arguments(self._leaf))
        try:
            words = [*map(_literal, args), *(f"{k}={_literal(v)}" for k, v in kwargs.items())]
        except TypeError:
            return ""
        names = ", ".join("_" if value == NO_VALUE else f"v{value}" for value in node.results)
        if len(node.results) == 1 and _torch_private.returns_list(node.op):
            names += ","
        return f"{names} = torch.ops.{node.op}({', '.join(words)})"

    def _leaf(self, kind: str, content: Any) -> Any:
        if kind == "value":
            return _Code(f"v{content}")
        if kind == "object":
            return self._reading.objects[content]
        if kind == "device":
            return torch.device(content)
        if kind == "float_bits":
            return float_of(content.evaluate(self._symbols))
        self._sizes |= {repr(symbol): symbol for symbol in content.symbols()}
        return _Code(repr(content))


def _saved_inputs(tensors: list[torch.Tensor], path: Path) -> list[str]:
    saved = io.BytesIO()
    torch.save(tensors, saved)
    if saved.tell() > MOST_EMBEDDED_BYTES:
        with path.with_suffix(".pt").open("xb") as file:
            file.write(saved.getbuffer())
        return ['inputs = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)']
    return [
        f"saved = {base64.b64encode(saved.getbuffer()).decode()!r}",
        "inputs = torch.load(io.BytesIO(base64.b64decode(saved)), weights_only=True)",
    ]


def _text(
    excerpt: Excerpt, options: Options, heading: str, data: Mapping[int, Any] | None, path: Path
) -> str:
    listing = _Listing(excerpt)
    if data is not None and all(value in data for value in listing.inputs):
        inputs = _saved_inputs([data[value].detach() for value in listing.inputs], path)
    else:
        inputs = [_MADE_UP, "inputs = []"]
        for value in listing.inputs:
            x = excerpt.reading.layout(value, excerpt.symbols)
            assert x is not None
            inputs.append(
                f"inputs.append(made_up({x.sizes}, {x.strides}, {x.dtype}, {x.device!r}))"
            )
    inputs += [f"inputs.append(torch.empty({length}, 0))" for length in listing.carriers]
    inputs += [f"{_torch_private.MARK_DYNAMIC}(inputs[{i}], {dim})" for i, dim in listing.marks]
    # What is left of attention was declined before, with more to go on.
    disabled = options.disable | {"attention", "attention_call"}
    if excerpt.is_rewritten:
        disabled |= {*_core.rewrite_names()}
    return _TEMPLATE.format(
        # Two lines down, where no comment can name the file's encoding.
        heading="\n".join(map(_comment, ["Written by Ferrite.", "", *heading.split("\n")])),
        parameters=", ".join(listing.parameters),
        body=textwrap.indent("\n".join(listing.body), "    "),
        inputs="\n".join(inputs),
        options={name: getattr(options, name) for name in _OPTIONS} | {"disable": sorted(disabled)},
    )


def write(
    name: str,
    excerpt: Excerpt,
    options: Options,
    heading: str,
    data: Mapping[int, Any] | None = None,
) -> tuple[Path | None, str]:
    """Returns the script and a sentence about it. Without `data`, its inputs are made up."""
    try:
        if folder := dump.folder():
            folder.mkdir(parents=True, exist_ok=True)
        descriptor, location = tempfile.mkstemp(".py", f"ferrite_{name}_", folder)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(_text(excerpt, options, heading, data, Path(location)))
    except Exception as error:  # it must not hide the fault that it is about
        return None, f"No script to reproduce it could be written: {error}"
    return Path(location), f"To reproduce it, run: python {location}"
