"""Programs that ask for strides, which Dynamo answers before Ferrite gets the graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn


def channels_last():
    return randn(2, 3, 5, 4).permute(0, 3, 1, 2)


def windows(y):
    shape = (*y.shape[:-1], y.shape[-1] - 1, 2)
    return y.as_strided(shape, (*y.stride(), y.stride(-1))).sum(-1)


def branch(y):
    return y + 1 if y.is_contiguous() else y - 1


def order(y):
    return y.sum(y.dim_order()[-1])


MISTRACED = {
    "copysign": lambda x: torch.copysign(x, torch.ones(x.shape, device=x.device)),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "resize": lambda x: F.interpolate(x[0].mT, scale_factor=2),
}


@pytest.mark.parametrize("name", MISTRACED)
def test_windows_are_cut_at_eagers_strides(check, name):
    make = MISTRACED[name]
    check(lambda x: windows(make(x)), channels_last(), lowered=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("ask", [branch, order])
def test_the_answer_is_eagers_and_the_report_says_why(check, ask, dynamic):
    def program(x):
        return ask(MISTRACED["copysign"](x))

    report = check(program, channels_last(), lowered=False, dynamic=dynamic)
    assert "graph" in report.fallbacks
    assert "copysign" in str(report)


def test_a_question_about_a_well_traced_tensor_is_compiled(check):
    check(lambda x: windows(x.sin().mul_(2)) + branch(x.cos())[..., 1:], channels_last())


def test_the_stride_of_a_layer_is_no_question(check):
    pool = nn.MaxPool2d(2)
    check(lambda x: pool(MISTRACED["copysign"](x)), channels_last())
