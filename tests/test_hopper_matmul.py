"""Generated matmuls: on the emulator, and on a Hopper GPU if there is one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import ferrite
import tiled_matmuls
from against_eager import (
    assert_as_accurate_as_eager,
    assert_values_match,
    check_calls,
    compile_whole,
    relative_error,
)
from emulated_gpu import LIBRARY, emulated_gpu
from ferrite import _core
from ferrite._runtime import targets
from internals import choosing
from tiled_matmuls import (
    EPILOGUES,
    FORCED,
    as_tuple,
    assert_generated_accurately,
    generated_sources,
    generating,
    grouped_product,
    rotated,
    with_norm,
)

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(autouse=True)
def needs_hopper(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if parameters.get("device") == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernels are for Hopper")


def long_but_for(cases, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in cases]


def halves(*shape, dtype=BF16):
    return randn(shape).to(dtype)


def assert_one_matmul(report, kernels=1):
    assert (len(generated_sources(report)), len(report.kernels)) == (1, kernels)
    assert report.library_calls == []


def with_epilogue(name):
    return lambda a, b, other, r, v: EPILOGUES[name](a @ b, lambda: a @ other, r, v)


def operands(m=72, n=256, k=72):
    return halves(m, k), halves(n, k).t(), halves(n, k).t(), halves(m, n), halves(n)


@pytest.mark.parametrize(
    "name",
    long_but_for(EPILOGUES, "bias_gelu", "joined", "rotated", "bias_gradient"),
)
def test_an_epilogue_joins_the_matmul(name, device):
    assert_one_matmul(assert_generated_accurately(with_epilogue(name), operands(), device))


@pytest.mark.parametrize("place", long_but_for(range(17), 0))
def test_each_tile_over_ragged_edges(place, device):
    scale = 1 if device == "cpu" else 9
    report = assert_generated_accurately(
        with_epilogue("residual"),
        operands(530 * scale + place, 264 * scale, 136),
        device,
        lambda names: names[place % len(names)],
    )
    assert_one_matmul(report)


@pytest.mark.parametrize("layout", long_but_for(["nn", "tn", "tt"], "tn"))
def test_batches_of_transposed_operands(layout, device):
    a, b = halves(2, 136, 136, dtype=torch.float16), halves(2, 136, 136, dtype=torch.float16)
    arguments = [x.mT if order == "t" else x for x, order in zip((a, b), layout, strict=True)]
    assert_one_matmul(assert_generated_accurately(lambda a, b: a @ b + 1, arguments, device))


@pytest.mark.parametrize("seed", long_but_for(range(60), 3, 5))
def test_random_shapes_layouts_and_tiles(seed, device):
    assert tiled_matmuls.check(seed, device).operator_count


def test_a_gated_block_trains_with_no_pass_of_its_own(device):
    def block(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (80, 72), (128, 72), (128, 72), (72, 128)
    arguments = [(halves(*shape) / 4).requires_grad_() for shape in shapes]
    with generating(device):
        report = assert_as_accurate_as_eager(block, *arguments, device=device, options=FORCED)
    assert len(generated_sources(report)) == len(report.kernels)
    assert report.library_calls == []


def first_with(text):
    return lambda names: next((x for x in names if text in x), names[0])


@pytest.mark.parametrize("layout", long_but_for(["nt", "nn", "tn", "tt"]))
def test_the_loop_for_gpus_without_wgmma(layout, device):
    a, b, other = (halves(2, 136, 136) for _ in range(3))
    a, b, other = (x.mT if layout[i] == "t" else x for x, i in ((a, 0), (b, 1), (other, 1)))
    arguments = a[..., :130], b[:, :130], other[:, :130], halves(2, 136, 136), halves(136)
    report = assert_generated_accurately(
        with_epilogue("gate"), arguments, device, first_with("warps=")
    )
    (source,) = generated_sources(report)
    assert "multiply_stage" in source


@pytest.mark.parametrize("name", long_but_for(["residual", "gate", "rotated"], "residual"))
def test_k_is_split_among_blocks(name, device):
    report = assert_generated_accurately(
        with_epilogue(name),
        operands(72, 128 if name != "rotated" else 192, 512),
        device,
        first_with("depth_slices"),
    )
    assert_one_matmul(report)
    assert "depth_slices" in generated_sources(report)[0]


def projections(x, q, k, v, bias, angles):
    turned = (rotated(F.linear(x, weight), angles) for weight in (q, k))
    return *turned, F.linear(x, v, bias) + angles[:, :1]


def projection_operands(rows=136):
    return [halves(*x) for x in ((rows, 72), (384, 72), (192, 72), (72, 72), (72,), (rows, 64))]


@pytest.mark.parametrize("place", long_but_for(range(8), 0))
def test_products_of_one_input_share_a_launch(place, device):
    arguments = projection_operands(264 if device == "cpu" else 9000)
    report = assert_generated_accurately(
        projections, arguments, device, lambda names: names[place % len(names)]
    )
    assert len(generated_sources(report)) == report.rewrites["shared_launch"] == 1
    assert report.library_calls == []


def around_a_norm(x, first, skip, gain, gate, up):
    y, hidden = with_norm(skip + F.linear(x, first), gain)
    return F.silu(F.linear(y, gate)) * F.linear(y, up), hidden


def norm_operands(dtype=BF16):
    shapes = (2, 70, 72), (96, 72), (2, 70, 96), (96,), (128, 96), (128, 96)
    return [halves(*x, dtype=dtype) for x in shapes]


@pytest.mark.parametrize("dtype", long_but_for([BF16, torch.float16], BF16))
def test_a_norms_scale_moves_through_a_bf16_product(dtype, device):
    report = assert_generated_accurately(around_a_norm, norm_operands(dtype), device)
    assert report.rewrites.get("row_scale", 0) == (dtype == BF16)
    assert report.library_calls == []


@pytest.mark.long
def test_a_moved_scale_passes_the_accuracy_check_and_leaves_the_library_its_norm(device):
    arguments = [x.to(device) for x in norm_operands()]
    with generating(device):
        got = compile_whole(around_a_norm, options=FORCED | {"check_accuracy": True})(*arguments)
    with emulated_gpu(), choosing(["unfused"]) as chosen:
        parts = compile_whole(around_a_norm, options=FORCED | {"search": "quick"})(*arguments)
    assert chosen == ["unfused"]
    assert relative_error(got[0], parts[0]) < 2 * torch.finfo(BF16).eps


def test_infinities_and_nans_reach_only_their_own_sums(device):
    a, b = halves(70, 72).abs(), halves(72, 72)
    a[69, 71], b[71, 7], b[0, 71] = math.nan, math.inf, -math.inf
    with generating(device):
        report = check_calls(lambda a, b: -(a @ b), [[a, b]], device=device, options=FORCED)
    assert_one_matmul(report)


def test_any_number_of_rows_takes_one_kernel(device):
    weight = (halves(1024, 64) / 8).to(device)  # large enough for a kernel for few rows too
    torch._dynamo.mark_static(weight)
    calls = [[halves(rows, 64)] for rows in (70, 131, 3)]
    for (x,) in calls:
        torch._dynamo.mark_static(x, 1)
    with generating(device), ferrite.explain() as report:
        compiled = compile_whole(lambda x: F.linear(x, weight).relu(), options=FORCED)
        for (x,) in calls:
            moved = x.to(device)
            torch._dynamo.mark_dynamic(moved, 0)
            assert_values_match(compiled(moved), F.linear(moved, weight).relu())
    assert len(report.kernels) == 1
    assert generated_sources(report)


@pytest.mark.parametrize("name", long_but_for(["residual", "norm"], "norm"))
def test_an_unaligned_operand_takes_the_library(name, device):
    program = with_epilogue(name)
    a, *others = (x.to(device) for x in operands())
    shifted = torch.empty(a.numel() + 1, dtype=BF16, device=device)[1:].view_as(a).copy_(a)
    with generating(device), ferrite.explain() as report:
        compiled = compile_whole(program, options=FORCED)
        results = [compiled(x, *others) for x in (a, shifted)]
    assert_one_matmul(report)
    for got in results:
        for ours, eager in zip(*map(as_tuple, (got, program(a, *others))), strict=True):
            assert relative_error(ours, eager) < torch.finfo(BF16).eps


@pytest.mark.parametrize(
    ("rows", "options", "is_timed"),
    [(2048, {}, True), (1024, {}, False), (2048, {"deterministic": True}, False)],
)
def test_by_default_a_large_one_is_timed_against_the_library(rows, options, is_timed, device):
    if device == "cpu" and is_timed:
        pytest.skip("the emulator would take minutes to tune it")
    arguments = halves(rows, 8), halves(8, 2048 if device == "cuda" else 128)
    with emulated_gpu(), choosing(["unfused"]) as chosen:
        report = check_calls(
            lambda a, b: (a @ b).relu(), [arguments], device=device, options=options
        )
    assert chosen == ["unfused"] * is_timed
    assert report.rewrites.get("matmul_kernel", 0) == is_timed


@pytest.mark.long
def test_the_library_can_run_in_place_of_a_kernel_with_a_bias(device):
    a, b, _, _, bias = operands()
    with emulated_gpu(), choosing(["unfused"]) as chosen:
        options = FORCED | {"search": "quick"}
        check_calls(lambda a, b, c: a @ b + c, [[a, b, bias]], device=device, options=options)
    assert chosen == ["unfused"]


@pytest.mark.long
def test_pytorchs_operator_can_run_in_place_of_a_kernel_that_stores_its_product(device):
    def program(a, b):
        y = torch._int_mm(a, b.t())
        return y, y - 1

    a, b = (torch.randint(-128, 128, (n, 272), dtype=torch.int8) for n in (80, 144))
    with emulated_gpu(), choosing(["unfused"]) as chosen:
        check_calls(program, [[a, b]] * 2, device=device, options=FORCED | {"search": "quick"})
    assert chosen == ["unfused"]


def test_eager_roundings_are_kept_on_request(device):
    a, b, r = (x.to(device) for x in (halves(72, 64).round(), halves(64, 72).round(), halves(72)))
    options = FORCED | {"upcast_to_fp32": False}
    with generating(device), ferrite.explain() as report:
        got = compile_whole(lambda a, b, r: (a * 37 @ b) * r + r, options=options)(a, b, r)
    assert len(generated_sources(report)) == 1
    assert torch.equal(got, (a * 37 @ b) * r + r)


@pytest.mark.parametrize(
    ("kind", "is_fast"),
    [
        (E4M3, False),
        *(pytest.param(*x, marks=pytest.mark.long) for x in ((E4M3, True), (E5M2, False))),
    ],
)
def test_fp8_with_a_scale_for_each_row(kind, is_fast, device):
    def program(a, b, of_a, of_b):
        y = torch._scaled_mm(a, b.t(), of_a, of_b, out_dtype=BF16, use_fast_accum=is_fast)
        return y.relu(), y.to(E4M3)

    arguments = halves(80, 272).to(kind), halves(144, 272).to(E4M3), randn(80, 1), randn(1, 144)
    a, b, of_a, of_b = arguments = [x.to(device) for x in arguments]
    with generating(device), ferrite.explain() as report:
        got, codes = compile_whole(program, options=FORCED)(*arguments)
    assert_one_matmul(report)
    exact = a.double() @ b.double().t() * of_a * of_b
    assert relative_error(got, exact.relu()) <= 2 * relative_error(exact.to(BF16), exact)
    assert relative_error(codes, exact) <= 2 * relative_error(exact.to(E4M3), exact)


def block_scaled(a, b, of_a, of_b):
    return torch._scaled_mm(a, b.t(), of_a, of_b, out_dtype=BF16).relu()


def block_scaled_operands(rows=1, columns=128):
    def scales(count, block):
        values = torch.rand(-(-count // block), 4) + 0.5
        return values.t().contiguous().t() if block == 1 else values

    a, b = halves(144, 512).to(E4M3), halves(256, 512).to(E4M3)
    return a, b, scales(144, rows), scales(256, columns).t()


@pytest.mark.parametrize("blocks", long_but_for([(1, 128), (1, 1), (128, 1)], (1, 128)))
def test_fp8_with_a_scale_for_each_block(blocks, device):
    a, b, of_a, of_b = arguments = [x.to(device) for x in block_scaled_operands(*blocks)]
    with generating(device), ferrite.explain() as report:
        got = compile_whole(block_scaled, options=FORCED)(*arguments)
    assert_one_matmul(report)
    a, b = (
        x.double() * scales.repeat_interleave(block, 0).repeat_interleave(128, 1)[: len(x)]
        for x, scales, block in zip((a, b), (of_a, of_b.t()), blocks, strict=True)
    )
    exact = (a @ b.t()).relu()
    assert relative_error(got, exact) <= 2 * relative_error(exact.to(BF16), exact)


@pytest.mark.long
def test_an_epilogue_quantises_and_takes_the_next_scales_maximum(device):
    def program(a, b, scale):
        y = (a @ b).relu()
        return (y * scale).clamp(max=448).to(E4M3), y.amax()

    a, b = halves(80, 64).round(), halves(64, 160).round()
    arguments = [x.to(device) for x in (a, b, torch.tensor(4.0))]
    with generating(device), ferrite.explain() as report:
        got = compile_whole(program, options=FORCED)(*arguments)
    assert_one_matmul(report)
    for ours, eager in zip(got, program(*arguments), strict=True):
        assert torch.equal(ours.float(), eager.float())


@pytest.mark.long
@pytest.mark.parametrize("rows", [72, 135])
def test_a_total_takes_nothing_from_beyond_a_ragged_edge(rows, device):
    def program(a, b):
        y = -(a @ b).abs() - 1
        return y, y.amax(), y.float().sum()

    assert_generated_accurately(program, (halves(2, rows, 64), halves(2, 64, 160)), device)


def test_fp32_is_rounded_to_tf32_only_where_pytorch_would(device):
    def program(x, weight, r):
        return F.linear(x, weight) * r

    x, weight, r = (randn(72, size).to(device) for size in (100, 100, 72))
    reports = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        try:
            with generating(device), ferrite.explain() as reports[precision]:
                got = compile_whole(program, options=FORCED)(x, weight, r)
        finally:
            torch.set_float32_matmul_precision("highest")
        # Dropping the bits, and not rounding them, would give twice the error of fp16's.
        rounded = program(x.half().float(), weight.half().float(), r)
        most = 1.1 * relative_error(rounded, program(x, weight, r)) if precision == "high" else 1e-6
        assert relative_error(got, program(x, weight, r)) < most
    assert_one_matmul(reports["high"])
    assert generated_sources(reports["highest"]) == []


@pytest.mark.parametrize("columns", long_but_for([76, 74], 76))
def test_dropout_draws_what_its_own_kernel_would(columns, device):
    def program(x, weight):
        return F.dropout(F.linear(x, weight), 0.4)

    arguments = [halves(n, 64).round().to(device) for n in (70, columns)]
    results = []
    for options in (FORCED, {"disable": ["matmul_kernel"], "search": "none"}):
        torch.manual_seed(1)
        with generating(device), ferrite.explain() as report:
            results.append(compile_whole(program, options=options)(*arguments))
        assert len(report.kernels) == 1
        assert len(generated_sources(report)) == (options is FORCED)
    assert torch.equal(*results)


def test_int8_sums_are_exact(device):
    a, b = (torch.randint(-128, 128, (n, 272), dtype=torch.int8) for n in (80, 144))
    with generating(device):
        report = check_calls(
            lambda a, b: torch._int_mm(a, b.t()) - 1, [[a, b]], device=device, options=FORCED
        )
    assert_one_matmul(report)


ENDS = torch.tensor([0, 70, 71, 71, 216], dtype=torch.int32)


@pytest.mark.long
def test_experts_gate_their_own_rows(device):
    def experts(x, weights, ends):
        return EPILOGUES["halves"](grouped_product(x, weights.mT, ends), None, None, None)

    arguments = halves(216, 72), halves(5, 256, 72), ENDS
    assert_one_matmul(assert_generated_accurately(experts, arguments, device))


def test_rows_past_the_last_group_can_be_masked_out(device):
    def experts(x, weights, ends, is_padding):
        both = torch._grouped_mm(x, weights.mT, ends).masked_fill(is_padding, 3)
        return both, EPILOGUES["halves"](both, None, None, None)

    arguments = halves(360, 72) / 8, halves(5, 256, 72), ENDS, torch.arange(360)[:, None] >= 216
    with generating(device):
        report = check_calls(experts, [arguments], device=device, options=FORCED)
    assert_one_matmul(report)


def test_a_groups_sum_takes_none_of_its_neighbours_terms(device):
    grad, x = halves(216, 72), halves(216, 128)
    grad[70, 5] = x[70, 9] = math.nan
    with generating(device):
        report = check_calls(grouped_product, [[grad.t(), x, ENDS]], device=device, options=FORCED)
    assert_one_matmul(report)


def test_the_accuracy_check_passes_over_rows_past_the_last_group(device):
    def program(x, weights, ends):
        return torch._grouped_mm(x, weights, ends).cos().to(E5M2)

    x, weights = halves(300, 72).to(device), halves(5, 72, 128).to(device)
    compiled = compile_whole(program, options=FORCED | {"check_accuracy": True})
    with generating(device), ferrite.explain() as report:
        compiled(x, weights, ENDS.to(device))
    assert_one_matmul(report)


def lora(x, weight, bias, down, up):
    return F.gelu(F.linear(x, weight, bias) + 0.3 * F.linear(F.linear(x, down), up))


def lora_operands():
    return [halves(*x) / 4 for x in ((72, 136), (80, 136), (80,), (16, 136), (80, 16))]


def test_a_low_rank_branch_shares_the_sums(device):
    report = assert_generated_accurately(lora, lora_operands(), device)
    (source,) = generated_sources(report)
    assert "addend_steps" in source
    assert len(report.library_calls) == 1  # the branch's first half


@pytest.mark.long
def test_products_that_are_not_only_added_keep_their_own_sums(device):
    def program(a, b, c, d):
        first, second = a @ b, c @ d
        return (first + second) * second

    arguments = halves(72, 72), halves(72, 80), halves(72, 16), halves(16, 80)
    sources = generated_sources(assert_generated_accurately(program, arguments, device))
    assert len(sources) == 2
    assert not any("addend_steps" in x for x in sources)


@pytest.mark.long
def test_products_that_are_added_and_then_reduced_share_their_sums(device):
    def program(a, b, c, d, e, f):
        return ((a @ b + c @ d + e @ f) / 16).softmax(-1)

    arguments = [halves(*x) for k in (16, 24, 72) for x in ((72, k), (k, 80))]
    sources = generated_sources(assert_generated_accurately(program, arguments, device))
    assert sorted("addend_steps" in x for x in sources) == [False, True]


def routed(x, order, is_dropped, weights, ends):
    tokens = x[order].masked_fill(is_dropped, 0)
    return EPILOGUES["halves"](grouped_product(tokens, weights.mT, ends), None, None, None)


def routed_operands():
    x, order = halves(50, 72), torch.randint(-50, 49, (216,))
    x[49], is_dropped = math.nan, (order == -1)[:, None]
    return x, order, is_dropped, halves(5, 256, 72), ENDS


def test_tokens_are_gathered_as_they_are_loaded(device):
    assert_one_matmul(assert_generated_accurately(routed, routed_operands(), device))


def test_a_gathered_row_must_exist():
    x, weight, order = halves(50, 64), halves(72, 64), torch.arange(80) % 51
    with generating("cpu"), ferrite.explain() as report:
        compiled = compile_whole(lambda x, order: F.linear(x[order], weight), options=FORCED)
        assert_values_match(compiled(x, order % 50), F.linear(x[order % 50], weight))
        assert_one_matmul(report)
        with pytest.raises(RuntimeError, match="index out of range"):
            compiled(x, order)


KINDS = {
    "rotated": lambda: (with_epilogue("rotated"), operands()),
    "bias_gradient": lambda: (with_epilogue("bias_gradient"), operands()),
    "along_k": lambda: (grouped_product, [halves(216, 72).t(), halves(216, 128), ENDS]),
    "shared": lambda: (projections, projection_operands()),
    "row_statistics": lambda: (with_epilogue("row_statistics"), operands()),
    "block_scales": lambda: (block_scaled, block_scaled_operands()),
    "lora": lambda: (lora, lora_operands()),
    "routed": lambda: (routed, routed_operands()),
}


@pytest.mark.parametrize("kind", long_but_for(KINDS, "routed"))
def test_each_kind_builds_for_an_h100(kind):
    program, arguments = KINDS[kind]()
    with generating("cpu"), ferrite.explain() as report:
        compile_whole(program, options=FORCED)(*arguments)
    (source,) = generated_sources(report)
    assert _core.offline_cuda_target(targets.nvrtc_library()).build(source) > 0


@pytest.mark.parametrize("architectures", long_but_for([(80,), (86, 89, 100, 120)], (80,)))
def test_other_gpus_get_the_loop_without_wgmma(architectures):
    program, arguments = with_epilogue("bias_gelu"), operands(n=72)
    ampere = _core.cuda_target(LIBRARY, LIBRARY, 2, LIBRARY)
    with targets.substituted("cpu", ampere), ferrite.explain() as report:
        got = compile_whole(program, options=FORCED | {"search": "none"})(*arguments)
    assert relative_error(got, program(*arguments)) < torch.finfo(BF16).eps
    (source,) = generated_sources(report)
    for architecture in architectures:
        assert _core.offline_cuda_target(targets.nvrtc_library(), architecture).build(source) > 0
