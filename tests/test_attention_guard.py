"""Fused attention gives eager's result on extreme and non-finite values too."""

import math
import time
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrite
from against_eager import (
    assert_outcomes_match,
    assert_values_match,
    check_calls,
    compile_whole,
    observe,
)
from emulated_gpu import emulated_target
from ferrite import _core
from ferrite._attention import fused_operator, library
from ferrite._attention.problem import Problem
from ferrite._runtime import framework, targets
from internals import choosing

NAN, INF = math.nan, math.inf
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def attend(scores, v):
    return scores.softmax(-1) @ v


def qkv(queries=6, keys=6, width=8):
    return [randn(2, 2, length, width) for length in (queries, keys, keys)]


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def large_scores():
    q, k, v = qkv(width=64)
    return q * 40, k * 40, v


def with_element(x, index, value):
    x[index] = value
    return x


def stale_cache(stale, fill):
    """Four of eight slots are written. The others hold whatever the allocator left."""

    def program(q, k, v, unused):
        return attend((q @ k.mT / 8**0.5).masked_fill(unused, fill), v)

    q, k, v = qkv(1, 8)
    k[:, :, 4:] = stale
    return program, (q.abs(), k, v, torch.arange(8) >= 4)


def plain(q, k, v):
    return attend(q @ k.mT, v)


def added(q, k, v, mask):
    return attend(q @ k.mT + mask, v)


def nan_query(program):
    q, k, v = qkv()
    return program, (with_element(q, (0, 0, 2), NAN), k, v)


def every_score_is_minus_infinity():
    q, k, v = qkv()
    return plain, (with_element(q, (0, 0, 2, 0), -INF), k.abs(), v)


def empty_rows():
    def program(q, k, v, hidden):
        return attend((q @ k.mT).masked_fill(hidden, -INF), v).nanmean(2)

    return program, (*qkv(), (torch.arange(6) >= 3)[:, None].expand(6, 6))


def causal_minus_1e4():
    def program(q, k, v):
        scores = q @ k.mT
        return attend(scores + future(scores) * -1e4, v)

    return program, large_scores()


def causal_fill_above_the_scores():
    def program(q, k, v):
        scores = q @ k.mT
        return attend(scores.masked_fill(future(scores), -1e4), v)

    q, k, v = large_scores()
    return program, (q.abs(), -k.abs(), v)


def padding_over_raw_features():
    def program(x, padded):
        return attend((x @ x.mT).masked_fill(padded, -1e4), x)

    x = with_element(torch.rand(1, 5, 16) * 10, (0, slice(3, None)), 255)
    return program, (x, torch.arange(5) >= 3)


def row_lowered_by_1e9():
    q, k, v = qkv(width=64)
    return added, (q * 3, k * 3, v, torch.full((6, 6), -1e9))


def direct_causal_minus_1e4():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, future(q[..., :6]) * -1e4, scale=1.0)

    return program, large_scores()


def direct_causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, ~future(q[..., : k.shape[2]]))


def scaled_query_overflows():
    q, k, v = qkv()
    return (lambda q, k, v, t: attend(q @ k.mT * t, v)), (q * 1e30, k / 1e30, v, torch.tensor(1e10))


def half_scores_overflow():
    q, k, v = qkv()
    return plain, (q.abs().add(200).half(), k.abs().add(200).half(), v.half())


def bias_with(value):
    return added, (*qkv(), with_element(randn(6, 6), (2, 3), value))


CASES = {
    "nan_in_unused_keys": lambda: stale_cache(NAN, -INF),
    "garbage_under_minus_1e9": lambda: stale_cache(1e12, -1e9),
    "nan_query": lambda: nan_query(plain),
    "every_score_is_minus_infinity": every_score_is_minus_infinity,
    "empty_rows": empty_rows,
    "causal_minus_1e4": causal_minus_1e4,
    "causal_fill_above_the_scores": causal_fill_above_the_scores,
    "padding_over_raw_features": padding_over_raw_features,
    "row_lowered_by_1e9": row_lowered_by_1e9,
    "direct_causal_minus_1e4": direct_causal_minus_1e4,
    "direct_nan_query": lambda: nan_query(direct_causal),
    "scaled_query_overflows": scaled_query_overflows,
    "half_scores_overflow": half_scores_overflow,
    "nan_in_the_bias": lambda: bias_with(NAN),
    "infinity_in_the_bias": lambda: bias_with(INF),
}


