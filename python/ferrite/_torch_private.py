"""Every use of a private PyTorch name, so that a new release can break only this module."""

import hashlib
import importlib
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, update_wrapper
from importlib.metadata import EntryPoint
from operator import attrgetter
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Operator = OpOverload
DispatchMode = TorchDispatchMode

flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
leaves = _pytree.tree_leaves

_guards: Any = torch._C._dynamo.guards
# (tensor, sizes, strides, offset to add): as_strided without the dispatcher.
reinterpret = _guards._reinterpret_tensor
# (sizes, strides, dtype), on the current device of the type.
FAST_ALLOCATORS = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
add_to_each: Callable[..., None] = torch._foreach_add_
EXTENSION_PATH: str = torch._C.__file__
# PROFILER_STATE[IS_PROFILING] is cheaper than a call, and each run of a graph asks.
PROFILER_STATE = vars(torch.autograd.profiler)
IS_PROFILING = "_is_profiler_enabled"
profiler_range = torch._C._profiler._RecordFunctionFast
MARK_DYNAMIC = "torch._dynamo.maybe_mark_dynamic"  # as a script calls it


def announce_backend(name: str, location: str) -> None:
    # Registering outright would make Dynamo register it twice when it loads the entry point.
    registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))


@dataclass(frozen=True)
class Stages:
    decompositions: dict[Operator, Callable[..., Any]]
    # Sees the joint or the inference graph, and the positions of parameters and buffers in it.
    traced: Callable[[fx.Graph, frozenset[int]], None]
    # Takes how many outputs are more than saved for the backward; None if there is no backward.
    forward: Callable[[fx.Graph, int | None], Any]
    backward: Callable[[fx.Graph], Any]
    cache_tag: str | None  # added to the key of AOTAutograd's cache; None to stay out of it


class _Cacheable(OutputCode):
    """What a stage made, which has the methods of `Pass`, as AOTAutograd's cache wants it."""

    def __init__(self, made: Any) -> None:
        self.made = made
        self._boxed_call = True  # wrappers copy it from the instance

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.made(inputs)

    def prepare_for_serialization(self) -> None:
        if (stored := self.made.dumps()) is None:
            raise BypassAOTAutogradCache("the graph calls something other than operators")
        self.made = stored, hashlib.sha256(stored).digest()

    def post_compile(self, _inputs: Any, _constants: Any, graph_kwargs: Any) -> None:
        stored, seal = self.made
        if hashlib.sha256(stored).digest() != seal:
            raise BypassAOTAutogradCache("the entry is damaged")
        self.made = pickle.loads(stored)
        if not graph_kwargs.get("is_backward"):
            self.made.program()

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def through_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], stages: Stages
) -> Callable[..., Any]:
    """Traces to functional ATen graphs, forward and backward, and compiles each."""
    public_outputs: list[int] = []

    def announce(graph: fx.GraphModule) -> None:
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
        stages.traced(graph.graph, frozenset(metadata.static_input_indices if metadata else ()))

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        announce(joint)
        public_outputs.append(kwargs["num_fwd_outputs"])
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def inference(graph: fx.GraphModule) -> Any:
        announce(graph)
        return stages.forward(graph.graph, None)

    def compiler(stage: Callable[[fx.GraphModule], Any]) -> Any:
        def plain(graph: fx.GraphModule, _examples: Any) -> Any:
            return _Cacheable(stage(graph))

        return SerializableAOTDispatchCompiler(_Cacheable, plain) if stages.cache_tag else plain

    tag = f"{torch.compiler.config.cache_key_tag} {stages.cache_tag}"
    with (
        # FX's "tracing" flag is global: other threads' compiled calls would take it for their own.
        torch._dynamo.config.patch(force_compile_during_fx_trace=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # An entry is saved only once it has its backward, and only while these hold.
        torch._functorch.config.patch(
            bundled_autograd_cache=True, force_non_lazy_backward_lowering=True, donated_buffer=False
        ),
    ):
        return aot_autograd(
            fw_compiler=compiler(lambda graph: stages.forward(graph.graph, public_outputs[-1])),
            bw_compiler=compiler(lambda graph: stages.backward(graph.graph)),
            inference_compiler=compiler(inference),
            decompositions=stages.decompositions,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, inputs)


def autograd_origin(node: fx.Node) -> tuple[int, bool]:
    """The number that a forward call shares with its backward, and whether this is the latter."""
    return node.meta.get("seq_nr", -1), node.meta.get("partitioner_tag") == "is_backward"


def is_differentiated(node: fx.Node) -> bool:
    """Otherwise its number is that of some earlier call."""
    results = leaves(node.meta.get("val"))
    return any(
        isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in results
    )


def stock_decompositions(operators: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(list(operators)))


_library = torch.library.Library("ferrite", "FRAGMENT")
_own_functions: dict[Operator, Callable[..., Any]] = {}


def define_operator(
    schema: str, function: Callable[..., Any], fake: Callable[..., Any], is_random: bool = False
) -> Any:
    """A private operator. Compiled graphs call `function` itself, sparing the dispatcher."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=[torch.Tag.nondeterministic_seeded] if is_random else [])
    _library.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.ferrite, name).default
    torch.library.register_fake(op, fake, lib=_library)
    _own_functions[op] = function
    return op


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    written: bool


@dataclass(frozen=True)
class Signature:
    name: str
    call: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    keywords: int  # the last parameters, which go by name
    aliased: tuple[int | None, ...]  # by result: the parameter whose storage it shares
    is_view: bool
    is_random: bool
    may_draw: bool  # a user's operator need not say so

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All the arguments in order, defaults included."""
        rest = (kwargs.get(p.name, p.default) for p in self.parameters[len(args) :])
        return dict(zip((p.name for p in self.parameters), (*args, *rest), strict=True))


@cache
def signature_of(op: Operator) -> Signature:
    schema: Any = op._schema

    def aliased(result: Any) -> int | None:
        if op is torch.ops.aten._unsafe_view.default:
            return 0
        if result.alias_info is None:
            return None
        candidates = [i for i, a in enumerate(schema.arguments) if a.alias_info is not None]
        for i in candidates:
            if schema.arguments[i].alias_info.before_set & result.alias_info.before_set:
                return i
        return candidates[0] if candidates else None

    sources = tuple(aliased(result) for result in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Signature(
        name=str(op),
        call=_own_functions.get(op) or (op._op if type(op) is OpOverload else op),
        parameters=tuple(
            Parameter(a.name, a.default_value, a.alias_info is not None and a.alias_info.is_write)
            for a in schema.arguments
        ),
        keywords=sum(a.kwarg_only for a in schema.arguments),
        aliased=sources,
        is_view=op.namespace == "aten" and sources == (0,) and not schema.is_mutable,
        is_random=is_random,
        may_draw=is_random or op.namespace not in ("aten", "prims", "ferrite"),
    )


def operator_name(op: Any) -> str | None:
    """As in `aten.add.Tensor`, or `aten.add` for all overloads."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    return str(op) if isinstance(op, OpOverload | OpOverloadPacket) else None


def returns_list(name: str) -> bool:
    returns = attrgetter(name)(torch.ops)._schema.returns
    return len(returns) == 1 and isinstance(returns[0].type, torch.ListType)


def module_of(node: fx.Node) -> str:
    """The innermost module that the node was traced in, as `self.norm (LayerNorm)`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path, kind = next(reversed(stack.values()))
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path)
    return f"{path} ({getattr(kind, '__name__', kind)})"


def seconds_in_dynamo() -> float:
    """In this process so far, without the time in backends."""
    spent = torch._dynamo.utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) - spent.get("backend_compile", 0)) * 1e-9


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


