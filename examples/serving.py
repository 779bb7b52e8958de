"""Serves requests of any batch size and length from one compiled graph."""

import random
import statistics

import torch
from torch import Tensor

import ferrite
from demo import VOCABULARY, seconds, transformer

REQUESTS = 40


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    random.seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformer(layers=2).to(device).eval()

    def next_token_scores(tokens: Tensor) -> Tensor:
        return model[-1](model[:-1](tokens)[:, -1]).log_softmax(-1)

    def request(batch: int, length: int) -> Tensor:
        return torch.randint(VOCABULARY, (batch, length), device=device)

    # A kernel is built when a request first falls in one of its buckets. To pay for all buckets
    # at the first call instead, add options={"tune_ahead": True}.
    fast = torch.compile(next_token_scores, backend="ferrite", dynamic=True)
    # PyTorch compiles a graph of its own for a size of 1, so these requests have none.
    requests = [request(random.randint(2, 8), random.randint(9, 200)) for _ in range(REQUESTS)]
    with ferrite.explain() as report:
        first = [seconds(fast, tokens) for tokens in requests]
    again = [seconds(fast, tokens) for tokens in requests]
    for tokens in requests:
        torch.testing.assert_close(fast(tokens), next_token_scores(tokens), rtol=1e-4, atol=1e-4)

    print(report)
    print(f"\n{len({tokens.shape for tokens in requests})} shapes, all equal to eager")
    print(f"first request   {first[0]:.1f} s")
    print(f"slowest later   {max(first[1:]) * 1e3:.1f} ms")
    print(f"median, warm    {statistics.median(again) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
