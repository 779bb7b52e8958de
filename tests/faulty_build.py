"""Runs Python with the build of Ferrite that has the faults in tests/faulty."""

import os
import subprocess
import sys
from pathlib import Path

import ferrite

_EXTENSION = Path(__file__).parents[1] / "build" / "faulty" / "_core.so"


def faulty_python(folder):
    """Returns a function that runs a script. Reproducers go to `folder / "tmp"`."""
    package = folder / "path" / "ferrite"
    package.mkdir(parents=True)
    (folder / "tmp").mkdir()
    for part in Path(ferrite.__file__).parent.iterdir():
        if part.suffix != ".so":
            (package / part.name).symlink_to(part)
    (package / _EXTENSION.name).symlink_to(_EXTENSION)
    environment = {
        "PYTHONPATH": str(package.parent),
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
