"""The options of one compilation."""

from dataclasses import dataclass, field

from ferrite import _core, _torch_private

SEARCHES = {"none": _core.Search.NONE, "quick": _core.Search.QUICK, "wide": _core.Search.WIDE}
_WORDS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Options:
    upcast_to_fp32: bool
    capture: bool
    search: str
    tune_ahead: bool
    deterministic: bool
    check_accuracy: bool
    freeze: bool
    disable: frozenset[str]
    enable: tuple[str, ...]  # sorted
    target: str | None
    chip: str | None
    uncaptured: tuple[str, ...]  # operators, as `mylib.sample` or `mylib.sample.default`
    isa: str = ""  # the CPU's instruction set; only an export asks for other than the widest
    # PyTorch's flags, as they stood when Dynamo guarded them.
    matmul_flags: _torch_private.MatmulFlags = field(default_factory=_torch_private.matmul_flags)
    has_exact_onednn: bool = field(default_factory=_torch_private.has_exact_onednn)

    def for_core(self) -> _core.Options:
        ruled_out = {
            "direct_matmul": self.matmul_flags.unusual,
            "packed_weight": not self.has_exact_onednn,
        }
        return _core.Options(
            upcast_to_fp32=self.upcast_to_fp32,
            search=SEARCHES[self.search],
            tune_ahead=self.tune_ahead,
            deterministic=self.deterministic,
            allows_tf32=self.matmul_flags.allows_tf32,
            disabled=sorted(self.disable | {name for name, is_out in ruled_out.items() if is_out}),
            freeze=self.freeze,
            enabled=self.enable,
            saturates_e4m3=_torch_private.saturates_e4m3(),
        )


def as_flag(name: str, value: object) -> bool:
    if str(value).lower() not in _WORDS:
        raise ValueError(f"Ferrite's option {name} must be True or False, not {value!r}")
    return _WORDS[str(value).lower()]


def short_name(operator: str) -> str:
    """`aten.add.Tensor` gives `add`."""
    return operator.removeprefix("aten.").removeprefix("prims.").partition(".")[0]
