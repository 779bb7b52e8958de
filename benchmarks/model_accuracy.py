"""Checks the models in bf16 against an fp32 run, and prints one JSON line per model and task.

    python model_accuracy.py [--only bert,vit] [--batch 4] [--fp32]

--fp32 checks fp32 against fp64. It says more of a ResNet in training, where bf16 is mostly noise.

With dropout off, Ferrite's error must be within twice eager's, for outputs and for gradients.
Inference may have no fallback, and training under 2% of its operators. With dropout on, a
training step must be finite. The exit status is 1 after any miss.
"""

import argparse
import copy
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import ferrite
from models import MODELS
from timing import DEVICE, compiled

Row = dict[str, object]
Results = dict[str, list[Tensor]]

MAX_ERROR_RATIO = 2
MAX_TRAINING_FALLBACK_SHARE = 0.02


def without_dropout(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def run(model: nn.Module, example: Tensor, backend: str = "eager") -> Results:
    with torch.set_grad_enabled(model.training):
        output = tree_leaves(compiled(model, backend, dynamic=False)(example))[0]
    if not model.training:
        return {"output": [output]}
    # Drawn in bf16, so that every precision differentiates the same function.
    generator = torch.Generator(DEVICE).manual_seed(0)
    seed = torch.randn(output.shape, generator=generator, device=DEVICE, dtype=torch.bfloat16)
    gradients = torch.autograd.grad(output, list(model.parameters()), seed.to(output.dtype))
    return {"output": [output.detach()], "gradient": list(gradients)}


def run_compiled(model: nn.Module, example: Tensor) -> tuple[Results, Row]:
    start = time.perf_counter()
    with ferrite.explain() as report:
        results = run(model, example, "ferrite")
    finite = all(tensor.isfinite().all() for tensor in tree_leaves(results))
    return results, {
        "first_call_s": round(time.perf_counter() - start, 1),
        "finite": finite,
        "operators": report.operator_count,
        "kernels": len(report.kernels),
        "library_calls": len(report.library_calls),
        "fallbacks": len(report.fallbacks),
        "fallback_names": Counter(report.fallbacks),
        "rewrites": report.rewrites,
    }


def relative_error(got: list[Tensor], want: list[Tensor]) -> float:
    """Over all tensors together: alone, a gradient that is zero in theory would be all error."""
    differences = ((g.to(w.dtype) - w).norm().item() for g, w in zip(got, want, strict=True))
    return math.hypot(*differences) / math.hypot(*(w.norm().item() for w in want))


def accuracy_row(model: nn.Module, example: Tensor) -> Row:
    wide = torch.float64 if next(model.parameters()).dtype == torch.float32 else torch.float32
    wide_example = example.to(wide) if example.is_floating_point() else example
    reference = run(copy.deepcopy(model).to(wide), wide_example)
    eager = run(model, example)
    ours, row = run_compiled(model, example)
    for part, want in reference.items():
        eager_error, our_error = relative_error(eager[part], want), relative_error(ours[part], want)
        row[f"{part}_error_eager"] = float(f"{eager_error:.3g}")
        row[f"{part}_error_ferrite"] = float(f"{our_error:.3g}")
        row[f"{part}_error_ratio"] = round(our_error / eager_error, 3)
    return row


def rows(name: str, batch: int | None, dtype: torch.dtype) -> Iterator[Row]:
    torch.manual_seed(0)
    spec = MODELS[name]
    with torch.device(DEVICE):
        model = spec.build().to(dtype)
    example = spec.example(batch or spec.batch).to(DEVICE)
    example = example.to(dtype) if example.is_floating_point() else example
    yield {"task": "infer"} | accuracy_row(model.eval(), example)
    yield {"task": "train"} | accuracy_row(without_dropout(model).train(), example)
    # Without dropout this would be the step above again.
    if any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules()):
        yield {"task": "train_dropout"} | run_compiled(model.train(), example)[1]


def misses(row: Row) -> list[str]:
    met = {key: row[key] <= MAX_ERROR_RATIO for key in row if key.endswith("_error_ratio")}
    met["finite"] = row["finite"]
    if row["task"] == "infer":
        met["fallbacks"] = row["fallbacks"] == 0
    else:
        met["fallbacks"] = row["fallbacks"] < MAX_TRAINING_FALLBACK_SHARE * row["operators"]
    return [key for key, passed in met.items() if not passed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(MODELS), help="comma-separated model names")
    parser.add_argument("--batch", type=int, help="instead of each model's own batch size")
    parser.add_argument("--fp32", action="store_true", help="check fp32 against fp64")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    missed = False
    for name in names:
        for row in rows(name, options.batch, torch.float32 if options.fp32 else torch.bfloat16):
            print(json.dumps({"case": name} | row | {"misses": misses(row)}), flush=True)
            missed |= bool(misses(row))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
