"""CUDA's tiled attention and its gradients: on the emulator, and on a GPU if there is one."""

import math
from functools import partial
from unittest.mock import ANY

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import ferrite
import random_scores
from against_eager import (
    assert_as_accurate_as_eager,
    compile_whole,
    observe,
    peak_bytes,
    relative_error,
)
from emulated_gpu import LIBRARY
from ferrite import _core
from ferrite._attention import generated
from ferrite._frontend import standalone
from ferrite._runtime import targets
from internals import choosing
from triton_plans import flex_training_anywhere

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

BF16, F16 = torch.bfloat16, torch.float16
LEAST = torch.finfo(BF16).min
OPTIONS = {"search": "none"}
ENABLED = OPTIONS | {"enable": ["attention_kernel"]}
long = pytest.mark.long


DEVICES = {"hopper": 0, "ampere": 2}  # the emulator's


@pytest.fixture(autouse=True, params=["hopper", pytest.param("ampere", marks=long)])
def card(request, device, monkeypatch):
    """The emulator has one of each, and Hopper can run both."""
    name, target = (
        request.param,
        _core.cuda_target(LIBRARY, LIBRARY, DEVICES[request.param], LIBRARY),
    )
    if device == "cuda":
        major = torch.cuda.get_device_capability()[0]
        if major < 8 or (name == "hopper" and major != 9):
            pytest.skip("the GPU is of another kind")
        own = targets.cuda_target(torch.device(device))
        target = own if name == "hopper" else own.portable()
    monkeypatch.setattr(generated, "_PLATFORMS", (device,))
    with targets.substituted(device, target), flex_training_anywhere():
        yield name
    standalone.forget()


def operands(queries=150, keys=300, depth=32, width=None, heads=1, group=1, **kind):
    kind = {"dtype": BF16, "requires_grad": True} | kind
    shapes = (heads * group, queries, depth), (heads, keys, depth), (heads, keys, width or depth)
    return [torch.randn(1, *shape, **kind) for shape in shapes]


def tiled_launches(report):
    between = "// ---- next launch ----"
    launches = (x for kernel in report.kernels for x in kernel.source.split(between))
    return [x for x in launches if "TileWalk" in x]


def fused(program, *arguments, device, launches=3, **settings):
    settings = {"options": OPTIONS} | settings
    report = assert_as_accurate_as_eager(program, *arguments, device=device, **settings)
    assert len(tiled_launches(report)) == launches
    assert "aten.bmm.default" not in report.library_calls
    return report


def capped(q, k):
    return 30 * torch.tanh(q @ k.mT / math.sqrt(q.size(-1)) / 30)


def positions(q, k):
    i, j = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
    return i[:, None], j


def test_flex_attention_trains_under_a_block_mask_with_empty_rows(device, card):
    def program(q, k, v):
        settings = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        result, rest = flex_attention(q, k, v, score_mod, mask, **settings)
        return result, rest.lse.clamp(min=-99).to(q.dtype)

    def score_mod(s, b, h, i, j):
        return 5 * torch.tanh(s / 5) + (j - i) / 99

    ids = torch.arange(300, device=device) // 270
    mask = create_block_mask(
        lambda b, h, i, j: (i > j + 129) & (ids[i] == ids[j]), None, None, 300, 280, device
    )
    report = fused(program, *operands(300, 280, group=2), device=device)
    nvrtc = _core.cuda_target(LIBRARY, targets.nvrtc_library(), DEVICES[card])
    assert nvrtc.build(tiled_launches(report)[0]) > 0


def test_capped_scores_train_under_an_added_mask_that_hides_whole_rows(device):
    def program(q, k, v, mask):
        return (capped(q.sin(), k) + mask).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    q, k, v = operands(260, 260, heads=2)
    i, j = positions(q, k)
    mask = torch.where((j <= i) & (j > 4), 0, LEAST).to(BF16)
    report = fused(program, q, k, v, mask, device=device)
    assert report.rewrites["recomputed_scores"] == 1


