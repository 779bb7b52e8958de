from functools import partial

import pytest
import torch

from durations import mostly_long
from program_text import shrunk
from random_programs import SCENARIOS, check_program, generate


@pytest.mark.parametrize("seed", mostly_long(range(20), 8))
def test_random_program(device, seed):
    check_program(generate(seed), device)


@pytest.mark.parametrize("seed", mostly_long(range(12), 4))
def test_random_writes(device, seed):
    # Some releases break the graph at `out=`.
    with_breaks = partial(torch.compile, backend="ferrite")
    assert check_program(generate(seed, "mutation"), device, with_breaks, lowered=False).kernels


@pytest.mark.parametrize("seed", mostly_long(range(4), 1))
@pytest.mark.parametrize("kind", ["outputs", "functions", "state"])
def test_random_scenario(device, kind, seed):
    assert SCENARIOS[kind](seed, device).kernels


@pytest.mark.parametrize("seed", mostly_long(range(8), 4))
def test_random_masks(device, seed):
    assert SCENARIOS["masks"](seed, device).operator_count


@pytest.mark.parametrize("seed", mostly_long(range(12), 3))
def test_random_scores(device, seed):
    assert SCENARIOS["scores"](seed, device).operator_count


@pytest.mark.parametrize("seed", [0, 3, 14, 27, 32])
def test_random_invalid_shapes(device, seed):
    SCENARIOS["invalid_shapes"](seed, device)


def test_a_failure_shrinks_to_the_lines_that_it_needs():
    program = generate(2, "mutation")
    small = shrunk(program, lambda x: "masked_fill_" in x.source)
    assert len(program.statements) > 5
    assert (len(small.inputs), len(small.statements), small.results) == (1, 1, ())


def test_a_seed_names_one_program():
    assert generate(7) == generate(7)
    assert generate(7).source != generate(8).source


def test_a_wrong_result_is_caught_and_shown_with_its_source():
    def off_by_one(function, dynamic):
        return lambda *arguments: [result + 1 for result in function(*arguments)]

    with pytest.raises(AssertionError, match="def program"):
        check_program(generate(0), compiler=off_by_one)
