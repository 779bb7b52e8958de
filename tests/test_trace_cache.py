"""A warm start takes its graphs from AOTAutograd's cache, but only where that cannot be stale."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import check_calls, leaf
from ferrite._frontend import graph_compiler, trace_cache
from fresh_process import run_python


@pytest.fixture
def imports(monkeypatch, tmp_path):
    """The graphs that have been traced and imported."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_FEWEST_NODES", 0)
    seen, original = [], graph_compiler.ImportedGraph
    monkeypatch.setattr(graph_compiler, "ImportedGraph", lambda g: seen.append(g) or original(g))
    return seen


def restarted(program, calls, device, **settings):
    torch.compiler.reset()
    return check_calls(program, calls, device=device, tolerance=1e-4, **settings)


def block(x, w):
    y = F.conv2d(x, w).tanh().flatten(2) + torch.tensor([0.5], device=x.device)
    return (y @ y.mT).softmax(-1) @ y


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_start_traces_nothing_and_reports_the_same(imports, device, dynamic):
    calls = [[leaf(n, 3, 5, 5), leaf(4, 3, 2, 2)] for n in (6, 7)[: 1 + dynamic]]
    first, second = (restarted(block, calls, device, dynamic=dynamic) for _ in range(2))
    assert len(imports) == 2
    assert [k.ops for k in second.kernels] == [k.ops for k in first.kernels]
    assert (second.library_calls, second.rewrites) == (first.library_calls, first.rewrites)


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="the newest release imports them anyway")
def test_a_key_is_made_without_importing_inductors_code_generators():
    source = """
        import sys, torch
        from ferrite._frontend import trace_cache
        trace_cache._FEWEST_NODES = 0
        torch.compile(lambda x: x + 1, backend="ferrite")(torch.ones(3))
        print(dict(torch._dynamo.utils.counters["aot_autograd"]))
        print("torch._inductor.lowering" in sys.modules)
    """
    counters, is_imported = run_python(source).stdout.splitlines()
    assert "autograd_cache_miss" in counters or "autograd_cache_hit" in counters
    assert is_imported == "False"


def test_other_options_are_traced_again(imports):
    for disabled in ([], ["glu"], ["trace_cache"], ["trace_cache"]):
        options = {"disable": disabled}
        report = restarted(
            lambda x: F.glu(x), [[torch.randn(4)]], "cpu", lowered=False, options=options
        )
        assert bool(report.fallbacks) == ("glu" in disabled)
    assert len(imports) == 4


@pytest.mark.usefixtures("imports")
def test_a_custom_operators_new_backward_is_seen():
    @torch.library.custom_op("trace_cache_tests::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    for factor in (2, 3):
        same.register_autograd(lambda _, gradient, factor=factor: gradient * factor)
        restarted(lambda x: same(x).sin(), [[leaf(4)]], "cpu", lowered=False)


def test_a_damaged_entry_is_traced_again(imports, tmp_path):
    def program(x):
        return x.sin() + 1

    restarted(program, [[torch.randn(4)]], "cpu")
    (entry,) = (path for path in (tmp_path / "aotautograd").rglob("*") if path.is_file())
    assert b"aten.sin.default" in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(b"aten.sin.default", b"aten.cos.default"))
    restarted(program, [[torch.randn(4)]], "cpu")
    assert len(imports) == 2
