"""Compiled code raises where eager does, for an operator's shapes, types, arguments or values."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import ones, randn, tensor, zeros
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrite
from against_eager import compile_whole, copy_arguments, outcome_of
from fresh_process import run_python

OUT_OF_RANGE = r"out of (range|bounds|DATA bounds)"


def assigned(x, i, source):
    x[i] = source
    return x


def assert_raises_eagers_error(program, *arguments, device):
    error = outcome_of(program, *copy_arguments(arguments, device))
    assert isinstance(error, Exception)
    # Where a fake kernel has the check, Dynamo raises it in its own type before any backend runs.
    types = type(error), torch._dynamo.exc.TorchRuntimeError
    with pytest.raises(types, match=re.escape(str(error).partition("\n")[0])):
        compile_whole(program)(*copy_arguments(arguments, device))


ROWS = tensor([0, 2])
# A program of a tensor, indices and a source; a source that fits, and one that does not.
SOURCES = {
    "index_put": (assigned, (2, 3), (3, 3)),
    "index_add": (lambda x, i, source: x.index_add(0, i, source), (2, 3), (2, 4)),
    "index_copy": (lambda x, i, source: x.index_copy(0, i, source), (2, 3), (5, 3)),
    "slice_scatter": (lambda x, _, source: x.slice_scatter(source, 0, 0, 2), (2, 3), (3, 3)),
    "select_scatter": (lambda x, _, source: x.select_scatter(source, 0, 1), (3,), (2,)),
}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("index_put", (3, 3)),
        ("index_add", (2,)),
        ("index_add", (2, 4)),
        ("index_copy", (1, 3)),
        ("slice_scatter", (1, 3)),
    ],
)
def test_a_source_of_the_wrong_shape(name, shape, device):
    assert_raises_eagers_error(SOURCES[name][0], zeros(4, 3), ROWS, ones(shape), device=device)


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_that_goes_wrong_in_a_later_call(name, device):
    program, valid, invalid = SOURCES[name]
    compiled = compile_whole(program)

    def arguments(shape):
        made = copy_arguments((zeros(4, 3), ROWS, ones(shape)), device)
        torch._dynamo.maybe_mark_dynamic(made[2], list(range(len(shape))))
        return made

    with ferrite.explain() as report:
        assert torch.equal(compiled(*arguments(valid)), program(*arguments(valid)))
    assert report.fallbacks == []
    ours = rf"{name}_?: dimension \d of `\w+` is \d, but must be \d"
    fake_kernels = rf"{name}_\(\): Number of indices \(2\) should be equal"
    with pytest.raises(RuntimeError, match=f"{ours}|{fake_kernels}"):
        compiled(*arguments(invalid))


def test_a_size_from_data_is_checked_and_may_broadcast(device):
    def program(x, i, values):
        return x.index_put((i,), values[values > 0])

    x, i = zeros(4, device=device), ROWS.to(device)
    compiled = compile_whole(program)
    for values in tensor([[1.0, 0, 2], [0, 5, 0]], device=device):
        assert torch.equal(compiled(x, i, values), program(x, i, values))
    with pytest.raises(RuntimeError, match="is 3, but must be 2 or 1"):
        compiled(x, i, ones(3, device=device))


def test_a_target_that_shrinks_in_a_later_call(device):
    compiled, scores = (
        compile_whole(lambda x, y: F.nll_loss(x, y)),
        zeros(2, 3, 4, 5, device=device),
    )

    def target(width):
        made = zeros(2, 4, width, dtype=torch.long, device=device)
        torch._dynamo.maybe_mark_dynamic(made, 2)
        return made

    assert compiled(scores, target(5)) == 0
    with pytest.raises(RuntimeError, match=r"size mismatch|sizes don't match"):
        compiled(scores, target(3))


@pytest.mark.witness("invalid_calls")
@pytest.mark.parametrize("rows", [3, 3000], ids=["exact", "shrunk"])
def test_a_type_without_a_kernel(rows, device):
    assert_raises_eagers_error(lambda x: x.argmax(1), randn(rows, 40) > 0, device=device)


INVALID_CALLS = {
    "overlap": (lambda x: x[1:].add_(x[:-1]), randn(5)),
    "expansion": (lambda x: x.mul_(2), randn(1).expand(3)),
    "softmax_of_integers": (lambda x: x.softmax(0), ROWS),
    "mixed_layer_norm": (lambda x: F.layer_norm(x, (3,), x[0].double()), randn(2, 3)),
    "bias": (lambda x: F.conv2d(x, x, x[0, 0, 0]), randn(2, 8, 3, 3).half()),
    "reversed_range": (lambda x: x.uniform_(2, 1), randn(4)),
    "infinite_range": (lambda x: x.uniform_(0, math.inf), randn(4)),
    "probability": (lambda x: x.bernoulli_(1.5), randn(4)),
    "overflowing_value": (lambda x: x.byte().scatter(0, x, 300), tensor([0, 1])),
    "pooled_integers": (lambda x: F.max_pool1d(x[None], 2), ROWS),
    "narrow_out": (lambda x: torch.complex(x, x, out=x.cfloat()), randn(4).double()),
    "negative_power": (lambda x: x**-1, ROWS),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_a_call_that_the_fake_kernel_takes(name, device):
    program, x = INVALID_CALLS[name]
    cause = str(outcome_of(program, *copy_arguments([x], device))).partition("\n")[0]
    with pytest.raises(RuntimeError, match=re.escape(cause)):
        compile_whole(program)(*copy_arguments([x], device))


def test_a_graph_is_declined_until_a_call_succeeds(device):
    compiled = compile_whole(SOURCES["index_add"][0], dynamic=True)
    x, i = zeros(4, 3, device=device), ROWS.to(device)
    with pytest.raises(RuntimeError, match="source tensor shape must match"):
        compiled(x, i, ones(2, 5, device=device))
    for fallbacks in (["graph"], []):
        with ferrite.explain() as report:
            assert compiled(x, i, ones(2, 3, device=device)).sum() == 6
        assert report.fallbacks == fallbacks


def test_a_rehearsal_draws_no_random_numbers():
    def program(x):
        return x + torch.randperm(9)

    results = []
    for run in (compile_whole(program), program):
        torch.manual_seed(1)
        results.append(run(zeros(9)))
    assert torch.equal(*results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_call_that_only_the_cpu_lacks_is_not_declined():
    def program(x):
        attended = F.scaled_dot_product_attention(x, x, x)
        return torch.mm(attended[0, 0], x[0, 0], out_dtype=torch.float32)

    with ferrite.explain() as report, sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        compile_whole(program)(randn(1, 1, 16, 16, device="cuda").half())
    assert "graph" not in report.fallbacks


def test_a_number_that_overflows_in_a_later_call(device):
    compiled = compile_whole(lambda x, n: x.masked_fill(x > 0, n), dynamic=True)
    x = ones(3, dtype=torch.int8, device=device)
    assert compiled(x, 100).tolist() == [100] * 3
    with pytest.raises(RuntimeError, match=r"must fit in i8|without overflow"):
        compiled(x, 200)


# On CUDA, eager's checks of values are device-side assertions.
INVALID_VALUES = {
    "normal": lambda std: torch.normal(std, -std),
    "multinomial": lambda p: torch.multinomial(-p, 1),
    "poisson": lambda rate: torch.poisson(-rate),
}


@pytest.mark.parametrize("name", INVALID_VALUES)
def test_invalid_values_on_the_cpu(name):
    assert_raises_eagers_error(INVALID_VALUES[name], torch.full((4,), 1.5), device="cpu")


TAKING_PROBABILITIES = {
    "bernoulli": lambda p: torch.bernoulli(p),
    "bernoulli_": lambda p: torch.empty_like(p).bernoulli_(p),
    "guess": lambda p: F.binary_cross_entropy(p, torch.zeros_like(p)),
    "truth": lambda p: F.binary_cross_entropy(torch.zeros_like(p), p, reduction="none")[0],
}


@pytest.mark.parametrize("name", TAKING_PROBABILITIES)
def test_what_is_no_probability_is_refused(name):
    program = TAKING_PROBABILITIES[name]
    compiled = compile_whole(program)
    for wrong in (1.5, -0.1, math.nan):
        p = torch.tensor([0.5] * 37 + [wrong])
        assert isinstance(outcome_of(program, p), RuntimeError)
        with pytest.raises(RuntimeError, match=r"a probability is not in \[0, 1\]"):
            compiled(p)


SKIPPING = {
    "slice": lambda x, i: x[i][:1] + 1,
    "one_row_twice": lambda x, i: (rows := x[i])[0] + rows[0].flip(0),
    "half_of_a_join": lambda x, i: torch.cat([x[:2], x[i]], 1)[:, :6] + 1,
    "end_of_a_join": lambda x, i: torch.cat([x, x[i]])[:7] + 1,
    "nothing": lambda x, i: x[i][:0] + 1,
    "shape_alone": lambda x, i: torch.zeros_like(x[i]),
    "constant_mask": lambda x, i: torch.where(
        zeros((), dtype=torch.bool, device=x.device), x[i], 0
    ),
    "crop": lambda x, i: F.pad(x.index_select(0, i), (0, 0, 1, -1)),
    "second_gather": lambda x, i: F.embedding(i, x)[i.clamp(max=0)],
    "empty_rows": lambda x, i: F.embedding(i, x[:, :0]),
    "loss": lambda x, i: F.cross_entropy(x[:2], i, reduction="none")[0] * 2,
}


@pytest.mark.parametrize("name", SKIPPING)
def test_an_index_whose_element_is_not_needed_on_the_cpu(name):
    program, x = SKIPPING[name], randn(6, 6)
    compiled = compile_whole(program)
    torch.testing.assert_close(compiled(x, ROWS), program(x, ROWS))
    with pytest.raises((IndexError, RuntimeError), match=OUT_OF_RANGE):
        compiled(x, tensor([0, 6]))


def test_a_divisor_whose_quotient_is_not_needed():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compile_whole(lambda x: (6 // x)[1:] + 1)(ROWS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_index_whose_element_is_not_needed_on_cuda():
    process = run_python("""
        import torch, ferrite
        compiled = torch.compile(lambda x, i: x[i][:1] + 1, backend="ferrite")
        x = torch.zeros(6, 6, device="cuda")
        print("valid", compiled(x, torch.tensor([0, 5], device="cuda")).sum().item())
        compiled(x, torch.tensor([0, 6], device="cuda"))
        torch.cuda.synchronize()
        """)
    assert "valid 6.0" in process.stdout, process.stderr
    assert "device-side assert" in process.stderr


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: F.embedding(i, x).sum(1),
        lambda x, i: x[i].flatten() * 2,
        lambda x, i: x[i].mT[:, :2] * 2,
        lambda x, i: x[i].sum(0),
        lambda x, i: torch.cat([x[i], x[i.flip(0)]], 2) * 2,
        lambda x, i: F.pad(x[i], (0, 0, 2, 1)) * 2,
        lambda x, i: x[i.flatten()].view(3, 5, 6)[..., :2] * 2,
    ],
    ids=["summed", "reshaped", "some_columns", "short_sum", "joined", "padded", "unflattened"],
)
def test_indices_that_are_all_used_need_no_kernel_of_their_own(program, check):
    assert len(check(program, randn(6, 6), torch.randint(6, (3, 5))).kernels) == 1


def test_a_large_slice_is_assigned_in_the_first_call_and_its_size_is_checked(device):
    def program(x, y):
        shifted = torch.zeros_like(x)
        shifted[:, :-1, 8:16] = y
        return x + shifted

    x, y = torch.randn(4, 8, 64, 900, device=device), torch.randn(4, 7, 8, 900, device=device)
    compiled = torch.compile(program, backend="ferrite", dynamic=False)
    with ferrite.explain() as report:
        assert torch.equal(compiled(x, y), program(x, y))
    assert report.kernels
    assert not report.fallbacks
    with pytest.raises(RuntimeError, match="size"):
        compiled(x, y[:, :, :5])
