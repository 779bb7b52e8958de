"""The backward that no compiled graph can run: a differentiable, sparse, batched or outdated one.

The forward is run again through PyTorch, from what the compiled one saved. That builds eager's own
autograd graph, which is joined to the call's inputs and outputs, and then differentiated.
"""

import logging
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ferrite import _torch_private
from ferrite._frontend.dynamo_graph import example_of
from ferrite._frontend.snapshot import Snapshot
from ferrite._runtime.backward.joins import Detour, Returned, intercept
from ferrite._runtime.backward.kept import Keeper, Kept, Layout, overwritten
from ferrite._runtime.backward.once import Once
from ferrite._runtime.backward.replay_plan import ReplayPlan, Saved
from ferrite._runtime.backward.rerun import Rerun, replay_error
from ferrite._runtime.backward.variables import VARIABLES, VARIABLES_OF_HOOKS, Variable, restored
from ferrite._torch_private import TracedFunction

_logger = logging.getLogger("ferrite")
_COMPILED_LAYOUTS = (torch.strided, torch.jagged)


def needs_replay(kept: Kept | None, tangents: Iterable[Tensor | None]) -> bool:
    if kept is not None and (kept.is_stale() or (kept.once is not None and kept.once.is_in_use)):
        return True
    return torch.is_grad_enabled() or are_unusual(tangents)


def are_unusual(tangents: Iterable[Tensor | None]) -> bool:
    if _torch_private.is_transforming():
        return True
    for x in tangents:
        if x is not None and (x.layout not in _COMPILED_LAYOUTS or _torch_private.is_batched(x)):
            return True
    return False


class Replayer:
    """Of one compiled graph. It is made in the state that the forward is compiled for."""

    def __init__(self, snapshot: Snapshot, plan: ReplayPlan, traced: TracedFunction) -> None:
        self.plan, self.traced = plan, traced
        examples = list(map(example_of, snapshot.root.graph.find_nodes(op="placeholder")))
        if len(examples) != traced.input_count or any(x is None for x in examples):
            plan.obstacle = plan.obstacle or "its graph's inputs are not as Dynamo makes them"
        self._rerun = Rerun(snapshot, plan)
        rewritten = traced.written_inputs & self._rerun.checkpointed_inputs()
        self._hook_variables = _noted_variables(snapshot, VARIABLES_OF_HOOKS)
        variables = _noted_variables(snapshot, VARIABLES) | self._hook_variables
        self.keeper = Keeper(
            plan, examples, traced.written_inputs, rewritten, [*variables.values()]
        )
        self._state = _torch_private.ForwardState()
        self._devices = {x.device for x in examples if isinstance(x, Tensor)}
        self._is_announced = False

    def replay(
        self,
        kept: Kept | None,
        saved: Mapping[int, Any],
        outputs: Mapping[int, Returned],
    ) -> "Replay":
        """`outputs` are the plan's `read_results`, by position among the forward's results."""
        if kept is None:
            raise RuntimeError(SECOND_BACKWARD)
        if self.plan.obstacle:
            raise replay_error(self.plan.obstacle)
        if any(x.is_stale() and x.variable.identity in self._hook_variables for x in kept.readings):
            raise replay_error("fullgraph=True has had a hook traced")
        if not self._is_announced:
            self._is_announced = True
            _logger.info("A backward runs through PyTorch, after its forward has run again")

        def value_of(source: Saved) -> Tensor:
            tensor: Tensor | None = saved.get(source.position)
            if tensor is None:
                raise RuntimeError(SECOND_BACKWARD)
            if source.examples is not None:
                tensor = torch.where(tensor, source.examples[1], source.examples[0])
            is_in_order = source.order == tuple(range(tensor.dim()))
            return tensor.detach() if is_in_order else tensor.detach().permute(source.order)

        detour, once = Detour(outputs), kept.once or Once()
        kept.once = once
        with self._as_in_the_forward(), restored(kept.readings):
            arguments = self.keeper.values(kept, value_of)
            edges = self.keeper.edges(kept)
            with torch.enable_grad():
                joined = detour.joined([arguments[x] for x in edges], list(edges.values()))
                first = _torch_private.next_node_number()
                inputs = dict(zip(edges, joined, strict=True))
                arguments = [inputs.get(position, x) for position, x in enumerate(arguments)]
                for position in self.traced.written_inputs:
                    arguments[position] = _copy_of(arguments[position])
            returned = self._rerun(arguments, value_of, kept.buffers, once)
            results = self.traced.results_from(arguments, returned)
            wanted = {x: y for x, y in inputs.items() if self.keeper.is_wanted(x, edges[x])}
        detour.start_at(results)
        functions = filter(_torch_private.function_of, _torch_private.nodes_since(first, results))
        for number, node in enumerate(functions):
            _torch_private.around_backward(node, partial(once.merged, number, detour))
            once.is_in_use = True
        return Replay(wanted, results, detour, len(arguments), once)

    @contextmanager
    def _as_in_the_forward(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_torch_private.without_transforms())
            stack.enter_context(_torch_private.without_meddling_modes())
            stack.enter_context(self._state.restored())
            if self.plan.may_draw:
                stack.enter_context(_generators_kept(self._devices))
            yield


