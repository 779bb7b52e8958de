"""The benchmark's programs at small sizes: how they fuse, and how accurate they are."""

import pytest
import torch

from against_eager import assert_as_accurate_as_eager
from kernels import KERNELS, Inputs

# Few outputs and a long axis: the reduction may be split in two.
SPLITTABLE = {"softmax_128k", "column_sum", "variance", "group_norm_silu"}
ROWS = {"group_norm_silu": 1, "two_view_softmax": 2, "softmax_128k": 2, "column_sum": 300}


class SmallTables(Inputs):
    """Cuts embedding tables to a thousand rows."""

    def normal(self, *shape, grad=False):
        rows = min(shape[0], 1000) if len(shape) == 2 and shape[0] > 50_000 else shape[0]
        return super().normal(rows, *shape[1:], grad=grad)

    def ids(self, high, *shape):
        return super().ids(min(high, 1000), *shape)


@pytest.mark.parametrize("name", KERNELS)
def test_fusion_and_accuracy(device, name):
    kernel = KERNELS[name]
    make = SmallTables("cpu", torch.bfloat16 if device == "cuda" else torch.float32)
    arguments = kernel.arguments(make, ROWS.get(name, 24))

    report = assert_as_accurate_as_eager(kernel.program, *arguments, device=device)

    assert report.library_calls == []
    if not name.endswith("_train"):
        assert len(report.kernels) in ((1, 2) if name in SPLITTABLE else (1,))
