"""Matmuls through `tl.dot`, against eager: interpreted on the CPU, and compiled on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import (
    assert_as_accurate_as_eager,
    assert_values_match,
    check_calls,
    compile_whole,
    leaf,
)
from ferrite._triton import compiler
from ferrite._triton.interpreter import Interpreter
from internals import choosing
from triton_offline import HOPPER, on_gpu
from triton_plans import DOT_CASES, dot_launches_of

# On a GPU a search would time the kernel against the library, which might win.
ASCEND = {"chip": "Ascend910B1", "search": "none"}
STOCK = {"target": "triton", "enable": ["matmul_kernel"], "search": "none"}
long = pytest.mark.long
on_each_description = pytest.mark.parametrize(
    "options", [pytest.param(STOCK, marks=long), ASCEND], ids=["stock", "ascend"]
)


def dots_in(report):
    return sum("tl.dot" in kernel.source for kernel in report.kernels)


def activated(x, w):
    return F.silu(x @ w)


@on_each_description
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_matmul_and_its_activation_are_one_kernel(device, options, dtype):
    operands = randn(150, 300, dtype=dtype), randn(300, 70, dtype=dtype)
    report = assert_as_accurate_as_eager(activated, *operands, device=device, options=options)
    assert (len(report.kernels), dots_in(report), report.library_calls) == (1, 1, [])


def heads_apart(x, w):
    return (x @ w).view(3, 19, 2, 24).transpose(1, 2).contiguous().relu()


PROGRAMS = {
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (3, 19, 40), (33, 40), (33,)),
    "strided": (lambda x, w: (x[1::2, 3:].T @ w.T).tanh(), (80, 28), (21, 40)),
    "residual": (lambda x, w: x + x @ w, (37, 37), (37, 37)),
    "batched": (lambda x, w, c: torch.baddbmm(c, x, w).exp(), (3, 20, 5), (3, 5, 18), (20, 1)),
    "gated": (lambda x, w, u: F.silu(x @ w) * (x @ u), (20, 24), (24, 40), (24, 40)),
    "positions": (lambda x, w, p: x @ w + p, (3, 19, 8), (8, 20), (19, 20)),
    "heads apart": (heads_apart, (3, 19, 8), (8, 48)),
    "product too": (lambda x, w: ((y := x @ w), y > 0, y.T * 2), (20, 9), (9, 31)),
    "one term": (lambda x, w: torch.mm(x, w).cos(), (20, 1), (1, 31)),
}


@on_each_description
@pytest.mark.parametrize("name", PROGRAMS)
def test_epilogue(check, options, name):
    program, *shapes = PROGRAMS[name]
    assert dots_in(check(program, *map(randn, shapes), options=options)) > 0


@pytest.mark.parametrize(
    ("program", "dtype"),
    [
        (lambda x, w: (x @ w).softmax(1), torch.float32),
        (lambda x, w: (x @ w)[:, 1:] * 2, torch.float32),
        (lambda x, w: (x @ w)[..., None] * x[0], torch.float32),
        (lambda x, w: (x[:1] @ w).relu(), torch.float32),
        (lambda x, w: (x @ w) + 1, torch.int32),
        (lambda x, w: (x[:, ::2] @ w[:12]).relu(), torch.float32),
    ],
    ids=[
        "reduction",
        "slice",
        "broadcast along K's length",
        "one row",
        "integers",
        "no unit stride",
    ],
)
def test_what_the_cube_would_do_badly_stays_with_the_library(program, dtype):
    operands = (4 * randn(20, 24)).to(dtype), randn(24, 24).to(dtype)
    report = check_calls(program, [operands], device="cpu", options=ASCEND)
    assert (dots_in(report), report.library_calls) == (0, ["aten.mm.default"])


def test_an_epilogue_stays_after_a_write_to_what_it_reads(check):
    def program(x, w, y):
        product = x @ w
        y[::2] += 1
        return product * y

    check(program, randn(20, 24), randn(24, 24), randn(20, 24), options=ASCEND, lowered=False)


def test_nothing_past_an_end_reaches_a_sum(check):
    x, w = torch.full((2, 40, 40), torch.nan)
    x[:21, :19], w[:19, :23] = randn(21, 19), randn(19, 23)
    assert dots_in(check(activated, x[:21, :19], w[:19, :23], options=ASCEND)) == 1


@long
@on_each_description
def test_one_graph_serves_all_sizes(device, options):
    calls = [(randn(m, k), randn(k, n)) for m, k, n in [(5, 7, 3), (300, 64, 130), (17, 520, 33)]]
    report = check_calls(activated, calls, device=device, dynamic=True, options=options)
    assert report.rewrites["matmul_kernel"] == 1


@long
def test_it_trains(check):
    def program(x, w, u):
        return F.gelu(x @ w) @ u + x

    report = check(program, leaf(30, 20), leaf(20, 50), leaf(50, 20), options=ASCEND)
    assert dots_in(report) >= 3


@long
def test_the_accuracy_check_covers_it(check):
    options = ASCEND | {"check_accuracy": True}
    assert dots_in(check(activated, randn(20, 24), randn(24, 30), options=options)) == 1


@long
def test_triton_keeps_the_turns_that_programs_take_across_groups():
    (text,) = {x.text for x in dot_launches_of("grouped") if "tl.dot" in x.text}
    lines = compiler.compile_module(text, HOPPER).asm["ttgir"].splitlines()
    assert "iter_args" in next(x for x in lines if "scf.for" in x)


@long
@pytest.mark.parametrize("name", DOT_CASES)
def test_the_benchmarks_kernels_fit_hopper_and_have_narrow_indices(name):
    texts = {x.text for x in dot_launches_of(name) if "tl.dot" in x.text}
    assert texts
    assert [outcome["error"] for outcome in on_gpu(texts)] == [None] * len(texts)
    assert not any("tl.program_id(0).to(tl.int64)" in text for text in texts)


def test_a_product_is_rounded_if_the_option_says_so(device):
    x, w = torch.eye(16)[:, :2].roll(1, 1) + 1, torch.tensor([[1.0] * 16, [2**-9] * 16])
    x, w = x.to(device, torch.bfloat16), w.to(device, torch.bfloat16)
    compiled = compile_whole(lambda x, w: x @ w - 1, options=ASCEND | {"upcast_to_fp32": False})
    assert torch.equal(compiled(x, w), x @ w - 1)


def test_stock_triton_leaves_matmuls_to_the_library_unless_asked(check):
    report = check(activated, randn(20, 24), randn(24, 24), options={"target": "triton"})
    assert (dots_in(report), report.library_calls) == (0, ["aten.mm.default"])


def grouped(a, b, ends):
    return torch._grouped_mm(a, b, ends)


def grouped_operands(divided, sizes):
    """Rows of 16 bytes, as PyTorch demands."""
    total, count = sum(sizes), len(sizes)
    a, b = {
        "rows": ((total, 24), (count, 24, 40)),
        "columns": ((count, 19, 24), (24, total)),
        "terms": ((19, total), (total, 40)),
    }[divided]
    ends = torch.tensor(sizes).cumsum(0).int()
    return randn(a, dtype=torch.bfloat16), randn(b, dtype=torch.bfloat16), ends


@on_each_description
@pytest.mark.parametrize("divided", ["rows", "columns", "terms"])
def test_grouped_matmul(check, options, divided):
    report = check(grouped, *grouped_operands(divided, [8, 0, 152, 40]), options=options)
    assert (dots_in(report), report.library_calls) == (1, [])


@long
def test_one_grouped_matmul_serves_all_divisions_of_its_rows(device):
    calls = [grouped_operands("rows", x) for x in ([3, 50, 1], [0, 0, 7], [300, 1, 129, 5, 0])]
    report = check_calls(grouped, calls, device=device, dynamic=True, options=ASCEND)
    assert report.rewrites["matmul_kernel"] == 1


def test_wrong_offsets_reach_no_other_memory(device):
    a, b, _ = (x.to(device) for x in grouped_operands("rows", [10, 10, 10]))
    ends = torch.tensor([-(2**31), 12, 2**31 - 1], dtype=torch.int32, device=device)
    got = compile_whole(grouped, options=ASCEND)(a, b, ends)
    assert_values_match(got, torch.cat([a[:12] @ b[1], a[12:] @ b[2]]))


@pytest.mark.parametrize("winner", ["generated", "unfused"])
@pytest.mark.parametrize(
    "name", ["residual", *(pytest.param(x, marks=long) for x in ("product too", "grouped"))]
)
def test_the_kernel_and_the_library_are_both_candidates(device, name, winner):
    program, *shapes = PROGRAMS.get(name, [grouped])
    more = len(winner)  # equal kernels are shared, and so would their sources be
    shapes = [[size + more for size in shape] for shape in shapes]
    calls = [[*map(randn, shapes)] or grouped_operands("rows", [5, more]) for _ in range(2)]
    with choosing([winner]) as chosen:
        report = check_calls(program, calls, device=device, options=ASCEND | {"search": "wide"})
    assert chosen == [winner]
    assert dots_in(report) == (winner == "generated")


@long
def test_a_kernel_that_does_not_build_loses_to_the_library(monkeypatch):
    def load(self, text, binary, usual=Interpreter.load):
        if "tl.dot" in text:
            raise RuntimeError("no room")
        return usual(self, text, binary)

    monkeypatch.setattr(Interpreter, "load", load)
    calls, options = [(randn(23, 9), randn(9, 17))], ASCEND | {"search": "wide"}
    report = check_calls(activated, calls, device="cpu", options=options)
    assert (report.rewrites["matmul_kernel"], dots_in(report)) == (1, 0)
