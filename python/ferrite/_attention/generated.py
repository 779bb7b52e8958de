"""Decides where attention runs on the kernels that the core generates."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ferrite._attention import regions, rehearsal
from ferrite._attention.site import Site
from ferrite._options import Options
from ferrite._runtime import framework, targets
from ferrite._torch_private import hint_of

SHORTEST_IN_TRAINING = 64  # queries, and keys
# In the first product. With fewer, what a kernel could save would not repay building it.
FEWEST_MULTIPLICATIONS = 2**31

_PLATFORMS = ("cuda",)  # whose libraries are slow under a mask
_SHORTEST = 512  # queries and keys, from which the kernels are faster under any cheap mask
_FEWEST_PLAIN = 2**36  # multiplications with no mask, where cuDNN is nearly as fast
_FEWEST_IN_INFERENCE = 2**24  # multiplications, from which a model is likely to be served
_MOST_UNSPLIT_KEYS = 2048  # a block takes them all, where a library may deal them out
_MOST_STORED = 2**26  # bytes of a bias, as in src/fuse/score_expansion.cpp
_BACKWARD = ("attention_gradient", "recomputed_scores")


def has_tiled_kernels(
    device: torch.device, dtype: torch.dtype, sizes: tuple[Any, ...], options: Options
) -> bool:
    """For the forward and the gradients. `sizes` count queries, keys and the elements of each head.

    The first two may be None, for any number.
    """
    queries, keys, *widths = (
        int(x) if x is not None and is_concrete_int(x) else None for x in sizes
    )
    known = [x for x in widths if x is not None]
    if not targets.has_target(device.type) or dtype not in framework.DTYPES or known != widths:
        return False
    if "attention_kernel" in options.disable or (dtype.itemsize < 4 and not options.upcast_to_fp32):
        return False
    target = targets.targets_for([device], options)[device]
    is_enabled = "attention_kernel" in options.enable
    return target.tiles_attention(
        framework.DTYPES.index(dtype), queries, keys, max(known), is_enabled
    )


def is_on_a_gpu(device: torch.device) -> bool:
    return targets.platform_of(device.type) in _PLATFORMS


def has_dropout(
    device: torch.device, dtype: torch.dtype, sizes: tuple[Any, ...], options: Options
) -> bool:
    """It must not depend on a gradient, as a checkpoint's two forwards have to draw one mask."""
    return (
        is_on_a_gpu(device)
        and options.target != "triton"
        and options.disable.isdisjoint({"attention_dropout", "native_dropout", *_BACKWARD})
        and min(map(hint_of, sizes[:2])) >= SHORTEST_IN_TRAINING
        and has_tiled_kernels(device, dtype, sizes, options)
    )


def takes(site: Site, options: Options) -> bool:
    """Whether the site is to run on generated kernels, and not on a library's."""
    found, device = site.found, site.device
    may_train = site.needs_gradient or found.dropout > 0
    if found.sink is not None and not may_train:
        return "attention_kernel" not in options.disable and device.type in ("cpu", "cuda")
    if not _has_kernels(site, options):
        return False
    if found.sink is not None:
        return True
    if not is_on_a_gpu(device):
        return False
    if "attention_kernel" in options.enable or (options.deterministic and may_train):
        return True
    return _is_faster(site, options)


def is_measured(device: torch.device) -> bool:
    """Whether the rules that need no timing were measured on such a GPU: Hopper."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def _is_faster(site: Site, options: Options) -> bool:
    """Timing takes kernels of its own, so it is kept for large problems that may go either way."""
    is_long = all(x >= _SHORTEST for x in site.sizes[2:4] if isinstance(x, int))
    is_sure = is_long and _has_cheap_masks(site)
    if is_sure and any(_is_square(site, x) for x in site.mask_examples):
        return True  # a library would read all of it from memory, and skip no tile
    if not all(isinstance(size, int) for size in site.sizes):
        return False
    multiplications = math.prod(site.sizes[:5])
    if multiplications < FEWEST_MULTIPLICATIONS:
        return multiplications >= _FEWEST_IN_INFERENCE and _is_bound_by_launches(site)
    # Each kernel draws a mask of its own, and a seed must always give the same.
    if site.found.dropout:
        return is_measured(site.device) and (is_sure or (is_long and _has_small_bias(site)))
    if site.masks and is_sure and is_measured(site.device):
        return True
    may_repay = bool(site.masks) or multiplications >= _FEWEST_PLAIN or options.search == "wide"
    may_time = options.search != "none" and not options.deterministic
    return may_time and may_repay and _has_small_bias(site) and _wins_a_rehearsal(site)


def _is_bound_by_launches(site: Site) -> bool:
    """One launch then beats a library's three, and the host's work for them."""
    return (
        not (site.needs_gradient or site.found.dropout)
        and site.sizes[3] <= _MOST_UNSPLIT_KEYS
        and is_measured(site.device)
        and _has_cheap_masks(site)
    )


def _has_kernels(site: Site, options: Options) -> bool:
    """With dropout no answer here may depend on a gradient: see `has_dropout`."""
    sizes = tuple(site.sizes[2:])
    if site.found.dropout and not has_dropout(site.device, site.dtype, sizes, options):
        return False
    return (
        min(map(hint_of, sizes[:2])) >= SHORTEST_IN_TRAINING
        and len(site.masks) == len(site.tensor_steps)
        and (site.found.dropout > 0 or not site.needs_gradient or _has_gradients(site, options))
        and has_tiled_kernels(site.device, site.dtype, sizes, options)
    )


def _has_gradients(site: Site, options: Options) -> bool:
    """A learned bias's is summed from the scores', which are stored for a moment."""
    scores = math.prod(map(hint_of, site.sizes[:4]))
    return (
        all(hint_of(x.numel()) < scores for x in site.mask_examples if x.requires_grad)
        and any(site.example(x).requires_grad for x in (site.found.query, site.found.key))
        and options.disable.isdisjoint(_BACKWARD)
    )


def _is_square(site: Site, mask: torch.Tensor) -> bool:
    return hint_of(mask.numel()) >= math.prod(map(hint_of, site.sizes[2:4]))


def _has_cheap_masks(site: Site) -> bool:
    """Whether a kernel need load no number for each score, nor store one."""
    square = math.prod(map(hint_of, site.sizes[2:4]))
    operands: list[Any] = [mask.operand for mask in site.masks]
    is_learned = site.bias_needs_gradient and not site.found.dropout
    return not is_learned and all(
        regions.is_computed_cheaply(site.names[x.value].node, square) for x in operands
    )


def _shape_of_bias(site: Site) -> torch.Size | None:
    return torch.broadcast_shapes(*map(site.shape_of, site.masks)) if site.masks else None


def _has_small_bias(site: Site) -> bool:
    """One that is shared, and that the core would store and not compute for each score."""
    elements = math.prod(_shape_of_bias(site) or ())
    return elements < math.prod(site.sizes[:4]) and elements * site.dtype.itemsize <= _MOST_STORED


def _wins_a_rehearsal(site: Site) -> bool:
    batch, heads, queries, keys, depth, width = site.sizes
    key_heads = site.shape_of(site.found.key)[1]
    shapes = (heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, width)
    return rehearsal.generated_wins(
        rehearsal.StandIn(
            *(site.device, site.dtype, tuple((batch, *x) for x in shapes), _shape_of_bias(site)),
            is_causal=site.causal_mask is not None,
            trains=site.needs_gradient,
            has_bias_gradient=site.bias_needs_gradient,
        )
    )
