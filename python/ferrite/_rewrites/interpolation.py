"""Keeps `interpolate` as one operator, whose gradient the core computes as a gather.

PyTorch would trace it as a gather for each tap, and so its gradient as that many scatters.
"""

from torch import fx

from ferrite._frontend.dynamo_graph import (
    argument_of,
    call_through,
    example_of,
    follow_with,
    modules_of,
    name_of,
    storage_of,
)
from ferrite._options import Options
from ferrite._repairs.formulas import with_kernel
from ferrite._repairs.resize import format_kept_by

_MODES = (None, "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")


def _is_lowered(call: fx.Node) -> bool:
    if name_of(call) != "interpolate" or storage_of(call) is None:
        return False
    image, result = example_of(argument_of(call, 0, "input")), example_of(call)
    return (
        argument_of(call, 3, "mode") in _MODES
        and not argument_of(call, 6, "antialias")
        and result.is_floating_point()
        # PyTorch's own operator would fix a symbolic size or scale.
        and len(call.all_input_nodes) == 1
        and all(isinstance(size, int) for size in (*image.shape, *result.shape))
    )


def keep_whole(root: fx.GraphModule, _: Options) -> int:
    count = 0
    for module in modules_of(root):
        calls = [node for node in module.graph.nodes if _is_lowered(node)]
        for call in calls:
            kept = format_kept_by(call)
            call_through(call, with_kernel)
            follow_with(call, "contiguous", memory_format=kept)
        if calls:
            module.recompile()
        count += len(calls)
    return count
