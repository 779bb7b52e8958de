"""What a call keeps of its inputs for a replay. Of most, that is only a layout and an edge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrite import _torch_private
from ferrite._runtime.backward.once import Once
from ferrite._runtime.backward.replay_plan import ReplayPlan
from ferrite._runtime.backward.variables import Reading, Variable, readings_of


class Layout(NamedTuple):
    """A tensor without its data."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    subclass: tuple[Any, Any, dict[str, Any]] | None  # its type, context and parts

    @staticmethod
    def of(x: Any) -> "Layout":
        subclass = None
        if type(x) is not Tensor and _torch_private.is_subclass(x):
            names, context = x.__tensor_flatten__()
            parts = {name: getattr(x, name) for name in names}
            layouts = {
                name: Layout.of(x) if isinstance(x, Tensor) else x for name, x in parts.items()
            }
            subclass = type(x), context, layouts
        return Layout(x.shape, x.stride(), x.dtype, x.device, subclass)

    def zeros(self) -> Any:
        if self.subclass is not None:
            kind, context, layouts = self.subclass
            parts = {name: x.zeros() if isinstance(x, Layout) else x for name, x in layouts.items()}
            return kind.__tensor_unflatten__(parts, context, self.shape, self.strides)
        made = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        made.new_empty(0).set_(made.untyped_storage()).zero_()
        return made

    def holding(self, values: Tensor) -> Tensor:
        values = values.reshape(self.shape)
        is_alike = values.stride() == self.strides and values.dtype == self.dtype
        return values if is_alike else overwritten(self.zeros(), values)


def overwritten(tensor: Tensor, values: Tensor) -> Tensor:
    """As `copy_`, but the tensor may be expanded."""
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    tensor[distinct].copy_(values[distinct])
    return tensor


def _blank(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, (0,) * x.dim(), dtype=x.dtype, device=x.device)


class _Edges(torch.autograd.Function):
    """Gives tensors without memory, whose gradients go where those of its operands would."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(map(_blank, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients


class _Pack(torch.autograd.Function):
    """Never runs backward. It lets a checkpoint around the call drop the tensors."""

    @staticmethod
    def forward(ctx: Any, tensors: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


_edges: Callable[..., tuple[Tensor, ...]] = _torch_private.bare_apply(_Edges)
_pack: Callable[..., Any] = _torch_private.bare_apply(_Pack)


@dataclass(slots=True)
class Kept:
    arguments: list[Any]  # a layout or None in place of each that is let go
    versions: list[int]
    edges: dict[int, Tensor]  # for the inputs that take a gradient, other than parameters
    packed: Any
    buffers: dict[int, Tensor]  # the inputs that checkpoints write to, by position
    readings: list[Reading]
    once: Once | None = None  # from the first replay on

    def is_stale(self) -> bool:
        """Whether the compiled backward has an old value of a Python variable."""
        return any(map(Reading.is_stale, self.readings))


class Keeper:
    """Sorts a graph's inputs once, since every training step pays for `keep`."""

    def __init__(
        self,
        plan: ReplayPlan,
        examples: Sequence[Any],
        written: set[int],
        rewritten: set[int],
        variables: list[Variable],
    ) -> None:
        self._variables = variables
        self._buffers = [
            i for i, x in enumerate(examples) if i in rewritten and not x.requires_grad
        ]
        self._plan = plan
        self._layouts: dict[int, Layout] = {}
        self._unheld: list[int] = []
        self._varying: list[int] = []  # whose layouts only a call tells
        self._held: list[int] = []
        self._copied = sorted(plan.held_inputs & written)
        self._differentiable: list[int] = []
        self._versioned: list[int] = []
        self._whole: set[int] = set()  # parameters, and what has no layout
        for position, x in enumerate(examples):
            if not isinstance(x, Tensor):
                continue
            is_read = position in plan.held_inputs and position not in written
            if is_read and not x.is_inference():
                self._versioned.append(position)
            if isinstance(x, nn.Parameter) or x.layout != torch.strided or x.is_nested:
                self._whole.add(position)
                continue
            if x.requires_grad:
                self._differentiable.append(position)
            if is_read:
                self._held.append(position)
            elif _torch_private.is_plain_example(x) and _is_static(x):
                self._layouts[position] = Layout.of(x)
                self._unheld.append(position)
            else:
                self._varying.append(position)

    def keep(self, given: Sequence[Any]) -> Kept:
        """Before the forward runs, which may write to some."""
        readings = readings_of(self._variables)
        if self._plan.obstacle:
            return Kept([], [], {}, None, {}, readings)
        arguments, edges, packed = list(given), {}, None
        for position in self._unheld:
            arguments[position] = None
        for position in self._varying:
            arguments[position] = Layout.of(given[position])
        for position in self._held:
            arguments[position] = given[position].detach()
        for position in self._copied:
            arguments[position] = given[position].detach().clone()
        inner = []
        for position in self._differentiable:
            if (x := given[position]).requires_grad:
                edges[position] = x
                if not x.is_leaf:
                    inner.append(position)
        if inner:
            edges.update(zip(inner, _edges(*[given[x] for x in inner]), strict=True))
        for position in self._copied:
            if position in self._whole:
                edges[position] = given[position]
        if self._held and _torch_private.has_saved_tensor_hooks():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            packed = _pack([arguments[x] for x in self._held], anchor)
            for position in self._held:
                arguments[position] = None
        versions = _torch_private.versions_of(given, self._versioned)
        return Kept(
            arguments, versions, edges, packed, {x: given[x] for x in self._buffers}, readings
        )

    def edges(self, kept: Kept) -> dict[int, Tensor]:
        """For each input that takes a gradient, a tensor whose gradient goes to it."""
        edges = {position: kept.arguments[position] for position in self._whole} | kept.edges
        return {position: x for position, x in edges.items() if x.requires_grad}

    def is_wanted(self, position: int, edge: Tensor) -> bool:
        """Whether the running backward needs that input's gradient."""
        return _torch_private.wants_gradient(edge, not (edge.is_leaf or position in self._whole))

    def values(self, kept: Kept, saved: Callable[[Any], Tensor]) -> list[Any]:
        """The arguments again, with zeros for those whose values do not matter."""
        values = list(kept.arguments)
        for position, version in zip(self._versioned, kept.versions, strict=True):
            if (
                values[position] is not None
                and _torch_private.version_of(values[position]) != version
            ):
                raise RuntimeError(SAVED_TENSOR_CHANGED)
        if kept.packed is not None:
            for position, x in zip(self._held, kept.packed.grad_fn.saved_tensors, strict=True):
                values[position] = x
        for position, x in enumerate(values):
            layout = self._layouts.get(position) if x is None else x
            if (source := self._plan.saved_inputs.get(position)) is not None:
                if isinstance(layout, Tensor):
                    layout = Layout.of(layout) if layout.layout == torch.strided else None
                values[position] = layout.holding(saved(source)) if layout else saved(source)
            elif isinstance(layout, Layout):
                values[position] = layout.zeros()
        return [x.detach() if isinstance(x, Tensor) else x for x in values]


def _is_static(example: Tensor) -> bool:
    return all(isinstance(x, int) for x in (*example.shape, *example.stride()))


SAVED_TENSOR_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
