"""Fine-tunes low-rank adapters on a frozen transformer, with the loss inside the compiled graph.

The task is to name the next letter of an alphabet. Weights are random, so nothing is downloaded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ferrite
from demo import transformer

RANK = 16
STEPS = 31
ALPHABET = 8


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.dropout = nn.Dropout(0.05)
        self.down = nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(self.dropout(x)))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformer(layers=1).requires_grad_(False)
    model[1].qkv, model[-1] = Adapted(model[1].qkv), Adapted(model[-1])
    model.to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)

    @torch.compile(backend="ferrite")
    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    losses = []
    with ferrite.explain() as report:
        for step in range(STEPS):
            tokens = torch.randint(ALPHABET, (8, 32), device=device)
            loss = loss_of(tokens, (tokens + 1) % ALPHABET)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step % 10 == 0:
                print(f"step {step:>2}  loss {losses[-1]:.3f}")

    print(f"\n{report}\n\nThe loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
