"""Runs a program compiled and eagerly, and compares all that a caller can observe."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrite
from ferrite import _core

TOLERANCE = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2 * torch.finfo(torch.float16).eps,
    torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps,
}

# Settings under which a GPU gets the kernels that it would not by default.


@dataclass
class Outcome:
    results: list
    gradients: list
    memory: list  # the whole storage of each argument afterwards, to catch stray writes
    aliases: list  # for each argument and result, the first of them that shares its storage


def compile_whole(program, **settings):
    """A graph break would let eager run part of the program unnoticed."""
    return torch.compile(program, backend="ferrite", fullgraph=True, **settings)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def copy_arguments(arguments, device):
    """Copies that keep strides, offsets, shared storage and the negative bit."""
    storages = {}

    def copy(x):
        if not isinstance(x, Tensor):
            return x
        key = x.untyped_storage().data_ptr()
        if key not in storages:
            storages[key] = x.untyped_storage().clone().to(device=torch.device(device))
        copied = torch.empty(0, dtype=x.dtype, device=device)
        copied.set_(storages[key], x.storage_offset(), x.shape, x.stride())
        return (copied._neg_view() if x.is_neg() else copied).requires_grad_(x.requires_grad)

    return [copy(x) for x in arguments]


def whole_storage(x):
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())


def gradients_of(results, leaves):
    outputs = [r for r in results if isinstance(r, Tensor) and r.requires_grad]
    if not outputs or not leaves:
        return []
    # A seed of ones would give softmax and the norms a gradient of zero.
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(r.shape, generator=generator).to(r) for r in outputs]
    return list(torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True))


def observe(program, arguments, device):
    arguments = copy_arguments(arguments, device)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    results = tree_leaves(program(*arguments))
    gradients = gradients_of(results, [x for x in tensors if x.requires_grad])
    visible = [x for x in tensors + results if isinstance(x, Tensor) and x.numel()]
    addresses = [x.untyped_storage().data_ptr() for x in visible]
    aliases = [addresses.index(address) for address in addresses]
    return Outcome(results, gradients, [whole_storage(x) for x in tensors], aliases)


def typical_size(x):
    finite = x[x.isfinite()].double().abs()
    # Mask values such as -1e9 must not set the scale for their neighbours.
    finite = finite[finite < 1e6]
    return finite.square().mean().sqrt().item() if finite.numel() else 0.0


def assert_values_match(got, want, label="value", tolerance=None):
    """Integers exactly; floats within `tolerance` of each element plus the tensor's usual size."""
    relative = absolute = 0
    if isinstance(want, Tensor) and (want.is_floating_point() or want.is_complex()):
        relative = TOLERANCE[want.dtype.to_real()] if tolerance is None else tolerance
        # The floor is for results that are zero but for the rounding of terms near 1.
        absolute = relative * typical_size(want.detach().abs()) + min(relative / 10, 2e-6)
    torch.testing.assert_close(
        got, want, rtol=relative, atol=absolute, equal_nan=True, msg=lambda m: f"{label}: {m}"
    )


def significant_strides(x):
    if not isinstance(x, Tensor) or x.numel() == 0:
        return []
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def assert_outcomes_match(got, want, tolerance=None):
    for part in ("results", "gradients", "memory"):
        pairs = zip(getattr(got, part), getattr(want, part), strict=True)
        for position, (ours, eager) in enumerate(pairs):
            assert_values_match(ours, eager, f"{part}[{position}]", tolerance)
    for position, (ours, eager) in enumerate(zip(got.results, want.results, strict=True)):
        assert significant_strides(ours) == significant_strides(eager), f"strides of {position}"
    assert got.aliases == want.aliases


def check_calls(
    program, calls, *, device, eager_on_cpu=False, lowered=True, tolerance=None, **settings
):
    """Compiles once and compares each call, backward too where an argument requires a gradient."""
    compiled = compile_whole(program, **settings)
    with ferrite.explain() as report:
        for arguments in calls:
            got = observe(compiled, arguments, device)
            want = observe(program, arguments, "cpu" if eager_on_cpu else device)
            if eager_on_cpu:
                got = Outcome(*tree_map_only(Tensor, Tensor.cpu, list(vars(got).values())))
            assert_outcomes_match(got, want, tolerance)
    if lowered:
        assert report.fallbacks == []
    return report


def check(program, *arguments, **settings):
    return check_calls(program, [arguments], **settings)


def outcome_of(program, /, *args, **kwargs):
    """What it returns, or what it raises."""
    try:
        return program(*args, **kwargs)
    except Exception as error:
        return error


def is_proper_error(outcome):
    """An exception, and not one that reports a fault in Ferrite."""
    return isinstance(outcome, Exception) and not isinstance(
        getattr(outcome, "inner_exception", outcome), _core.InternalError | _core.BuildError
    )


def peak_bytes(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [x for x in trace.profiler.kineto_results.events() if x.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda x: x.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_as_accurate_as_eager(program, *arguments, device, **settings):
    """The error against float64 is within twice eager's, or 1e-6."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in arguments
    ]
    with ferrite.explain() as report:
        ours = observe(compile_whole(program, **settings), arguments, device)
    eager, exact = observe(program, arguments, device), observe(program, wide, device)
    values = [outcome.results + outcome.gradients for outcome in (ours, eager, exact)]
    for position, (got, peer, want) in enumerate(zip(*values, strict=True)):
        assert (got.dtype, got.shape) == (peer.dtype, peer.shape)
        assert relative_error(got, want) <= max(2 * relative_error(peer, want), 1e-6), position
    assert report.fallbacks == []
    return report
