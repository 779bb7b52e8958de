"""Asks a device's target which attention it has kernels for."""

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ferrite._options import Options
from ferrite._runtime import framework, targets


def has_tiled_kernels(query: Tensor, result: Tensor, options: Options) -> bool:
    """For the forward and for the gradients. The result has the type that they multiply in."""
    device = result.device
    if not targets.has_target(device.type) or result.dtype not in framework.DTYPES:
        return False
    sizes = [x.size(-1) for x in (query, result)]
    if "attention_kernel" in options.disable or not all(map(is_concrete_int, sizes)):
        return False
    depth = max(map(int, sizes))
    return targets.targets_for([device], options)[device].tiles_attention(
        framework.DTYPES.index(result.dtype), depth, "attention_kernel" in options.enable
    )
