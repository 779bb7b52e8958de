"""Row programs over many widths, each with the same number of input bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels import Inputs, rms_norm, softmax

WIDTHS = (32, 64, 197, 261, 768, 1000, 4096, 12288, 32768, 50257, 131072, 262144)
INPUT_BYTES = 256 << 20


@dataclass(frozen=True)
class RowProgram:
    """Takes a matrix, then `vectors` tensors as long as one of its rows."""

    program: Callable[..., Tensor]
    vectors: int
    dtype: torch.dtype

    def arguments(self, device: str, input_bytes: int, width: int) -> tuple[Tensor, ...]:
        make = Inputs(device, self.dtype)
        rows = input_bytes // (width * self.dtype.itemsize)
        return make.normal(rows, width), *(make.normal(width) for _ in range(self.vectors))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


ROW_PROGRAMS = {
    f"{program.__name__}_{suffix}": RowProgram(program, vectors, dtype)
    for program, vectors in ((softmax, 0), (layer_norm, 2), (rms_norm, 1))
    for suffix, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
}
