"""What a call costs the host, and what many shapes cost with capture on.

    python capture.py host|shapes

host    the time of a one-kernel graph's call, beside Inductor's, in both modes
shapes  500 shapes through one dynamic model, against capture off and the largest shape alone
"""

import argparse
import gc
import json
import random
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ferrite import _core
from timing import DEVICE, ON_GPU, compiled, wall_seconds

CALLS, ROUNDS = 2000, 7
SHAPES, PASSES = 500, 3
LAYERS, WIDTH, HEADS = 4, 512, 8
MOST_BATCH, MOST_LENGTH = 16, 512


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(x)


def host() -> None:
    x = torch.randn(1024, device=DEVICE)
    for mode in ("", ":reduce-overhead"):
        times = {}
        for backend in ("inductor", "ferrite"):
            program = compiled(lambda x: (x + 1).relu(), backend + mode, dynamic=False)
            rounds = []
            with torch.no_grad():
                for _ in range(ROUNDS):
                    start = time.perf_counter()
                    for _ in range(CALLS):
                        program(x)
                    rounds.append((time.perf_counter() - start) / CALLS * 1e6)
            times[backend] = round(sorted(rounds)[ROUNDS // 2], 1)
        ratio = round(times["ferrite"] / times["inductor"], 2)
        print(json.dumps({"mode": mode[1:] or "default"} | times | {"ratio": ratio}), flush=True)


@torch.no_grad()
def serve(backend: str, shapes: list[tuple[int, int]]) -> dict[str, object]:
    """Builds and tunes first, which is the same work either way."""
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).to(DEVICE, torch.bfloat16)
    source = torch.randn(MOST_BATCH * MOST_LENGTH * WIDTH, device=DEVICE, dtype=torch.bfloat16)
    inputs = [source[: b * n * WIDTH].view(b, n, WIDTH).detach() for b, n in shapes]

    def run_all() -> list[Tensor]:
        for x in inputs:
            program(x)
        return []

    program = compiled(model, "ferrite", dynamic=True)
    run_all()
    program = compiled(model, backend, dynamic=True)
    program(inputs[0])
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = _core.counters()
    seconds = [round(wall_seconds(run_all, 1), 4) for _ in range(PASSES)]
    return {
        "seconds_by_pass": seconds,
        "reserved_mb": torch.cuda.max_memory_reserved() >> 20,
        "recordings": _core.counters().recordings - before.recordings,
        "replays": _core.counters().replays - before.replays,
    }


def shapes() -> None:
    if not ON_GPU:
        raise SystemExit("PyTorch finds no GPU")
    every = [(b, n) for b in range(2, MOST_BATCH + 1) for n in range(9, MOST_LENGTH + 1)]
    drawn = random.Random(0).sample(every, SHAPES)
    largest = max(drawn, key=lambda shape: shape[0] * shape[1])
    for case, backend, calls in (
        ("largest alone", "ferrite:reduce-overhead", [largest] * 5),
        ("capture off", "ferrite", drawn),
        ("capture on", "ferrite:reduce-overhead", drawn),
    ):
        print(json.dumps({"case": case} | serve(backend, calls)), flush=True)


if __name__ == "__main__":
    suites = {"host": host, "shapes": shapes}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=suites)
    suites[parser.parse_args().suite]()
