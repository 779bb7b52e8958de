"""Compiles a small transformer with Ferrite, checks it against eager and times both."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ferrite

VOCABULARY = 4096
WIDTH = 256
HEADS = 8
LAYERS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
        weights = scores.masked_fill(position > position[:, None], -torch.inf).softmax(-1)
        return self.mix((weights @ v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


def transformer(layers: int = LAYERS) -> nn.Sequential:
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        *(Block() for _ in range(layers)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    )


def seconds(model: Callable[[Tensor], Tensor], tokens: Tensor) -> float:
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    model(tokens)
    wait()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device, batch = ("cuda", 32) if torch.cuda.is_available() else ("cpu", 4)
    model = transformer().to(device).eval()
    tokens = torch.randint(VOCABULARY, (batch, 512), device=device)

    fast = torch.compile(model, backend="ferrite")
    with ferrite.explain() as report:
        first_call = seconds(fast, tokens)
    got, want = fast(tokens), model(tokens)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

    # Taking turns spreads any drift in the machine's speed over both.
    turns = [(seconds(model, tokens), seconds(fast, tokens)) for _ in range(9)]
    eager, compiled = (statistics.median(times) for times in zip(*turns, strict=True))

    print(report)
    print(f"\ndevice        {device}")
    print(f"matches eager largest difference {(got - want).abs().max():.1e}")
    print(f"compile time  {first_call - compiled:.1f} s")
    print(f"eager         {eager * 1e3:.2f} ms")
    print(f"ferrite       {compiled * 1e3:.2f} ms")
    print(f"speed-up      {eager / compiled:.2f}x")


if __name__ == "__main__":
    main()
