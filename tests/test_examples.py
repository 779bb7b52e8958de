"""Runs the examples, and the README's code as it is written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from ferrite._command import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def like_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_python_in_the_readme(capsys):
    Path("readme.py").write_text("\n".join(blocks("python")))
    runpy.run_path("readme.py")
    assert "Ferrite compiled 1 graph" in capsys.readouterr().out
    assert Path("report.html").exists()


def test_commands_in_the_readme(capsys):
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "ferrite":
            assert main(arguments) == 0, line
    assert "matches eager" in capsys.readouterr().out
    assert Path("report.html").exists()


@pytest.mark.long
def test_fine_tuning(capsys):
    runpy.run_path("examples/fine_tuning.py", run_name="__main__")
    before, after = re.search(r"fell from (\S+) to (\S+)\.", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 10


@pytest.mark.long
def test_serving(capsys):
    runpy.run_path("examples/serving.py", run_name="__main__")
    assert "Ferrite compiled 1 graph" in capsys.readouterr().out


@pytest.mark.long
def test_generate(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["generate.py", "--tokens", "8"])
    runpy.run_path("examples/generate.py", run_name="__main__")
    assert "the first 8 of 8 tokens are eager's" in capsys.readouterr().out
