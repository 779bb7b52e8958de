import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ferrite._debug.watcher import Callbacks

class InternalError(RuntimeError): ...
class BuildError(RuntimeError): ...

class Atom(enum.Enum):
    SYMBOL = 0
    FLOOR_DIV = 3
    MOD = 4
    MIN = 5
    MAX = 6

class Expr:
    def __init__(self, value: int, /) -> None: ...
    @staticmethod
    def symbol(number: int, low: int, high: int) -> Expr: ...
    def __add__(self, other: Expr | int, /) -> Expr: ...
    def __sub__(self, other: Expr | int, /) -> Expr: ...
    def __mul__(self, other: Expr | int, /) -> Expr: ...
    def __floordiv__(self, other: Expr | int, /) -> Expr: ...
    def __mod__(self, other: Expr | int, /) -> Expr: ...
    def min(self, other: Expr | int, /) -> Expr: ...
    def max(self, other: Expr | int, /) -> Expr: ...
    def fold(self, atom: Callable[..., Any]) -> Any: ...
    def is_nonnegative(self) -> bool: ...
    def evaluate(self, symbols: Sequence[int]) -> int: ...
    def nominal(self) -> float: ...
    def symbols(self) -> list[Expr]: ...

class Source(enum.Enum):
    SIZE = 0
    STRIDE = 1
    INTEGER = 2
    FLOAT_BITS = 3

class Binding:
    def __init__(self, symbol: int, source: Source, dimension: int) -> None: ...

class Device:
    def __init__(self, kind: str, index: int) -> None: ...

class TensorType:
    dtype: int
    device: Device
    sizes: list[Expr]
    strides: list[Expr]
    offset: Expr
    def __init__(
        self,
        dtype: int,
        device: Device,
        sizes: Sequence[Expr | int | None],
        strides: Sequence[Expr | int | None],
        offset: Expr | int,
    ) -> None: ...

class Argument:
    @staticmethod
    def value(number: int, /) -> Argument: ...
    @staticmethod
    def float_bits(bits: Expr, /) -> Argument: ...
    @staticmethod
    def device(device: Device, /) -> Argument: ...
    @staticmethod
    def dtype(code: int, /) -> Argument: ...
    @staticmethod
    def memory_format(code: int, /) -> Argument: ...
    @staticmethod
    def strided() -> Argument: ...
    @staticmethod
    def object(handle: int, /) -> Argument: ...

class NodeKind(enum.Enum):
    OPERATOR = 0
    VIEW = 1
    OPAQUE = 2
    ARITHMETIC = 3

class Node:
    op: str
    kind: NodeKind
    callee: int
    names: list[str]
    keywords: int
    operands: list[int]
    results: list[int]
    mutated: list[int]
    random: bool
    source: str
    def arguments(self, leaf: Callable[[str, Any], Any]) -> list[Any]: ...

class InputKind(enum.Enum):
    ACTIVATION = 0
    PARAMETER = 1
    CONSTANT = 2

class Saved(enum.Enum):
    NO = 0
    SHARED = 1
    DONATED = 2

class ControlKind(enum.Enum):
    REGION = 0
    BRANCH = 1
    WHILE = 2
    STACKING_WHILE = 3
    SCAN = 4

class Control:
    def __init__(self, kind: ControlKind, carried: int = 0, scanned: int = 0) -> None: ...

class Graph:
    symbol_count: int
    public_outputs: int
    input_orders: dict[int, list[int]]
    def to_bytes(self) -> bytes: ...
    @staticmethod
    def from_bytes(data: bytes, /) -> Graph: ...
    operator_count: int
    nodes: list[Node]
    subgraphs: list[Graph]
    inputs: list[int]
    returned: list[int]
    def type_of(self, value: int, /) -> TensorType | None: ...
    def root_of(self, value: int, /) -> int: ...
    def add_value(
        self, layout: TensorType | None, aliased: int, bindings: Sequence[Binding]
    ) -> int: ...
    def set_pairs(
        self, value: int, layout: TensorType, is_conjugate: bool, is_view: bool
    ) -> None: ...
    def set_complex_number(self, handle: int, real: float, imaginary: float, /) -> None: ...
    def add_input(self, number: int, /) -> None: ...
    def set_role(self, position: int, kind: InputKind, saved: Saved) -> None: ...
    def add_node(
        self,
        op: str,
        kind: NodeKind,
        callee: int,
        schema: str,
        arguments: list[Any],
        names: Sequence[str],
        keywords: int,
        results: Sequence[int],
        mutated: Sequence[int],
        has_effects: bool,
        random: bool,
        may_draw: bool,
        capture_cut: str,
        source: str,
        declined: str,
    ) -> None: ...
    def add_subgraph(self, subgraph: Graph) -> int: ...
    def add_invocation(
        self,
        op: str,
        control: Control,
        subgraphs: Sequence[int],
        predicate: Any,
        operands: list[Any],
        results: Sequence[int],
        source: str,
    ) -> None: ...
    def separate_results(self) -> None: ...
    def set_outputs(self, outputs: list[Any], /) -> None: ...

