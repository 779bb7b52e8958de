"""Random programs of views, pointwise operators and reductions, whose results are rounded.

Each proposed statement is run as it stands, and again in float64 with noise the size of a
rounding error. It is kept only where the two agree, so any sound order of evaluation passes.
"""

import math
import re
from dataclasses import dataclass
from itertools import zip_longest

import torch

from against_eager import typical_size
from program_text import Chooser, Program, scope

DTYPES = ("float32",) * 6 + ("float16", "bfloat16", "bfloat16", "float64", "int32", "int64")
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


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple  # in the first call
    dtype: torch.dtype
    exact: bool
    tolerance: float

    def __str__(self):
        return self.name


class Generator(Chooser):
    """Each proposal returns an expression, and whether it is exact for exact operands."""

    def __init__(self, seed):
        super().__init__(seed)
        self.noise = torch.Generator().manual_seed(seed)
        self.actual = [scope() for _ in self.sizes]
        self.noisy = [scope() for _ in self.sizes]
        self.values, self.inputs, self.statements = {}, [], []
        self.unused = []

    def add_input(self):
        name, dtype = f"x{len(self.inputs)}", self.pick(*DTYPES)
        expression = self.input_expression(dtype, may_broadcast=bool(self.inputs))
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
        proposals = [self.view, self.reshape, self.unary, self.binary, self.reduction] * 2
        proposals += [self.binary, self.two_views, self.cast, self.row, self.join, self.gather]
        length = self.random.randint(3, 12)
        while len(self.statements) < length:
            x = self.operand()
            self.try_statement(
                *self.pick(*(proposals if x.shape else (self.unary, self.binary)))(x)
            )
        also = self.pick(*list(self.values.values())[len(self.inputs) :])
        results = tuple(x.name for x in dict.fromkeys([*self.unused, also]))
        tolerances = {name: x.tolerance for name, x in self.values.items()}
        lines = tuple(self.inputs), tuple(self.statements)
        return Program(self.seed, self.sizes, *lines, results, tolerances)


def broadcast_elements(operands):
    shapes = [reversed(x.shape) for x in operands]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def agrees(result, shadow, tolerance):
    if not 0 < result.numel() <= MAX_ELEMENTS or result.dim() > 5:
        return False
    result, shadow = result.double(), shadow.double()
    allowed = tolerance * (result.abs() + typical_size(result))
    return result.abs().max() <= MAX_MAGNITUDE and ((result - shadow).abs() <= allowed).all()
