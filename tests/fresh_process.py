"""For what a process can do only once, or does not survive."""

import os
import subprocess
import sys
import textwrap


def run_python(source, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
