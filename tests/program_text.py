"""A random program as lines of Python, the choices that all generators make, and shrinking."""

import math
import random
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 31, 32, 33, 64, 100, 128, 197, 256, 261)
LONG_SIZES = (512, 1000, 1024, 1031, 2048, 4096, 4099)
MAX_INPUT_ELEMENTS = 40_000


def sample(shape, dtype, seed, device):
    """Multiples of 1/8, which every float type holds exactly, or small integers."""
    values = torch.randint(-16, 17, shape, generator=torch.Generator().manual_seed(seed))
    return (values / 8 if dtype.is_floating_point else values // 4).to(device, dtype)


def whole(shape, dtype, seed, device):
    return sample(shape, torch.int64, seed, device).abs().sub(dtype.is_signed * 2).to(dtype)


def scope():
    return {"torch": torch, "F": F, "sample": sample, "whole": whole}


def names_in(text):
    return re.findall(r"\b[xv]\d+\b", text)


@dataclass(frozen=True)
class Program:
    seed: int
    sizes: tuple  # one entry for each call
    inputs: tuple  # lines that define x0, x1, ... from `sizes` and `device`
    statements: tuple
    results: tuple  # names
    tolerances: dict | None  # by name; None if all that a caller can see must be exact

    @property
    def dynamic(self):
        return len(self.sizes) > 1

    @property
    def source(self):
        parameters = ", ".join(names_in(line)[0] for line in self.inputs)
        lines = [
            "def arguments(sizes, device):",
            *(f"    {line}" for line in self.inputs),
            f"    return [{parameters}]\n",
            f"def program({parameters}):",
            *(f"    {line}" for line in self.statements),
            f"    return [{', '.join(self.results)}]\n",
        ]
        return "\n".join(lines)

    def define(self):
        names = scope()
        exec(compile(self.source, f"<random program {self.seed}>", "exec"), names)
        return names["program"], names["arguments"]

    def runs_eagerly(self):
        function, arguments = self.define()
        try:
            for sizes in self.sizes:
                function(*arguments(sizes, "cpu"))
        except (NameError, RuntimeError, IndexError):
            return False
        return True

    def __str__(self):
        return f"# seed {self.seed}, dynamic={self.dynamic}, sizes {self.sizes}\n{self.source}"


def _smaller(program):
    """None of these changes a value's conditioning, so a failure stays a real one."""
    if program.dynamic:
        yield replace(program, sizes=program.sizes[:1])
    for part in ("results", "statements", "inputs"):
        lines = getattr(program, part)
        for i in reversed(range(len(lines))):
            yield replace(program, **{part: lines[:i] + lines[i + 1 :]})
    for i, line in reversed(list(enumerate(program.statements))):
        made, *operands = names_in(line)
        if line.startswith(f"{made} = ") and made in program.results:
            results = [name for name in (*program.results, *operands) if name != made]
            statements = program.statements[:i] + program.statements[i + 1 :]
            yield replace(program, statements=statements, results=tuple(dict.fromkeys(results)))


def shrunk(program, fails):
    """A program that still `fails`, from which no line or result can go."""
    while True:
        smaller = (x for x in _smaller(program) if x.statements and x.runs_eagerly() and fails(x))
        if (found := next(smaller, None)) is None:
            return program
        program = found


class Chooser:
    """Where it takes a value, that has a `shape` and prints as its name."""

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.sizes = self.choose_sizes()

    def pick(self, *choices):
        return self.random.choice(choices)

    def choose_sizes(self):
        while True:
            sizes = [self.pick(*SIZES) for _ in range(self.pick(1, 2, 2, 2, 3, 3, 4))]
            if self.random.random() < 0.3:
                sizes[self.random.randrange(len(sizes))] = self.pick(*LONG_SIZES)
            if math.prod(sizes) <= MAX_INPUT_ELEMENTS:
                break
        if self.random.random() < 0.7:
            return (tuple(sizes),)
        # Equal sizes stay equal and ones stay ones, or PyTorch would compile again.
        others = {size: size + self.pick(1, 2, 4) if size > 1 else 1 for size in sizes}
        return tuple(sizes), tuple(others[size] for size in sizes)

    def input_expression(self, dtype, may_broadcast, source="sample"):
        axes = [f"sizes[{axis}]" for axis in range(len(self.sizes[0]))]
        if may_broadcast and self.random.random() < 0.4:
            axes = [self.pick(axis, axis, "1") for axis in axes][self.random.randrange(len(axes)) :]
        layout = self.pick("", "", "", "[..., ::2]", "[..., 1:]", ".transpose(0, -1)")
        if layout == "[..., ::2]":
            axes[-1] += " * 2"
        elif layout == "[..., 1:]":
            axes[-1] += " + 1"
        elif layout:
            axes[0], axes[-1] = axes[-1], axes[0]
        seed = self.random.randrange(1000)
        return f"{source}([{', '.join(axes)}], torch.{dtype}, {seed}, device){layout}"

    def axis(self, x):
        return self.random.randrange(max(len(x.shape), 1))

    def other_axis(self, x, axis):
        return self.pick(*([other for other in range(len(x.shape)) if other != axis] or [axis]))

    def size(self, x, axis):
        return f"{x}.shape[{axis}]" if len(self.sizes) > 1 else x.shape[axis]
