"""Seeded spellings of attention, and near misses, on shapes whose axes all have one size.

python random_attention.py --seeds 0:1000 [--device cuda]
"""

import argparse
import random
import sys
import traceback
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from against_eager import check

SIZE = 4
ORDERS = ["bhid", "bihd", "ibhd", "hbid", "bhdi"]


@dataclass(frozen=True)
class Spelling:
    source: str
    is_attention: bool
    dynamic: bool


class Writer:
    """Keeps the letter of each axis of the scores, so that a miss is made only on purpose."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.axes = "bhij"
        self.miss = self.pick(*[None] * 6, "softmax", "contraction", "shared", "fill", "between")

    def pick(self, *choices):
        return self.random.choice(choices)

    def moved(self, name, have, want):
        return f"{name}.permute({[have.index(axis) for axis in want]})"

    def operands(self):
        for name in "qkv":
            self.lines.append(f"{name} = {self.moved(name, self.pick(*ORDERS), 'bhid')}")
            if self.pick(True, False, False):
                self.lines.append(f"{name} = {name}.contiguous()")
        if self.pick(True, False, False):
            wider = self.pick(
                "{}[:, :2].repeat_interleave(2, 1)", "{}[:, :2].repeat(1, 2, 1, 1)", "{}[:, :1]"
            )
            self.lines += [f"{name} = {wider.format(name)}" for name in self.pick("kv", "k", "v")]
            self.lines += [f"{name} = {name}.expand_as(q)" for name in "kv"]
        self.lines.append(self.pick("pass", "q = q * 0.5", "k = k / 3", "q = q * scale"))

    def contract(self, result, left, left_axes, right, right_axes, summed):
        rows, columns = (
            axes.translate({ord(x): "" for x in "bh" + summed}) for axes in (left_axes, right_axes)
        )
        if self.pick(True, False):
            left, left_axes, rows, right, right_axes, columns = (
                right,
                right_axes,
                columns,
                left,
                left_axes,
                rows,
            )
        batch = self.pick("bh", "hb")
        first = self.moved(left, left_axes, batch + rows + summed)
        second = self.moved(right, right_axes, batch + summed + columns)
        self.axes = batch + rows + columns
        expression = self.pick(
            f"{first} @ {second}",
            f"torch.bmm({first}.flatten(0, 1), {second}.flatten(0, 1)).unflatten(0, q.shape[:2])",
            f"torch.einsum('{left_axes},{right_axes}->{self.axes}', {left}, {right})",
        )
        self.lines.append(f"{result} = {expression}")

    def side(self, name):
        """A tensor that varies along some of the scores' axes."""
        return f"{name}[{', '.join(self.pick(':', ':', ':1') for _ in self.axes)}]"

    def triangle(self):
        rows, columns = (
            f"torch.arange(n, device=q.device).view({[-1 if x == axis else 1 for x in self.axes]})"
            for axis in self.pick("ij", "ij", "ij", "ji", "ih", "bj")
        )
        return f"({columns} > {rows} + {self.pick(0, 0, 0, 1, SIZE)})"

    def shuffle(self, name):
        order = "".join(self.random.sample(self.axes, 4))
        copy = self.pick("", ".contiguous()", ".reshape(n * n, n, n).view(n, n, n, n)")
        self.lines.append(f"{name} = {self.moved(name, self.axes, order)}{copy}")
        self.axes = order

    def adjust(self):
        masked = False
        for _ in range(self.pick(0, 1, 2, 2, 3, 4)):
            kind = self.pick("scale", "bias", "mask", "view")
            if kind == "view":
                self.shuffle("s")
            elif kind == "bias":
                bias = self.side("bias")
                self.lines.append(
                    self.pick(f"s = s + {bias}", f"s = {bias} + s", f"s = s - {bias}")
                )
            elif kind == "scale" and not masked:
                self.lines.append(self.pick("s = s / 2", "s = 0.7 * s", "s = s / scale", "s = -s"))
            elif kind == "mask" and not masked:
                masked = True
                hidden = self.pick(self.triangle(), self.side("flags"))
                fill = self.pick("-1e9", "torch.finfo(s.dtype).min")
                self.lines.append(
                    self.pick(
                        f"s = s.masked_fill({hidden}, {fill})",
                        f"s = torch.where({hidden}, {fill}, s)",
                        f"s = torch.where(~{hidden}, s, {fill})",
                        f"s = s + {hidden} * {fill}",
                    )
                )
        if self.miss == "fill":
            self.lines.append(f"s = s.masked_fill({self.side('flags')}, {self.pick(0, -3)})")

    def spelling(self):
        self.operands()
        self.contract("s", "q", "bhid", "k", "bhjd", "d")
        self.adjust()
        over = self.pick(*"bhi") if self.miss == "softmax" else "j"
        self.lines.append(f"w = F.softmax(s, {self.axes.index(over) - self.pick(0, 4)})")
        if self.pick(True, False, False):
            self.shuffle("w")
        if self.miss == "between":
            self.lines.append(self.pick("w = w * w", "w = w.flip(-1)", "w = w + 1"))
        if self.miss == "contraction":
            other = self.pick(*"bhi")
            self.axes = self.axes.translate({ord("j"): other, ord(other): "j"})
        self.contract("out", "w", self.axes, "v", "bhjd", "j")
        if self.pick(True, False):
            self.shuffle("out")
        extra = self.pick(" + w", ", s", ", w.sum()") if self.miss == "shared" else ""
        body = "\n    ".join(["n = q.shape[0]", *self.lines, f"return out{extra}"])
        source = f"def program(q, k, v, bias, flags, scale):\n    {body}\n"
        return Spelling(source, self.miss is None, self.pick(False, False, False, True))


def check_spelling(seed, device):
    spelling = Writer(seed).spelling()
    names = {"torch": torch, "F": F}
    exec(spelling.source, names)
    torch.compiler.reset()
    torch.manual_seed(seed)
    shape = (SIZE,) * 4
    operands = [torch.randn(shape, requires_grad=True) for _ in range(3)]
    extras = torch.randn(shape), torch.rand(shape) < 0.5, torch.tensor(1.5)
    try:
        report = check(
            names["program"],
            *operands,
            *extras,
            device=device,
            lowered=False,
            dynamic=spelling.dynamic,
        )
        assert report.rewrites.get("attention", 0) == spelling.is_attention, report
    except Exception as error:
        error.add_note(f"# seed {seed}, dynamic={spelling.dynamic}\n{spelling.source}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:200", help="first:end, the end left out")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    seeds, failed = range(*map(int, options.seeds.split(":"))), []
    for seed in seeds:
        try:
            check_spelling(seed, options.device)
        except Exception:
            traceback.print_exc(limit=-2)
            failed.append(seed)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} passed; failing seeds: {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
