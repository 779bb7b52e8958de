"""Whole models, exported and then run where there is no compiler: under Python, and from C++."""

import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ferrite
from durations import mostly_long
from exported_models import CASES, SIDE
from ferrite._runtime import targets
from fresh_process import run_python

EXAMPLE = Path(__file__).parents[1] / "examples" / "cpp"
TORCH = Path(torch.__file__).parent

SERVE = """
    import os, sys, torch, ferrite
    from pathlib import Path

    for path in Path(os.environ["PACKAGES"]).glob("*.ferrite"):
        model = ferrite.load(path)
        calls = torch.load(path.with_suffix(".calls"))
        torch.save([model(*arguments) for arguments in calls], path.with_suffix(".results"))
    assert not {"ferrite._backend", "transformers"} & sys.modules.keys()
"""


@pytest.fixture(autouse=True)
def on_the_processor(monkeypatch):
    monkeypatch.setattr(targets, "_substitutes", {})


def export_all(folder, names):
    """Returns, by model, calls at other sizes than the example's, and eager's results."""
    calls, expected = {}, {}
    for name in names:
        case = CASES[name]
        model, program = case.exported()
        ferrite.export(program, folder / f"{name}.ferrite")
        calls[name] = [case.draw(*sizes) for sizes in case.others]
        with torch.no_grad():
            expected[name] = [model(*arguments) for arguments in calls[name]]
    return calls, expected


def check_under_python(folder, calls, expected):
    for name in calls:
        torch.save(calls[name], folder / f"{name}.calls")
    cache = folder / "cache"
    process = run_python(
        SERVE,
        PACKAGES=str(folder),
        PATH="",
        CXX="/no/compiler",
        FERRITE_CACHE_DIR=str(cache),
        TORCHINDUCTOR_CACHE_DIR=str(cache),
    )
    assert process.returncode == 0, process.stderr
    assert not list(cache.rglob("*"))
    assert_close({name: torch.load(folder / f"{name}.results") for name in calls}, expected)


def check_from_cpp(package, calls, expected):
    build = package.parent / "build"
    places = f"-DFerrite_ROOT={Path(ferrite.__file__).parent}", f"-DCMAKE_PREFIX_PATH={TORCH}"
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", build, *places], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    for (images,), logits in zip(calls, expected, strict=True):
        process = subprocess.run(
            [build / "classify", package, TORCH / "lib", str(SIDE)],
            input=bytes(images.flatten().view(torch.uint8).tolist()),
            env={"PATH": ""},
            capture_output=True,
            check=False,
        )
        assert process.returncode == 0, process.stderr
        rows = [list(map(float, line.split())) for line in process.stdout.splitlines()]
        assert_close(torch.tensor(rows), logits)


@pytest.mark.parametrize("names", mostly_long([["vit", "decoder"], CASES], 1), ids=["two", "all"])
def test_models_match_eager_in_a_process_with_no_compiler(tmp_path, names):
    calls, expected = export_all(tmp_path, names)
    check_under_python(tmp_path, calls, expected)
    check_from_cpp(tmp_path / "vit.ferrite", calls["vit"][:2], expected["vit"][:2])