def assert_fused(report):
    assert {"attention", "attention_call"} & set(report.rewrites), report


@pytest.mark.parametrize("name", CASES)
def test_result_is_eagers(check, name):
    program, arguments = CASES[name]()
    assert_fused(check(program, *arguments, lowered=False))


@pytest.mark.parametrize(
    "name", ["garbage_under_minus_1e9", "nan_query", "empty_rows", "row_lowered_by_1e9"]
)
def test_gradients_are_eagers(check, name):
    program, arguments = CASES[name]()
    leaves = [x.requires_grad_() for x in arguments[:3]]
    assert_fused(check(program, *leaves, *arguments[3:], lowered=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_beside_a_key_of_minus_infinity(check, dtype):
    q, k, v = qkv(1, 5)
    operands = q.abs(), with_element(k, (1, 0, 0, 0), -INF), v
    check(plain, *(x.to(dtype).requires_grad_() for x in operands), tolerance=0.01)


def test_a_fill_keeps_an_infinite_gradient_from_its_keys(device):
    program, (*operands, unused) = stale_cache(0, -INF)
    leaves = [x.to(device).requires_grad_() for x in operands]
    seed = with_element(randn(2, 2, 1, 8, device=device), (0, 0, 0, 0), INF)
    got, want = (
        torch.autograd.grad(run(*leaves, unused.to(device)), leaves, seed)
        for run in (compile_whole(program), program)
    )
    assert want[1][:, :, 4:].isfinite().all()
    for ours, eager in zip(got, want, strict=True):
        assert_values_match(ours, eager)


@pytest.mark.parametrize("scale", [-300.0, 0.0])
def test_a_scale_that_kernels_do_not_take(device, scale):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, ~future(q[..., :6]), scale=scale)

    q, k, v = qkv()
    assert_as_accurate(program, (q * 300).half(), (k / 3e4).half(), v.half(), device=device)


def assert_as_accurate(program, *arguments, device):
    """The largest error against float64 is about eager's."""
    arguments = [x.to(device) for x in arguments]
    exact = program(*(x.double() for x in arguments))
    with ferrite.explain() as report:
        got = compile_whole(program)(*arguments)
    ours, eager = ((x.double() - exact).abs().max() for x in (got, program(*arguments)))
    assert ours <= 3 * eager + 1e-3
    return report


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@pytest.mark.parametrize("doubles_the_query", [False, True])
def test_an_fp32_bias_is_not_narrowed(device, doubles_the_query):
    def program(q, k, v):
        q, k = wide(q), wide(k)
        product = 2 * q @ k.mT if doubles_the_query else 2 * (q @ k.mT)
        return (product - k.square().sum(-1)[..., None, :]).softmax(-1).to(v.dtype) @ v

    q, k, v = randn(3, 2, 2, 32, 64)
    arguments = (x.bfloat16() for x in (q + 4, k + 4, v))
    assert "declined" in str(assert_as_accurate(program, *arguments, device=device))


def test_a_half_mask_beside_fp32_scores_stays_fused(device):
    def program(q, k, v, mask):
        return (wide(q) @ wide(k).mT / 8 + mask).softmax(-1).to(v.dtype) @ v

    arguments = (x.bfloat16() for x in (*qkv(32, 32, 64), randn(32, 32) * 30))
    assert_fused(assert_as_accurate(program, *arguments, device=device))


def test_a_learned_scale_is_not_narrowed(device):
    q, k, v = randn(3, 2, 2, 32, 16)
    arguments = (x.half() for x in (q * 300, k / 3e4, v, torch.tensor(0.01)))
    report = assert_as_accurate(
        lambda q, k, v, t: attend(q @ k.mT / t, v), *arguments, device=device
    )
    assert "scale is a tensor" in str(report)


@pytest.fixture
def recomputed():
    """Collects, for each attention that trains, which key heads fell back: it saves the flags."""
    flags = []

    def note(saved):
        if saved.dtype == torch.bool and saved.dim() == 2 and saved.shape[1] <= 4:
            flags.append(saved)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        yield flags


ORDINARY = {
    "minimum_added": lambda s, hidden: s + hidden * torch.finfo(s.dtype).min,
    "minimum_filled": lambda s, hidden: s.masked_fill(hidden, torch.finfo(s.dtype).min),
    "minus_1e4_filled": lambda s, hidden: s.masked_fill(hidden, -1e4),
    "causal_minus_1e4_added": lambda s, _: s + future(s) * -1e4,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_values_do_not_fall_back(check, recomputed, name):
    def program(q, k, v, hidden):
        return attend(ORDINARY[name](q @ k.mT / 3, hidden), v)

    padded_on_the_left = future(torch.empty(6, 6)) | (torch.arange(6) < 2)
    check(program, *(x.requires_grad_() for x in qkv()), padded_on_the_left)
    assert [x.any().item() for x in recomputed] == [False]


def test_a_backward_does_not_wait_for_an_answer_that_cannot_come(device):
    """A hook that copies saved tensors may copy the flag of saturated rows before it is set."""

    def program(q, k, v, hidden):
        return attend(ORDINARY["minimum_added"](q @ k.mT / 3, hidden), v)

    flags = []

    def copied_early(x):
        if x.dtype == torch.uint8 and x.dim() == 0:
            flags.append(torch.full_like(x, _core.Answer.ON_ITS_WAY.value))
            return flags[-1]
        return x.detach()

    padded_on_the_left = future(torch.empty(6, 6)) | (torch.arange(6) < 2)
    operands = *(x.requires_grad_() for x in qkv()), padded_on_the_left
    compiled = compile_whole(program)
    observe(compiled, operands, device)
    start = time.monotonic()
    with torch.autograd.graph.saved_tensors_hooks(copied_early, lambda x: x):
        got = observe(compiled, operands, device)
    assert time.monotonic() - start < 5
    assert len(flags) == 1
    assert_outcomes_match(got, observe(program, operands, device))


def test_a_padded_transformers_model_does_not_fall_back(device, recomputed):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    config = hf.LlamaConfig(num_hidden_layers=1, attn_implementation="eager", **sizes)
    model = hf.LlamaModel(config).to(device)
    tokens = torch.randint(64, (2, 10), device=device)
    padding = torch.arange(10, device=device) >= torch.tensor([[0], [4]], device=device)
    got = compile_whole(model)(tokens, padding, use_cache=False)[0]
    assert_values_match(got, model(tokens, padding, use_cache=False)[0])
    assert [x.any().item() for x in recomputed] == [False]


def stale_and_ragged(dtype):
    """Several tiles of queries, keys and columns, and two heads for each key head."""

    def program(q, k, v, unused):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return attend((q @ k.mT / 12).masked_fill(unused, -1e4), v)

    shapes = (1, 2, 35, 136), (1, 1, 37, 136), (1, 1, 37, 132)
    q, k, v = (randn(shape, dtype=dtype) for shape in shapes)
    k[:, :, 30:] = 1e200 if dtype == torch.float64 else 1e30
    return program, [*(x.requires_grad_() for x in (q, k, v)), torch.arange(37) >= 30]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fallback_over_several_tiles(recomputed, dtype):
    program, arguments = stale_and_ragged(dtype)
    check_calls(program, [arguments], device="cpu")
    assert recomputed[0].all()


def test_the_gpus_guard_on_the_emulator(monkeypatch):
    guard = _core.attention_guard(emulated_target())
    monkeypatch.setattr(targets, "attention_guard", lambda _: guard)
    program, arguments = CASES["row_lowered_by_1e9"]()
    leaves = [x[:1].requires_grad_() for x in arguments[:3]]
    assert_fused(check_calls(program, [(*leaves, arguments[3])], device="cpu"))


def test_nvrtc_builds_the_guard(monkeypatch):
    guard = _core.attention_guard(_core.offline_cuda_target(targets.nvrtc_library()))
    attention = _core.EagerAttention(_core.Device("cpu", -1), None, guard, framework)
    query = randn(1, 1, 2, 8)
    call = fused_operator.Call(query, query, query, *[None] * 4, [], [], [1, 1], *[False] * 3)
    monkeypatch.setattr(library, "for_device", lambda _: attention)
    with pytest.raises(RuntimeError, match="cannot be loaded without a GPU"):
        fused_operator.attention_result(*call)


def test_the_fused_operator_also_runs_uncompiled(device):
    q, k, v = (x.to(device).requires_grad_() for x in qkv())
    call = fused_operator.Call(q, k, v, *[None] * 4, [], [], [0.5, 1], False, False, False)
    result = fused_operator.attention(*call, None, None, 0.0, True, False)[0]
    want = attend(q @ k.mT / 2, v)
    assert_values_match(result.contiguous(), want)
    ours, eager = (torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (result, want))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fallbacks_dropout_has_its_rate_and_one_mask(dtype):
    def weights_of(q, k, unused, bias):
        return (q @ k.mT / 8 + bias).masked_fill(unused, -INF).softmax(-1)

    def program(q, k, v, unused, bias):
        return F.dropout(weights_of(q, k, unused, bias), 0.25) @ v

    shape, unused = (8, 8, 64, 64), torch.arange(64, device="cuda") >= 60
    q, k = randn(2, *shape, device="cuda", dtype=dtype) / 4
    v = torch.eye(64, device="cuda", dtype=dtype).expand(shape).contiguous()
    bias = randn(1, 8, 64, 64, device="cuda", dtype=dtype)
    stale = k.masked_fill(unused[:, None], NAN)
    for leaf in (q, stale, v, bias):
        leaf.requires_grad_()
    weights = compile_whole(program)(q, stale, v, unused, bias)
    seed = torch.randn_like(weights)
    got = torch.autograd.grad(weights, (stale, v, bias), seed)
    kept = weights != 0
    assert abs(kept[..., :60].float().mean() - 0.75) < 0.005
    k, v, bias = exact = [x.detach().double().requires_grad_() for x in (k, v, bias)]
    result = (weights_of(q.double(), k, unused, bias) * kept / 0.75) @ v
    for ours, want in zip(got, torch.autograd.grad(result, exact, seed.double()), strict=True):
        assert (ours - want).norm() / want.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


@needs_gpu
def test_the_choice_of_kernel_follows_pytorchs_switches():
    q = randn(4, 8, 256, 64, device="cuda", dtype=torch.bfloat16)
    problem = Problem(q, q, q, None, 0.125, 0.0, None, None)
    numbers = {SDPBackend.FLASH_ATTENTION: 1, SDPBackend.EFFICIENT_ATTENTION: 2, SDPBackend.MATH: 4}
    for backend, number in numbers.items():
        with sdpa_kernel(backend):
            assert library.forward(problem, False, may_use_cudnn=False).host_state[0] == number


@needs_gpu
@pytest.mark.parametrize("kernel", ["cudnn", "flash", "efficient"])
@pytest.mark.parametrize(("queries", "trains"), [(1, False), (256, False), (256, True)])
def test_each_candidate_of_a_long_attention(kernel, queries, trains):
    def program(q, k, v):
        return attend(q @ k.repeat_interleave(2, 1).mT / 8, v.repeat_interleave(2, 1))

    shapes = (1, 4, queries, 64), (1, 2, 1024, 64), (1, 2, 1024, 64)
    operands = [randn(x, dtype=torch.bfloat16, requires_grad=trains) for x in shapes]
    options = {"disable": ["attention_kernel"]}
    with choosing([kernel]) as chosen:
        assert_fused(
            check_calls(program, [operands], device="cuda", tolerance=0.05, options=options)
        )
    assert chosen == [kernel]


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("queries", [1, 70])
def test_a_direct_calls_empty_rows_are_those_of_eagers_kernel(dtype, is_strided, queries):
    keep = with_element(torch.rand(2, 1, queries, 70) < 0.7, (1, 0, 0), False)
    keep = keep.repeat_interleave(2, -1)[..., ::2] if is_strided else keep
    leaves = [x.to(dtype).requires_grad_() for x in qkv(queries, 70, 64)]

    def program(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)

    tolerance = 0.05 if dtype == torch.bfloat16 else None
    assert_fused(check_calls(program, [(*leaves, keep)], device="cuda", tolerance=tolerance))


@pytest.mark.parametrize("chosen", ["none", "math", "math_first"])
def test_a_direct_call_stays_on_the_kernel_that_the_user_chose(device, chosen):
    backends = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    contexts = {
        "none": nullcontext,
        "math": lambda: sdpa_kernel(SDPBackend.MATH),
        "math_first": lambda: sdpa_kernel(backends, set_priority=True),
    }
    with contexts[chosen](), ferrite.explain() as report:
        observe(compile_whole(direct_causal), qkv(), device)
    assert ("attention_call" in report.rewrites) == (chosen == "none")