@long
@pytest.mark.parametrize(
    ("form", "fill"),
    [
        *(("positions", fill) for fill in (-math.inf, LEAST, -1e4)),
        *((form, fill) for form in ("loaded", "added") for fill in (-math.inf, LEAST)),
    ],
)
def test_tiles_that_a_mask_hides_are_not_read(device, fill, form):
    def program(q, k, v, is_seen):
        i, j = positions(q, k)
        is_seen = is_seen if form == "loaded" else (j >= 128) & (j - 300 <= i)
        if form == "added":
            return (capped(q, k) + torch.where(is_seen, 0, fill).to(q.dtype)).softmax(-1) @ v
        return capped(q, k).masked_fill(~is_seen, fill).softmax(-1) @ v

    q, k, v = operands(70, 700, heads=2)
    i, j = positions(q, k)
    is_seen = (j >= 128) & (j - 300 <= i)
    want = observe(program, (q, k, v, is_seen), device)
    with torch.no_grad():
        for x in (k, v):
            x[:, :, :128] = x[:, :, 512:] = math.nan
    got = observe(compile_whole(program, options=OPTIONS), (q, k, v, is_seen), device)
    assert relative_error(got.results[0], want.results[0]) < 0.01
    assert relative_error(got.gradients[0], want.gradients[0]) < 0.02


@long
@pytest.mark.parametrize("fill", [LEAST, -1e9])
def test_a_row_that_a_finite_fill_hides_has_equal_weights(device, fill):
    def program(q, k, v):
        i, j = positions(q, k)
        return capped(q, k).masked_fill((j >= i - 3) | (i == 290), fill).softmax(-1) @ v

    fused(program, *operands(400, 300, heads=2), device=device)


@long
def test_special_scores_and_extreme_values_are_weighted_as_in_eager(device):
    def program(q, k, v, bias):
        scores = (capped(q, k) / 30).float() + bias
        return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1), scores.amax(-1)

    (q, k, v), bias = operands(70, 150, heads=2, requires_grad=False), torch.zeros(70, 150)
    v[0, 0] = 1e37
    for row, special in enumerate([math.nan, math.inf, -math.inf]):
        bias[row, 140], bias[row + 3] = special, special
    arguments = [x.to(device) for x in (q, k, v, bias)]
    with ferrite.explain() as report:
        got = compile_whole(program, options=OPTIONS)(*arguments)
    assert len(tiled_launches(report)) == 1
    for ours, eager in zip(got, program(*arguments), strict=True):
        torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.02, equal_nan=True)


@long
@pytest.mark.parametrize(
    ("depth", "width", "dtype", "launches"),
    [
        (80, 80, F16, 3),
        (256, 256, BF16, 4),
        (192, 128, BF16, 4),
        (64, 96, F16, 4),
        (20, 7, BF16, 4),
    ],
)
def test_heads_of_any_size(device, card, depth, width, dtype, launches):
    if card == "ampere" and depth > 128:
        pytest.skip("not every such card has the shared memory")
    launches += card == "ampere" and depth == 80
    mask = create_block_mask(lambda b, h, i, j: i + 40 >= j, None, None, 131, 201, device)
    call = operands(131, 201, depth, width, dtype=dtype)
    fused(
        lambda *qkv: flex_attention(*qkv, block_mask=mask), *call, device=device, launches=launches
    )


@long
@pytest.mark.filterwarnings("ignore:return_lse is deprecated")
@pytest.mark.parametrize("asked", [{"return_lse": True}, {"return_aux": AuxRequest(True, True)}])
def test_the_other_arguments_of_flex_attention(device, asked):
    if device == "cpu" and "return_aux" in asked:
        pytest.skip("PyTorch refuses the greatest scores there")

    def program(q, k, v):
        options = {"BLOCK_M": 32, "ROWS_GUARANTEED_SAFE": True, "PRESCALE_QK": True}
        result, rest = flex_attention(q, k, v, None, mask, -0.3, kernel_options=options, **asked)
        statistics = [rest] if torch.is_tensor(rest) else [rest.lse, rest.max_scores.detach()]
        return result, *(x.to(q.dtype) for x in statistics)

    q, k, v = operands(140, 270, heads=2)
    q = q.detach().repeat(2, 1, 1, 1).requires_grad_()  # so that the batch shares its keys
    mask = create_block_mask(
        lambda b, h, i, j: j < i + 9 + 99 * b, 2, 1, 140, 270, device, (128, 256)
    )
    fused(program, q, k, v, device=device)


