"""`ferrite.fusion_attention` against its definition in float64."""

import math
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch

import ferrite
from against_eager import compile_whole, relative_error
from emulated_gpu import emulated_gpu
from ferrite import fusion_attention
from ferrite._attention import calls, generated
from ferrite._frontend import standalone
from internals import choosing

HEADS, KEY_HEADS, WIDTH = 4, 2, 16
ERROR = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}
TO_LAYOUT = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def hidden_keys(queries, keys, mask, mode, before, after):
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    if mask is None:
        return torch.tensor(False)
    if mode < 2:
        own = mask[..., :queries, :keys].bool().cpu()
        return own if mode == 1 else own | (j < i - before) | (j > i + after)
    i = i if mode == 2 else i + keys - queries
    return (j < i - before) | (j > i + after) if mode == 4 else j > i


def defined(q, k, v, pse=None, atten_mask=None, scale=1.0, sparse_mode=0, kept=1, **window):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    before, after = (window.get(name, 2**31 - 1) for name in ("pre_tockens", "next_tockens"))
    hidden = hidden_keys(q.shape[-2], k.shape[-2], atten_mask, sparse_mode, before, after)
    hidden = hidden.to(q.device).expand(*q.shape[:-1], k.shape[-2])
    scores = scale * (q @ k.mT + (0 if pse is None else pse))
    sees_none = hidden.all(-1, keepdim=True)
    weights = scores.masked_fill(hidden & ~sees_none, -math.inf).softmax(-1)
    return (weights * ~sees_none * kept) @ v


def defined_packed(q, k, v, query_ends, key_ends, pse=None, **settings):
    result = q.new_zeros(*q.shape[:2], v.shape[2])
    spans = (pairwise([0, *torch.tensor(x).cummax(0)[0].tolist()]) for x in (query_ends, key_ends))
    for number, ((a, b), (c, d)) in enumerate(zip(*spans, strict=True)):
        own = None if pse is None else pse[number, :, : b - a, : d - c]
        parts = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        result[a:b] = defined(*parts, own, **settings).transpose(0, 1)
    return result


def assert_matches(fused, exact, leaves):
    wide = [x.detach().double().requires_grad_() for x in leaves]
    got, want = fused(*leaves), exact(*wide)
    assert got.dtype == leaves[0].dtype
    assert got.shape == want.shape
    seed = torch.randn_like(got)
    ours = (got, *torch.autograd.grad(got, leaves, seed))
    theirs = (want, *torch.autograd.grad(want, wide, seed.double()))
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert relative_error(a, b) < ERROR[got.dtype], position


def leaves(device, dtype, *shapes):
    return [torch.randn(x, device=device).to(dtype).requires_grad_() for x in shapes]


def dense_leaves(device, dtype, queries=9, keys=13, width=WIDTH, value_width=WIDTH):
    shapes = (HEADS, queries, width), (KEY_HEADS, keys, width), (KEY_HEADS, keys, value_width)
    return leaves(device, dtype, *((2, *shape) for shape in shapes))


def settings_for(mode, device, mask_shape):
    if mode is None:
        return {"sparse_mode": 3, "pre_tockens": 1, "scale": 0.25}  # ignored without a mask
    mask = torch.rand(mask_shape) < 0.3 if mode < 2 else TRIANGLE
    settings = {"atten_mask": mask.to(device), "sparse_mode": mode, "scale": 0.25}
    return settings | {"pre_tockens": 5, "next_tockens": 2}


@both_types
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("layout", TO_LAYOUT)
def test_layouts_and_modes(device, layout, mode, dtype):
    move = TO_LAYOUT[layout]
    for queries, keys in ((9, 13), (13, 4), (70, 70)):
        settings = settings_for(mode, device, (2, 1, queries, keys))
        assert_matches(
            lambda *x, s=settings: fusion_attention(*map(move, x), HEADS, layout.lower(), **s)[0],
            lambda *x, s=settings: move(defined(*x, **s)),
            dense_leaves(device, dtype, queries, keys),
        )


@both_types
@pytest.mark.parametrize("shape", [(2, HEADS, 9, 13), (2, HEADS, 1, 13), (1, HEADS, 9, 13)])
def test_pse_is_added_before_the_scale(device, shape, dtype):
    settings = settings_for(2, device, None)
    assert_matches(
        lambda *x: fusion_attention(*x[:3], HEADS, "BNSD", x[3], **settings)[0],
        lambda *x: defined(*x, **settings),
        dense_leaves(device, dtype) + leaves(device, dtype, shape),
    )


