"""Dynamo and AOTAutograd: the backend, the stages and the cache of traces."""

import hashlib
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch._decomp import get_decompositions
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame, TorchDynamoException
from torch._dynamo.graph_bytecode_inputs import reset_user_object_tracking
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch._aot_autograd.utils import copy_fwd_metadata_to_bw_nodes
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import TracingContext
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from ferrite._core import BuildError, InternalError
from ferrite._torch_private.aliased_outputs import (
    keep_versions_of_saved_views,
    view_the_inputs_instead,
)
from ferrite._torch_private.artifacts import is_compiling_ahead
from ferrite._torch_private.examples import leaves
from ferrite._torch_private.operators import Operator
from ferrite._torch_private.seams import also_fusing, before_dead_code_goes, on_this_thread
from ferrite._torch_private.shortcut import needs_no_wrappers, unwrapped

MARK_DYNAMIC = "torch._dynamo.maybe_mark_dynamic"  # as a script calls it
_LIVE = "ferrite_live"
# The partitioner knows these only as the simpler operators that Inductor traces them as.
_MOVEMENTS = """
    flip roll repeat constant_pad_nd tril linalg_cross slice_backward select_backward im2col col2im
    ones_like new_ones new_full unbind split_with_sizes transpose
"""
AFTER_PARTITION = "ferrite_after_partition"  # a callback, noted on a joint graph's output


def announce_backend(name: str, location: str) -> None:
    # Registering outright would make Dynamo register it twice when it loads the entry point.
    registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))


def traced_code() -> list[CodeType]:
    """The code of the frame that Dynamo is compiling, and of every function inlined into it."""
    return TracingContext.get_traced_code() or []


def skip_frame(reason: str) -> NoReturn:
    """Python runs the function from now on. Dynamo still compiles those that it calls."""
    # A weak reference to a CUDA stream or event dangles once that dies, and crashes the next trace.
    reset_user_object_tracking()
    raise SkipFrame(reason)


class TracingError(Exception):
    """The graph could not be traced. If PyTorch failed, it is raised from that error."""


@dataclass(frozen=True)
class Partition:
    joint: fx.Graph
    forward: fx.GraphModule
    backward: fx.GraphModule
    public_outputs: int  # the forward's others are only saved for the backward
    # The names of the forward's inputs but for activations and parameters of several dimensions.
    cheap_inputs: frozenset[str]


@dataclass(frozen=True)
class Stages:
    decompositions: dict[Operator, Callable[..., Any]]
    # May change the joint graph.
    differentiated: Callable[[fx.Graph], None]
    # Sees the joint or the inference graph, and the positions of parameters and buffers in it.
    traced: Callable[[fx.Graph, frozenset[int]], None]
    # May change what the forward saves. A nested region's joint graph passes these three first.
    partitioned: Callable[[Partition], None]
    # Takes how many outputs are more than saved for the backward; None if there is no backward.
    forward: Callable[[fx.Graph, int | None], Any]
    backward: Callable[[fx.Graph], Any]
    cache_tag: str | None  # added to the key of AOTAutograd's cache; None to stay out of it


