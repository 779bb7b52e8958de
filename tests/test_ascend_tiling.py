"""The benchmark's kernels and sweeps, at their full sizes, as they are tiled for Ascend."""

import re
from dataclasses import replace

import pytest
import torch

from durations import mostly_long
from ferrite._triton import chips
from ferrite._triton.toolchain import form_of
from triton_plans import CASES, launches_of, noting
from triton_walk import covers_each_point_once

# The other chips differ from one of these only in name.
DESCRIPTIONS = list({chip[1:]: chip for chip in chips.NAMED.values()}.values())
MOST_PROGRAMS = 65535


def kernel_text(launch):
    return launch.text.rpartition("@triton.jit")[2].partition("LAUNCH")[0]


def inner_extents_in_bytes(launch):
    """Of the tiles that are loaded or stored along the last dimension."""
    text, types = kernel_text(launch), form_of(launch.text).signature
    last = re.findall(r"(i\d+) = .*tl.arange\(0, (\d+)\)(?:\[(?:None, )+:\])?$", text, re.M)
    return [
        int(tile) * int(re.sub(r"\D", "", types[buffer])) // 8
        for buffer, address in re.findall(r"tl\.(?:load|store)\((b\d+)([^,\n]*)", text)
        for axis, tile in last
        if re.search(rf"\b{axis}\b", address)
    ]


@pytest.mark.parametrize(
    "chip",
    [DESCRIPTIONS[0], *(pytest.param(x, marks=pytest.mark.long) for x in DESCRIPTIONS[1:])],
    ids=lambda chip: chip.name,
)
@pytest.mark.parametrize("name", mostly_long(CASES, 10))
def test_launches_fit_the_chip_and_cover_each_point_once(name, chip):
    launches = launches_of(name, chip)
    assert launches or (name == "embedding_train" and not chip.fuses_gathers)
    for launch in launches:
        live = re.search(r"live tiles take (\d+) of", launch.text)
        assert int(live[1]) <= chip.on_chip_bytes // 2, launch.text
        assert all(extent % 32 == 0 for extent in inner_extents_in_bytes(launch)), launch.text
        x, y, z = launch.grid
        assert x * y * z <= min(chip.cores, MOST_PROGRAMS), launch.text
        assert not re.search(r"^ *[it]\d+ = .*int64", launch.text, re.M), launch.text
        assert covers_each_point_once(launch), launch.text


def test_rows_seen_two_ways_need_no_division():
    (launch,) = launches_of("two_view_softmax", DESCRIPTIONS[0])
    assert not re.search(r"//|%", kernel_text(launch))
    assert inner_extents_in_bytes(launch)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda launch: replace(launch, grid=(launch.grid[0] - 1, 1, 1)),
        lambda launch: replace(launch, text=launch.text.replace("+ block0,", "+ block0 + 1,")),
        lambda launch: replace(launch, text=launch.text.replace("m2 = ", "unused = ")),
    ],
    ids=["a program short", "blocks that overlap", "no mask"],
)
def test_a_wrong_cover_is_noticed(spoil):
    (launch,) = launches_of("two_view_softmax", DESCRIPTIONS[0])
    assert not covers_each_point_once(spoil(launch))


def test_no_tile_is_seen_to_start_before_its_buffer():
    with noting(DESCRIPTIONS[0]) as launches:
        torch.compile(lambda x: torch.cat([x, x + 1], 1), backend="ferrite")(torch.ones(12, 12))
    (launch,) = launches
    loads = re.findall(r"tl\.load\(.*", kernel_text(launch))
    assert not any("+ -" in load for load in loads)
    assert ("n0", 12) in launch.sizes
