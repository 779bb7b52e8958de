"""Random programs that write through views, alias, index and mix types.

Every number stays an integer that all types hold exactly, so nothing may differ from eager: not a
result, a stride, which tensors share memory, or a byte of an argument's storage.
"""

import itertools
from dataclasses import dataclass

import torch

from program_text import Chooser, Program, names_in, scope

FLOATS = ("float16", "bfloat16", "float32", "float32", "float64")
DTYPES = (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64", "int64")
MAX_ELEMENTS = 100_000
# bfloat16 holds the integers up to 256, and a sum's partial results must fit too.
MAX_MAGNITUDE = 100
MOST_SCATTERED = 16
MOST_TRIES = 200


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple  # in the first call

    def __str__(self):
        return self.name


class Generator(Chooser):
    """A proposal is an expression that gives a new value, or a statement that writes to `x`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.inputs, self.statements, self.values = [], [], []

    def operand(self):
        return self.values[-1] if self.random.random() < 0.4 else self.pick(*self.values)

    def like(self, x):
        """Something that is likely to broadcast to `x`."""
        fitting = [y for y in self.values if y.shape == x.shape[len(x.shape) - len(y.shape) :]]
        y, axis = self.pick(*fitting), self.axis(x)
        return self.pick(
            f"{y}",
            f"{y}",
            f"{y}.flip({self.axis(y)})",
            f"({y} + 1)",
            f"{x}.amax({axis}, keepdim=True)",
            f"{x}.roll(1, {axis})",
            f"{self.operand()}.flatten()[-1].clone()",
        )

    def indices(self, x, axis, distinct):
        """Where two writes meet, eager does not say which one wins."""
        size = self.size(x, axis)
        if distinct:
            steps = (
                f"torch.arange({self.pick(0, 1)}, {size}, {self.pick(1, 2, 3)}, device={x}.device)"
            )
            return self.pick(steps, f"{steps}.flip(0)")
        return f"({self.operand()}.flatten()[:{self.pick(1, 3, MOST_SCATTERED)}].long() % {size})"

    def part(self, x):
        axis = self.axis(x)
        cut = self.pick("1:", ":-1", "::2", "1::3", "2:-1", "0", "-1", ":1", "None")
        return f"{x}[{':, ' * axis}{cut}]"

    def view(self, x):
        axis, rank = self.axis(x), len(x.shape)
        other = self.other_axis(x, axis)
        return self.pick(
            self.part(x),
            self.part(x),
            f"{x}.permute({self.random.sample(range(rank), rank)})",
            f"{x}.transpose({axis}, {other})",
            f"{x}.diagonal({self.pick(0, 1, -1)}, {axis}, {other})",
            f"{x}.flatten({axis})",
            f"{x}.unflatten({axis}, ({self.pick(2, 3, 4)}, -1))",
            f"{x}.chunk({self.pick(2, 3)}, {axis})[{self.pick(0, 1)}]",
            f"{x}.unfold({axis}, 2, {self.pick(1, 2, 3)})",
            f"{x}.unsqueeze(0).expand(2, *{x}.shape)",
            f"{x}.contiguous()",
            f"{x}.to(torch.{self.pick(*DTYPES)})",
        )

    def compute(self, x):
        y, axis = self.like(x), self.axis(x)
        return self.pick(
            f"{x} {self.pick('+', '-', '*', '<', '==', '&', '|', '^')} {y}",
            f"{x} {self.pick('+', '*', '//', '%', '>')} {self.pick(2, -3, 2.0)}",
            f"torch.{self.pick('maximum', 'minimum', 'logical_and')}({x}, {y})",
            f"torch.where({x} > 0, {y}, {self.pick(x, 1, -2.0)})",
            f"{x}.{self.pick('clone', 'abs', 'sign', 'neg', 'tril', 'logical_not')}()",
            f"{x}.{self.pick('sum', 'amax', 'argmin', 'any', 'all')}({axis})",
            f"{x}.float().cumsum({axis})",
            f"torch.{self.pick('cat', 'stack')}(({x}, {y}), {axis})",
            f"torch.{self.pick('zeros', 'ones')}_like({x})",
            f"F.pad({x}, ({self.pick(-1, 0, 2)}, {self.pick(-1, 1)}), value=1)",
        )

    def gather(self, x):
        axis = self.axis(x)
        index, along = self.indices(x, axis, False), f"{self.like(x)}.long() % {self.size(x, axis)}"
        return self.pick(
            f"{x}[{':, ' * axis}{index} - 1]",
            f"{x}[{index}[:, None], ..., {self.indices(x, len(x.shape) - 1, False)}]",
            f"{x}.index_select({axis}, {index})",
            f"{x}.gather({axis}, {along})",
        )

    def write(self, x):
        y, part = self.like(x), self.part(x)
        return self.pick(
            f"{x}.{self.pick('add_', 'sub_', 'mul_', 'copy_', 'copy_')}({y})",
            f"{x}.{self.pick('zero_()', 'neg_()', 'fill_(3)', 'clamp_(0, 1)', 'add_(1)')}",
            f"{x}.masked_fill_({y} > 0, {self.pick(0, 1)})",
            f"{part} = {self.pick(1, part.replace(x.name, y, 1))}",
            f"{part} += 1",
            f"{x}[{y}.expand_as({x}) > 0] = 1",
            f"torch.maximum({y}, {x}, out={x})",
        )

    def scatter(self, x):
        axis = self.axis(x)
        some, distinct = (self.indices(x, axis, flag) for flag in (False, True))
        before, y = ":, " * axis, f"{self.like(x)}.to({x}.dtype).expand_as({x})"
        small = f"{y}.clamp(-1, 1)"
        along = f"({y}.long() % {self.size(x, axis)}).narrow({axis}, 0, 1)"
        return self.pick(
            f"{x}[{before}{distinct}] = {y}.index_select({axis}, {distinct}).flip({axis})",
            f"{x}[{before}{some}] = 1",
            f"{x}.index_copy_({axis}, {distinct}, {y}.index_select({axis}, {distinct}) + 1)",
            f"{x}.index_add_({axis}, {some}, {small}.index_select({axis}, {some}))",
            f"{x}.index_put_(({self.indices(x, 0, False)},), {small}[0], accumulate=True)",
            f"{x}.{self.pick('scatter_', 'scatter_add_')}({axis}, {along}, {small})",
        )

    def tensors_after(self, inputs, statements):
        """By name, in the first call. None if eager refuses, or a number leaves the exact range."""
        calls = []
        for sizes in self.sizes:
            names = scope() | {"sizes": sizes, "device": "cpu"}
            try:
                exec("\n".join(inputs + statements), names)
            except (RuntimeError, IndexError, TypeError, NotImplementedError):
                return None
            calls.append({name: x for name, x in names.items() if isinstance(x, torch.Tensor)})
        return calls[0] if all(is_modest(x) for call in calls for x in call.values()) else None

    def try_line(self, lines, line, name=None):
        lines.append(f"{name} = {line}" if name else line)
        if (tensors := self.tensors_after(self.inputs, self.statements)) is None:
            lines.pop()
        elif name:
            self.values.append(Value(name, tuple(tensors[name].shape)))
        return tensors

    def program(self):
        count = self.pick(1, 2, 2, 3)
        tries = itertools.count()
        while len(self.inputs) < count:
            if next(tries) == MOST_TRIES:  # no input of these sizes is modest
                self.sizes, tries = self.choose_sizes(), itertools.count()
            if self.inputs and self.random.random() < 0.1:
                expression = self.part(self.pick(*self.values))
            else:
                expression = self.input_expression(self.pick(*DTYPES), bool(self.inputs), "whole")
            self.try_line(self.inputs, expression, f"x{len(self.inputs)}")
        tensors, length = self.tensors_after(self.inputs, []), self.random.randint(3, 10)
        while len(self.statements) < length:
            x, name = self.operand(), f"v{len(self.statements)}"
            if not x.shape:
                x = self.values[0]
            proposal = self.pick(
                *[self.view, self.compute, self.write] * 2, self.gather, self.scatter
            )
            if proposal in (self.write, self.scatter):
                name, line = None, proposal(x)
                if overlaps_itself(tensors[x.name]) or reads_what_it_writes(line, tensors):
                    continue
            else:
                line = proposal(x)
            tensors = self.try_line(self.statements, line, name) or tensors
        made = self.values[len(self.inputs) :]
        results = tuple(x.name for x in made if x is made[-1] or self.random.random() < 0.4)
        lines = tuple(self.inputs), tuple(self.statements)
        return Program(self.seed, self.sizes, *lines, results, None)


def is_modest(x):
    return (
        0 < x.numel() <= MAX_ELEMENTS and x.dim() <= 5 and x.double().abs().max() <= MAX_MAGNITUDE
    )


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    return places.as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


def reads_what_it_writes(line, tensors):
    """Through another view, where eager's result depends on the order of its loop."""
    written, *read = (tensors[name] for name in names_in(line.replace("out=", "")))
    if "out=" in line:
        written, read = read[-1], [written, *read]
    storage = written.untyped_storage().data_ptr()
    return any(x is not written and x.untyped_storage().data_ptr() == storage for x in read)
