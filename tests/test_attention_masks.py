"""Masks that are known at compile time are dropped, and no others."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import ferrite
from against_eager import assert_values_match, check_calls, compile_whole, leaf


def positions(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(
        k.shape[2], device=q.device
    )


def same_document(q, k, restart):
    """As transformers finds packed sequences: a new one starts where positions do not step by 1."""
    rows, columns = positions(q, k)
    ids = (columns % restart if restart else columns).expand(q.shape[0], -1)
    document = (torch.diff(ids, prepend=ids[:, :1] - 1) != 1).cumsum(-1)
    batch = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
    return (columns <= rows) & (document[batch, rows] == document[batch, columns])


def ones(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)


def changed_by_index(q, k):
    keep = ones(q, k).tril()
    keep[0, 1] = True
    return keep


def changed_through_a_view(q, k):
    keep = ones(q, k).tril()
    keep[0].fill_(True)
    return keep


DROPPED = {
    "all_true": lambda q, k: sum(positions(q, k)) >= 0,
    "compared": lambda q, k: torch.ge(*positions(q, k)),
    "lower_triangle": lambda q, k: ones(q, k).tril(),
    "in_place": lambda q, k: ~ones(q, k).triu_(1),
    "through_cumsum_and_gathers": lambda q, k: same_document(q, k, None),
}
KEPT = {
    "one_ahead": lambda q, k: ones(q, k).tril(1),
    "upper_triangle": lambda q, k: ones(q, k).triu(),
    "window": lambda q, k: ones(q, k).tril().triu(-2),
    "documents": lambda q, k: same_document(q, k, 3),
    "changed_by_index": changed_by_index,
    "changed_through_a_view": changed_through_a_view,
}
USES = {
    "filled": lambda q, k, v, keep: (q @ k.mT / 3).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "added": lambda q, k, v, keep: (q @ k.mT / 3 + torch.where(keep, 0, -1e9)).softmax(-1) @ v,
    "direct": F.scaled_dot_product_attention,
}


def calls(*lengths):
    return [[leaf(2, 3, length, 8) for _ in range(3)] for length in lengths]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", DROPPED)
def test_known_mask_is_dropped(device, name, use):
    def program(q, k, v):
        return USES[use](q, k, v, DROPPED[name](q, k))

    dynamic = use != "filled"
    report = check_calls(program, calls(6, 9)[: 1 + dynamic], device=device, dynamic=dynamic)
    assert report.rewrites["attention_mask"] == 1
    # CUDA's kernel for fp32 lays its result out in a way of its own.
    assert {op for kernel in report.kernels for op in kernel.ops} <= {"aten.clone.default"}


@pytest.mark.parametrize("name", KEPT)
def test_other_mask_is_kept(check, name):
    report = check(
        lambda q, k, v: USES["added"](q, k, v, KEPT[name](q, k)), *calls(7)[0], lowered=False
    )
    assert report.rewrites["attention"] == 1
    assert "attention_mask" not in report.rewrites


@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (9, 4)])
def test_causal_from_the_top_left(check, queries, keys):
    def program(q, k, v):
        return USES["filled"](q, k, v, ones(q, k).tril())

    report = check(program, *(leaf(2, 3, length, 8) for length in (queries, keys, keys)))
    assert report.rewrites["attention_mask"] == 1


def test_a_small_penalty_is_no_causal_mask(check):
    report = check(
        lambda q, k, v: (q @ k.mT - ones(q, k).triu(1) * 5.0).softmax(-1) @ v, *calls(6)[0]
    )
    assert "attention_mask" not in report.rewrites


TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "bert": lambda **more: hf.BertModel(hf.BertConfig(intermediate_size=32, **TEXT, **more)),
    "gpt2": lambda **more: hf.GPT2Model(hf.GPT2Config(use_cache=False, **TEXT, **more)),
    "llama": lambda **more: hf.LlamaModel(
        hf.LlamaConfig(intermediate_size=32, num_key_value_heads=2, use_cache=False, **TEXT, **more)
    ),
}


@pytest.mark.parametrize(
    ("name", "implementation", "dynamic"),
    [
        ("bert", "eager", False),
        pytest.param("gpt2", "eager", True, marks=pytest.mark.long),
        pytest.param("llama", "sdpa", True, marks=pytest.mark.long),
    ],
)
@torch.no_grad()
def test_transformers_model_runs_with_no_mask(device, name, implementation, dynamic):
    model = MODELS[name](attn_implementation=implementation).to(device).eval()
    tokens = torch.randint(64, (3, 10), device=device)
    with ferrite.explain() as report:
        got = compile_whole(model, dynamic=dynamic)(tokens)[0]
    assert_values_match(got, model(tokens)[0])
    assert report.rewrites["attention" if implementation == "eager" else "attention_call"] == 2
    assert report.rewrites["attention_mask"] == 2
    assert not any("aten.cumsum.default" in kernel.ops for kernel in report.kernels)
