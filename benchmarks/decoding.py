"""Times a step of decoding by Hugging Face's models, unchanged, with random weights.

The cache is static, and a prompt fills a quarter of it. On a GPU, `python race.py decoding.py` is
quicker than this file's own command.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from race import Compile, Job, torch_compiler
from timing import (
    DEVICE,
    ON_GPU,
    Step,
    microseconds,
    step_of,
    undisturbed_microseconds,
    wall_seconds,
)


def sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, words: int) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "tie_word_embeddings": True,
    }


MODELS = {
    "llama_120m": lambda: hf.LlamaConfig(**sizes(1024, 2816, 8, 16, 4, 32000)),
    "llama_1b": lambda: hf.LlamaConfig(**sizes(2048, 8192, 16, 32, 8, 128256)),
    "qwen2_500m": lambda: hf.Qwen2Config(**sizes(896, 4864, 24, 14, 2, 151936)),
    "gemma3_1b": lambda: hf.Gemma3TextConfig(
        **sizes(1152, 6912, 26, 4, 1, 262144), sliding_window=512
    ),
}


class Int8Linear(nn.Module):
    """One scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.scale, self.bias = nn.Buffer(weight.abs().amax(1) / 127), bias
        codes = (weight.float() / self.scale[:, None]).round()
        self.weight = nn.Buffer(codes.clamp(-127, 127).to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        product = F.linear(x, self.weight.to(x.dtype)) * self.scale
        return product if self.bias is None else product + self.bias


class Int4Linear(nn.Module):
    """Two weights a byte, and one scale for each 128."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, 128))
        self.scale, self.bias = nn.Buffer(groups.abs().amax(2, keepdim=True) / 7), bias
        codes = ((groups / self.scale).round() + 8).to(torch.uint8)
        self.packed = nn.Buffer(codes[..., ::2] | codes[..., 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1), self.bias)


WEIGHTS: dict[str, Callable[[nn.Linear], nn.Module]] = {
    "bf16": lambda linear: linear,
    "int8": lambda linear: Int8Linear(linear.weight, linear.bias),
    "int4": lambda linear: Int4Linear(linear.weight, linear.bias),
}


def decoder(name: str, weights: str) -> nn.Module:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = hf.AutoModelForCausalLM.from_config(MODELS[name](), dtype=torch.bfloat16)
    for parent in list(model.requires_grad_(False).modules()):
        for key, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, key, WEIGHTS[weights](child))
    return model.eval()


def decoding_step(model: nn.Module, batch: int, length: int, compiler: Compile) -> Step:
    cache = hf.StaticCache(config=model.config, max_cache_len=length)
    torch.manual_seed(1)
    prompt = torch.randint(1000, (batch, length // 4), device=DEVICE)
    model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)

    def logits(ids: Tensor) -> Tensor:
        return model(ids, past_key_values=cache, use_cache=True).logits

    return step_of(compiler(logits), (prompt[:, :1].clone(),), [])


# A sliding window counts its tokens in Python, and so must be left to become dynamic.
compiler_for = partial(torch_compiler, dynamic=None)


def job(name: str, weights: str, batch: int) -> Job:
    backends = (
        "eager",
        "inductor:reduce-overhead",
        "inductor:triton.cudagraphs=true:coordinate_descent_tuning=true",  # as gpt-fast has it
        "ferrite:reduce-overhead",
    )
    return Job(
        lambda compiler: decoding_step(decoder(name, weights), batch, 2048, compiler),
        backends,
        compiler=compiler_for,
    )


JOBS = {
    "decode_1": job("llama_1b", "bf16", 1),
    "decode_32": job("llama_1b", "bf16", 32),
    "decode_int8": job("llama_1b", "int8", 1),
    "decode_int4": job("llama_1b", "int4", 1),
} | {
    f"{x}_{batch}": job(x, "bf16", batch)
    for x in ("qwen2_500m", "gemma3_1b")
    for batch in (1, 4, 16)
}


def logits_by_step(model: nn.Module, ids: Tensor, backend: str) -> Tensor:
    """Every backend is given the same tokens, one at a time."""
    cache = hf.StaticCache(config=model.config, max_cache_len=ids.size(1))

    def logits(ids: Tensor) -> Tensor:
        return model(ids, past_key_values=cache, use_cache=True).logits

    step = compiler_for(backend)(logits)
    with torch.no_grad():
        first, *rest = (x.clone() for x in ids.split(1, 1))
        return torch.cat([logits(first), *(step(x).clone() for x in rest)], 1).double()


def print_errors(model: nn.Module, steps: int, backends: list[str]) -> None:
    ids = torch.randint(1000, (1, steps + 1), device=DEVICE)
    exact = copy.deepcopy(model).double()(ids).logits
    for backend in backends:
        error = (logits_by_step(model, ids, backend) - exact).norm() / exact.norm()
        print(f"{backend}: {error:.4f} from float64 over {steps} steps", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama_1b" if ON_GPU else "llama_120m")
    parser.add_argument("--weights", choices=WEIGHTS, nargs="+", default=list(WEIGHTS))
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--cache", type=int, default=2048 if ON_GPU else 512, help="its length")
    parser.add_argument("--backends", default="eager,inductor,ferrite")
    parser.add_argument("--accuracy", type=int, metavar="STEPS", help="in place of timing")
    parser.add_argument("--attention", default="sdpa", help="the model's attn_implementation")
    settings = parser.parse_args()
    for weights in settings.weights:
        model = decoder(settings.model, weights)
        model.set_attn_implementation(settings.attention)
        if settings.accuracy:
            print_errors(model, settings.accuracy, settings.backends.split(","))
            continue
        for batch in settings.batches:
            figures, first = [], None
            for backend in settings.backends.split(","):
                step = decoding_step(model, batch, settings.cache, compiler_for(backend))
                logits = step()[0].float()
                first = logits if first is None else first
                taken = (
                    microseconds(wall_seconds, step) if ON_GPU else undisturbed_microseconds(step)
                )
                error = (logits - first).norm() / first.norm()
                figures.append(f"{backend} {taken / 1e3:.2f} ms (differs by {error:.3f})")
            print(f"{settings.model}, {weights}, batch {batch}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
