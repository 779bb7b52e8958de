"""Attention through `tl.dot`, against eager: interpreted on the CPU, and compiled on a GPU."""

import math

import pytest
import torch
from torch import randn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import random_scores
from against_eager import (
    assert_as_accurate_as_eager,
    assert_values_match,
    check_calls,
    compile_whole,
    leaf,
    observe,
    peak_bytes,
    relative_error,
)
from triton_plans import flex_training_anywhere

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

ASCEND = {"chip": "Ascend910B1"}
STOCK = {"target": "triton", "enable": ["attention_kernel"]}
LEAST = torch.finfo(torch.float32).min
long = pytest.mark.long


def fused(program, *calls, device, options=ASCEND, **settings):
    report = check_calls(program, calls, device=device, options=options, lowered=False, **settings)
    assert report.rewrites["attention_kernel"] == 1
    assert "aten.bmm.default" not in report.library_calls
    return report


def operands(queries=70, keys=150, depth=16, heads=2):
    return [randn(1, heads, length, depth) for length in (queries, keys, keys)]


def capped(q, k):
    return 30 * torch.tanh(q @ k.mT / 30)


def masked(mask, fill=-math.inf):
    def program(q, k, v, *rest):
        i, j = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
        return capped(q, k).masked_fill(~mask(i[:, None], j, *rest), fill).softmax(-1) @ v

    return program


@pytest.mark.parametrize("seed", [9, *(pytest.param(x, marks=long) for x in range(10, 30))])
def test_random_scores_and_masks(device, seed):
    random_scores.check(seed, device, [ASCEND, STOCK, {"chip": "Ascend950"}][seed % 3])


def test_flex_attention_is_one_kernel_with_its_logsumexp_and_empty_rows(device):
    def program(q, k, v):
        request = AuxRequest(lse=True)
        result, rest = flex_attention(q, k, v, block_mask=mask, scale=0.3, return_aux=request)
        return result, rest.lse

    mask = create_block_mask(lambda b, h, i, j: (i > j) & (i != 40), None, None, 70, 150, device)
    report = fused(program, operands(), device=device)
    assert report.rewrites["attention_epilogue"] == 1
    assert sum("tl.dot" in kernel.source for kernel in report.kernels) == 1


@long
def test_half_operands_are_multiplied_as_they_are(device):
    calls = [x.bfloat16() for x in operands()]
    report = fused(lambda *qkv: flex_attention(*qkv), calls, device=device, options=STOCK)
    assert all("ieee" not in kernel.source for kernel in report.kernels)


@long
@pytest.mark.parametrize("options", [STOCK, ASCEND], ids=["stock", "ascend"])
def test_one_graph_serves_all_lengths(device, options):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 9)

    calls = [operands(*lengths) for lengths in ((70, 150), (5, 7), (300, 256))]
    fused(program, *calls, device=device, options=options, dynamic=True)


@pytest.mark.parametrize("fill", [-math.inf, pytest.param(LEAST, marks=long)])
def test_tiles_that_a_mask_hides_are_not_read(device, fill):
    program = masked(lambda i, j: (j >= 128) & (j - 400 <= i), fill)
    q, k, v = (x.to(device) for x in operands(20, 700, heads=1))
    want = program(q, k, v)
    for x in (k, v):
        x[:, :, :128] = x[:, :, 512:] = math.nan
    assert_values_match(compile_whole(program, options=ASCEND)(q, k, v), want)


@long
@pytest.mark.parametrize("fill", [LEAST, -1e9])
def test_a_row_that_a_finite_mask_hides_has_equal_weights(device, fill):
    fused(masked(lambda i, j: j < i - 3, fill), operands(20, 300, heads=1), device=device)


MASKS = {
    "sinks and a window": lambda i, j, _: (j < 140) | ((i + 400 - j).abs() < 100),
    "a diagonal": lambda i, j, _: (i + 300 == j) | (-j > -2),
    "a loaded offset": lambda i, j, n: j <= i + n[0],
    "a sum that wraps": lambda i, j, n: (j + n[1] < 0) | (j == 0),
}


@long
@pytest.mark.parametrize("options", [STOCK, ASCEND], ids=["stock", "ascend"])
@pytest.mark.parametrize("name", MASKS)
def test_no_tile_with_a_visible_key_is_skipped(device, options, name):
    call = [*operands(40, 600, heads=1), torch.tensor([250, 2**63 - 200])]
    fused(masked(MASKS[name]), call, device=device, options=options)


def test_special_scores_and_extreme_values_are_weighted_as_in_eager(device):
    def program(q, k, v, bias):
        scores = capped(q, k) / 30 + bias
        return scores.softmax(-1) @ v, scores.logsumexp(-1), scores.amax(-1)

    (q, k, v), bias = operands(), torch.zeros(70, 150)
    v[0, 0] = 1e37
    for row, special in enumerate([math.nan, math.inf, -math.inf]):
        bias[row, 140], bias[row + 3] = special, special
    fused(program, (q, k, v, bias), device=device)


@long
def test_ragged_transposed_and_scaled_operands(device):
    def program(q, k, v, scale):
        return capped(q * scale, (k.mT * scale).sin()).softmax(-1) @ v.mT

    call = randn(2, 70, 19), randn(2, 19, 150), randn(2, 21, 150), randn(19)
    fused(program, call, device=device, options=STOCK)