class _Cacheable(OutputCode):
    """A `CompiledGraph`, or its like, as AOTAutograd's cache wants it."""

    def __init__(self, made: Any, float_guards: list[str]) -> None:
        self.made = made
        self._float_guards = float_guards  # those in the key
        self._boxed_call = True  # wrappers copy it from the instance

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.made(inputs)

    def prepare_for_serialization(self) -> None:
        if guards_on_floats() != self._float_guards:  # an entry keeps only those on integers
            raise BypassAOTAutogradCache("the trace holds the value of a float that may change")
        with _disable_current_modes():  # constants are real, and are copied from their device
            stored = self.made.dumps()
        if stored is None:
            raise BypassAOTAutogradCache("the graph calls something other than operators")
        self.made = stored, hashlib.sha256(stored).digest()

    def post_compile(self, _inputs: Any, _constants: Any, graph_kwargs: Any) -> None:
        stored, seal = self.made
        if hashlib.sha256(stored).digest() != seal:
            raise BypassAOTAutogradCache("the entry is damaged")
        with _disable_current_modes():
            self.made = pickle.loads(stored)
        if not graph_kwargs.get("is_backward"):
            self.made.program()

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _metadata() -> Any:
    """What AOTAutograd knows of the inputs and outputs of the graph that it is compiling."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def guards_on_floats() -> list[str]:
    """What is assumed so far of the symbolic floats in the frame that is being compiled."""
    shapes = getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)
    return [
        str(guard.expr)
        for guard in (shapes.guards if shapes else ())
        if any(not symbol.is_integer for symbol in guard.expr.free_symbols)
    ]


def written_inputs() -> dict[int, bool]:
    """Whether each input of the forward being compiled is written, in the graph or after it."""
    if (metadata := _metadata()) is None:
        return {}
    return {i: x.mutates_data for i, x in enumerate(metadata.input_info, len(metadata.tokens))}


def inputs_written_by(joint: fx.Graph) -> list[fx.Node]:
    """The inputs that the forward writes, or that the wrapper writes from one of its results."""
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = {copy.args[0] for copy in copies if not autograd_origin(copy)[1]}
    returned = [getattr(x, "mutated_input", None) for x in joint.output_node().meta.get("desc", ())]
    return [
        node
        for node in joint.find_nodes(op="placeholder")
        if node in targets or node.meta.get("desc", False) in returned
    ]


@contextmanager
def _quick_cache_keys() -> Iterator[None]:
    """Leaves out of the key what only Inductor's code rests on, and takes long to find out."""

    def without_tritons_library(_usual: Any) -> Any:
        name = torch.cuda.get_device_name() if torch.cuda.is_initialized() else ""
        return {"device": {"name": name}, "hash": hashlib.sha256(name.encode()).hexdigest()}

    with (
        on_this_thread(codecache.CacheBase, "get_system", without_tritons_library),
        # It imports all of Inductor, to ask for each device's custom passes.
        on_this_thread(codecache, "init_backend_registration", lambda _: None),
        # They hash each part of the key again, for a log.
        on_this_thread(codecache.FxGraphCachePickler, "debug_lines", lambda *_: []),
    ):
        yield


