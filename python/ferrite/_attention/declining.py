"""Where a fused call would be slower or less right than the operators it replaces."""

from collections.abc import Callable

import torch

from ferrite import _torch_private
from ferrite._attention import ascend
from ferrite._attention.site import Site
from ferrite._core import Adjust
from ferrite._options import Options
from ferrite._runtime import targets

_WIDEST_HEAD = 256

Rule = tuple[tuple[str, ...], Callable[[Site, Options], bool], str]
_ANY_DEVICE = ("cpu", "cuda", "npu")


def _has_wide_heads(site: Site, _: Options) -> bool:
    return any(_torch_private.hint_of(width) > _WIDEST_HEAD for width in site.sizes[4:])


def _has_mask_or_bias(site: Site, _: Options) -> bool:
    return bool(site.masks)


def _needs_bound_on_scores(site: Site, _: Options) -> bool:
    mask = site.causal_mask
    return bool(site.tensor_steps) or (
        mask is not None and mask.number > torch.finfo(site.dtype).min
    )


def _has_wider_values(site: Site, _: Options) -> bool:
    key_width, value_width = map(_torch_private.hint_of, site.sizes[4:])
    return value_width > key_width


def _must_be_deterministic(site: Site, options: Options) -> bool:
    # Only PyTorch's own flag reaches its kernels.
    unheeded = options.deterministic and not torch.are_deterministic_algorithms_enabled()
    return unheeded and (site.needs_gradient or site.found.dropout > 0)


_RULES: list[Rule] = [
    (_ANY_DEVICE, _has_wide_heads, f"heads wider than {_WIDEST_HEAD} are faster as matmuls"),
    (_ANY_DEVICE, lambda site, _: site.found.sink is not None, "no library's kernel takes a sink"),
    (("cpu",), lambda site, _: site.found.dropout > 0, "the CPU's kernel has no dropout"),
    (("cpu",), lambda site, _: site.bias_needs_gradient, "the CPU's kernel has no bias gradient"),
    (("cuda",), lambda site, _: site.dtype == torch.float64, "CUDA's kernels have no float64"),
    (("cuda",), _must_be_deterministic, "the fused backward is not deterministic"),
    (("npu",), _has_mask_or_bias, "Ascend's operator is given no mask but a causal one"),
    (("npu",), _needs_bound_on_scores, "its scores' size cannot be guarded on Ascend"),
    (("npu",), lambda site, _: site.dtype == torch.float64, "Ascend has no float64"),
    (("npu",), _has_wider_values, "Ascend's operator takes no values wider than its keys"),
]


def reason_to_decline(site: Site, options: Options) -> str | None:
    kind = "npu" if ascend.serves(site.device) else targets.platform_of(site.device.type)
    if kind not in _ANY_DEVICE:
        return f"there is no fused kernel for {kind}"
    for devices, applies, reason in _RULES:
        if kind in devices and applies(site, options):
            return reason
    return None


def _gets_a_generated_kernel(site: Site, options: Options) -> bool:
    if site.needs_gradient or site.found.dropout or targets.platform_of(site.device.type) != "cuda":
        return False
    target = targets.targets_for([site.device], options)[site.device]
    return target.beats_fused_attention(site.found.result.dtype, *site.found.sizes[2:5])


def improves_direct_call(site: Site, options: Options) -> bool:
    """A call stays eager's if another kernel would draw another mask."""
    if site.found.masks_dropped > 0:
        return True
    if site.device.type != "cuda":
        return False
    # With a strided mask PyTorch would compute in fp32 matmuls.
    if site.found.has_strided_mask or _gets_a_generated_kernel(site, options):
        return True
    has_addend = any(mask.kind == Adjust.ADD for mask in site.masks)
    return not (has_addend or site.found.dropout)
