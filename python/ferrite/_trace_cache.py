"""Decides whether a trace may go into AOTAutograd's cache, and adds to PyTorch's key for it."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from torch import fx

from ferrite import _core, _torch_private
from ferrite._capture import rules
from ferrite._options import Options

# Their decompositions and derivatives change only with PyTorch or Ferrite.
_KNOWN_NAMESPACES = ("aten.", "prims.", "ferrite.", "_c10d_functional.")
# PyTorch takes about a second over its first key, which is longer than a small graph's trace.
_FEWEST_NODES = 50


def tag_for(module: fx.GraphModule, settings: Options) -> str | None:
    """None if something that no key covers could change the trace."""
    if "trace_cache" in settings.disable or (settings.capture and rules.has_users_rules()):
        return None
    if len(module.graph.nodes) < _FEWEST_NODES:
        return None
    digest = hashlib.sha256(_own_identity())
    digest.update(repr((vars(settings) | {"disable": sorted(settings.disable)}).items()).encode())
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


@cache
def _own_identity() -> bytes:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parent.rglob("*.py")), Path(_core.__file__)):
        digest.update(path.read_bytes())
    return digest.digest()
