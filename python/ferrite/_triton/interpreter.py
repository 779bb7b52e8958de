"""Kernels on CPU tensors, under Triton's interpreter: slow, but the text that a device gets."""

import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor

from ferrite import _core
from ferrite._triton import amendments
from ferrite._triton.toolchain import Launcher, form_of, kernel_of

# The interpreter changes triton.language while it runs.
_running = threading.Lock()


class Interpreter:
    fingerprint = f"the interpreter of Triton {triton.__version__}"
    interpreted = True

    def __init__(self, dialect: _core.Family) -> None:
        self.dialect = dialect

    def build(self, text: str) -> bytes:
        return b"interpreted"

    def load(self, text: str, binary: bytes) -> Launcher:
        form = form_of(text)
        function = kernel_of(text, amendments.STAND_INS).fn
        types = [tl.str_to_ty(name, None) for name in form.signature.values()]
        any_extent = self.dialect == _core.Family.ASCEND

        def launch(arguments: list[int], programs: int, _stream: int, report_faults: bool) -> None:
            values = map(amendments.scalar, form.completed(arguments, report_faults), types)
            run = GridExecutor(function, list(form.signature), form.grid_for(arguments, programs))
            try:
                with _running, amendments.applied(any_extent), np.errstate(all="ignore"):
                    run(*values)
            except InterpreterError as error:
                if isinstance(fault := error.__cause__, amendments.DeviceAssertionError):
                    kinds = {"index": IndexError, "division": ZeroDivisionError}
                    kind = kinds.get(str(fault).split()[0], RuntimeError)
                    raise kind(f"{fault} in kernel {form.kernel}") from None
                raise

        return launch

    def time(self, jobs: Sequence[Callable[[], None]]) -> list[float]:
        seconds = []
        for job in jobs:
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
        return seconds

    def is_capturing(self) -> bool:
        return False
