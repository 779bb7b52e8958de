"""Seeded random programs of views, pointwise operators and reductions, checked against eager.

    python tests/random_programs.py --seeds 0:1000 [--device cuda] [--show]

Each proposed statement is run as it stands, and again in float64 with noise the size of a
rounding error. It is kept only where the two agree, so any sound order of evaluation passes.
"""

import argparse
import math
import random
import re
import sys
import traceback
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.nn.functional as F

import ferrite
from against_eager import assert_values_match, compile_whole, significant_strides, typical_size

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 31, 32, 33, 64, 100, 128, 197, 256, 261)
LONG_SIZES = (512, 1000, 1024, 1031, 2048, 4096, 4099)
DTYPES = ("float32",) * 6 + ("float16", "bfloat16", "bfloat16", "float64", "int32", "int64")
MAX_INPUT_ELEMENTS = 40_000
MAX_ELEMENTS = 200_000
MAX_MAGNITUDE = 1e4

# By the coarsest type that a value has passed through.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Each of these gives the same bits in any compiler, if its operands do.
EXACT_UNARY = ("-{x}", "{x}.abs()", "{x}.relu()", "{x}.clamp(-1, 1)", "{x}.clone()", "{x} * 2")
EXACT_BINARY = ("torch.maximum({x}, {y})", "torch.minimum({x}, {y})")
# A rounding error would flip these, so their operands must be exact.
STEP_UNARY = ("{x}.floor()", "{x}.int()", "({x} > 0).long()", "{x}.long() % 3", "{x}.int() // 2")
STEP_BINARY = ("torch.where({x} > 0, {x}, {y})", "({x} <= {y}).float()")
ROUNDED_UNARY = (
    "{x}.tanh()",
    "{x}.sigmoid()",
    "{x}.sin()",
    "{x}.erf()",
    "(-{x}.abs()).exp()",
    "({x}.abs() + 1).log()",
    "({x} * {x} + 1).rsqrt()",
    "F.gelu({x})",
    "F.silu({x})",
    "{x} * 0.3 + 1",
)
ROUNDED_BINARY = ("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / ({y}.abs() + 1)")