@long
def test_a_block_mask_is_made_without_the_whole_mask(device):
    def mask(b, h, i, j):
        return (i >= j) & (ids[b, i] == ids[b, j])

    length = 1100
    ids = torch.rand(2, length, device=device).gt(0.99).cumsum(1)
    make = partial(compile_whole(create_block_mask), mask, 2, None, length, length, device)
    assert torch.equal(make().to_dense(), create_block_mask(*make.args).to_dense())
    assert peak_bytes(make, device) < length * length / 4


@long
def test_operands_that_the_copy_engine_cannot_read(device):
    compiled = compile_whole(flex_attention, options=OPTIONS)
    memory = torch.randn(1 + 3 * 140 * 32, dtype=BF16, device=device)
    for start in (0, 1):
        q, k, v = (x.detach() for x in memory[start:][: 3 * 140 * 32].view(3, 1, 1, 140, 32))
        exact = flex_attention(q.double(), k.double(), v.double())
        assert relative_error(compiled(q, k, v), exact) <= 2 * relative_error(
            flex_attention(q, k, v), exact
        )


@long
@pytest.mark.parametrize("form", ["flex", "spelled out"])
def test_one_graph_serves_all_lengths(device, form):
    def program(q, k, v):
        torch._check(q.size(-1) == 32)
        if form == "flex":
            return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 9)
        i, j = positions(q, k)
        return capped(q, k).masked_fill(j > i + 9, -math.inf).softmax(-1) @ v

    compiled = compile_whole(program, dynamic=True, options=OPTIONS)
    with ferrite.explain() as report:
        for lengths in ((70, 150), (5, 7), (300, 256)):
            call = operands(*lengths, heads=2)
            assert_gradients_as_accurate_as_eagers(compiled, program, call, device)
    assert "aten.bmm.default" not in report.library_calls
    assert report.rewrites["attention_kernel"] == 1


def assert_gradients_as_accurate_as_eagers(compiled, program, call, device):
    ours, eager = observe(compiled, call, device), observe(program, call, device)
    exact = observe(program, [x.detach().double().requires_grad_() for x in call], device)
    values = (x.results + x.gradients for x in (ours, eager, exact))
    for position, (got, peer, want) in enumerate(zip(*values, strict=True)):
        if want.norm() > 1e-9:
            assert relative_error(got, want) <= max(2 * relative_error(peer, want), 1e-6), position
        else:  # as where each row sees one key
            assert got.abs().max() <= max(peer.abs().max(), 99 * torch.finfo(torch.float32).eps)


@long
@pytest.mark.parametrize("seed", range(40))
def test_random_scores_and_masks_train(device, seed):
    case = random_scores.Case(seed, device)
    dtype = F16 if case.dtype == F16 else BF16
    call = [x.to(dtype).requires_grad_() for x in case.operands]
    if case.form == "call":
        case.form = "flex"
    program = case.program()
    if not program(*call).isfinite().all():  # a row with no key, under a fill of -inf
        case.form = "least"
        program = case.program()
    compiled = compile_whole(program, dynamic=case.dynamic, options=ENABLED)
    try:
        assert_gradients_as_accurate_as_eagers(compiled, program, call, device)
    except AssertionError as error:
        error.add_note(str(case))
        raise


@long
@pytest.mark.parametrize("form", ["flex", "spelled out"])
def test_training_stores_no_scores(device, form):
    def program(q, k, v):
        if form == "flex":
            return flex_attention(q, k, v, block_mask=mask)
        i, j = positions(q, k)
        return capped(q, k).masked_fill(j > i, LEAST).softmax(-1) @ v

    length = 640
    call = [x.detach().to(device).requires_grad_() for x in operands(length, length, 16)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)
    compiled = compile_whole(program, options=OPTIONS)

    def step():
        torch.autograd.grad(compiled(*call).sum(), call)

    step()
    assert peak_bytes(step, device) < length * length


@long
def test_weights_that_something_else_needs_are_saved(device):
    def program(q, k, v):
        weights = capped(q, k).softmax(-1)
        return weights @ v + weights[..., :1]

    report = assert_as_accurate_as_eager(program, *operands(70, 80), device=device, options=OPTIONS)
    assert "recomputed_scores" not in report.rewrites


