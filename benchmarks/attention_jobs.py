"""Attention's variants, forward and backward in bf16, for race.py on a GPU.

The backend `ferrite:disable=attention_kernel` leaves to the libraries what they can take.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from jobs import TUNED, normal, size
from race import Compile, Job
from timing import DEVICE, Step, step_of

Program = Callable[..., Tensor]
# Gives a program of the query, the key and the value, and the other tensors that it learns.
Variant = Callable[[int, int, int], tuple[Program, list[Tensor]]]
LEAST = torch.finfo(torch.bfloat16).min
WINDOW = 1024


def slopes_of(heads: int) -> Tensor:
    return 2 ** -torch.linspace(8 / heads, 8, heads, device=DEVICE)


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def neighbours(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Of a picture that is 64 wide."""
    return ((i // 64 - j // 64).abs() <= 6) & ((i % 64 - j % 64).abs() <= 6)


def flex(name: str, batch: int, heads: int, length: int) -> tuple[Program, list[Tensor]]:
    slopes, prefixes = slopes_of(heads), torch.randint(length // 2, (batch,), device=DEVICE)
    relative = torch.randn(heads, 2 * length, device=DEVICE, requires_grad=True)
    mask = {
        "prefix": lambda b, h, i, j: (i >= j) | (j < prefixes[b]),
        "neighbours": neighbours,
        "window": lambda b, h, i, j: (i >= j) & (i - j <= WINDOW),
    }.get(name, causal)
    score = {
        "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
        "learned": lambda s, b, h, i, j: s + relative[h, i - j + length],
    }.get(name)
    blocks = create_block_mask(mask, batch if name == "prefix" else 1, 1, length, length, DEVICE)
    program = partial(flex_attention, score_mod=score, block_mask=blocks, enable_gqa=True)
    return program, [relative] if name == "learned" else []


def cudnn(*_sizes: int) -> tuple[Program, list[Tensor]]:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return program, []


def spelled(names: str, batch: int, heads: int, length: int) -> tuple[Program, list[Tensor]]:
    """With each of the things named."""
    slopes, sinks = slopes_of(heads)[:, None, None], normal(heads, 1, 1, grad=True)
    table = normal(32, heads, grad=True)
    lengths = torch.randint(length // 2, length + 1, (batch, 1, 1, 1), device=DEVICE)
    padding = torch.where(torch.arange(length, device=DEVICE) < lengths, 0, LEAST).bfloat16()
    documents = torch.randn(batch, 1, length, 1, device=DEVICE).gt(3).cumsum(2)
    bias = normal(1, heads, length, length) if "bias" in names else None
    is_hidden = torch.rand(length, length, device=DEVICE) < 0.1

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(heads // x.size(1), 1) for x in (k, v))
        i = torch.arange(length, device=DEVICE)
        lag, scores = i[:, None] - i, q @ k.mT / math.sqrt(q.size(-1))
        steps = {
            "alibi": lambda s: (s - slopes * lag).masked_fill(lag < 0, -math.inf),
            "bias": lambda s: s + bias,
            "t5": lambda s: s + F.embedding((lag.abs() + 1).log().long(), table).permute(2, 0, 1),
            "padding": lambda s: s + padding,
            "causal": lambda s: s.masked_fill(lag < 0, -math.inf),
            "window": lambda s: s.masked_fill((lag < 0) | (lag > WINDOW), -math.inf),
            "documents": lambda s: s.masked_fill((lag < 0) | (documents != documents.mT), LEAST),
            "scattered": lambda s: s.masked_fill(is_hidden, LEAST),
            "sinks": lambda s: torch.cat([s, sinks.expand(batch, -1, length, -1)], -1),
        }
        for name, step in steps.items():
            scores = step(scores) if name in names else scores
        weights = scores.softmax(-1, dtype=torch.float32).to(v.dtype)
        weights = weights[..., :-1] if "sinks" in names else weights
        return (F.dropout(weights, 0.1) if "dropout" in names else weights) @ v

    return program, [x for name, x in (("sinks", sinks), ("t5", table)) if name in names]


def fusion(names: str, batch: int, heads: int, length: int) -> tuple[Program, list[Tensor]]:
    import ferrite

    settings: dict[str, object] = {"scale": 0.1, "keep_prob": 0.9 if "dropout" in names else 1}
    if "pse" in names:
        settings["pse"] = normal(1, heads, length, length)
    else:
        unread = torch.ones(1, 1, dtype=torch.bool, device=DEVICE)
        settings |= {"sparse_mode": 3, "atten_mask": unread}
    if "packed" not in names:
        return lambda *qkv: ferrite.fusion_attention(*qkv, heads, "BNSD", **settings)[0], []
    ends = torch.arange(1, batch + 1) * length
    ends[:-1:2] -= length // 3
    ends = ends.to(DEVICE)
    settings |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}

    def program(*qkv: Tensor) -> Tensor:
        packed = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        return ferrite.fusion_attention(*packed, heads, "TND", **settings)[0]

    return program, []


def training(variant: Variant, shape: tuple[int, ...], compiler: Compile) -> Step:
    batch, heads, key_heads, length, depth = shape
    batch, length = size(batch, 2), size(length, 128)
    program, learned = variant(batch, heads, length)
    qkv = tuple(
        normal(batch, length, x, depth).transpose(1, 2).requires_grad_()
        for x in (heads, key_heads, key_heads)
    )
    return step_of(compiler(program), qkv, [*qkv, *learned])


def job(variant: Variant, *shape: int, backends: tuple[str, ...] = TUNED) -> Job:
    """The shape is the batch, the heads, the keys' heads, the length and a head's size."""
    return Job(partial(training, variant, shape), backends, device_only=True)


LONG, NARROW = (2, 8, 8, 4096, 128), (2, 16, 16, 4096, 64)
BERT, GPT2 = (32, 12, 12, 512, 64), (8, 12, 12, 1024, 64)
OURS = ("ferrite", "ferrite:disable=attention_kernel")

JOBS = {
    "flex_alibi_64": job(partial(flex, "alibi"), 4, 16, 16, 2048, 64),
    "flex_prefix_96": job(partial(flex, "prefix"), 2, 16, 4, 4096, 96),
    "flex_neighbours_32": job(partial(flex, "neighbours"), 8, 8, 8, 4096, 32),
    "flex_window_256": job(partial(flex, "window"), 2, 8, 4, 4096, 256),
    "flex_learned": job(partial(flex, "learned"), *LONG),
    "flex_causal_64": job(partial(flex, "causal"), *NARROW),
    "flex_causal_128": job(partial(flex, "causal"), *LONG),
    "cudnn_causal_64": job(cudnn, *NARROW, backends=("eager",)),
    "cudnn_causal_128": job(cudnn, *LONG, backends=("eager",)),
    "flex_window": job(partial(flex, "window"), *LONG),
    "flex_alibi": job(partial(flex, "alibi"), *LONG),
    **{
        name.replace(" ", "_"): job(partial(spelled, name), *shape, backends=OURS)
        for name, shape in {
            "window": LONG,
            "alibi": LONG,
            "documents": (2, 8, 8, 8192, 128),
            "window sinks": (1, 64, 8, 2048, 64),
            "padding": BERT,
            "scattered": GPT2,
            "bias": GPT2,
            "t5": BERT,
            "dropout": BERT,
            "padding dropout": BERT,
            "causal dropout": GPT2,
        }.items()
    },
    **{
        f"fusion_{name.replace(' ', '_')}": job(partial(fusion, name), *shape, backends=("eager",))
        for name, shape in {
            "packed": (8, 16, 16, 2048, 128),
            "packed dropout": (8, 16, 16, 2048, 128),
            "pse": GPT2,
            "dropout": GPT2,
        }.items()
    },
}
