"""Bad input gives a Python exception that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from against_eager import compile_whole
from fresh_process import run_python

OPTIONS = [
    "upcast_to_fp32",
    "capture",
    "search",
    "tune_ahead",
    "deterministic",
    "check_accuracy",
    "disable",
    "target",
    "chip",
]
MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

INDEXED = {
    "index": lambda x, i: x[i] + 1,
    "embedding": lambda x, i: F.embedding(i, x).sum(0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


@pytest.mark.parametrize(
    ("settings", "culprit", "valid"),
    [
        ({"options": {"upcast": True}}, "upcast", OPTIONS),
        ({"mode": "fastest"}, "fastest", MODES),
        ({"options": {"search": "exhaustive"}}, "exhaustive", ["none", "quick", "wide"]),
        ({"options": {"target": "abacus"}}, "abacus", ["cuda", "cpu"]),
        ({"options": {"upcast_to_fp32": "perhaps"}}, "perhaps", ["upcast_to_fp32"]),
    ],
    ids=["option", "mode", "search", "target", "flag"],
)
def test_unknown_setting_lists_the_valid_ones(settings, culprit, valid):
    with pytest.raises((ValueError, RuntimeError), match=rf"\b{culprit}\b") as caught:
        compile_whole(lambda x: x + 1, **settings)(randn(3))
    assert [name for name in valid if name not in str(caught.value)] == []


def failure_with_compiler(compiler, cache):
    process = run_python(
        """
        import torch, ferrite
        try:
            torch.compile(lambda x: x + 1, backend="ferrite")(torch.ones(3))
        except Exception as error:
            print(error)
        """,
        CXX=str(compiler),
        FERRITE_CACHE_DIR=str(cache),
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_missing_compiler(tmp_path):
    message = failure_with_compiler(tmp_path / "absent-g++", tmp_path / "cache")
    assert "absent-g++" in message
    assert "CXX" in message


def test_failed_build_quotes_the_compiler(tmp_path):
    compiler = tmp_path / "broken-g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *version*) exec c++ "$@";; esac\necho "out of ink" >&2\nexit 1\n'
    )
    compiler.chmod(0o755)
    assert "out of ink" in failure_with_compiler(compiler, tmp_path / "cache")


@pytest.mark.parametrize("name", INDEXED)
def test_index_out_of_range_on_the_cpu(name):
    program, x, valid = INDEXED[name], randn(6, 6), tensor([0, 5])
    compiled = compile_whole(program)
    for bad in (6, -7, 2**32):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            compiled(x, tensor([0, bad]))
    torch.testing.assert_close(compiled(x, valid), program(x, valid))


@pytest.mark.parametrize("name", ["embedding", "gather", "scatter_add"])
def test_negative_index_where_eager_does_not_wrap(name):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        compile_whole(INDEXED[name])(randn(6, 6), tensor([0, -1]))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: x[:1][i],
        lambda x, i: x[:1].expand(6, 6)[i],
        lambda x, i: torch.zeros_like(x)[i],
        lambda x, i: x[:1].index_put((i,), x[0]),
    ],
    ids=["one_row", "broadcast", "constant", "put_in_one_row"],
)
def test_index_out_of_range_where_it_changes_nothing(program):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        compile_whole(program)(randn(6, 6), tensor([0, 6]))


def test_index_out_of_range_in_a_parallel_loop():
    index = torch.zeros(100_000, dtype=torch.long)
    index[-1] = 6
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        compile_whole(INDEXED["index"])(randn(6, 16), index)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_index_out_of_range_on_cuda():
    process = run_python("""
        import torch, ferrite
        compiled = torch.compile(lambda x, i: x[i] + 1, backend="ferrite")
        x = torch.zeros(6, 6, device="cuda")
        print("valid", compiled(x, torch.tensor([0, 5], device="cuda")).sum().item())
        try:
            compiled(x, torch.tensor([0, 6], device="cuda"))
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
        torch.compiler.reset()
        print("was reset", flush=True)
        """)
    assert "valid 12.0" in process.stdout, process.stderr
    assert "device-side assert" in process.stdout
    assert "was reset" in process.stdout, process.stderr


@torch.library.custom_op("ferrite_tests::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    raise ValueError("not today")


refuse.register_fake(torch.empty_like)


def test_error_in_a_fallback_reaches_the_caller():
    with pytest.raises(ValueError, match="not today"):
        compile_whole(lambda x: refuse(x + 1) * 2)(randn(3))