@long
def test_a_learned_bias_gets_its_gradient(device):
    def program(q, k, v, table):
        i, j = positions(q, k)
        buckets = ((i - j).abs() + 1).float().log().long()
        bias = F.embedding(buckets, table).permute(2, 0, 1)
        return (q @ k.mT / 6 + bias).float().softmax(-1).to(v.dtype) @ v

    call = [
        x.detach().expand(2, -1, -1, -1).clone().requires_grad_() for x in operands(70, 80, heads=2)
    ]
    table = torch.randn(6, 2, dtype=BF16, requires_grad=True)
    report = assert_as_accurate_as_eager(program, *call, table, device=device, options=ENABLED)
    assert len(tiled_launches(report)) == 3


def with_sinks(q, k, v, sinks, fill):
    """As transformers spells GPT-OSS."""
    i, j = positions(q, k)
    scores = q @ k.mT * 0.2 + torch.where((j < i) & (j > i - 90), 0, fill).to(q.dtype)
    joined = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*q.shape[:3], -1)], dim=-1)
    joined = joined - joined.max(dim=-1, keepdim=True).values
    return F.softmax(joined, dim=-1, dtype=joined.dtype)[..., :-1].to(v.dtype) @ v


@long
@pytest.mark.parametrize(("fill", "trains"), [(LEAST, True), (-math.inf, True), (LEAST, False)])
def test_a_sink_takes_its_share_of_each_row(device, fill, trains):
    sinks = torch.tensor([2.0, -1.0], dtype=BF16, requires_grad=trains)
    call = operands(200, 200, heads=2, requires_grad=trains)
    fused(partial(with_sinks, fill=fill), *call, sinks, device=device, launches=3 if trains else 1)


@long
def test_a_checkpointed_sink_stores_no_scores(device):
    program = partial(checkpoint, partial(with_sinks, fill=LEAST), use_reentrant=False)
    sinks = torch.tensor([2.0, -1.0], dtype=BF16, requires_grad=True)
    fused(program, *operands(70, 70, heads=2), sinks, device=device, launches=ANY)


@long
def test_a_logsumexp_of_the_scores_has_its_gradient(device):
    def program(q, k, v):
        i, j = positions(q, k)
        scores = capped(q, k).float().masked_fill(j > i, -math.inf)
        return scores.softmax(-1).to(v.dtype) @ v * scores.logsumexp(-1, True).to(v.dtype)

    fused(program, *operands(70, 80), device=device)


def dropping(form, q, k, v, kept=None):
    i, j = positions(q, k)
    if form == "call" and kept is None:
        return F.scaled_dot_product_attention(q, k, v, j <= i + 40, dropout_p=0.25, scale=0.1)
    scores = capped(q, k) if form == "capped" else q @ k.mT * 0.1
    weights = scores.masked_fill(j > i + 40, -math.inf).softmax(-1)
    return (F.dropout(weights, 0.25) if kept is None else weights * kept / 0.75) @ v


@long
@pytest.mark.parametrize("form", ["call", "spelled out", "capped"])
def test_both_passes_drop_the_same_weights(device, form):
    """With the identity for values, the result shows which were kept."""
    q, k, v = operands(200, 128, width=128, heads=2)
    compiled = compile_whole(partial(dropping, form), options=ENABLED)

    def seeded(*call):
        torch.manual_seed(3)
        return compiled(*call)

    with torch.no_grad():
        identity = torch.eye(128, dtype=BF16).expand_as(v).contiguous()
        shown = [x.detach().to(device) for x in (q, k, identity)]
        kept = seeded(*shown) != 0
        assert not torch.equal(compiled(*shown) != 0, kept)
    assert abs(kept[:, :, 90:].float().mean() - 0.75) < 0.01
    with ferrite.explain() as report:
        program = partial(dropping, form, kept=kept)
        assert_gradients_as_accurate_as_eagers(seeded, program, (q, k, v), device)
    assert "aten.bmm.default" not in report.library_calls
    assert report.rewrites["attention_kernel"] == 1


@long
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_checkpoint_drops_the_same_weights_at_any_length(device, where):
    def layer(*call):
        torch._check(call[0].size(-1) == 32)
        rows = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in call), None, 0.5, True)
        return rows.transpose(1, 2).flatten(2) * 2

    settings = {"dynamic": True, "options": ENABLED}
    if where == "inside":
        program = compile_whole(partial(checkpoint, layer, use_reentrant=False), **settings)
    else:
        program = partial(checkpoint, compile_whole(layer, **settings), use_reentrant=True)
    with ferrite.explain() as report:
        for length in (70, 131):
            q, k, v = (torch.randn(2, length, 3, 32, dtype=BF16, device=device) for _ in range(3))
            result = program(*(x.requires_grad_() for x in (q, k, v)))
            result.backward(result.detach())
            # The result is linear in the values, so the two agree only under one mask.
            want = result.double().square().sum()
            assert abs((v.grad.double() * v).sum() / want - 1) < 0.01
    assert "aten.bmm.default" not in report.library_calls


