"""Each repair of PyTorch's tracing has a witness: a test that passes with it and fails without.

Mark it `@pytest.mark.witness("name")`. It then also runs without that repair, as a strict expected
failure, so a PyTorch that no longer needs the repair is noticed. With `fixed_in="2.16"`, that run
must instead pass on that release and later. A witness compares with eager, and must not fail merely
because the report changes.
"""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import compile_whole
from ferrite._repairs.registry import STAGES


def test_every_repair_has_a_witness():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    marked = set(re.findall(r'^@pytest\.mark\.witness\(\s*"(\w+)"', sources, re.MULTILINE))
    assert marked == {x.name for stage in STAGES for x in stage.repairs}


def channels_last():
    return randn(2, 4, 6, 2).permute(0, 3, 1, 2)


@pytest.mark.witness("one_hot_classes", fixed_in="2.16")
def test_a_class_out_of_range():
    with pytest.raises((IndexError, RuntimeError), match=r"range|smaller than"):
        compile_whole(lambda x: F.one_hot(x, 3))(torch.tensor([3]))


@pytest.mark.witness("assertion_without_message")
def test_an_assertion_without_a_message():
    with pytest.raises(RuntimeError, match="nonzero"):
        compile_whole(lambda x: (torch._assert_async(x.any()), x + 1))(torch.zeros(3))


@pytest.mark.witness("stride_questions")
def test_a_question_about_strides(check):
    def scaled(z):
        return z * z.stride(0)

    def program(x, y):
        return scaled(torch.copysign(x, y))

    check(program, randn(5, 4).T, randn(4, 5), lowered=False)


@pytest.mark.witness("resized_memory_format")
def test_a_resized_transpose(check):
    check(lambda x: F.interpolate(x[0].mT, scale_factor=2), channels_last(), dynamic=True)


@pytest.mark.witness("ignored_scale")
def test_a_scale_that_leaves_the_size(check):
    def program(x):
        return F.interpolate(x, scale_factor=1.05, mode="bilinear")

    check(program, randn(1, 4, 10, 13), lowered=False, dynamic=True)


@pytest.mark.witness("write_through_expansion")
def test_a_write_through_an_expansion(check):
    def program(x):
        repeated = x.neg()[None].expand(2, -1)
        repeated.diagonal(1)[1::3] = 1
        return repeated

    check(program, torch.ones(5, dtype=torch.int8), lowered=False)


@pytest.mark.witness("order_of_operands")
def test_the_first_operand_is_transposed(check):
    check(lambda x, y: torch.copysign(x, y), randn(5, 4).T, randn(4, 5))


@pytest.mark.witness("result_in_a_memory_format")
def test_a_normalised_transpose(check):
    check(lambda x: F.batch_norm(x.mT, None, None, training=True), randn(4, 7, 3))


@pytest.mark.witness("contiguous_result")
def test_logsigmoid_of_a_transpose(check):
    check(lambda x: F.logsigmoid(x), randn(4, 5).T)


@pytest.mark.witness("format_of_operand", fixed_in="2.16")
def test_a_padded_transpose(check):
    check(lambda x: F.pad(x, (1, 1, 2, 0), "reflect"), channels_last())


@pytest.mark.witness("format_of_operand")
def test_shuffled_channels(check):
    check(lambda x: F.channel_shuffle(x, 2), channels_last())


@pytest.mark.witness("layout_of_roll")
def test_a_rolled_image(check):
    check(lambda x: x.roll(1, 2), channels_last())
