"""Runs Dynamo's graph as written, with saved tensors in place of what it cannot compute again."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import set_checkpoint_early_stop

from ferrite import _torch_private
from ferrite._frontend.snapshot import Snapshot
from ferrite._frontend.subgraphs import REGION
from ferrite._runtime.backward.calls import Call, CallCounter, Place, results_of
from ferrite._runtime.backward.kept import overwritten
from ferrite._runtime.backward.once import Once
from ferrite._runtime.backward.own_function import OWN_FUNCTION
from ferrite._runtime.backward.replay_plan import ReplayPlan, Saved
from ferrite._torch_private import CHECKPOINT, Operator

aten = torch.ops.aten

# They held in the forward, and may not hold for zeros.
_ASSERTIONS = ("_assert_async", "_assert_async.msg")


def replay_error(obstacle: str) -> RuntimeError:
    return RuntimeError(
        "This compiled function's backward cannot take create_graph=True, nor a sparse or batched "
        f"gradient, nor a Python variable that has changed since the forward, because {obstacle}"
    )


class Rerun:
    def __init__(self, snapshot: Snapshot, plan: ReplayPlan) -> None:
        self.snapshot, self.plan = snapshot, plan
        self.graph_of = cache(snapshot.graph_of)
        self.places = {place for place, _ in plan.counts}

    def checkpointed_inputs(self) -> set[int]:
        graph = self.snapshot.root.graph
        calls = graph.find_nodes(op="call_function", target=CHECKPOINT)
        operands = {x for call in calls for x in call.all_input_nodes}
        return {i for i, x in enumerate(graph.find_nodes(op="placeholder")) if x in operands}

    def __call__(
        self,
        arguments: Sequence[Any],
        saved: Callable[[Saved], Tensor],
        buffers: Mapping[int, Tensor],
        once: Once,
    ) -> Any:
        mode = _Substitution(self.plan, saved)
        originals = {id(arguments[i]): x for i, x in buffers.items()}
        interpreter = _Interpreter(self, mode, self.snapshot.root, ())
        interpreter.originals, interpreter.once = originals, once
        results = interpreter.run(*arguments)
        for (place, op), count in self.plan.counts.items():
            if mode.counter.counts[place, op] != count:
                raise replay_error(f"eager does not call {op} as the trace did")
        return results


class _Interpreter(fx.Interpreter):
    """Runs the bodies of checkpoints, regions and branches as plain code."""

    def __init__(self, rerun: Rerun, mode: "_Substitution", module: Any, place: Place) -> None:
        super().__init__(module, graph=rerun.graph_of(module))
        self.extra_traceback = False
        self._rerun, self._mode, self._place = rerun, mode, place
        self.once: Once | None = None
        self.originals: dict[int, Tensor] = {}  # of the buffers, by the identity of their copies

    def run_node(self, n: fx.Node) -> Any:
        place = (*self._place, self._rerun.snapshot.number_of(n))
        if n.op == "call_function" and getattr(n.target, "__name__", "") in _ASSERTIONS:
            return None
        if call := self._body_called_by(n):
            body, *operands = call
            if n.target is CHECKPOINT and any(id(x) in self.originals for x in operands):
                return self._run_checkpoint(n, place, body, operands)
            return _Interpreter(self._rerun, self._mode, body, place).run(*operands)
        self._mode.place = place
        is_watched = place in self._rerun.places
        with (
            _torch_private.dispatching_as_traced() if is_watched else nullcontext(),
            self._mode if is_watched else nullcontext(),
        ):
            return self._apply(n) if _torch_private.applies_function(n) else super().run_node(n)

    def _run_checkpoint(self, node: fx.Node, place: Place, body: Any, operands: list[Any]) -> Any:
        """The forward has written to the buffers already, but each later run does so again."""
        rerun, once, first = self._rerun, self.once, [self._mode]
        assert once is not None
        once.is_in_use = True
        anew, originals = self._mode.anew, [self.originals.get(id(x)) for x in operands]

        def run(*given: Any) -> Any:
            if not first and once.is_due(place):
                given = tuple(x if y is None else y for x, y in zip(given, originals, strict=True))
            return _Interpreter(rerun, first.pop() if first else anew(), body, place).run(*given)

        keywords = dict(node.kwargs, use_reentrant=False)
        with set_checkpoint_early_stop(not _torch_private.recomputes_whole(node)):
            return _torch_private.run_checkpoint(body, *operands, run=run, **keywords)

    def _body_called_by(self, node: fx.Node) -> Sequence[Any]:
        """The body and its operands."""
        if not _torch_private.is_higher_order(node.target):
            return ()
        args: Any = self.fetch_args_kwargs_from_env(node)[0]
        if node.target is REGION:
            return args[0], *args[2:]
        if node.target is torch.ops.higher_order.cond:
            return args[1] if args[0] else args[2], *args[3]
        return args if node.target is CHECKPOINT else ()

    def _apply(self, node: fx.Node) -> Any:
        """Dynamo traced the Function's backward with gradients off."""
        own = node.meta.get(OWN_FUNCTION, "a custom Function was traced by another backend")
        if isinstance(own, str):
            raise replay_error(own)
        results = own(self.fetch_args_kwargs_from_env(node)[0])
        if any(x.users and x.args[1] not in results for x in node.users):
            raise replay_error("a custom Function passes on a tensor that it does not return")
        return {x.args[1]: None for x in node.users if x.target is operator.getitem} | results


class _Substitution(_torch_private.DispatchMode):
    """Acts below autograd, which so saves the substitutes."""

    supports_higher_order_operators = True

    def __init__(self, plan: ReplayPlan, saved: Callable[[Saved], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.place: Place = ()
        self.counter = CallCounter()
        self._plan, self._saved = plan, saved

    def anew(self) -> "_Substitution":
        return _Substitution(self._plan, self._saved)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Operator) or _torch_private.is_faking():
            return op(*args, **kwargs)
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass calls operators on its parts, as in the trace
        call = self.counter.name(self.place, op)
        returned = self._call(call, op, args, kwargs)
        if sources := self._plan.saved_results.get(call):
            results = results_of(op, args, kwargs, returned)
            for slot, source in sources.items():
                self._substitute(call, results[slot], self._saved(source))
            if 0 not in sources and op is aten.native_dropout.default:
                scale = 0 if args[1] == 1 else 1 / (1 - args[1])
                results[0].copy_(args[0] * results[1] * scale)
            elif 0 not in sources and op is aten.rrelu_with_noise.default:
                results[0].copy_(args[0] * results[1])
        return returned

    def _call(self, call: Call, op: Operator, args: Any, kwargs: Any) -> Any:
        position = self._plan.generator_states.get(call)
        if position is not None:
            state = self._saved(Saved(position, (0,)))
            return _torch_private.run_with_generator_state(state, op, *args, **kwargs)
        if call not in self._plan.must_not_draw:
            return op(*args, **kwargs)
        before = _generator_states()
        returned = op(*args, **kwargs)
        if not all(map(torch.equal, before, _generator_states())):
            raise replay_error(f"the random numbers of {op} were not kept")
        return returned

    def _substitute(self, call: Call, result: Tensor, values: Tensor) -> None:
        if result.numel() != values.numel():
            raise replay_error(f"eager does not call {call.operator} as the trace did")
        overwritten(result, values.reshape(result.shape))


def _generator_states() -> list[Tensor]:
    of_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *of_gpu]