@long
@pytest.mark.parametrize("is_causal", [False, True])
def test_deterministic_training_takes_no_library(device, is_causal):
    program = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    report = fused(program, *operands(), device=device, options={"deterministic": True})
    assert report.library_calls == []


@long
@pytest.mark.parametrize("choice", ["generated", "library", None])
def test_the_autotuner_chooses_for_both_passes(device, choice, monkeypatch):
    def program(q, k, v, is_seen):
        return F.scaled_dot_product_attention(q, k, v, is_seen)

    monkeypatch.setattr(generated, "FEWEST_MULTIPLICATIONS", 1)
    is_seen = torch.arange(300)[None] < 140
    call = operands()
    with choosing([choice]) as chosen:
        report = assert_as_accurate_as_eager(program, *call, is_seen, device=device)
    assert len(tiled_launches(report)) in {"generated": [3], "library": [0], None: [0, 3]}[choice]
    assert choice is None or choice in chosen


@long
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_boolean_mask_with_no_pattern(device, dynamic):
    def program(q, k, v, is_hidden):
        torch._check(q.size(-1) == 32)
        return capped(q, k).masked_fill(is_hidden, -math.inf).softmax(-1) @ v

    is_hidden = torch.rand(2, 131, 203) < 0.6
    fused(program, *operands(131, 203, heads=2), is_hidden, device=device, dynamic=dynamic)


@long
def test_a_mask_over_a_picture(device):
    def program(q, k, v):
        i, j = positions(q, k)
        is_near = ((i // 12 - (j - 7) // 12).abs() < 4) & (((i + 5) % 12 - j % 12).abs() < 4)
        return capped(q, k).masked_fill(~is_near, -math.inf).softmax(-1) @ v

    fused(program, *operands(280, 300), device=device)


@long
def test_documents_are_surveyed_along_the_sides_of_each_tile(device):
    def program(q, k, v, ids):
        i, j = positions(q, k)
        is_seen = (ids[: q.size(2), None] == ids) & (j <= i + 200)
        return capped(q, k).masked_fill(~is_seen, -math.inf).softmax(-1) @ v

    q, k, v = operands(300, 600, heads=2)
    ids = torch.tensor([7] * 128 + [2] * 100 + [9] * 156 + [11] * 216)
    want = observe(program, (q, k, v, ids), device)
    with torch.no_grad():
        k[:, :, 384:] = v[:, :, 384:] = math.nan
    got = observe(compile_whole(program, options=OPTIONS), (q, k, v, ids), device)
    assert relative_error(got.results[0], want.results[0]) < 0.01
    assert relative_error(got.gradients[0], want.gradients[0]) < 0.02


@long
def test_an_index_out_of_range_is_an_error(device):
    if device == "cuda":
        pytest.skip("a failed assertion would end the use of the GPU")
    table = torch.randn(100)
    compiled = compile_whole(flex_attention, options=OPTIONS)
    with pytest.raises((IndexError, RuntimeError), match=r"out of|assert"):
        compiled(*operands(requires_grad=False), lambda s, b, h, i, j: s + table[j])


@long
def test_captured_tensors_get_their_gradients(device):
    def program(q, k, v, relative, slopes):
        def score_mod(s, b, h, i, j):
            return s + relative[h, i - j + 140] + slopes[h] * (j - i) / 99

        return flex_attention(q, k, v, score_mod, mask)

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 140, 140, device)
    learned = [torch.randn(shape, requires_grad=True) for shape in ((2, 280), 2)]
    report = assert_as_accurate_as_eager(
        program, *operands(140, 140, heads=2), *learned, device=device, options=OPTIONS
    )
    assert len(tiled_launches(report)) == 3


def as_the_libraries_take_it(form, q, k, v, is_seen):
    i, j = positions(q, k)
    if form == "call":
        return F.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True)
    if form == "call with a bias":
        bias = torch.where(is_seen, (j - i) / 64, -math.inf).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("bhid,bhjd->bhij", q * 0.25, k)
    if form == "window":
        scores = scores.masked_fill((i - j).abs() > 70, -math.inf)
    else:
        scores = scores + torch.where(is_seen, 0, LEAST).to(q.dtype)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


