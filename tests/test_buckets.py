"""One dynamic compilation at every size: buckets, tuning ahead and searches."""

import itertools
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

import ferrite
from against_eager import assert_values_match, compile_whole
from ferrite import _core

MOST_ELEMENTS = 1 << 23
SERIAL_NUMBERS = itertools.count(1)
NOTE = re.compile(r"\(row (?P<row>[\d.]+), breadth (?P<breadth>[\d.]+), .*\) runs as `(?P<as>.*)`")


@pytest.fixture
def notes(caplog):
    """The bucket and tiling of each variant made so far."""
    caplog.set_level(logging.DEBUG, "ferrite")
    return lambda: [note for line in caplog.messages if (note := NOTE.search(line))]


def work():
    counters = _core.counters()
    return counters.variants, counters.builds, counters.timed_launches


def ends_of(step):
    """`17..32` has two, and the open `33..` one."""
    return [max(int(end), 2) for end in step.split("..") if end]


def unshared(program):
    """Equal kernels are shared within a process, and a fresh constant makes this one differ."""
    scale = 1 + next(SERIAL_NUMBERS) / 1024
    # Only a literal stays constant under dynamic=True.
    return eval(f"lambda x: program(x * {scale})", {"program": program})


@pytest.mark.parametrize(
    ("program", "shape_of"),
    [
        pytest.param(lambda x: x.softmax(1), lambda row, breadth: (breadth, row), id="rows"),
        pytest.param(
            lambda x: x.mean(0),
            lambda row, breadth: (row, breadth),
            id="columns",
            marks=pytest.mark.long,
        ),
    ],
)
@pytest.mark.long
def test_both_sides_of_every_boundary_after_tuning_ahead(device, notes, program, shape_of):
    program = unshared(program)
    compiled = compile_whole(program, dynamic=True, options={"tune_ahead": True, "search": "none"})
    compiled(randn(5, 7, device=device))
    prepared = work()
    corners = {
        shape_of(row, breadth)
        for note in notes()
        for row in ends_of(note["row"])
        for breadth in ends_of(note["breadth"])
    }
    assert len(corners) > 50

    memory = randn(MOST_ELEMENTS + 1, device=device)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in sorted(corners):
            if rows * columns <= MOST_ELEMENTS:
                x = memory[: rows * columns].view(rows, columns).detach()
                torch.testing.assert_close(compiled(x), program(x), rtol=1e-4, atol=1e-6)
        unaligned = memory[1:101].view(4, 25).detach()
        assert_values_match(compiled(unaligned), program(unaligned))
    assert work() == prepared


def test_several_symbolic_axes_in_each_feature(device, notes):
    program = unshared(lambda x: x.transpose(0, 1).sum((2, 3)))
    compiled = compile_whole(program, dynamic=True)
    compiled(randn(2, 3, 5, 7, device=device))
    compiled(randn(2, 3, 64, 4096, device=device))
    made = len(notes())
    # The same products from other factors.
    for shape in [(3, 2, 7, 5), (3, 2, 4096, 64)]:
        x = randn(shape, device=device)
        assert_values_match(compiled(x), program(x))
    assert made == len(notes()) == 2


def test_sizes_zero_and_one_in_the_same_kernels(device):
    """PyTorch makes a new graph for these sizes, unless they depend on data."""

    def program(x, keep):
        kept = x[keep]
        return kept.softmax(1), kept.sum(0), kept.sum()

    compiled = compile_whole(program)
    x = randn(300, 40, device=device)
    compiled(x, torch.ones(300, dtype=torch.bool, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (0, 1, 2):
            keep = torch.arange(300, device=device) < count
            for got, want in zip(compiled(x, keep), program(x, keep), strict=True):
                assert_values_match(got, want)


def test_boundaries_are_in_units_of_the_dynamic_axis(device, notes):
    x = randn(2, 60, 24, device=device)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=3000)
    compile_whole(unshared(lambda x: x.sum(1)), options={"tune_ahead": True, "search": "none"})(x)
    ends = {end for note in notes() for end in ends_of(note["breadth"])}
    assert len(ends) > 4
    assert all(end % 24 == 0 for end in ends)
    assert (min(ends), max(ends)) == (2 * 24, 3000 * 24)


def test_the_first_shape_does_not_matter(device, notes):
    def tilings_after(shapes):
        torch.compiler.reset()
        known = len(notes())
        compiled = compile_whole(
            unshared(lambda x: x.sum(1)), dynamic=True, options={"search": "none"}
        )
        for shape in shapes:
            compiled(randn(shape, device=device))
        return {(note["row"], note["breadth"]): note["as"] for note in notes()[known:]}

    shapes = [(3, 40), (2, 1_000_000), (5000, 300)]
    upwards = tilings_after(shapes)
    assert len(set(upwards.values())) > 1
    assert tilings_after([(5001, 301), (2, 999_968), (4, 44)]) == upwards


def test_a_wide_search_leaves_tensors_and_generators_alone(device):
    def program(table, ids, total):
        total += F.embedding(ids, table).sum(1)

    table, ids = randn(5000, 64, device=device), randint(5000, (40, 9), device=device)
    total = torch.zeros(40, 64, device=device)
    generator = torch.cuda if device == "cuda" else torch
    state, before = generator.get_rng_state(), _core.counters()

    compile_whole(program, mode="max-autotune-no-cudagraphs")(table, ids, total)

    assert _core.counters().timed_launches > before.timed_launches
    assert_values_match(total, F.embedding(ids, table).sum(1))
    assert torch.equal(generator.get_rng_state(), state)


def test_screening_spares_most_launches(device):
    x = randn(2048, 2048, device=device)

    def launches(**options):
        before = _core.counters().timed_launches
        compiled = compile_whole(lambda x: x.sum(0), options={"search": "wide", **options})
        assert_values_match(compiled(x), x.sum(0))
        return _core.counters().timed_launches - before

    assert 0 < 3 * launches() < launches(disable=["screening"])


def test_deterministic_never_times(device):
    before = _core.counters()
    options = {"deterministic": True, "search": "wide"}
    compile_whole(unshared(lambda x: x.sum(0)), options=options)(randn(100, 600, device=device))
    after = _core.counters()
    assert (after.variants, after.timed_launches) == (before.variants + 1, before.timed_launches)


def test_a_reduction_past_32_bits_of_points(device):
    """A sum over all pairs, which needs no memory for them."""
    count = 46_400
    assert count**2 > 2**31
    compiled = compile_whole(lambda a, b: (a[:, None] * b).sum(), dynamic=True)
    for size in (10, count):
        a, b = randint(9, (size,), device=device), randint(9, (size + 1,), device=device)
        assert compiled(a, b) == a.sum() * b.sum()


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 24 << 30,
    reason="needs a GPU with 24 GiB",
)
def test_tensors_past_32_bits_of_elements():
    def program(x):
        return x + 1, x.amax(1), x.amax(0)

    compiled = compile_whole(program, dynamic=True)
    with ferrite.explain() as report:
        for rows in (7, 2**19 - 1, 2**19 + 3):
            x = torch.zeros(rows, 4096, dtype=torch.int8, device="cuda")
            x[-3:] = randint(1, 100, (3, 4096), device="cuda")
            for got, want in zip(compiled(x), program(x), strict=True):
                assert torch.equal(got, want)
    assert report.fallbacks == []