class TangentState(enum.Enum):
    ABSENT = 0
    PRESENT = 1
    WHOLE = 2
    PENDING = 3

class SliceProgress: ...

class BackwardSlice:
    graph: Graph
    inputs_read: list[int]
    progress: SliceProgress

def slice_backward(
    backward: Graph,
    before: SliceProgress,
    positions: Sequence[int],
    tangents: Sequence[TangentState],
    intermediate: int | None,
    fills_outputs: bool,
) -> BackwardSlice: ...

class Target:
    def portable(self) -> Target | None: ...
    def build(self, source: str) -> int: ...
    def tiles_attention(
        self, dtype: int, queries: int | None, keys: int | None, depth: int, is_enabled: bool
    ) -> bool: ...
    def beats_fused_attention(self, dtype: int, queries: Expr, keys: Expr, depth: Expr) -> bool: ...

def cpu_target(
    compiler: Sequence[str], parallel_for: int, thread_count: int, isa: str = ""
) -> Target: ...
def cuda_target(driver: str, nvrtc: str, device: int, cublas: str = "") -> Target: ...
def offline_cuda_target(nvrtc: str, architecture: int = 90) -> Target: ...
def unload_dropped_modules() -> None: ...

class Family(enum.Enum):
    STOCK = 0
    ASCEND = 1

def triton_target(
    toolchain: Any,
    name: str,
    family: Family,
    cores: int,
    on_chip_bytes: int,
    vector_bytes: int,
    fuses_gathers: bool,
    matrix: tuple[int, int, int, int],
    dialect: Family,
    interpreted: bool,
) -> Target: ...

class Search(enum.Enum):
    NONE = 0
    QUICK = 1
    WIDE = 2

class Options:
    def __init__(
        self,
        upcast_to_fp32: bool,
        search: Search,
        tune_ahead: bool,
        deterministic: bool,
        allows_tf32: bool,
        disabled: Sequence[str],
        freeze: bool,
        enabled: Sequence[str],
        saturates_e4m3: bool,
    ) -> None: ...

class Choice:
    bucket: str
    tiling: str
    source: str

class Kernel:
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def launches(self) -> int: ...
    def choices(self) -> list[Choice]: ...

class Step:
    kind: str
    op: str
    device: Device
    origins: list[int]
    after: list[int]
    completes: list[int]
    results: list[str]

class Cut:
    op: str
    reason: str

class Segment:
    begin: int
    end: int
    cuts: list[Cut]

class DeclinedFusion:
    producer: int
    consumer: int
    reason: str

class Probe:
    symbols: list[int]
    def proceed(self) -> None: ...
    def time(self, device: Device, job: Callable[[], object] | None = None) -> float: ...
    def is_capturing(self) -> bool: ...
    def value(self, number: int) -> Any: ...

class Program:
    def __init__(
        self,
        graph: Graph,
        targets: Sequence[tuple[Device, Target, AttentionGuard | None]],
        options: Options,
        capture: Device | None,
        objects: list[Any],
        runtime: ModuleType,
        trace: Callable[[str, str], None] | None,
    ) -> None: ...
    def run(self, arguments: list[Any]) -> list[Any]: ...
    def watch(self, arguments: list[Any], callbacks: Callbacks) -> list[Any]: ...
    def subgraphs(self) -> list[Program]: ...
    def to_bytes(self) -> bytes: ...
    def build_ahead(self) -> None: ...
    def add_to(
        self,
        manifest: Manifest,
        example: dict[int, int],
        conditions: Sequence[Expr],
        arguments: Sequence[tuple[int, bytes]],
        is_findable: Callable[[str], bool],
        nvrtc: str = "",
    ) -> None: ...
    def frozen_inputs(self) -> list[int]: ...
    def folding(self) -> Program: ...
    def stored_folding(self) -> tuple[Program, list[bytes]]: ...
    def read_inputs(self) -> list[bool]: ...
    def failed_at(self) -> list[int]: ...
    @property
    def graph(self) -> Graph: ...
    def steps(self) -> list[Step]: ...
    def kernels(self) -> list[Kernel | None]: ...
    def segments(self) -> list[Segment]: ...
    def declined_fusions(self) -> list[DeclinedFusion]: ...
    def fallback_reasons(self) -> list[str]: ...
    def seconds(self) -> list[tuple[str, float]]: ...
    def devices(self) -> list[Device]: ...
    def kernel_devices(self) -> list[Device]: ...
    def bytes_moved(self, step: int, symbols: Sequence[int]) -> int: ...
    def output_orders(self) -> dict[int, list[int]]: ...
    def rewrites(self) -> dict[str, int]: ...

class Counters:
    builds: int
    cache_hits: int
    timed_launches: int
    variants: int
    recordings: int
    replays: int
    seconds_preparing: float
    seconds_timing: float