storage_holders: Callable[[int], int] = torch._C._storage_Use_Count


def hold_pool(device: torch.device, pool: Any) -> Callable[[], None]:
    """Makes the allocator's private pool, and returns what lets it go."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    torch._C._cuda_endAllocateToPool(device.index, pool)
    return partial(torch._C._cuda_releasePool, device.index, pool)


@contextmanager
def allocating_to_pool(device: torch.device, pool: Any) -> Iterator[None]:
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def abandon_capture(device: torch.device, pool: Any) -> None:
    """What a CUDAGraph leaves undone, in some releases, when its capture fails."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


@dataclass(frozen=True)
class MatmulFlags:
    allows_tf32: bool
    unusual: bool  # they ask for something that only PyTorch's own call does


def matmul_flags() -> MatmulFlags:
    flags = torch.backends.cuda.matmul
    splits = (
        getattr(flags, f"allow_{x}_reduced_precision_reduction_split_k", True)
        for x in ("fp16", "bf16")
    )
    precision = flags.fp32_precision
    return MatmulFlags(
        allows_tf32=precision == "tf32",
        unusual=flags.allow_fp16_accumulation
        or not all(splits)
        or precision not in ("none", "ieee", "tf32"),
    )


def cann_version() -> tuple[int, ...]:
    text = importlib.import_module("torch_npu.npu.utils").get_cann_version("CANN")
    return tuple(map(int, re.findall(r"\d+", text.partition("RC")[0])[:3]))


def expression_of(number: Any) -> Any:
    """A symbolic number as a SymPy expression; a plain one as it is."""
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


def bounds_of(number: torch.SymInt) -> tuple[int | None, int | None]:
    known = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = (
        int(b) if isinstance(b, sympy.Integer) else None for b in (known.lower, known.upper)
    )
    return low, high


def is_plain_example(thing: Any) -> bool:
    """A traced tensor that is no subclass, and is not inside `vmap` or `grad`."""
    return type(thing) is FakeTensor and thing.layout == torch.strided and not thing.is_nested


def was_mutated(example: torch.Tensor) -> bool:
    return example.is_inference() or example._version != 0


@contextmanager
def tracing_like(example: Any) -> Iterator[None]:
    """Operators run on fake tensors of the example's kind, split as AOTAutograd splits them."""
    with example.fake_mode, enable_python_dispatcher(), torch.no_grad():
        yield


def is_composite(op: Operator) -> bool:
    return op.namespace == "aten" and bool(op._can_decompose())


def keep_device_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def with_front(operator: Any, front: Callable[..., Any]) -> Any:
    """The same custom operator, to `opcheck` too, but called through `front`."""

    class Fronted(type(operator)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return front(*args, **kwargs)

    operator.__class__ = Fronted
    return update_wrapper(operator, front, assigned=["__doc__"])


def hint_of(number: Any) -> int:
    """Its value in the example input; 0 if it depends on data."""
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else int(number)


def constant_number(tensor: torch.Tensor) -> Any:
    """The one element of a tensor made from a literal, else None."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with _disable_current_modes():
        return real.item() if real is not None and real.numel() == 1 else None