@both_types
@pytest.mark.parametrize(("widths", "scale"), [((5, 5), 1.0), ((24, 8), 0.2), ((8, 20), -0.3)])
def test_odd_widths_and_scales(device, widths, scale, dtype):
    move = TO_LAYOUT["BSH"]
    assert_matches(
        lambda *x: fusion_attention(*map(move, x), HEADS, "BSH", scale=scale)[0],
        lambda *x: move(defined(*x, scale=scale)),
        dense_leaves(device, dtype, 9, 13, *widths),
    )


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_dense_sequences(device, queries, keys):
    operands = dense_leaves(device, torch.float32, queries, keys)
    result = fusion_attention(*operands, HEADS, "BNSD")[0]
    assert result.shape == operands[0].shape
    assert not any(x.any() for x in (result, *torch.autograd.grad(result.sum(), operands)))


ENDS = {
    "equal": ([7, 7, 8, 150], [7, 7, 8, 150]),
    "uneven": ([3, 3, 40, 45, 140, 0, 0], [10, 14, 16, 16, 130, 0, 0]),
}


def packed_leaves(device, dtype):
    return leaves(device, dtype, (150, HEADS, WIDTH), *[(150, KEY_HEADS, WIDTH)] * 2)


@both_types
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("ends", ENDS)
def test_packed_sequences(device, ends, mode, dtype):
    settings = settings_for(mode, device, (150, 150))
    for given in (list, torch.tensor, lambda x: torch.tensor(x, device=device)):
        lengths = dict(
            zip(("actual_seq_qlen", "actual_seq_kvlen"), map(given, ENDS[ends]), strict=True)
        )
        assert_matches(
            lambda *x, own=lengths: fusion_attention(*x, HEADS, "tnd", **own, **settings)[0],
            lambda *x: defined_packed(*x, *ENDS[ends], **settings),
            packed_leaves(device, dtype),
        )


def test_packed_sequences_with_pse(device):
    query_ends, key_ends = ENDS["uneven"]
    settings = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends, "scale": 0.25}
    assert_matches(
        lambda *x: fusion_attention(*x[:3], HEADS, "TND", x[3], **settings)[0],
        lambda *x: defined_packed(*x[:3], query_ends, key_ends, x[3], scale=0.25),
        packed_leaves(device, torch.float32) + leaves(device, torch.float32, (7, HEADS, 95, 114)),
    )


@pytest.fixture
def generated_kernels(device, monkeypatch):
    """Small problems take them too; on the CPU, through the emulator."""
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("dropout takes them only on Hopper")
    monkeypatch.setattr(generated, "_PLATFORMS", (device,))
    monkeypatch.setattr(generated, "FEWEST_MULTIPLICATIONS", 0)
    with (
        nullcontext() if device == "cuda" else emulated_gpu(),
        choosing(["generated"]),
        mock.patch.object(calls, "backward", wraps=calls.backward) as backward,
    ):
        yield
    standalone.forget()
    assert backward.called


@pytest.mark.long
@pytest.mark.usefixtures("generated_kernels")
@pytest.mark.parametrize(("layout", "mode"), [("BSH", 0), ("SBH", 3), ("BNSD", 4), ("BSND", 1)])
def test_generated_kernels_serve_all_lengths_with_pse(device, layout, mode):
    moved = TO_LAYOUT[layout]
    for queries, keys in ((70, 136), (144, 72)):
        settings = settings_for(mode, device, (queries, keys))
        operands = dense_leaves(device, torch.bfloat16, queries, keys)
        assert_matches(
            lambda *x, own=settings: fusion_attention(
                *map(moved, x[:3]), HEADS, layout, x[3], **own
            )[0],
            lambda *x, own=settings: moved(defined(*x, **own)),
            operands + leaves(device, torch.bfloat16, (1, HEADS, queries, keys)),
        )


@pytest.mark.long
@pytest.mark.usefixtures("generated_kernels")
@pytest.mark.parametrize(("mode", "has_pse"), [(None, False), (2, False), (4, False), (0, True)])
def test_generated_kernels_take_packed_sequences_at_once(device, mode, has_pse):
    settings = settings_for(mode, device, (150, 150))
    pse = leaves(device, torch.bfloat16, (7, HEADS, 142, 142)) if has_pse else []
    for ends in ENDS.values():
        own = {"actual_seq_qlen": ends[0], "actual_seq_kvlen": torch.tensor(ends[1], device=device)}
        assert_matches(
            lambda *x, own=own: fusion_attention(*x[:3], HEADS, "TND", *x[3:], **own, **settings)[
                0
            ],
            lambda *x, ends=ends: defined_packed(*x[:3], *ends, *x[3:], **settings),
            packed_leaves(device, torch.bfloat16) + pse,
        )


@pytest.mark.long
@pytest.mark.usefixtures("generated_kernels")
@pytest.mark.parametrize("case", ["BNSD", "TND with pse"])
def test_generated_kernels_drop_weights(device, case):
    test_dropout(device, case, torch.bfloat16)


def test_statistics_give_the_logsumexp(device):
    q, k, v = dense_leaves(device, torch.float32)
    _, top, total, *_ = fusion_attention(q, k, v, HEADS, "BNSD")
    want = (q @ k.repeat_interleave(2, 1).mT).logsumexp(-1)
    torch.testing.assert_close((top + total.log())[..., 0], want, rtol=1e-4, atol=1e-4)


