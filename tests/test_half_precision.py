"""Half types widen on load and narrow at the store; `upcast_to_fp32` decides what lies between."""

import re

import pytest
import torch
from torch import randn

import ferrite
from against_eager import compile_whole, copy_arguments

SUFFIX = {torch.float16: "f16", torch.bfloat16: "bf16"}

LOAD_PATHS = {
    "contiguous": lambda x, index: x,
    "strided": lambda x, index: x[:, ::2].t(),
    "broadcast": lambda x, index: x[:, :1].expand(-1, 40),
    "indirect": lambda x, index: x[index],
}

pytestmark = pytest.mark.parametrize("dtype", SUFFIX, ids=str)
either_setting = pytest.mark.parametrize("upcast", [True, False], ids=["upcast", "round_each"])


def run(program, arguments, upcast):
    with ferrite.explain() as report:
        result = compile_whole(program, options={"upcast_to_fp32": upcast})(*arguments)
    assert report.fallbacks == []
    return result, "\n".join(kernel.source for kernel in report.kernels)


def calls(source, helper):
    uses = re.findall(rf"\b{helper}\s*[(<]", source)
    definitions = re.findall(rf"\b{helper}\s*\([^()]*\)\s*\{{", source)
    return len(uses) > len(definitions)


@either_setting
@pytest.mark.parametrize("path", LOAD_PATHS)
def test_every_load_path(device, dtype, upcast, path):
    load = LOAD_PATHS[path]

    def program(x, y, index):
        return (load(x, index) + load(y, index)) - load(x, index)

    x, y = (100 * randn(24, 40)).to(dtype), randn(24, 40).to(dtype)
    x, y, index = copy_arguments((x, y, torch.randint(24, (30,))), device)
    rounded_each, rounded_once = (
        program(x, y, index),
        program(x.float(), y.float(), index).to(dtype),
    )
    assert not torch.equal(rounded_each, rounded_once)

    result, source = run(program, (x, y, index), upcast)

    torch.testing.assert_close(result, rounded_once if upcast else rounded_each, rtol=0, atol=0)
    assert calls(source, f"widen_{SUFFIX[dtype]}")
    assert calls(source, f"narrow_{SUFFIX[dtype]}")
    assert calls(source, f"round_{SUFFIX[dtype]}") == (not upcast)


@either_setting
def test_reductions_accumulate_in_fp32(device, dtype, upcast):
    # A half accumulator stops counting at 2048 (fp16) or 256 (bf16), even with 32 lanes.
    x = torch.full((2, 2**17), 2**-4, dtype=dtype, device=device)

    (rows, columns, means), source = run(
        lambda x, y: (x.sum(1), y.sum(0), x.mean(1)), (x, x.t().contiguous()), upcast
    )

    assert rows.dtype == columns.dtype == means.dtype == dtype
    assert rows.tolist() == columns.tolist() == [2**13] * 2
    assert means.tolist() == [2**-4] * 2
    assert calls(source, f"widen_{SUFFIX[dtype]}")


@either_setting
def test_a_written_cast_always_rounds(device, dtype, upcast):
    x = randn(100, device=device)
    result, _ = run(lambda x: x.to(dtype).float() - x, (x,), upcast)
    assert torch.equal(result, x.to(dtype).float() - x)


def test_every_bit_pattern_widens_exactly(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).clone()
    result, _ = run(lambda x: x.float(), (x,), upcast=True)
    torch.testing.assert_close(result, x.float(), rtol=0, atol=0, equal_nan=True)


def test_narrowing_takes_ties_to_even_and_keeps_nan(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    # Adding a rounding bias to these NaNs would make them zero and infinity.
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32).view(torch.float32)
    beyond = torch.tensor([65519.0, 65520.0, 3.4e38, -3.4e38])
    x = torch.cat((ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2), nans, beyond)).to(
        device
    )

    result, _ = run(lambda x: x.to(dtype), (x,), upcast=True)

    torch.testing.assert_close(result, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_exponent_that_rounds_to_a_whole_number(check, dtype):
    exponent = torch.full((8,), 1e-4, dtype=dtype)
    check(lambda x, y: x ** (y - 1), torch.full_like(exponent, -2), exponent)