def _noted_variables(snapshot: Snapshot, note: str) -> dict[Hashable, Variable]:
    nodes = (x for module in snapshot.modules for x in module.graph.nodes)
    return {x.identity: x for node in nodes for x in node.meta.get(note, ())}


def _copy_of(x: Tensor) -> Tensor:
    is_plain = type(x) is Tensor and x.layout == torch.strided
    return overwritten(Layout.of(x).zeros(), x) if is_plain else x.clone()


def _generators_kept(devices: Collection[torch.device]) -> Any:
    accelerators = [x for x in devices if x.type != "cpu"]
    kind = accelerators[0].type if accelerators else "cuda"
    return torch.random.fork_rng([x.index for x in accelerators], device_type=kind)


class Replay:
    """Eager's autograd graph for one call. Tensors are by position among the forward's results."""

    def __init__(
        self,
        inputs: dict[int, Tensor],
        results: Sequence[Any],
        detour: Detour,
        input_count: int,
        once: Once,
    ) -> None:
        self._inputs, self._results, self._detour = inputs, results, detour
        self._input_count, self._once = input_count, once

    def input_gradients(
        self, tangents: Mapping[int, Any], whole: Collection[int] = ()
    ) -> list[Tensor | None]:
        """The tangents of `whole` already include what later outputs give."""
        gradients = self._gradients(list(self._inputs.values()), tangents, whole)
        by_position = dict(zip(self._inputs, gradients, strict=True))
        return [by_position.get(position) for position in range(self._input_count)]

    def output_gradient(
        self, position: int, tangents: Mapping[int, Any], whole: Collection[int]
    ) -> Tensor | None:
        return self._gradients([self._results[position]], tangents, whole)[0]

    def _gradients(
        self, targets: list[Tensor], tangents: Mapping[int, Any], whole: Collection[int]
    ) -> Sequence[Tensor | None]:
        given = {
            i: x for i, x in tangents.items() if x is not None and self._results[i].requires_grad
        }
        if not (given and targets):
            return [None] * len(targets)
        with ExitStack() as stack:
            for position in whole:
                replace = partial(lambda tangent, _: tangent, tangents.get(position))
                stack.callback(intercept(self._results[position], replace).remove)
            stack.enter_context(_torch_private.without_autocast())
            stack.enter_context(self._once.inner_backward())
            self._detour.is_open = False
            gradients = torch.autograd.grad(
                [self._results[position] for position in given],
                targets,
                list(given.values()),
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        self._detour.is_open = True
        return gradients


SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, but its saved tensors have been freed. "
    "Pass retain_graph=True to the first backward."
)