@long
@pytest.mark.parametrize("form", ["call", "call with a bias", "window", "added"])
def test_a_mask_that_varies_between_queries_is_taken_from_the_libraries(device, form, monkeypatch):
    monkeypatch.setattr(generated, "_SHORTEST", 100)
    q, k, v = operands(200, 264, group=2)
    i, j = positions(q, k)
    # In eager, what a direct call gives a row with no key depends on the kernel and the type.
    is_seen = (j <= i) & (j > (-1 if (device, form) == ("cuda", "call") else 3))
    report = fused(
        partial(as_the_libraries_take_it, form), q, k, v, is_seen, device=device, options={}
    )
    assert report.library_calls == []


@long
def test_a_checkpointed_layer_stores_no_scores(device):
    def layer(q, k, v):
        i, j = positions(q, k)
        return (capped(q.sin(), k).masked_fill(j > i, LEAST).softmax(-1) @ v).cos()

    report = assert_as_accurate_as_eager(
        partial(checkpoint, layer, use_reentrant=False), *operands(), device=device, options=OPTIONS
    )
    assert "aten.bmm.default" not in report.library_calls


@long
def test_a_second_derivative_is_eagers(device):
    def penalty(program):
        q, k, v = (x.detach().to(device).requires_grad_() for x in call)
        (slope,) = torch.autograd.grad(program(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (k, v))

    def program(q, k, v):
        return capped(q, k).softmax(-1) @ v

    call = operands(70, 80)
    for got, want in zip(
        penalty(compile_whole(program, options=OPTIONS)), penalty(program), strict=True
    ):
        assert relative_error(got, want) < 0.03


@long
def test_factors_that_lie_transposed_or_unaligned_are_copied_first(device):
    def program(q, k, v):
        return capped(q[..., 1:], k.mT).softmax(-1) @ v.mT

    q, k, v = (torch.randn(2, *x, dtype=BF16) for x in ((70, 33), (32, 150), (21, 150)))
    report = fused(program, *(x.requires_grad_() for x in (q, k, v)), device=device, launches=4)
    assert not any("swizzled_half(c" in launch for launch in tiled_launches(report))


@long
def test_a_custom_backward_with_other_values_keeps_its_scores(device):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weights, values):
            ctx.save_for_backward(weights, values)
            return weights @ values.round()

        @staticmethod
        def backward(ctx, gradient):
            weights, values = ctx.saved_tensors
            return gradient @ values.mT, weights.mT @ gradient

    def program(q, k, v):
        return Rounded.apply(capped(q, k).softmax(-1), v)

    report = assert_as_accurate_as_eager(program, *operands(70, 80), device=device, options=OPTIONS)
    assert "recomputed_scores" not in report.rewrites


@long
@pytest.mark.parametrize("block", [32, 256])
def test_block_masks_of_other_sizes_skip_tiles(device, block):
    def program(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    q, k, v = (x.to(device) for x in operands(70, 700, heads=2, requires_grad=False))
    mask = create_block_mask(lambda b, h, i, j: j <= i + 99 * h, 1, 2, 70, 700, device, block)
    want = program(q, k, v)
    v[:, :, 256:] = math.nan
    assert relative_error(compile_whole(program, options=OPTIONS)(q, k, v), want) < 0.01


@long
def test_the_variants_that_assume_nothing_build(device, card):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 9)

    call = operands(70, 90, 256 if card == "hopper" else 128)
    fused(program, *call, device=device, launches=ANY, options=OPTIONS | {"tune_ahead": True})


@long
@pytest.mark.parametrize("queries", [1, 5])
def test_flex_attention_with_few_queries_takes_the_kernel_for_decoding(device, queries):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, *_: 9 * torch.tanh(s / 9), mask, enable_gqa=True)

    mask = create_block_mask(lambda b, h, i, j: j < i + 200, None, None, queries, 300, device)
    call = operands(queries, 300, heads=2, group=4, requires_grad=False)
    report = fused(program, *call, device=device, launches=0)
    assert report.rewrites["attention_kernel"] == 1