class OverlapCheck:
    def __init__(
        self, positions: Sequence[int], is_written: Sequence[bool], runtime: ModuleType
    ) -> None: ...
    def __call__(self, arguments: list[Any]) -> bool: ...

def set_cache_folder(folder: str, most_bytes: int = ...) -> None: ...
def used_cache_entries() -> bytes: ...
def add_cache_entries(bundle: bytes) -> bool: ...
def checksum(address: int, size: int) -> int: ...
def counters() -> Counters: ...
def override_choices(choose: Callable[[list[str]], int | None] | None) -> None: ...
def choose_variants(kernel: Kernel, symbols: Sequence[int], buffers: int, times: int) -> int: ...
def lowered_operators() -> list[str]: ...
def memory_format_names() -> list[str]: ...
def dtype_names() -> list[str]: ...
def rewrite_names() -> list[str]: ...

class View(enum.Enum):
    RESHAPE = 0
    PERMUTE = 1
    EXPAND = 2

class ViewStep:
    kind: View
    arguments: list[Expr]

class Operand:
    value: int
    dtype: int
    steps: list[ViewStep]

class Adjust(enum.Enum):
    MULTIPLY = 0
    DIVIDE = 1
    ADD = 2
    ADD_UNLESS = 3
    FILL_WHERE = 4
    FILL_UNLESS = 5

class Future: ...

class Adjustment:
    kind: Adjust
    operand: float | Expr | Operand | Future
    number: float
    dtype: int

class Attention:
    query: Operand
    key: Operand
    value: Operand
    result: Operand
    sizes: list[Expr]
    adjustments: list[Adjustment]
    has_default_scale: bool
    has_wide_scores: bool
    zeroes_empty_rows: bool
    has_strided_mask: bool
    query_scale: float
    key_scale: float
    masks_dropped: int
    sink: Operand | None
    dropout: float
    after_dropout: int
    is_direct: bool

class Lifetime:
    def __init__(self, start: int, until: int) -> None: ...

class Findings:
    found: list[Attention]
    declined: list[str]

def find_attention(graph: Graph, names: dict[int, Lifetime]) -> Findings: ...

ATTENTION_KERNELS: int
NO_WEIGHT: float

class StepSource(enum.Enum):
    NUMBER = 0
    TENSOR = 1
    FUTURE = 2

class Answer(enum.Enum):
    NO = 0
    YES = 1
    ON_ITS_WAY = 2

class AttentionGuard: ...

def attention_guard(target: Target) -> AttentionGuard: ...

class EagerAttention:
    def __init__(
        self,
        device: Device,
        target: Target | None,
        guard: AttentionGuard | None,
        runtime: ModuleType,
    ) -> None: ...
    def prepare_guard(self, is_backward: bool, is_double: bool) -> None: ...
    def run(
        self, op: str, names: Sequence[str], arguments: list[Any], tensors: list[Any]
    ) -> list[Any]: ...
    def forward(
        self, problem: tuple[Any, ...], bias_gradient: bool, may_use_cudnn: bool
    ) -> list[Any]: ...
    def backward(
        self, problem: tuple[Any, ...], saved: tuple[Any, ...], gradient: Any, bias_gradient: bool
    ) -> list[Any]: ...

def choose_fastest(
    device: Device,
    target: Target,
    runtime: ModuleType,
    key: str,
    candidates: Sequence[tuple[str, Callable[[], object]]],
) -> str | None: ...

class PackageDimension:
    def __init__(
        self,
        low: int,
        high: int,
        position: int,
        axis: int,
        scale: int,
        offset: int,
    ) -> None: ...

class PackageInput:
    name: str
    device: Device
    is_written: bool
    def __init__(
        self, name: str, dtype: int, device: Device, sizes: Sequence[Expr | int], is_written: bool
    ) -> None: ...

class PackageWeight:
    def __init__(
        self,
        name: str,
        dtype: int,
        device: Device,
        sizes: Sequence[int],
        strides: Sequence[int],
        is_written: bool,
    ) -> None: ...

class Manifest:
    producer: str
    device: Device
    dimensions: list[PackageDimension]
    inputs: list[PackageInput]
    weights: list[PackageWeight]
    output_count: int
    convention: str
    operators: list[str]
    python_operators: list[str]
    calls_libraries: bool
    def write(self, path: Path, tensors: list[Any], runtime: ModuleType) -> None: ...

class PackageFile:
    manifest: Manifest
    def __init__(self, path: Path) -> None: ...
    def device_for(self, wanted: Device | None) -> Device: ...

class Model:
    manifest: Manifest
    def __init__(
        self,
        file: PackageFile,
        device: Device,
        capture: bool,
        cublas: str,
        substitute: Target | None,
        runtime: ModuleType,
    ) -> None: ...
    def run(self, tensors: list[Any]) -> list[Any]: ...
