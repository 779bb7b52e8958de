"""What happens to each frame that Dynamo compiles for Ferrite: breaks, failed guards, limits."""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any

from torch import fx
from torch._dynamo import convert_frame, eval_frame, external_utils
from torch._dynamo.exc import Unsupported, get_stack_above_dynamo
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ferrite._cpython import run_tracer
from ferrite._torch_private.dynamo import backend_inside

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_STACK_ENTRY = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_FIELD = re.compile(r"^  (Explanation|Hint): (.*(?:\n    .*)*)", re.MULTILINE)
_NEXT_BREAK = "*** While handling this graph break, another graph break occurred: ***"
_RECOMPILE_LIMIT = "Dynamo recompile limit exceeded"
_GIVES_UP = ("Encountered graph break that we cannot resume", "Failed to handle graph break")


@dataclass(frozen=True)
class GraphBreak:
    stack: list[FrameSummary]  # outermost first
    kind: str
    explanation: str
    hints: list[str]
    # Why Dynamo leaves the function, or the rest of it, to Python. Empty if it resumes.
    gives_up: str = ""


@dataclass
class Frame:
    """One compilation of a function, or of what follows a graph break in it."""

    code: CodeType
    compiled_code: CodeType | None = None  # what runs in its place
    graph: fx.Graph | None = None  # as far as it was traced when it last broke
    breaks: list[GraphBreak] = field(default_factory=list)
    failed_guard: str = ""  # empty unless this is a recompilation
    guard_stack: list[FrameSummary] = field(default_factory=list)
    is_over_limit: bool = False


def function_name(code: CodeType) -> str:
    if code.co_filename == external_utils.__file__:  # its wrapper for one of PyTorch's modules
        return "forward"
    resumed = _RESUMED.fullmatch(code.co_name)
    return resumed[1] if resumed else code.co_name


def resumes(code: CodeType) -> bool:
    """Whether Dynamo made it of what follows a graph break."""
    return _RESUMED.fullmatch(code.co_name) is not None


def calling_stack() -> list[FrameSummary]:
    """The lines that led into Dynamo, outermost first."""
    return list(get_stack_above_dynamo())


def running_frames() -> Iterator[FrameType]:
    """This thread's, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def enters_compiled_call(frame: FrameType) -> bool:
    """Whether it runs the function that `torch.compile` returned."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


class _Current(threading.local):
    frame: Frame | None = None


_current = _Current()


def current_frame() -> Frame | None:
    """The one that this thread is compiling."""
    return _current.frame


def _graph_break(error: Any, reason: str) -> GraphBreak:
    """A break that Dynamo could not handle has the message of a second one after its own."""
    own, _, following = str(error).partition(_NEXT_BREAK)
    fields = [(name, " ".join(text.split())) for name, text in _FIELD.findall(own)]
    gives_up = ""
    if reason.startswith(_GIVES_UP):
        gives_up = following.strip().partition("\n")[0] or "graph break with no way to resume"
    return GraphBreak(
        list(error.real_stack or ()),
        own.partition("\n")[0],
        next((text for name, text in fields if name == "Explanation"), ""),
        [text for name, text in fields if name == "Hint"],
        gives_up,
    )


def _note_guard(frame: Frame, reasons: list[str]) -> None:
    """A reason reads `0/1: n == 1  # comment`, and may have a stack on further lines."""
    guard, _, stack = (reasons[0] if reasons else "a guard failed").partition("\n")
    frame.failed_guard = re.sub(r"^\S+/\d+: |  +# .*", "", guard).strip()
    frame.guard_stack = [
        FrameSummary(file, int(line), name) for file, line, name in _STACK_ENTRY.findall(stack)
    ]


def watch_frames(
    backend: Callable[..., Any], around: Callable[[Frame], AbstractContextManager[None]]
) -> None:
    """Once for the process. A frame is filled in while it is compiled, inside `around`."""
    dynamo: Any = convert_frame
    translator_class: Any = InstructionTranslatorBase
    usual_compile, usual_reasons = dynamo._compile, dynamo.get_and_maybe_log_recompilation_reasons
    usual_log = translator_class.log_graph_break
    signature = inspect.signature(usual_compile)

    @wraps(usual_compile)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        outer, _current.frame = _current.frame, None
        try:
            if backend_inside(given["compiler_fn"]) is not backend:
                return usual_compile(*args, **kwargs)
            frame = _current.frame = Frame(given["code"])
            with around(frame):
                try:
                    result = run_tracer(usual_compile, *args, **kwargs)
                except Unsupported as error:
                    frame.is_over_limit = error.gb_type == _RECOMPILE_LIMIT
                    raise
                frame.compiled_code = result.guarded_code and result.guarded_code.code
                return result
        finally:
            _current.frame = outer

    @wraps(usual_reasons)
    def recompilation_reasons(*args: Any, **kwargs: Any) -> Any:
        reasons = usual_reasons(*args, **kwargs)
        if _current.frame and not kwargs.get("skip_logging"):
            _note_guard(_current.frame, reasons)
        return reasons

    @wraps(usual_log)
    def log_graph_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if _current.frame and not exc.logged:
            _current.frame.breaks.append(_graph_break(exc, reason))
            _current.frame.graph = translator.output.graph
        usual_log(translator, code_options, reason, exc)

    dynamo._compile = compile_frame
    dynamo.get_and_maybe_log_recompilation_reasons = recompilation_reasons
    translator_class.log_graph_break = log_graph_break
