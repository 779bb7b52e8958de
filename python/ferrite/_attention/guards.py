"""Where a fused call would be slower or less right than the operators it replaces."""

from collections.abc import Callable

import torch

from ferrite import _runtime, _torch_private
from ferrite._attention import ascend
from ferrite._attention.site import Site, absorbing_magnitude
from ferrite._options import Options

_WIDEST_HEAD = 256

Guard = tuple[tuple[str, ...], Callable[[Site, Options], bool], str]
_ANY_DEVICE = ("cpu", "cuda", "npu")


def _has_wide_heads(site: Site, _: Options) -> bool:
    return any(_torch_private.hint_of(width) > _WIDEST_HEAD for width in site.sizes[4:])


def _mixes_weak_fill_with_addend(site: Site, _: Options) -> bool:
    weak = (-a.number < absorbing_magnitude(_runtime.DTYPES[a.dtype]) for a in site.fills)
    return bool(site.addends) and any(weak)


def _has_mask_or_bias(site: Site, _: Options) -> bool:
    return bool(site.addends or site.fills)


def _has_wider_values(site: Site, _: Options) -> bool:
    key_width, value_width = map(_torch_private.hint_of, site.sizes[4:])
    return value_width > key_width


def _must_be_deterministic(site: Site, options: Options) -> bool:
    # Only PyTorch's own flag reaches its kernels.
    unheeded = options.deterministic and not torch.are_deterministic_algorithms_enabled()
    return unheeded and (site.needs_gradient or site.found.dropout > 0)


_GUARDS: list[Guard] = [
    (_ANY_DEVICE, _has_wide_heads, f"heads wider than {_WIDEST_HEAD} are faster as matmuls"),
    (_ANY_DEVICE, _mixes_weak_fill_with_addend, "its mask's fill would not hide the scores"),
    (("cpu",), lambda site, _: site.found.dropout > 0, "the CPU's kernel has no dropout"),
    (("cpu",), lambda site, _: site.bias_needs_gradient, "the CPU's kernel has no bias gradient"),
    (("cuda",), lambda site, _: site.dtype == torch.float64, "CUDA's kernels have no float64"),
    (("cuda",), _must_be_deterministic, "the fused backward is not deterministic"),
    (("npu",), _has_mask_or_bias, "Ascend's operator is given no mask but a causal one"),
    (("npu",), lambda site, _: site.dtype == torch.float64, "Ascend has no float64"),
    (("npu",), _has_wider_values, "Ascend's operator takes no values wider than its keys"),
]


def objection_to(site: Site, options: Options) -> str | None:
    kind = "npu" if ascend.serves(site.device) else site.device.type
    if kind not in _ANY_DEVICE:
        return f"there is no fused kernel for {kind}"
    for devices, applies, reason in _GUARDS:
        if kind in devices and applies(site, options):
            return reason
    return None


def improves_direct_call(site: Site) -> bool:
    """A call keeps eager's kernel where another would draw or treat masked rows differently."""
    cuda = torch.backends.cuda
    switches = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled())
    if site.addends or not all(switches):
        return False
    return site.found.masks_dropped > 0 or (site.device.type == "cuda" and site.found.dropout == 0)
