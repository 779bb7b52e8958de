"""CUDA's kernels for few rows and few queries: on the emulator, and on a GPU if there is one."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import (
    assert_as_accurate_as_eager,
    assert_values_match,
    check,
    check_calls,
    compile_whole,
)
from emulated_gpu import emulated_gpu
from ferrite import _core
from ferrite._runtime import targets
from quantised import LAYERS, codes

BF16, F16 = torch.bfloat16, torch.float16
QUICK = {"options": {"search": "none"}}


@pytest.fixture(autouse=True)
def emulated():
    with emulated_gpu():
        yield


def launches_of(report):
    return [x for kernel in report.kernels for x in kernel.source.split("// ---- next launch ----")]


def assert_on_tensor_cores(report, kernels=1):
    assert report.library_calls == []
    assert sum("multiply_fragments" in x for x in launches_of(report)) == kernels


def halves(*shape, dtype=BF16):
    return randn(shape).to(dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_a_quantised_weight_is_decoded_in_the_product(name, device):
    make, layer = LAYERS[name]
    rows, dtype = [(1, BF16), (7, F16), (19, BF16)][list(LAYERS).index(name) % 3]
    arguments = halves(rows, 192, dtype=dtype) / 8, *make(328, 192, dtype)
    assert_on_tensor_cores(assert_as_accurate_as_eager(layer, *arguments, device=device, **QUICK))


SHAPES = {
    "ragged": lambda: (halves(5, 301), halves(227, 301).t()),
    "ragged_columns": lambda: (halves(7, 301), halves(301, 227)),
    "few_columns": lambda: (halves(700, 100), halves(100, 3)),
    "one_long_sum": lambda: (halves(2, 20_000), halves(4, 20_000).t()),
    "batch": lambda: (halves(2, 11, 264), halves(2, 264, 264)),
    "strided": lambda: (halves(4, 600)[:, 1::2], halves(250, 400)[9:, 3:303].t()),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_layouts(name, check):
    assert_on_tensor_cores(check(lambda a, b: a @ b, *SHAPES[name](), **QUICK))


def test_gating_and_a_residual_are_epilogues(device):
    def block(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    arguments = halves(3, 256), *halves(2, 272, 256) / 16, halves(256, 272) / 16
    report = assert_as_accurate_as_eager(block, *arguments, device=device, **QUICK)
    assert len(report.kernels) == 2
    assert_on_tensor_cores(report, kernels=2)


def test_a_product_in_fp32_is_not_rounded_to_its_operands_type(check):
    def program(x, w, scale):
        return F.linear(x.float(), w.float() * scale)

    report = check(program, halves(3, 128), halves(40, 128), randn(40, 128), **QUICK)
    assert_on_tensor_cores(report, kernels=0)


def test_infinities_and_nans_reach_only_their_own_sums(check):
    x, w = halves(3, 67).abs(), halves(1000, 67)
    x[1, 66], w[7, 66], w[999, 0] = math.nan, math.inf, -math.inf
    assert_on_tensor_cores(check(lambda x, w: F.linear(x, w), x, w, **QUICK))


def test_experts_are_gathered_in_the_product(check):
    def experts(x, weights, chosen):
        return torch.einsum("tk,tenk->ten", x, weights[chosen].to(x.dtype))

    weights, chosen = codes(5, 40, 64, dtype=torch.int8), torch.tensor([[4, 0], [-2, 1]])
    assert_on_tensor_cores(check(experts, halves(2, 64), weights, chosen, **QUICK))


def test_symbolic_rows_take_the_kernel_or_the_library(device):
    weight = codes(264, 256, dtype=torch.int8).to(device)
    torch._dynamo.mark_static(weight)
    calls = [[halves(rows, 256)] for rows in (3, 17, 65)]
    report = check_calls(
        lambda x: F.linear(x, weight.to(x.dtype)), calls, device=device, dynamic=True, **QUICK
    )
    assert report.rewrites["few_row_matmul"] == 1


def attend(q, k, v, mask):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = (q @ k.mT).float() * q.size(-1) ** -0.5
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).to(q.dtype) @ v


def cache(heads=4, key_heads=2, queries=1, keys=200, depth=32, width=None, dtype=BF16):
    shapes = (heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, width or depth)
    return [halves(1, *shape, dtype=dtype) for shape in shapes]


CACHES = {
    "grouped": partial(cache, 8, 2, keys=256, depth=64),
    "many_rows": partial(cache, 7, 1, queries=3, dtype=F16),
    "odd_sizes": partial(cache, 2, 2, queries=2, keys=333, depth=19, width=21),
    "wide_heads": partial(cache, 2, 1, keys=40, depth=256),
    "split_keys": partial(cache, 2, 1, keys=4100, depth=16),
}


@pytest.mark.parametrize("name", CACHES)
def test_a_step_of_decoding(name, device):
    q, k, v = CACHES[name]()
    mask = torch.arange(k.size(2)) < 30 + 4 * torch.arange(q.size(2))[:, None]
    mask[:, -1] = True
    report = assert_as_accurate_as_eager(attend, q, k, v, mask, device=device, **QUICK)
    assert_on_tensor_cores(report)
    if name == "split_keys":
        assert "ClusterResults" in launches_of(report)[0]
    else:
        assert len(launches_of(report)) == 1


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(BF16).min])
def test_what_a_mask_hides_is_not_read(fill, device):
    q, k, v = (x.to(device) for x in cache(1, 1, keys=512))
    mask = torch.where(torch.arange(512, device=device) // 32 == 5, 0, fill).to(BF16)
    want = attend(q, k, v, mask)
    for x in (k, v):
        x[:, :, mask != 0] = math.nan
    assert_values_match(compile_whole(attend, **QUICK)(q, k, v, mask), want)


@pytest.mark.parametrize("keys", [200, 4100])
def test_hidden_rows_and_extreme_values_are_as_in_eager(keys, check):
    q, k, v = cache(2, 1, queries=5, keys=keys)
    mask = torch.zeros(5, keys, dtype=BF16)
    mask[:, 70:] = mask[1] = torch.finfo(BF16).min
    mask[2], mask[3, 9], mask[4, 9] = -math.inf, math.inf, math.nan
    v[..., 0] = 3e38
    report = check(lambda *x: attend(*x).tensor_split([1], -1), q, k, v, mask, **QUICK)
    assert_on_tensor_cores(report)


def test_a_call_with_an_added_mask(device):
    def program(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    bias = halves(1, 4, 1, 200).masked_fill(torch.arange(200) > 150, -math.inf)
    assert_on_tensor_cores(
        assert_as_accurate_as_eager(program, *cache(), bias, device=device, **QUICK)
    )


def test_capped_scores(device):
    def program(q, k, v, length):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = torch.tanh(q @ k.mT / 8) * 3
        scores = scores.masked_fill(torch.arange(200, device=q.device) >= length, -math.inf)
        return scores.softmax(-1) @ v

    arguments = *cache(queries=2), torch.tensor(99)
    assert_on_tensor_cores(assert_as_accurate_as_eager(program, *arguments, device=device, **QUICK))


def test_a_cache_that_grows(device):
    q = cache()[0].to(device)
    torch._dynamo.mark_static(q)

    def step(k, v):
        return attend(q, k, v, torch.arange(k.size(2), device=device) >= k.size(2) - 50)

    calls = [cache(keys=keys)[1:] for keys in (200, 77, 1031)]
    report = check_calls(step, calls, device=device, **QUICK)
    assert report.rewrites["attention_kernel"] == 2  # for the first length, and then for any


def test_they_build_for_an_h100():
    make, layer = LAYERS["int4_pairs"]
    q, k, v = cache(dtype=F16)
    matmul = check(layer, halves(3, 128), *make(32, 128, BF16), device="cpu", **QUICK)
    attention = check(attend, q, k, v, torch.arange(200) < 9, device="cpu", **QUICK)
    nvrtc = _core.offline_cuda_target(targets.nvrtc_library())
    for launch in launches_of(matmul) + launches_of(attention):
        assert "ptx_start_next_kernel" in launch
        assert nvrtc.build(launch) > 0


def projections(layer, x, *weights):
    q, k, v = (layer(x, *own) for own in weights)
    return q.relu(), k, v + 1


@pytest.mark.parametrize("name", ["int8", "int4_halves", "words_along_n", "codebook"])
def test_quantised_products_of_one_input_share_a_launch(name, device):
    make, layer = LAYERS[name]
    weights = [x for n in (512, 512, 72) for x in make(n, 128, BF16)]

    def program(x, *weights):
        each = len(weights) // 3
        return projections(layer, x, *(weights[i * each : (i + 1) * each] for i in range(3)))

    report = assert_as_accurate_as_eager(
        program, halves(3, 128) / 8, *weights, device=device, **QUICK
    )
    assert_on_tensor_cores(report)
    assert report.rewrites["shared_launch"] == 2


@pytest.mark.parametrize(
    ("widths", "depth", "launches"),
    [((256, 128, 130), 512, 1), ((64, 64, 8), 8200, 1), ((200, 128, 128), 512, 2)],
)
def test_products_of_one_input_share_a_launch(widths, depth, launches, check):
    def program(x, q, bias, k, v):
        return projections(F.linear, x, (q, bias), (k,), (v,))

    q, k, v = (halves(n, depth) / 16 for n in widths)
    assert_on_tensor_cores(
        check(program, halves(1, depth), q, halves(len(q)), k, v, **QUICK), launches
    )


@pytest.mark.parametrize("width", [128, 100])
def test_a_weight_that_is_joined_or_padded(width, check):
    def program(x, a, b):
        return F.linear(x, torch.cat([a, b * 2])), F.linear(x + 1, F.pad(a, (0, 0, 0, 64)))

    report = check(program, halves(2, 96), halves(width, 96), halves(40, 96), **QUICK)
    assert report.library_calls == []


def test_a_product_does_not_share_a_launch_across_a_write_to_its_input(check):
    def program(x, a, b):
        first = F.linear(x, a)
        x[:, :8] = first[:, :8]
        return F.linear(x, b)

    report = check(program, halves(2, 256) / 16, *halves(2, 256, 256), **QUICK)
    assert (report.rewrites["few_row_matmul"], report.rewrites.get("shared_launch", 0)) == (2, 0)


def test_a_caches_keys_and_values_are_written_in_one_launch(check):
    def store(keys, values, position, k, v):
        keys.index_copy_(2, position, -k)
        values.index_copy_(2, position, v)

    cached, new = [halves(2, 4, 512, 32) for _ in "kv"], halves(2, 2, 4, 1, 32)
    assert len(check(store, *cached, torch.tensor([7]), *new, **QUICK).kernels) == 1


NORMS = {
    "rms": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    "layer": lambda x, gain: F.layer_norm(x, gain.shape, gain, -gain),
    "of_a_lookup": lambda x, gain: F.normalize(
        x[torch.arange(len(x), device=x.device).flip(0)] + gain
    ),
}


@pytest.mark.parametrize(
    ("norm", "name", "rows", "depth"),
    [
        ("rms", "int8", 1, 1152),
        ("layer", "int4_halves", 3, 256),
        ("rms", "int4_signed", 4, 512),
        ("of_a_lookup", "int8", 2, 1001),
    ],
)
def test_a_norm_is_the_prologue_of_a_product(norm, name, rows, depth, device):
    make, layer = LAYERS[name]

    def program(x, gain, *weights):
        return layer(NORMS[norm](x, gain), *weights)

    arguments = halves(rows, depth) * 50, halves(depth), *make(136, depth, BF16)
    report = assert_as_accurate_as_eager(program, *arguments, device=device, **QUICK)
    assert report.rewrites["norm_prologue"] == len(launches_of(report)) == 1


def test_a_norm_that_something_else_reads_is_stored(check):
    def program(x, gain, w):
        y = NORMS["rms"](x, gain)
        return F.linear(y, w) + y, F.linear(NORMS["layer"](x + 1, gain)[:, :1].expand(-1, 256), w)

    report = check(program, halves(2, 256), halves(256), halves(256, 256) / 16, **QUICK)
    assert report.rewrites.get("norm_prologue", 0) == 0
