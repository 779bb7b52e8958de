"""The weights that a package holds: those that its programs read, and what was folded."""

from collections import defaultdict
from typing import Any

import torch

from ferrite import _core
from ferrite._export.program import FlatProgram, Weights
from ferrite._export.tracing import Traced

_UNREAD = -1, b""


class StoredWeights:
    def __init__(self, program: FlatProgram) -> None:
        self._program = program
        self.weights = Weights()
        self.written: set[int] = set()  # by number
        self._folded: defaultdict[Any, list[int]] = defaultdict(list)  # by layout and checksum

    def sources_for(self, traced: Traced, compiled: _core.Program) -> list[tuple[int, bytes]]:
        """For each input of the compiled graph, its tensor's number and what packs that."""
        own = self._program.weights
        first = len(self._program.inputs)
        named = dict(enumerate(zip(own.names, own.tensors, strict=True), first))
        for constant in traced.graph.constants:
            named[first + len(named)] = "", constant
        is_read = compiled.read_inputs()
        sources = [(position, b"") for position in range(first)]
        for position, (name, tensor) in named.items():
            sources.append((first + self._add(name, tensor), b"") if is_read[position] else _UNREAD)
            if position in traced.written and is_read[position]:
                self.written.add(sources[-1][0] - first)

        folding, packers = compiled.stored_folding()
        parameters = [named[position] for position in compiled.frozen_inputs()]
        names = {id(tensor): name for name, tensor in parameters}
        for tensor, packer in zip(folding.run([x for _, x in parameters]), packers, strict=True):
            if not is_read[len(sources)]:
                sources.append(_UNREAD)
            elif id(tensor) in names:
                sources.append((first + self._add(names[id(tensor)], tensor), packer))
            else:
                sources.append((first + self._add_folded(tensor), packer))
        return sources

    def _add(self, name: str, tensor: torch.Tensor) -> int:
        return self.weights.add(name or f"constant {len(self.weights.names)}", tensor)

    def _add_folded(self, tensor: torch.Tensor) -> int:
        """Each specialization folds anew, and mostly to the same tensors."""
        elements = _bytes_of(tensor)
        checksum = _core.checksum(elements.data_ptr(), len(elements))
        alike = self._folded[tensor.dtype, tensor.device, tensor.shape, tensor.stride(), checksum]
        for number in alike:
            if torch.equal(_bytes_of(self.weights.tensors[number]), elements):
                return number
        alike.append(self.weights.add(f"folded {len(self.weights.names)}", tensor))
        return alike[-1]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)