@both_types
@pytest.mark.parametrize("case", ["BNSD", "masked", "TND"])
def test_dropout(device, case, dtype):
    """With the identity for values, the result shows which weights were kept."""
    batch, size, keep = 16, 64, 0.75
    q, k = (
        x.detach().div(4).requires_grad_()
        for x in leaves(device, dtype, *[(batch, HEADS, size, size)] * 2)
    )
    v = torch.eye(size, device=device, dtype=dtype).expand_as(q).contiguous().requires_grad_()
    settings = {"scale": 0.25}
    if case == "masked":
        settings |= {"atten_mask": torch.zeros(size, size, dtype=torch.bool, device=device)}

    pse = leaves(device, dtype, (1, HEADS, size, size)) if "pse" in case else []

    def attend(*operands):
        if "TND" not in case:
            return fusion_attention(*operands, HEADS, "BNSD", keep_prob=keep, **settings)[0]
        ends = list(range(size, size * batch + 1, size))
        packed = (x.transpose(1, 2).flatten(0, 1) for x in operands[:3])
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        result = fusion_attention(
            *packed, HEADS, "TND", *operands[3:], keep_prob=keep, **lengths, **settings
        )[0]
        return result.unflatten(0, (batch, size)).transpose(1, 2)

    def seeded(function, *operands):
        torch.manual_seed(3)
        return function(*operands)

    compiled = compile_whole(attend)
    weights = seeded(attend, q, k, v, *pse)
    assert torch.equal(seeded(compiled, q, k, v, *pse), weights)
    assert not torch.equal(compiled(q, k, v, *pse), weights)
    kept = weights != 0
    assert abs(kept.float().mean() - keep) < 0.005
    assert not torch.equal(kept[0], kept[1])
    for function in (attend, compiled):
        assert_matches(
            lambda *x, f=function: seeded(f, *x),
            lambda *x: defined(*x, kept=kept.double() / keep, **settings),
            [q, k, v, *pse],
        )


@both_types
@pytest.mark.parametrize("layout", ["BSH", "BNSD", "TND"])
@pytest.mark.long
def test_opcheck(device, layout, dtype):
    settings = settings_for(3, device, None)
    if layout == "TND":
        operands = packed_leaves(device, dtype)
        settings["actual_seq_qlen"], settings["actual_seq_kvlen"] = map(
            torch.tensor, ENDS["uneven"]
        )
    else:
        moved = map(TO_LAYOUT[layout], dense_leaves(device, dtype))
        operands = [x.detach().contiguous().requires_grad_() for x in moved]
        settings["pse"] = leaves(device, dtype, (1, HEADS, 9, 13))[0]
    outcome = torch.library.opcheck(fusion_attention, (*operands, HEADS, layout), settings)
    assert set(outcome.values()) == {"SUCCESS"}


def test_one_compilation_serves_changing_ends(device):
    def attend(q, k, v, ends):
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        return fusion_attention(q * 2, k, v, HEADS, "TND", scale=0.1, **lengths)[0] + 1

    compiled = compile_whole(attend, dynamic=True)
    with ferrite.explain() as report:
        for ends in ([5, 6, 150], [1, 2, 90, 91, 150], [20, 30, 0]):
            assert_matches(
                lambda *x, e=ends: compiled(*x, torch.tensor(e)),
                lambda q, *x, e=ends: defined_packed(q * 2, *x, e, e, scale=0.1) + 1,
                packed_leaves(device, torch.float32),
            )
    assert len(report.library_calls) == 2
    assert report.fallbacks == []


@pytest.mark.parametrize(
    ("culprit", "change"),
    [
        ("actual_seq_qlen", [9, 4]),
        ("actual_seq_qlen", [9, 151]),
        ("actual_seq_qlen", [-1, 4]),
        ("actual_seq_qlen", [1.5, 4]),
        ("actual_seq_kvlen", [9]),
        ("actual_seq_kvlen", None),
        ("head_num", 3),
        ("input_layout", "NTD"),
        ("keep_prob", 0.0),
        ("keep_prob", 1.5),
        ("sparse_mode", 5),
        ("prefix", [1]),
        ("atten_mask", torch.zeros(150, 150)),
        ("atten_mask", torch.zeros(3, 3, dtype=torch.bool)),
        ("key", torch.zeros(150, KEY_HEADS, 8)),
        ("value", torch.zeros(150, KEY_HEADS, WIDTH, dtype=torch.float64)),
    ],
)
def test_bad_argument_is_named(culprit, change):
    arguments = dict(
        zip(("query", "key", "value"), packed_leaves("cpu", torch.float32), strict=True)
    )
    arguments |= {"head_num": HEADS, "input_layout": "TND"}
    arguments |= {"actual_seq_qlen": [9, 150], "actual_seq_kvlen": [9, 150], culprit: change}
    with pytest.raises(ValueError, match=f"`{culprit}`"):
        fusion_attention(**arguments)