@long
def test_an_index_out_of_range_is_an_error_even_where_it_is_masked():
    table = randn(100)
    mask = create_block_mask(lambda b, h, i, j: j < 10, None, None, 70, 150, "cpu")
    compiled = compile_whole(flex_attention, options=STOCK)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(*operands(), lambda s, b, h, i, j: s + table[j], mask)


@long
@pytest.mark.parametrize(
    ("options", "call"),
    [({"target": "triton"}, operands(20, 20)), (STOCK, operands(20, 20, depth=300))],
    ids=["not enabled", "wide heads"],
)
def test_otherwise_the_scores_are_stored(device, options, call):
    report = check_calls(masked(lambda i, j: j <= i), [call], device=device, options=options)
    assert "attention_kernel" not in report.rewrites


def trained(program, *calls, device, kernels=3, **settings):
    settings = {"options": ASCEND, "lowered": False} | settings
    with flex_training_anywhere():
        report = check_calls(program, calls, device=device, **settings)
    assert report.rewrites.get("attention_gradient", 0) == kernels
    assert ("aten.bmm.default" in report.library_calls) == (kernels == 0)
    return report


@long
def test_flex_attention_trains_with_shared_heads_and_its_logsumexp(device):
    def program(q, k, v):
        settings = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        result, rest = flex_attention(q, k, v, score_mod, mask, **settings)
        return result, rest.lse.clamp(min=-99)

    def score_mod(s, b, h, i, j):
        return 5 * torch.tanh(s / 5) + (j - i) / 99

    mask = create_block_mask(lambda b, h, i, j: (i > j) & (i != 9), None, None, 40, 150, device)
    call = leaf(1, 2, 40, 16), leaf(1, 1, 150, 16), leaf(1, 1, 150, 24)
    trained(program, call, device=device)


@long
def test_one_backward_serves_all_lengths(device):
    calls = [[x.requires_grad_() for x in operands(*sizes)] for sizes in [(70, 150), (5, 7)]]
    trained(lambda *qkv: flex_attention(*qkv), *calls, device=device, options=STOCK, dynamic=True)


@long
def test_keys_that_the_batch_shares_train_under_autocast(device):
    def program(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return flex_attention(q, k, v, block_mask=mask)

    mask = create_block_mask(lambda b, h, i, j: i >= j, 2, None, 20, 30, device)
    call = leaf(2, 2, 20, 16), leaf(1, 2, 30, 16), leaf(1, 2, 30, 16)
    with flex_training_anywhere():
        report = assert_as_accurate_as_eager(program, *call, device=device, options=STOCK)
    assert report.rewrites["attention_gradient"] == 3


def test_the_gradients_of_the_keys_and_the_values_share_their_scores(device):
    def program(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 70, 150, device)
    call = [x.requires_grad_() for x in operands()]
    report = trained(program, call, device=device, options=STOCK)
    assert sum("tl.dot" in kernel.source for kernel in report.kernels) == 3


def test_only_the_gradients_that_are_needed_are_computed(device):
    q, k, v = operands()
    trained(lambda *qkv: flex_attention(*qkv), (q, k, v.requires_grad_()), device=device, kernels=1)


@long
def test_a_learned_bias_gets_its_gradient_from_stored_scores(device):
    def program(q, k, v, bias):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, j])

    call = *(x.requires_grad_() for x in operands(20, 30)), leaf(2, 30)
    trained(program, call, device=device, kernels=0, options=STOCK)


@long
def test_training_stores_no_scores():
    length = 512
    call = [leaf(1, 1, length, 16) for _ in range(3)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, "cpu")
    compiled = compile_whole(lambda *qkv: flex_attention(*qkv, block_mask=mask), options=STOCK)

    def step():
        torch.autograd.grad(compiled(*call).sum(), call)

    with flex_training_anywhere():
        step()
        assert peak_bytes(step, "cpu") < length * length


@long
@pytest.mark.parametrize("seed", range(12))
def test_random_gradients_are_as_accurate_as_eagers(device, seed):
    case = random_scores.Case(seed, device)
    case.form = "flex"
    call, options = [x.requires_grad_() for x in case.operands], [ASCEND, STOCK][seed % 2]
    with flex_training_anywhere():
        program = case.program()
        ours = observe(compile_whole(program, dynamic=case.dynamic, options=options), call, device)
        eager, exact = (observe(program, x, device) for x in (call, [x.double() for x in call]))
    for got, peer, want in zip(ours.gradients, eager.gradients, exact.gradients, strict=True):
        if want.norm() > 1e-9:
            assert relative_error(got, want) <= max(2 * relative_error(peer, want), 1e-6), case
        else:  # as where each row sees one key
            assert got.abs().max() <= max(peer.abs().max(), 99 * torch.finfo(got.dtype).eps), case


@long
@pytest.mark.parametrize("options", [STOCK, ASCEND], ids=["stock", "ascend"])
def test_spelled_out_attention_trains_without_its_scores(device, options):
    call = [x.requires_grad_() for x in operands()]
    trained(masked(lambda i, j: j < i - 3, LEAST), call, device=device, options=options)
