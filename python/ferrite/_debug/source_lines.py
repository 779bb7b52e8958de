"""Which of the user's lines an operator comes from."""

import re
from functools import lru_cache
from pathlib import Path

import torch
from torch import fx

from ferrite import _torch_private

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*(?:\n    (.*))?', re.MULTILINE)
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


def source_of(node: fx.Node) -> str:
    """A model made only of PyTorch's modules has no such line, so the module is named instead."""
    return _innermost_line(node.stack_trace or "") or _torch_private.module_of(node)


@lru_cache(maxsize=4096)
def _innermost_line(trace: str) -> str:
    for file, number, code in reversed(_FRAME.findall(trace)):
        if not file.startswith(_LIBRARIES):
            line = f"{file}:{number}: {code.strip()}".removesuffix(": ")
            return line.encode(errors="backslashreplace").decode()
    return ""