def sample(shape, dtype, seed, device):
    """Multiples of 1/8, which every float type holds exactly, or small integers."""
    values = torch.randint(-16, 17, shape, generator=torch.Generator().manual_seed(seed))
    return (values / 8 if dtype.is_floating_point else values // 4).to(device, dtype)


def scope():
    return {"torch": torch, "F": F, "sample": sample}


@dataclass(frozen=True)
class Program:
    """`source` defines `arguments(sizes, device)` and `program(*arguments)`."""

    seed: int
    source: str
    sizes: tuple  # one entry for each call
    tolerances: tuple  # one entry for each result

    @property
    def dynamic(self):
        return len(self.sizes) > 1

    def define(self):
        names = scope()
        exec(compile(self.source, f"<random program {self.seed}>", "exec"), names)
        return names["program"], names["arguments"]

    def __str__(self):
        return f"# seed {self.seed}, dynamic={self.dynamic}, sizes {self.sizes}\n{self.source}"


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple  # in the first call
    dtype: torch.dtype
    exact: bool
    tolerance: float

    def __str__(self):
        return self.name


class Generator:
    """Each proposal returns an expression, and whether it is exact for exact operands."""

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.noise = torch.Generator().manual_seed(seed)
        self.sizes = self.choose_sizes()
        self.actual = [scope() for _ in self.sizes]
        self.noisy = [scope() for _ in self.sizes]
        self.values, self.inputs, self.statements = {}, [], []
        self.unused = []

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

    def add_input(self):
        name, dtype = f"x{len(self.inputs)}", self.pick(*DTYPES)
        axes = [f"sizes[{axis}]" for axis in range(len(self.sizes[0]))]
        if self.inputs and self.random.random() < 0.4:
            axes = [self.pick(axis, axis, "1") for axis in axes][self.random.randrange(len(axes)) :]
        layout = self.pick("", "", "", "[..., ::2]", "[..., 1:]", ".transpose(0, -1)")
        if layout == "[..., ::2]":
            axes[-1] += " * 2"
        elif layout == "[..., 1:]":
            axes[-1] += " + 1"
        elif layout:
            axes[0], axes[-1] = axes[-1], axes[0]
        seed = self.random.randrange(1000)
        expression = f"sample([{', '.join(axes)}], torch.{dtype}, {seed}, device){layout}"
        for sizes, actual, noisy in zip(self.sizes, self.actual, self.noisy, strict=True):
            x = actual[name] = eval(expression, scope() | {"sizes": sizes, "device": "cpu"})
            noisy[name] = x.double() if x.is_floating_point() else x
        x = self.actual[0][name]
        self.values[name] = Value(name, tuple(x.shape), x.dtype, True, TOLERANCE.get(x.dtype, 0))
        self.inputs.append(f"{name} = {expression}")

    def operand(self):
        """Mostly a recent value, so that chains grow long."""
        values = list(self.values.values())
        return values[-1] if self.random.random() < 0.6 else self.pick(*values)

    def axis(self, x):
        return self.random.randrange(max(len(x.shape), 1))

    def other_axis(self, x, axis):
        return self.pick(*([other for other in range(len(x.shape)) if other != axis] or [axis]))

    def size(self, x, axis):
        return f"{x}.shape[{axis}]" if len(self.sizes) > 1 else x.shape[axis]

    def view(self, x):
        axis, rank = self.axis(x), len(x.shape)
        before = ":, " * axis
        expanded = [-1] * axis + [self.pick(2, 3, 8)] + [-1] * (rank - axis)
        return self.pick(
            f"{x}.permute({self.random.sample(range(rank), rank)})",
            f"{x}.transpose({axis}, {self.other_axis(x, axis)})",
            f"{x}.flip({axis})",
            f"{x}[{before}{self.pick('1:', ':-1', '::2', '1::3', '2:-1', '0', '-1')}]",
            f"{x}.unsqueeze({axis}).expand({expanded})",
            f"{x}.roll({self.pick(1, -3)}, {axis})",
            f"{x}.repeat_interleave({self.pick(2, 3)}, {axis})",
        ), True

    def reshape(self, x):
        axis, count = self.axis(x), math.prod(x.shape)
        factor = self.pick(*(n for n in range(1, 65) if count % n == 0))
        source = self.pick(f"{x}", f"{x}.transpose({axis}, {self.other_axis(x, axis)})")
        return self.pick(
            f"{source}.reshape({factor}, -1)",
            f"{source}.reshape(-1, {factor})",
            f"{source}.reshape({self.size(x, axis)}, -1)",
            f"{source}.flatten({axis})",
            f"{source}.unflatten({axis}, ({self.pick(2, 3, 4, 8)}, -1))",
        ), True

    def two_views(self, x):
        return f"{x} + {self.operand()}.transpose(0, -1).reshape({x}.shape)", False

    def unary(self, x):
        if self.random.random() < 0.6:
            return self.pick(*ROUNDED_UNARY).format(x=x), False
        return self.pick(*EXACT_UNARY, *(STEP_UNARY if x.exact else ())).format(x=x), True

    def binary(self, x):
        y = self.pick(*([value for value in self.values.values() if value != x] or [x]))
        if self.random.random() < 0.75:
            return self.pick(*ROUNDED_BINARY).format(x=x, y=y), False
        steps = STEP_BINARY if x.exact and y.exact else ()
        return self.pick(*EXACT_BINARY, *steps).format(x=x, y=y), True

    def cast(self, x):
        dtype = self.pick("float32", "float32", "float64", "float16", "bfloat16")
        return f"{x}.to(torch.{dtype})", True

    def reduction(self, x):
        axes = sorted({self.axis(x) for _ in range(self.pick(1, 1, 2, 3))})
        name = self.pick(
            "sum", "sum", "mean", "var", "amax", "amin", "argmax" if x.exact else "sum"
        )
        keep = self.pick("", ", keepdim=True")
        extra = ", correction=0" if name == "var" else ""
        over = axes[0] if len(axes) == 1 or name == "argmax" else axes
        return f"{x}.{name}({over}{extra}{keep})", name in ("amax", "amin", "argmax")

    def row(self, x):
        axis = self.pick(-1, self.axis(x))
        return self.pick(
            f"{x}.softmax({axis})",
            f"{x}.log_softmax({axis})",
            f"{x} - {x}.mean({axis}, keepdim=True)",
            f"F.layer_norm({x}, {x}.shape[-1:])",
            # Eager's running sum on a GPU rounds to the half type as it goes.
            f"{x}.float().cumsum({axis})",
        ), False

    def join(self, x):
        y, widths = self.operand(), [self.pick(0, 1, 2, 5) for _ in range(self.pick(2, 4))]
        return self.pick(
            f"torch.cat(({x}, {y}), {self.axis(x)})",
            f"torch.cat(({y}, {x}, -{y}), {self.axis(x)})",
            f"torch.stack(({x}, {y}), {self.axis(x)})",
            f"F.pad({x}, {widths}, value={self.pick(0, 1, -2)})",
        ), True

    def gather(self, x):
        axis, y = self.axis(x), self.pick(*(v for v in self.values.values() if v.exact))
        index = f"({y} * 8).long() % {self.size(x, axis)}"
        return self.pick(
            f"{x}.gather({axis}, {index})",
            f"{x}.index_select({axis}, ({index}).flatten()[:{self.pick(1, 5, 32)}])",
            f"{x}[{':, ' * axis}({index}).flatten()[:{self.pick(3, 16)}] - 1]",
        ), True

    def perturbed(self, x, tolerance):
        size = tolerance / (8 if tolerance > 1e-3 else 200)
        return x * (1 + size * (2 * torch.rand(x.shape, generator=self.noise, dtype=x.dtype) - 1))

    def try_statement(self, expression, exact):
        """Adds the statement if it is valid, of modest size and well conditioned in every call."""
        operands = [self.values[name] for name in re.findall(r"\b[xv]\d+\b", expression)]
        if broadcast_elements(operands) > MAX_ELEMENTS:
            return
        try:
            results = [eval(expression, names) for names in self.actual]
            wide = re.sub(r"torch\.b?float\d+", "torch.float64", expression)
            shadows = [eval(wide.replace(".float()", ".double()"), n) for n in self.noisy]
        except (RuntimeError, IndexError):
            return
        dtype = results[0].dtype
        tolerance = max(TOLERANCE.get(dtype, 0), *(x.tolerance for x in operands))
        exact = all(x.exact for x in operands) and (exact or not dtype.is_floating_point)
        if exact:
            # A cast or a promotion may have rounded, and a compiler may keep the wider value.
            exact = all(r.double().equal(s.double()) for r, s in zip(results, shadows, strict=True))
        if not exact and dtype.is_floating_point:
            shadows = [self.perturbed(s.double(), TOLERANCE[dtype]) for s in shadows]
        if not all(agrees(r, s, tolerance / 2) for r, s in zip(results, shadows, strict=True)):
            return
        name = f"v{len(self.statements)}"
        for names, x in zip(self.actual + self.noisy, results + shadows, strict=True):
            names[name] = x
        self.values[name] = Value(name, tuple(results[0].shape), dtype, exact, tolerance)
        self.statements.append(f"{name} = {expression}")
        self.unused = [x for x in self.unused if x not in operands] + [self.values[name]]

    def program(self):
        for _ in range(self.pick(1, 2, 2, 3)):
            self.add_input()
        parameters = ", ".join(self.values)
        proposals = [self.view, self.reshape, self.unary, self.binary, self.reduction] * 2
        proposals += [self.binary, self.two_views, self.cast, self.row, self.join, self.gather]
        length = self.random.randint(3, 12)
        while len(self.statements) < length:
            x = self.operand()
            self.try_statement(
                *self.pick(*(proposals if x.shape else (self.unary, self.binary)))(x)
            )
        also = self.pick(*list(self.values.values())[len(self.inputs) :])
        results = list(dict.fromkeys([*self.unused, also]))
        lines = [
            "def arguments(sizes, device):",
            *(f"    {line}" for line in self.inputs),
            f"    return [{parameters}]\n",
            f"def program({parameters}):",
            *(f"    {line}" for line in self.statements),
            f"    return [{', '.join(x.name for x in results)}]\n",
        ]
        return Program(self.seed, "\n".join(lines), self.sizes, tuple(x.tolerance for x in results))


def broadcast_elements(operands):
    shapes = [reversed(x.shape) for x in operands]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def agrees(result, shadow, tolerance):
    if not 0 < result.numel() <= MAX_ELEMENTS or result.dim() > 5:
        return False
    result, shadow = result.double(), shadow.double()
    allowed = tolerance * (result.abs() + typical_size(result))
    return result.abs().max() <= MAX_MAGNITUDE and ((result - shadow).abs() <= allowed).all()


def generate(seed):
    return Generator(seed).program()


def check_program(program, device="cpu", compiler=compile_whole, lowered=True, **settings):
    """Compares `compiler(function, dynamic=..., **settings)` with eager; returns the report."""
    function, arguments = program.define()
    torch.compiler.reset()
    try:
        with ferrite.explain() as report:
            compiled = compiler(function, dynamic=program.dynamic, **settings)
            for sizes in program.sizes:
                got, want = (f(*arguments(sizes, device)) for f in (compiled, function))
                triples = zip(got, want, program.tolerances, strict=True)
                for position, (ours, eager, tolerance) in enumerate(triples):
                    label = f"result {position} at sizes {sizes}"
                    assert_values_match(ours, eager, label, tolerance)
                    assert significant_strides(ours) == significant_strides(eager), label
        assert not (lowered and report.fallbacks), f"fell back on {report.fallbacks}"
    except Exception as error:
        error.add_note(str(program))
        raise
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:200", help="first:end, the end left out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", action="store_true", help="print each program before it runs")
    options = parser.parse_args()
    seeds, failed = range(*map(int, options.seeds.split(":"))), []
    for seed in seeds:
        program = generate(seed)
        if options.show:
            print(program, flush=True)
        try:
            check_program(program, options.device)
        except Exception:
            traceback.print_exc(limit=-3)
            failed.append(seed)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} passed; failing seeds: {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
