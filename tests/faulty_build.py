"""Runs Python with the build of Ferrite that has the faults in tests/faulty."""

import os
import subprocess
import sys
from pathlib import Path

_EXTENSION = Path(__file__).parents[1] / "build" / "faulty" / "_core.so"
# A place on the path would not do: an editable install's finder comes before it.
_AT_START = f"""\
import importlib.util, sys

spec = importlib.util.spec_from_file_location("ferrite._core", {str(_EXTENSION)!r})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
"""


def faulty_python(folder):
    """Returns a function that runs a script. Reproducers go to `folder / "tmp"`."""
    for name in ("path", "tmp"):
        (folder / name).mkdir()
    (folder / "path" / "sitecustomize.py").write_text(_AT_START)
    path = filter(None, [str(folder / "path"), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(path),
        "TMPDIR": str(folder / "tmp"),
        "FERRITE_CACHE_DIR": str(folder / "cache"),
    }
    return lambda script: subprocess.run(
        [sys.executable, script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
