"""Spelled-out attention becomes one fused call, and look-alikes stay as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

import ferrite
from against_eager import assert_as_accurate_as_eager, check_calls, compile_whole, leaf
from attention_forms import FORMS
from durations import mostly_long
from random_attention import check_spelling

MATMULS = {"aten.bmm.default", "aten.mm.default", "aten.baddbmm.default"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_fused(report, count=1):
    assert report.rewrites.get("attention") == count, report
    assert not MATMULS & set(report.library_calls)


def operands(queries=6, keys=6, dtype=torch.float32):
    return [leaf(2, 3, length, 8, dtype=dtype) for length in (queries, keys, keys)]


@pytest.mark.parametrize("name", FORMS)
def test_form_is_fused_with_its_backward(check, name):
    program, arguments = FORMS[name]
    assert_fused(check(program, *arguments()), 2 if name == "twice" else 1)


@pytest.mark.parametrize("name", mostly_long(list(FORMS)[::3], 4))
def test_form_with_symbolic_sizes(check, name):
    program, arguments = FORMS[name]
    report = check(program, *arguments(grad=False), dynamic=True)
    assert_fused(report, 2 if name == "twice" else 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["scores_in_fp32", "mask_of_a_wider_type", "selected", "repeated_heads"]
)
def test_half_types_are_as_accurate_as_eager(device, name, dtype):
    program, arguments = FORMS[name]
    assert_fused(assert_as_accurate_as_eager(program, *arguments(dtype), device=device))


def test_under_autocast(check, device):
    def program(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return (q @ k.mT / 3).softmax(-1) @ v

    assert_fused(check(program, *operands(), tolerance=0.03))


def test_in_a_checkpointed_region(check):
    def program(q, k, v):
        return checkpoint(lambda *x: FORMS["divided"][0](*x).sin(), q, k, v, use_reentrant=False)

    assert_fused(check(program, *operands(), lowered=False))


def test_scale_that_changes_between_calls(device):
    def program(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    calls = [(*operands(5, n), scale) for n, scale in ((7, 0.5), (9, 0.25), (4, -0.125))]
    report = check_calls(program, calls, device=device, dynamic=True)
    assert report.rewrites["attention"] >= 1


def lowest(x):
    return torch.finfo(x.dtype).min


MASKED_THROUGHOUT = {
    "added": lambda s, a, b: s + torch.where(a, lowest(s), 0),
    "added_-1e9": lambda s, a, b: s + a * -1e9,
    "filled": lambda s, a, b: s.masked_fill(a, lowest(s)),
    "filled_-1e4": lambda s, a, b: s.masked_fill(a, -1e4),
    "added_twice": lambda s, a, b: s + a * lowest(s) + b * lowest(s),
    "filled_then_added": lambda s, a, b: s.masked_fill(b, lowest(s)) + a * lowest(s),
}


@pytest.mark.parametrize("name", MASKED_THROUGHOUT)
def test_rows_masked_throughout_equal_eager(device, name):
    def program(q, k, v, padded, future):
        return MASKED_THROUGHOUT[name](q @ k.mT / 3, padded, future).softmax(-1) @ v

    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    calls = []
    for count in (6, 0, 3):
        padded = torch.zeros(2, 1, 1, 6, dtype=torch.bool)
        padded[1, ..., :count] = True
        calls.append((*operands(), padded, future))
    assert_fused(check_calls(program, calls, device=device))


def test_bias_that_needs_its_gradient(check, device):
    def program(q, k, v, bias):
        return (bias + q @ k.mT / 3).softmax(-1) @ v

    report = check(program, *operands(6, 11), leaf(1, 3, 6, 11))
    if device == "cuda":
        assert_fused(report)
    else:
        assert "no bias gradient" in str(report)


def test_tensor_scale_gets_its_gradient(check):
    program, _ = FORMS["scale_for_each_head"]
    assert_fused(check(program, *operands(), torch.tensor(1.5, requires_grad=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
@needs_gpu
def test_dropout_has_its_rate_and_one_mask(dtype, masked):
    def program(q, k, v, bias):
        scores = q @ k.mT / 8
        return F.dropout((scores + bias if masked else scores).softmax(-1), 0.25) @ v

    size, shape = 128, (16, 8, 128, 128)
    q, k = (randn(shape, device="cuda", dtype=dtype).div(4).requires_grad_() for _ in range(2))
    v = torch.eye(size, device="cuda", dtype=dtype).expand(shape).contiguous().requires_grad_()
    bias = randn(16, 1, 1, size, device="cuda", dtype=dtype)
    with ferrite.explain() as report:
        weights = compile_whole(program)(q, k, v, bias)
        seed = torch.randn_like(weights)
        got = torch.autograd.grad(weights, (q, k, v), seed)
    assert_fused(report)
    kept = weights != 0
    assert abs(kept.float().mean() - 0.75) < 0.002
    wide = [x.detach().double().requires_grad_() for x in (q, k, v)]
    scores = wide[0] @ wide[1].mT / 8 + bias * masked
    want = torch.autograd.grad((scores.softmax(-1) * kept / 0.75) @ wide[2], wide, seed.double())
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() / exact.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


def test_dropout_is_declined_on_the_cpu():
    with ferrite.explain() as report:
        compile_whole(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v)(*operands())
    assert "attention" not in report.rewrites
    assert "no dropout" in str(report)


def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_summed(q, k, v):
    scores = q @ k.mT / 3
    return scores.softmax(-1) @ v + scores.sum()


def key_changed_in_between(q, k, v):
    k = k.detach() + 1
    scores = q.detach() @ k.mT
    k[0] = 0
    return scores.softmax(-1) @ v + k


LEFT_ALONE = {
    "over_the_batch": (lambda q, k, v: (q @ k.mT).softmax(0) @ v, "softmax is not over"),
    "over_the_queries": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "softmax is not over"),
    "weights_transposed": (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, "softmax is not over"),
    "weights_returned": (weights_returned, "weights are used elsewhere"),
    "scores_summed": (scores_summed, "scores are used elsewhere"),
    "filled_with_zero": (
        lambda q, k, v: (q @ k.mT).masked_fill(q[..., :6] > 0, 0).softmax(-1) @ v,
        "still has weight",
    ),
    "scale_for_each_key": (
        lambda q, k, v: (q @ k.mT * v[0, 0, 0, :6]).softmax(-1) @ v,
        "differs between keys",
    ),
    "rounded_scores": (
        lambda q, k, v: (q.round() @ k.round().mT).half().float().softmax(-1) @ v.detach(),
        "narrower type",
    ),
    "key_changed_in_between": (key_changed_in_between, "changed in place"),
    "weights_detached": (lambda q, k, v: (q @ k.mT).softmax(-1).detach() @ (v + q + k), ""),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_look_alike_is_left_alone(check, name):
    program, reason = LEFT_ALONE[name]
    q, k, v = operands()
    if name in ("key_changed_in_between", "rounded_scores"):
        q, k = q.detach(), k.detach()
        v.requires_grad_(name != "rounded_scores")
    report = check(program, q, k, v)
    assert "attention" not in report.rewrites
    assert reason in str(report)


def test_gradient_stops_where_it_did(check):
    def program(q, k, v):
        with torch.no_grad():
            frozen = k.mT * 0.5
        return (q @ frozen).softmax(-1) @ v + k

    assert_fused(check(program, *operands()))


def test_result_may_be_changed_in_place(check):
    assert_fused(check(lambda q, k, v: ((q @ k.mT / 3).softmax(-1) @ v).mul_(2), *operands()))


def test_rule_can_be_disabled(check):
    report = check(FORMS["divided"][0], *operands(), options={"disable": ["attention"]})
    assert "attention" not in report.rewrites
    assert "aten.bmm.default" in report.library_calls


@pytest.mark.parametrize("seed", mostly_long(range(12), 3))
def test_random_spelling_or_near_miss(device, seed):
    check_spelling(seed, device)
