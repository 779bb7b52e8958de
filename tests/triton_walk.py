"""Reads from a Triton kernel's text which indices each of its programs visits, at any size."""

import ast
import itertools
import re
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np

_INDEXING = re.compile(r"program|(start|end|i|m)\d+")


class _Range(np.ndarray):
    """One axis of a tile. Its place among the others does not matter here."""

    def __getitem__(self, _subscripts):
        return self

    def to(self, _dtype):
        return self


class _Number(int):
    def to(self, _dtype):
        return self


def kernel_body(text):
    return [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)][-1].body


def _indexing_in(statements):
    return compile(
        ast.Module(
            [
                statement
                for statement in statements
                if isinstance(statement, ast.Assign)
                and _INDEXING.fullmatch(ast.unparse(statement.targets[0]))
            ],
            [],
        ),
        "<indexing>",
        "exec",
    )


def _unmasked(axis, names):
    indices = np.atleast_1d(np.asarray(names[f"i{axis}"]))
    if f"m{axis}" in names:
        indices = indices[np.asarray(names[f"m{axis}"])]
    assert (np.diff(indices) == 1).all()
    return range(indices[0], indices[-1] + 1) if len(indices) else range(0)


def _joined(runs):
    """One range, or None unless each of them starts where the last has stopped."""
    runs = [run for run in runs if run]
    if any(a.stop != b.start for a, b in itertools.pairwise(runs)):
        return None
    return range(runs[0].start, runs[-1].stop) if runs else range(0)


def _language(program):
    return SimpleNamespace(
        program_id=lambda place: _Number(program[place]),
        arange=lambda start, end: np.arange(start, end).view(_Range),
        full=lambda _shape, value, _dtype: _Number(value),
        minimum=min,
        int32=None,
        int64=None,
    )


def extents_of(launch):
    sizes = dict(launch.sizes)
    return [sizes.get(n) or int(n) for n in re.findall(r"^# i\d+ < (\w+):", launch.text, re.M)]


def visits(launch):
    """For each program and axis: the range of each sweep along it."""
    body = kernel_body(launch.text)
    opening = _indexing_in(body)
    loops = [
        (int(loop.target.id[1:]), ast.unparse(loop.iter), _indexing_in(loop.body))
        for statement in body
        for loop in ast.walk(statement)
        if isinstance(loop, ast.For)
    ]
    rank = len(extents_of(launch))
    for program in itertools.product(*map(range, launch.grid)):
        names = {"tl": _language(program), **dict(launch.sizes)}
        exec(opening, names)
        sweeps = defaultdict(list)
        for axis, steps, indexing in loops:
            tiles = []
            for start in eval(steps, names):
                names[f"t{axis}"] = start
                exec(indexing, names)
                tiles.append(_unmasked(axis, names))
            sweeps[axis].append(_joined(tiles))
        yield [sweeps[axis] or [_unmasked(axis, names)] for axis in range(rank)]


def covers_each_point_once(launch):
    boxes = []
    for axes in visits(launch):
        if any(None in sweeps or len(set(sweeps)) > 1 for sweeps in axes):
            return False
        if all(box := tuple(sweeps[0] for sweeps in axes)):
            boxes.append(box)
    blocks = [sorted(set(along), key=lambda run: run.start) for along in zip(*boxes, strict=True)]
    return Counter(boxes) == Counter(itertools.product(*blocks)) and all(
        _joined(along) == range(extent)
        for along, extent in zip(blocks, extents_of(launch), strict=True)
    )
