"""Plain bf16 matmuls of real models, generated and from cuBLASLt, as JSON lines of device µs.

    python matmuls.py [--only gpt2_up,head]

Each layer gives three: its forward, and the gradients of its input and of its weight.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ferrite import _core
from timing import DEVICE, ON_GPU, device_seconds, own_copy

# Tokens, inputs and outputs.
LAYERS = {
    "gpt2_qkv": (8192, 768, 2304),
    "gpt2_up": (8192, 768, 3072),
    "bert_large_down": (8192, 4096, 1024),
    "dit_qkv": (16384, 1152, 3456),
    "dit_down": (16384, 4608, 1152),
    "llama_1b_q": (4096, 2048, 2048),
    "llama_1b_up": (4096, 2048, 8192),
    "llama_8b_q": (8192, 4096, 4096),
    "llama_8b_up": (4096, 4096, 14336),
    "head": (4096, 2048, 32000),
}
SETTINGS = {"generated": {"enable": "matmul_kernel"}, "library": {"disable": ["matmul_kernel"]}}


def products_of(tokens: int, inputs: int, outputs: int) -> dict[str, tuple[Tensor, Tensor]]:
    x, weight, grad = (
        torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
        for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    return {"forward": (x, weight.t()), "input": (grad, weight), "weight": (grad.t(), x)}


def microseconds(a: Tensor, b: Tensor) -> dict[str, float]:
    """The two take turns, since a busy GPU's clock drifts."""
    steps = {
        name: partial(
            torch.compile(own_copy(torch.mm), backend="ferrite", dynamic=False, options=options),
            a,
            b,
        )
        for name, options in SETTINGS.items()
    }
    if not torch.allclose(
        *(step() for step in steps.values()), rtol=2**-6, atol=len(b) ** 0.5 / 64
    ):
        raise AssertionError("the two results differ")
    rounds = [{name: device_seconds(step, 5) for name, step in steps.items()} for _ in range(5)]
    return {name: round(statistics.median(x[name] for x in rounds) * 1e6, 1) for name in steps}


def rows_for(layers: list[str]) -> Iterator[dict[str, object]]:
    _core.override_choices(lambda names: names.index("generated") if "generated" in names else None)
    for layer in layers:
        for product, operands in products_of(*LAYERS[layer]).items():
            yield {"layer": layer, "product": product, **microseconds(*operands)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default=",".join(LAYERS), help="comma-separated layers")
    layers = parser.parse_args().only.split(",")
    if not ON_GPU:
        parser.error("it needs a Hopper GPU")
    for row in rows_for(layers):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
