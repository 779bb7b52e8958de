"""What people compile today, for race.py: public architectures with random weights.

The decoding jobs are in decoding.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import Gemma2ForCausalLM, LlamaForCausalLM, Qwen3MoeForCausalLM

from race import Compile, Job
from suites import DTYPE
from timing import DEVICE, ON_GPU, Step, step_of

PLAIN = ("eager", "inductor", "ferrite")
TUNED = (*PLAIN, "inductor:max-autotune-no-cudagraphs")


def size(full: int, small: int) -> int:
    return full if ON_GPU else small


def built(make: Callable[[], nn.Module]) -> nn.Module:
    torch.set_default_dtype(DTYPE)
    with torch.device(DEVICE):
        model = make()
    torch.set_default_dtype(torch.float32)
    return model


def normal(*shape: int, grad: bool = False, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=DEVICE, dtype=DTYPE) * scale).requires_grad_(grad)


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, size(length, 32)), device=DEVICE)


def decoder_sizes(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int
) -> dict[str, int]:
    return {
        "hidden_size": size(hidden, 128),
        "intermediate_size": size(inner, 256),
        "num_hidden_layers": size(layers, 2),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": size(vocabulary, 1024),
    }


def llama() -> nn.Module:
    """Llama 3.2 1B."""
    config = hf.LlamaConfig(
        **decoder_sizes(2048, 8192, 16, 32, 8, 128256), tie_word_embeddings=True
    )
    return built(lambda: LlamaForCausalLM(config))


def mixture() -> nn.Module:
    """Qwen3-30B-A3B's layers, with half its experts."""
    config = hf.Qwen3MoeConfig(
        **decoder_sizes(2048, 6144, 2, 32, 4, 32000),
        head_dim=size(128, 16),
        num_experts=size(64, 16),
        num_experts_per_tok=8,
        moe_intermediate_size=size(768, 32),
        experts_implementation="grouped_mm",
    )
    return built(lambda: Qwen3MoeForCausalLM(config))


def gemma() -> nn.Module:
    """Gemma 2 2B's layers, whose capped scores no library kernel takes."""
    config = hf.Gemma2Config(
        **decoder_sizes(2304, 9216, 4, 8, 4, 32000),
        sliding_window=size(1024, 8),
        attn_implementation="eager",
    )
    return built(lambda: Gemma2ForCausalLM(config))


def language_training(
    make: Callable[[], nn.Module], batch: int, length: int, compiler: Compile
) -> Step:
    model = make().train()
    loss = compiler(lambda ids: model(ids, labels=ids, use_cache=False).loss)
    return step_of(loss, (tokens(batch, length),), list(model.parameters()))


def prefill(compiler: Compile) -> Step:
    model = llama().eval()
    return step_of(
        compiler(lambda ids: model(ids, use_cache=False, logits_to_keep=1).logits),
        (tokens(4, 2048),),
        [],
    )


class DiffusionBlock(nn.Module):
    """A DiT block: norms modulated by a condition, normalised queries and keys, gated residuals."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulate, self.qkv, self.out = (nn.Linear(width, n * width) for n in (6, 3, 1))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(64), nn.RMSNorm(64)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulate(F.silu(condition))[:, None].chunk(
            6, -1
        )
        y = F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        q, k, v = self.qkv(y).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)
        x = x + gate * self.out(y.transpose(1, 2).flatten(2))
        y = F.layer_norm(x, x.shape[-1:]) * (1 + scale2) + shift2
        return x + gate2 * self.down(F.gelu(self.up(y), approximate="tanh"))


def diffusion(compiler: Compile) -> Step:
    width = size(1152, 128)
    blocks = built(lambda: nn.ModuleList(DiffusionBlock(width) for _ in range(size(12, 2))))

    def program(x: Tensor, condition: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, condition)
        return x

    return step_of(compiler(program), (normal(16, size(1024, 16), width), normal(16, width)), [])


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float().clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def fp8_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, with one scale for each operand."""
    (a8, a_scale), (b8, b_scale) = to_fp8(a), to_fp8(b)
    return torch._scaled_mm(
        a8.contiguous(), b8.contiguous().t(), a_scale, b_scale, out_dtype=a.dtype
    )


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return fp8_product(x, weight)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        return fp8_product(grad, weight.t()), fp8_product(grad.t(), x.t())


def gated_mlp(linear: Callable[[Tensor, Tensor], Tensor], compiler: Compile) -> Step:
    def program(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        y = F.rms_norm(x, norm.shape, norm)
        return x + linear(F.silu(linear(y, gate)) * linear(y, up), down)

    width, inner = size(2048, 64), size(8192, 128)
    weights = [
        normal(*shape, grad=True, scale=0.02)
        for shape in ((inner, width), (inner, width), (width, inner))
    ]
    arguments = (normal(size(8192, 32), width, grad=True), normal(width, grad=True), *weights)
    return step_of(compiler(program), arguments, list(arguments))


def flex(variant: str, compiler: Compile) -> Step:
    length = size(4096, 256)
    documents = torch.arange(length, device=DEVICE) // 700
    masks = {
        "window": lambda b, h, i, j: (i >= j) & (i - j <= 1024),
        "documents": lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
        "softcap": lambda b, h, i, j: i >= j,
    }
    blocks = create_block_mask(masks[variant], None, None, length, length, device=DEVICE)
    score = (lambda s, b, h, i, j: 30 * torch.tanh(s / 30)) if variant == "softcap" else None
    qkv = tuple(normal(2, 8, length, 128, grad=ON_GPU) for _ in range(3))  # no backward on the CPU
    program = compiler(lambda q, k, v: flex_attention(q, k, v, score_mod=score, block_mask=blocks))
    return step_of(program, qkv, list(qkv) if ON_GPU else [])


def adamw(compiler: Compile) -> Step:
    """Clipping and an update for GPT-2's 148 fp32 parameters."""
    with torch.device(DEVICE):
        parameters = list(
            hf.GPT2Model(hf.GPT2Config(n_layer=size(12, 1), n_embd=size(768, 48))).parameters()
        )
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, lr=torch.tensor(1e-3), capturable=ON_GPU)

    @compiler
    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return lambda: update() or parameters


JOBS = {
    "llama_train": Job(partial(language_training, llama, 2, 2048)),
    "llama_prefill": Job(prefill, TUNED),
    "moe_train": Job(partial(language_training, mixture, 4, 2048)),
    "gemma_train": Job(partial(language_training, gemma, 1, 4096)),
    "dit_infer": Job(diffusion, TUNED),
    "mlp_train": Job(partial(gated_mlp, F.linear), TUNED),
    "mlp_fp8_train": Job(partial(gated_mlp, Fp8Linear.apply)),
    "adamw": Job(adamw),
    "flex_window": Job(partial(flex, "window"), TUNED, device_only=True),
    "flex_documents": Job(partial(flex, "documents"), TUNED, device_only=True),
    "flex_softcap": Job(partial(flex, "softcap"), TUNED, device_only=True),
}
