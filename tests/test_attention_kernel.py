"""Attention as a generated kernel on the CPU. See also random_scores.py."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import ferrite
from against_eager import assert_values_match, check, check_calls, compile_whole, leaf, peak_bytes
from ferrite._attention import dropout

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def fused(program, *arguments, kernels=1, **settings):
    report = check(program, *arguments, device="cpu", **settings)
    assert report.rewrites.get("attention_kernel", 0) == kernels
    return report


def causal(b, h, i, j):
    return i >= j


def blocks_of(mask, queries, keys):
    return create_block_mask(mask, None, None, queries, keys, device="cpu")


def capped(q, k):
    return 30 * torch.tanh(q @ k.mT / 30)


def operands(queries=70, keys=150, depth=16, dtype=torch.float32):
    return [randn(2, 3, length, depth, dtype=dtype) for length in (queries, keys, keys)]


def test_flex_attention_gives_its_logsumexp_and_zeros_for_an_empty_row():
    mask = blocks_of(lambda b, h, i, j: (i > j) & (i != 40), 70, 150)

    def program(q, k, v):
        request = AuxRequest(lse=True)
        result, rest = flex_attention(q, k, v, block_mask=mask, scale=0.3, return_aux=request)
        return result, rest.lse

    fused(program, *operands())


def test_flex_attention_keeps_the_layout_of_its_queries_and_shares_keys_across_the_batch():
    q = randn(2, 70, 4, 16, dtype=torch.float64).transpose(1, 2)
    k, v = randn(2, 1, 2, 90, 16, dtype=torch.float64)
    mask = create_block_mask(causal, 2, None, 70, 90, device="cpu")
    fused(lambda *qkv: flex_attention(*qkv, block_mask=mask, enable_gqa=True), q, k, v)


def test_flex_attention_under_autocast():
    def program(q, k, v):
        with torch.autocast("cpu"):
            return flex_attention(q, k, v)

    fused(program, *operands())


def test_only_the_listed_blocks_are_attended_to():
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[2, 9, 9], [1, 0, 9]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices.clamp(max=2), BLOCK_SIZE=64)
    q, k, v = operands(128, 192)
    seen = torch.tensor([[0, 0, 1], [1, 1, 0]]).bool().repeat_interleave(64, 0)
    want = F.scaled_dot_product_attention(q, k, v, seen.repeat_interleave(64, 1))
    assert_values_match(compile_whole(flex_attention)(q, k, v, block_mask=mask), want)


@pytest.mark.parametrize(("batch", "heads"), [(5, 1), (1, 6), (None, 2)])
def test_a_block_mask_for_another_batch_or_other_heads(batch, heads):
    mask = create_block_mask(causal, batch, heads, 70, 150, device="cpu")
    fused(lambda *qkv: flex_attention(*qkv, block_mask=mask), *operands())


def test_one_graph_serves_block_masks_of_all_lengths():
    compiled = compile_whole(flex_attention, dynamic=True)
    with ferrite.explain() as report:
        for lengths in ((500, 700), (640, 768), (1024, 900)):
            qkv, mask = operands(*lengths), blocks_of(causal, *lengths)
            want = flex_attention(*qkv, block_mask=mask)
            assert_values_match(compiled(*qkv, block_mask=mask), want)
    assert report.rewrites["attention_kernel"] == 1


def test_one_graph_serves_all_lengths():
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 9)

    calls = [operands(*lengths) for lengths in ((70, 150), (5, 7), (300, 65))]
    report = check_calls(program, calls, device="cpu", dynamic=True)
    assert report.rewrites["attention_kernel"] == 1


def test_an_index_out_of_range_is_an_error_even_where_it_is_masked():
    table, mask = randn(100), blocks_of(lambda b, h, i, j: j < 10, 70, 150)
    compiled = compile_whole(flex_attention)
    with pytest.raises(IndexError, match="out of range"):
        compiled(*operands(), lambda s, b, h, i, j: s + table[j], mask)


def test_a_page_out_of_range_is_an_error_even_where_it_is_masked():
    def program(q, pages, table, seen):
        k = pages[table].flatten(2, 3)
        return F.scaled_dot_product_attention(q, k, k, seen)

    table, seen = torch.randint(9, (1, 2, 8)), torch.arange(256)[None] < 40
    q, pages = randn(1, 2, 1, 32), randn(9, 32, 32)
    fused(program, q, pages, table, seen)
    table[0, 1, 7] = 9
    with pytest.raises(IndexError, match="out of range"):
        compile_whole(program)(q, pages, table, seen)


@pytest.mark.parametrize("spelling", ["flex", "capped", "bias"])
def test_the_scores_are_never_stored(spelling):
    length = 1024
    mask, bias = blocks_of(causal, length, length), randn(2, 2 * length)

    def window(q, k, v):
        i = torch.arange(length)
        return capped(q, k).masked_fill((i[:, None] - i).abs() > 99, -math.inf).softmax(-1) @ v

    program = {
        "flex": lambda q, k, v: flex_attention(q, k, v, block_mask=mask),
        "bias": lambda *qkv: flex_attention(
            *qkv, lambda s, b, h, i, j: s + bias[h, i - j + length]
        ),
        "capped": window,
    }[spelling]
    run = partial(compile_whole(program), *randn(3, 1, 2, length, 16))
    run()
    assert peak_bytes(run, "cpu") < length * length


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_of_decoding_reads_a_quantised_cache_once_for_each_group(dtype):
    def program(q, k, v, scale, length):
        k, v = ((x.to(dtype) * scale).repeat_interleave(4, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.arange(300) < length)

    k, v = torch.randint(-127, 128, (2, 2, 2, 300, 32), dtype=torch.int8)
    arguments = randn(2, 8, 1, 32).to(dtype), k, v, torch.full((2, 2, 300, 1), 2.0**-6, dtype=dtype)
    lengths = torch.tensor([0, 131]).view(2, 1, 1, 1)
    assert fused(program, *arguments, lengths).library_calls == []
    assert peak_bytes(partial(compile_whole(program), *arguments, lengths), "cpu") < k.nbytes


def test_a_step_of_decoding_that_is_spelled_out():
    def program(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    mask = torch.where(torch.arange(300) < 70, 0, torch.finfo(torch.float32).min)
    assert fused(program, *operands(1, 300), mask).library_calls == []


def test_what_a_mask_hides_is_not_read():
    q, k, v = operands(1, 512)
    seen = torch.arange(512)[None] < 128
    want = F.scaled_dot_product_attention(q, k, v, seen)
    k[:, :, 128:], v[:, :, 128:] = math.nan, math.nan
    assert_values_match(
        compile_whole(lambda *x: F.scaled_dot_product_attention(*x))(q, k, v, seen), want
    )


def test_the_backward_of_a_call_takes_the_kernels_logsumexp():
    seen = torch.rand(3, 300) < 0.5
    seen[1] = False
    arguments = leaf(2, 4, 3, 16), leaf(2, 2, 300, 16), leaf(2, 2, 300, 16)
    fused(lambda *qkv: F.scaled_dot_product_attention(*qkv, seen, enable_gqa=True), *arguments)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_special_score_affects_its_row_as_in_eager(special):
    bias = torch.zeros(70, 150)
    bias[3, 140], bias[9] = special, special
    fused(lambda q, k, v, bias: (capped(q, k) + bias).softmax(-1) @ v, *operands(), bias)


def test_a_row_that_a_finite_mask_hides_has_equal_weights():
    mask = torch.full((70, 150), torch.finfo(torch.float32).min).triu(-5)
    mask[:, :3] = mask[0, -1]
    fused(lambda q, k, v, mask: (capped(q, k) + mask).softmax(-1) @ v, *operands(), mask)


def test_the_keys_may_be_the_rows_of_the_product():
    fused(lambda q, k, v: capped(k, q).softmax(-2).mT @ v, *operands())


def test_keys_and_values_may_be_transposed():
    q, k, v = randn(2, 70, 19), randn(2, 19, 150), randn(2, 21, 150)
    fused(lambda q, k, v: capped(q, k.mT).softmax(-1) @ v.mT, q, k, v)


def test_one_mask_may_undo_another():
    mask = torch.zeros(70, 150)
    mask[:, 64:128] = torch.finfo(mask.dtype).min
    fused(lambda q, k, v, m, n: (capped(q, k) + m + n).softmax(-1) @ v, *operands(), mask, -mask)


def test_extreme_values_are_weighted_as_in_eager():
    def program(q, k, v, bias):
        scores = capped(q, k) / 30 + bias
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    (q, k, v), bias = operands(), torch.zeros(150)
    v[0], v[1, 1, 7, 0], bias[7] = 1e37, math.inf, -88
    fused(program, q, k, v, bias)


def test_a_thread_with_a_small_stack():
    run = partial(compile_whole(lambda x: capped(x, x).softmax(-1) @ x), randn(1, 100, 512))
    want = run()
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(run).result(), want)
    finally:
        threading.stack_size(usual)


def repeats_one_head(q, k, v):
    scores = capped(q, k)
    return scores.softmax(-1)[:, :1].expand(-1, 3, -1, -1) @ v, scores.logsumexp(-1)


MISSES = {
    "statistics_of_other_rows": repeats_one_head,
    "returned_weights": lambda q, k, v: ((p := capped(q, k).softmax(-1)) @ v, p),
    "returned_scores": lambda q, k, v: ((s := capped(q, k)).softmax(-1) @ v, s.sum(-1)),
    "other_axis": lambda q, k, v: capped(q, k).softmax(-2) @ v,
    "scaled_weights": lambda q, k, v: capped(q, k).softmax(-1).square() @ v,
    "rounded_weights": lambda q, k, v: capped(q, k).softmax(-1).bfloat16().float() @ v,
    "transposed_scores": lambda q, k, v: ((s := capped(q, k)) + s.mT).softmax(-1) @ v,
    "centred_scores": lambda q, k, v: (
        ((s := capped(q, k)) / s.std(-1, keepdim=True)).softmax(-1) @ v
    ),
    "some_rows": lambda q, k, v: capped(q, k).softmax(-1)[..., 1:, :] @ v,
    "scores_as_values": lambda q, k, v: (s := capped(q, k)).softmax(-1) @ s,
}


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left_alone(name):
    fused(MISSES[name], *operands(40, 40), kernels=0, tolerance=2e-3 if "rounded" in name else None)


def test_a_mask_is_read_before_it_is_overwritten():
    def program(q, k, v, bias):
        doubled = bias * 2
        bias[0].zero_()
        return (capped(q, k) + doubled).softmax(-1) @ v

    fused(program, *operands(), randn(70, 150))


def test_the_accuracy_check_covers_it():
    fused(
        lambda q, k, v: capped(q, k).softmax(-1) @ v, *operands(), options={"check_accuracy": True}
    )


@pytest.mark.parametrize("name", ["attention_kernel", "flex_attention"])
def test_it_can_be_disabled(name):
    fused(
        lambda *qkv: flex_attention(*qkv),
        *operands(),
        kernels=0,
        lowered=False,
        options={"disable": [name]},
    )


def test_a_block_mask_is_made_without_the_whole_mask():
    make = partial(compile_whole(create_block_mask), causal, None, None, 2048, 2048, device="cpu")
    got, want = make(), blocks_of(causal, 2048, 2048)
    assert torch.equal(got.to_dense(), want.to_dense())
    assert peak_bytes(make, "cpu") < 2048 * 2048 / 4


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_a_sink_takes_its_share_of_each_row(dtype):
    def program(q, k, v, sinks):
        i, j = (torch.arange(x.size(-2)) for x in (q, k))
        scores = (q @ k.mT / 4).masked_fill(j >= i[:, None], -math.inf)
        joined = torch.cat([sinks.expand(*scores.shape[:-1], 1), scores], -1)
        return joined.softmax(-1)[..., 1:] @ v

    call = [torch.randn(2, 3, 40, 16, dtype=dtype) for _ in range(3)]
    assert fused(program, *call, torch.randn(3, 1, 1, dtype=dtype)).library_calls == []


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropouts_hash_keeps_weights_independently(rate):
    def mask():
        words = dropout.words_of(dropout.draw_seed(device), [2, 256], 1024, device)
        return (dropout.factors(*words, rate) != 0).flatten(0, 1).double()

    device = torch.device("cpu")
    kept = mask()
    noise = (kept - (1 - rate)) / math.sqrt(rate * (1 - rate))
    neighbours = noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1]
    squares = neighbours[0][:, 1:] * neighbours[0][:, :-1]
    for terms in (noise, *neighbours, squares, noise * (mask() - (1 - rate))):
        assert terms.mean().abs() < 5 / math.sqrt(terms.numel())
    for lines in (noise, noise.T):
        correlations = (lines @ lines.T / lines.size(1)).fill_diagonal_(0)
        assert abs(correlations.std() * math.sqrt(lines.size(1)) - 1) < 0.05


def masked_capped(q, k, v):
    i, j = (torch.arange(x.size(-2)) for x in (q, k))
    is_hidden = (j > i[:, None] + 20) | (i[:, None] == 3)
    return capped(q, k).masked_fill(is_hidden, -1e9).softmax(-1) @ v


@pytest.mark.parametrize(
    ("dtype", "width", "dynamic"),
    [
        (torch.float32, 24, False),
        pytest.param(torch.float64, 16, False, marks=pytest.mark.long),
        pytest.param(torch.float32, 16, True, marks=pytest.mark.long),
    ],
)
def test_the_backward_computes_the_scores_again(dtype, width, dynamic):
    def program(q, k, v):
        torch._check(q.size(-1) == 16)
        return masked_capped(q / 4, k, v)

    call = leaf(2, 3, 70, 16, dtype=dtype), leaf(2, 1, 150, 16, dtype=dtype)
    call += (leaf(2, 1, 150, width, dtype=dtype),)
    report = fused(program, *call, dynamic=dynamic, options={"enable": ["attention_kernel"]})
    assert report.rewrites["attention_gradient"] == 3
    assert report.library_calls == []


@pytest.mark.long
def test_long_rows_train_without_their_scores():
    length = 1024
    call = [leaf(1, 1, length, 16) for _ in range(3)]
    compiled = compile_whole(masked_capped)

    def step():
        torch.autograd.grad(compiled(*call).sum(), call)

    step()
    assert peak_bytes(step, "cpu") < length * length
