"""The attention cases of Ascend's capture rule, and operators for rules to name."""

import torch

import ferrite

OLD_CANN, NEW_CANN = (9, 0, 0), (9, 1, 0)
# layout, keep_prob, CANN's version, whether it is captured
ASCEND_CASES = [
    ("TND", 0.9, NEW_CANN, False),
    ("tnd", 0.9, NEW_CANN, False),
    ("TND", 0.9, OLD_CANN, False),
    ("TND", 1.0, NEW_CANN, True),
    ("Tnd", 1.0, OLD_CANN, False),
    ("BNSD", 0.9, NEW_CANN, True),
    ("bnsd", 0.9, OLD_CANN, True),
]
HEADS, WIDTH, TOKENS = 2, 16, 24


def attention_layer(layout, keep_prob):
    def layer(x, weight, ends):
        projected = (x @ weight).tanh() @ weight
        packed = layout.upper() == "TND"
        shape = (TOKENS, HEADS, WIDTH) if packed else (1, HEADS, TOKENS, WIDTH)
        q, k, v = (projected.view(shape) * factor for factor in (1, 0.5, 2))
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends} if packed else {}
        attended = ferrite.fusion_attention(q, k, v, HEADS, layout, keep_prob=keep_prob, **lengths)
        return (attended[0].view(TOKENS, -1) @ weight).tanh() @ weight

    return layer


def attention_operands(device, dtype):
    sizes = ((TOKENS, HEADS * WIDTH), (HEADS * WIDTH, HEADS * WIDTH))
    return [(torch.randn(s, device=device, dtype=dtype) / 5).requires_grad_() for s in sizes]


def launched_ops(report):
    return {op for segment in report.segments for op, _ in segment.cuts}


@torch.library.custom_op("capture_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float = 2.0, *, label: str = "") -> torch.Tensor:
    return x * factor


@torch.library.custom_op(
    "capture_tests::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


@torch.library.custom_op("capture_tests::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


scaled.register_fake(lambda x, factor=2.0, *, label="": torch.empty_like(x))
unsafe.register_fake(torch.empty_like)
waiting.register_fake(torch.empty_like)
scaled.register_autograd(
    lambda ctx, gradient: (gradient.flip(0).flip(0) * ctx.factor, None),
    setup_context=lambda ctx, inputs, keyword_only_inputs, output: setattr(
        ctx, "factor", inputs[1]
    ),
)
