"""Decides whether a trace may go into AOTAutograd's cache, and adds to PyTorch's key for it."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.backends import opt_einsum

from ferrite import _core, _torch_private
from ferrite._frontend.dynamo_graph import example_of, modules_of
from ferrite._options import Options
from ferrite._runtime.capture import rules

# Their decompositions and derivatives change only with PyTorch or Ferrite.
_KNOWN_NAMESPACES = ("aten.", "prims.", "ferrite.", "_c10d_functional.")
# PyTorch reads all its own source for its first key, which outlasts a small graph's trace.
_FEWEST_NODES = 50

# What composite operators, autocast and the fake kernels read, beyond what PyTorch's key has.
STATE: dict[str, Callable[[], Any]] = {
    "autocast": _torch_private.autocast_flags,
    "default dtype": torch.get_default_dtype,
    "default device": torch.get_default_device,
    "current device": lambda: torch.cuda.is_initialized() and torch.cuda.current_device(),
    "attention backends": _torch_private.attention_flags,
    "enabled libraries": _torch_private.library_flags,
    "precision": _torch_private.precision_flags,
    "einsum's paths": lambda: (opt_einsum.enabled, opt_einsum.strategy),
    "linear algebra library": torch.backends.cuda.preferred_linalg_library,
    "one thread": lambda: torch.get_num_threads() == 1,
    "instruction set": torch.backends.cpu.get_cpu_capability,
}


def tag_for(module: fx.GraphModule, inputs: Sequence[Any], settings: Options) -> str | None:
    """None if something that no key covers could change the trace."""
    if _torch_private.is_compiling_ahead():  # it saves the cache's entry, which no other may find
        return f"ferrite {uuid.uuid4()}"
    if "trace_cache" in settings.disable or (settings.capture and rules.has_users_rules()):
        return None
    if sum(len(part.graph.nodes) for part in modules_of(module)) < _FEWEST_NODES:
        return None
    digest = hashlib.sha256(own_identity())
    digest.update(repr((vars(settings) | {"disable": sorted(settings.disable)}).items()).encode())
    digest.update(repr([read() for read in STATE.values()]).encode())
    digest.update(
        repr(list(map(_traits_of, module.graph.find_nodes(op="placeholder"), inputs))).encode()
    )
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            return None
        if any(
            isinstance(x, torch.Tensor)
            for x in (*vars(part).values(), *part.buffers(), *part.parameters())
        ):
            return None
        for node in part.graph.nodes:
            name = _torch_private.operator_name(node.target)
            if name is not None and not name.startswith(_KNOWN_NAMESPACES):
                return None
            digest.update((node.stack_trace or "").encode())  # reports quote the user's lines
    return f"ferrite {digest.hexdigest()}"


def _traits_of(placeholder: fx.Node, given: Any) -> tuple[Any, ...]:
    """PyTorch's key has an input's type, sizes and strides, and whether it needs a gradient."""
    example = example_of(placeholder)
    if not _torch_private.is_plain_example(example):
        return ()
    is_parameter = isinstance(given, nn.Parameter)
    return example.storage_offset(), example.is_leaf, example.is_inference(), is_parameter


@cache
def own_identity() -> bytes:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parents[1].rglob("*.py")), Path(_core.__file__)):
        digest.update(path.read_bytes())
    return digest.digest()