def through_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], stages: Stages
) -> Callable[..., Any]:
    """Traces to functional ATen graphs, forward and backward, and compiles each.

    The result is right only while no written input overlaps another.
    """
    is_traced = False
    float_guards = guards_on_floats() if stages.cache_tag else []
    public_outputs: list[int] = []
    shortcuts: list[Callable[..., Any]] = []
    input_count = len(inputs)  # the stages outlive this call, and must not keep the tensors
    cheap = {
        position
        for position, x in enumerate(inputs)
        if isinstance(x, torch.Tensor)
        and (x.dim() <= 1 if isinstance(x, nn.Parameter) else not x.requires_grad)
    }
    # The wrappers turn autocast off, and flatten lists.
    is_plain_call = not torch._C._is_any_autocast_enabled() and not any(
        isinstance(x, (list, tuple, dict)) for x in inputs
    )

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_traced
        is_traced = True
        then = joint.graph.output_node().meta.pop(AFTER_PARTITION, None)
        stages.differentiated(joint.graph)
        stages.traced(joint.graph, frozenset(kwargs.get("static_lifetime_input_indices") or ()))
        public_outputs.append(kwargs["num_fwd_outputs"])
        if "desc" not in joint.graph.output_node().meta:
            # A nested region saves its operands rather than views, whose versions go unchecked.
            operands = joint.graph.find_nodes(op="placeholder")
            kwargs["static_lifetime_input_indices"] = [
                i for i, node in enumerate(operands) if not is_incoming_gradient(node)
            ]
        with also_fusing([getattr(torch.ops.aten, name) for name in _MOVEMENTS.split()]):
            passes = min_cut_rematerialization_partition(joint, *args, **kwargs)
        names = frozenset(
            node.name
            for node in passes[0].graph.find_nodes(op="placeholder")
            if isinstance(source := node.meta.get("desc"), PlainAOTInput) and source.idx in cheap
        )
        parts = Partition(joint.graph, *passes, public_outputs[-1], names)
        stages.partitioned(parts)
        if then is not None:
            then(parts)
        return passes

    def forward(graph: fx.GraphModule) -> Any:
        view_the_inputs_instead(graph.graph, _metadata())
        keep_versions_of_saved_views(graph.graph, _metadata(), public_outputs[-1])
        return stages.forward(graph.graph, public_outputs[-1])

    def inference(graph: fx.GraphModule) -> Any:
        nonlocal is_traced
        is_traced = True
        metadata = _metadata()
        view_the_inputs_instead(graph.graph, metadata)
        stages.traced(graph.graph, frozenset(metadata.static_input_indices if metadata else ()))
        made = stages.forward(graph.graph, None)
        if is_plain_call and needs_no_wrappers(graph.graph, metadata, input_count):
            shortcuts.append(unwrapped(made, metadata))
        return made

    def compiler(stage: Callable[[fx.GraphModule], Any]) -> Any:
        def plain(graph: fx.GraphModule, _examples: Any) -> Any:
            return _Cacheable(stage(graph), float_guards)

        return SerializableAOTDispatchCompiler(_Cacheable, plain) if stages.cache_tag else plain

    tag = f"{torch.compiler.config.cache_key_tag} {stages.cache_tag} {float_guards}"
    with (
        _quick_cache_keys(),
        # Inputs are traced as separate. PyTorch would fix their overlap in the graph, unguarded.
        on_this_thread(runtime_wrappers, "compute_overlapping_inputs", lambda *_, **__: set()),
        before_dead_code_goes(_tag_custom_backwards),
        # FX's "tracing" flag is global: other threads' compiled calls would take it for their own.
        torch._dynamo.config.patch(force_compile_during_fx_trace=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # An entry is saved only once it has its backward, and only while these hold.
        torch._functorch.config.patch(
            bundled_autograd_cache=True, force_non_lazy_backward_lowering=True
        ),
        # No saved tensor is overwritten. Unless it is told so, PyTorch refuses `retain_graph`.
        torch._functorch.config.patch(donated_buffer=True),
        on_this_thread(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_, **__: []),
    ):
        backend = aot_autograd(
            fw_compiler=compiler(forward),
            bw_compiler=compiler(lambda graph: stages.backward(graph.graph)),
            inference_compiler=compiler(inference),
            decompositions=stages.decompositions,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )
        try:
            wrapped = backend(module, inputs)
        except (TorchDynamoException, torch.OutOfMemoryError, InternalError, BuildError):
            raise
        except (RuntimeError, AssertionError) as error:
            if is_traced:
                raise
            raise TracingError(str(error).strip().partition("\n")[0]) from error
    return shortcuts[0] if shortcuts and not is_compiling_ahead() else wrapped


def is_incoming_gradient(placeholder: fx.Node) -> bool:
    name = str(placeholder.target)  # as the partitioner tells
    return "tangents" in name and "token" not in name


def is_differentiating_forwards() -> bool:
    return forward_ad._current_level >= 0


def autograd_origin(node: fx.Node) -> tuple[int, bool]:
    """The number that a forward call shares with its backward, and whether this is the latter."""
    return node.meta.get("seq_nr", -1), node.meta.get("partitioner_tag", "").endswith("backward")


def is_checkpointed(node: fx.Node) -> bool:
    """The backward computes it again, as it does in eager."""
    return bool(must_recompute(node))


def keep_in_forward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_forward"


def _tag_custom_backwards(graph: fx.Graph) -> None:
    """PyTorch tags every node of a joint graph but those of a custom Function's backward."""
    if any(map(is_incoming_gradient, graph.find_nodes(op="placeholder"))):
        for node in graph.nodes:
            if (
                node.op == "call_function"
                and "partitioner_tag" not in node.meta
                and not node.is_impure(False)
            ):
                node.meta["partitioner_tag"] = "is_backward"


def name_modules_of_backward(joint: fx.Graph) -> None:
    """PyTorch does so later, but not for a node that has been kept in the backward by then."""
    copy_fwd_metadata_to_bw_nodes(joint.owning_module)


def forbid_recomputing(node: fx.Node) -> None:
    """The backward does not compute it again, unless a checkpoint says so."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def keep_in_backward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"


def is_captured_by_a_backward(node: fx.Node) -> bool:
    """A custom Function's reads it, other than through `save_for_backward`."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))


def leave_version_unchecked(saved: fx.Node) -> None:
    saved.meta["saved_tensor_with_no_vc_check"] = True


def read_as_it_is_later(placeholder: fx.Node) -> None:
    """The backward gets the input itself, whatever has been written to it since the forward."""
    leave_version_unchecked(placeholder)
    placeholder.meta[_LIVE] = True


def is_read_as_it_is_later(node: fx.Node) -> bool:
    return _LIVE in node.meta


def is_differentiated(node: fx.Node) -> bool:
    """Otherwise its number is that of some earlier call."""
    results = leaves(node.meta.get("val"))
    return any(
        isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in results
    )


def stock_decompositions(operators: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(list(operators)))


def module_of(node: fx.Node) -> str:
    """The innermost module that the node was traced in, as `self.norm (LayerNorm)`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path, kind = next(reversed(stack.values()))
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path)
    return f"{path} ({getattr(kind, '__name__', kind)})"


def seconds_in_dynamo() -> float:
    """Dynamo's time in this process so far, without the time in backends."""
    spent = torch._dynamo.utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) - spent.get("backend_compile", 0)) * 1e-9
