import json
import logging

import pytest
import torch
from torch import randn

import ferrite
from against_eager import check_calls, compile_whole, leaf


@torch.library.custom_op("ferrite_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def test_fused_kernel_is_described(check):
    report = check(lambda x, y: (x + y).tanh(), randn(4, 9), randn(9))
    (kernel,) = report.kernels
    assert kernel.name in kernel.source
    assert {"aten.add.Tensor", "aten.tanh.default"} <= set(kernel.ops)
    assert "#include" not in kernel.source
    assert (report.library_calls, report.operator_count) == ([], 2)


def test_each_operator_is_listed_under_its_kind(check):
    report = check(lambda x, w: triple((x @ w).relu()) + 1, randn(4, 8), randn(8, 8), lowered=False)
    assert report.library_calls == ["aten.mm.default"]
    assert report.fallbacks == ["ferrite_tests.triple.default"]
    assert len(report.kernels) == 2
    for name in (*report.library_calls, *report.fallbacks, *(k.name for k in report.kernels)):
        assert name in str(report)


def test_fallback_with_several_results(check):
    report = check(lambda x: [part + 1 for part in (x * 2).sort(1)], randn(2, 9000), lowered=False)
    assert [name.rpartition(".")[0] for name in report.fallbacks] == ["aten.sort"]


def test_a_fourier_transform_falls_back(check):
    assert check(lambda x: torch.fft.rfft(x + 1).abs() * 2, randn(4, 16), lowered=False).fallbacks


def test_repeated_layers_share_a_kernel(check):
    def program(x, w):
        for _ in range(3):
            x = (x @ w).tanh()
        return x

    report = check(program, randn(8, 8), randn(8, 8) / 3)
    assert len(report.kernels) == 1
    assert report.library_calls == ["aten.mm.default"] * 3


def test_backward_graph_is_covered(check):
    report = check(lambda x: x.sin(), leaf(9))
    assert {"aten.sin.default", "aten.cos.default"} <= {op for k in report.kernels for op in k.ops}


def test_only_graphs_inside_the_block_are_covered(device):
    x = randn(9, device=device)
    compile_whole(lambda x: x.sin())(x)
    with ferrite.explain() as report:
        compile_whole(lambda x: x.cos())(x)
    compile_whole(lambda x: x.exp())(x)
    assert [list(kernel.ops) for kernel in report.kernels] == [["aten.cos.default"]]


def test_cached_graph_is_reported_like_a_fresh_one(check):
    def program(x):
        return (x * 5).amax(1)

    fresh = check(program, randn(4, 9))
    torch.compiler.reset()
    cached = check(program, randn(4, 9))
    assert len(fresh.kernels) == 1
    assert [k.source for k in cached.kernels] == [k.source for k in fresh.kernels]


def test_no_rewrite_is_counted_where_none_applies(check):
    assert check(lambda x: x.sin(), randn(9)).rewrites == {}


def saved(report, folder):
    report.save(folder / "report.json")
    return json.loads((folder / "report.json").read_text())


def test_saved_report_gives_lines_variants_and_reasons(device, tmp_path):
    def program(x):
        rows = x.exp().sum(1)
        return triple(x / rows.sum())

    calls = [(randn(4, width),) for width in (9, 3000)]
    report = check_calls(program, calls, device=device, dynamic=True, lowered=False)
    data = saved(report, tmp_path)
    assert (data["format"], data["version"]) == ("ferrite-report", 1)
    first = data["kernels"][0]
    line = program.__code__.co_firstlineno + 1
    assert first["lines"][0] == f"{__file__}:{line}: rows = x.exp().sum(1)"
    assert len({variant["bucket"] for variant in first["variants"]}) == 2
    assert first["variants"][-1]["source"] == report.kernels[0].source
    assert first["seconds"] is None
    (graph,) = data["graphs"]
    assert graph["steps"][-1]["reason"] == "it has no lowering"
    assert graph["steps"][-1]["after"] == [len(graph["steps"]) - 2]
    declined = graph["refused_fusions"][0]
    assert declined["producer"] in graph["steps"][declined["consumer"]]["after"]
    assert declined["reason"] in str(report)
    assert all(data["compile_seconds"][x] > 0 for x in ("dynamo", "autograd", "fuse", "build"))


def test_backward_and_bare_modules_have_a_source(device, tmp_path):
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
    report = check_calls(model, [(leaf(9),)], device=device)
    lines = [kernel["lines"] for kernel in saved(report, tmp_path)["kernels"]]
    assert [[line.rpartition(" ")[2] for line in own] for own in lines] == [["(Tanh)"]] * 2


def test_measuring_times_each_step_and_ends_with_the_block(device, tmp_path):
    def program(x, bias, w):
        return (x + bias).relu(), (w @ w).cos()

    arguments = [randn(size, device=device) for size in [(2048, 1024), 1024, (4, 4)]]
    compiled = compile_whole(program, options={"search": "none"})
    with ferrite.explain(measure=True) as report:
        for _ in range(3):
            torch.testing.assert_close(compiled(*arguments), program(*arguments))
    data = saved(report, tmp_path)
    large, call, small = data["graphs"][0]["steps"]
    assert (large["bytes"], call["bytes"], small["bytes"]) == (4 * 4097 * 1024, None, 128)
    assert min(large["seconds"], call["seconds"], small["seconds"]) > 0
    assert large["bandwidth_share"] > small["bandwidth_share"] > 0
    assert "bandwidth" in str(report)
    for _ in range(3):
        compiled(*arguments)
    assert saved(report, tmp_path) == data


def test_report_refuses_other_formats(tmp_path):
    with ferrite.explain() as report, pytest.raises(ValueError, match=r"\.json or \.html"):
        report.save(tmp_path / "report.txt")


def test_kernel_is_named_in_a_profile(device):
    compiled, x = compile_whole(lambda x: x.exp().softmax(0)), randn(99, device=device)
    with ferrite.explain() as report:
        compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x).cpu()
    (kernel,) = report.kernels
    assert kernel.name.startswith("fused_exp_softmax")
    assert kernel.name in {event.name for event in profile.events()}


def test_log_is_quiet_unless_asked(check, caplog):
    check(lambda x: x.sin(), randn(9))
    with caplog.at_level(logging.INFO, "ferrite"):
        check(lambda x: x.cos(), randn(9))
    assert [record.message for record in caplog.records if record.name.startswith("ferrite")] == [
        "compiled a graph of 1 operator to 1 kernel, 0 library calls and 0 fallbacks"
    ]


def test_one_variable_dumps_every_stage(check, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRITE_DUMP_DIR", str(tmp_path / "dump"))
    (kernel,) = check(lambda x: x.sin(), randn(9)).kernels
    texts = {path.stem: path.read_text() for path in tmp_path.glob("dump/*/*")}
    assert list(texts.keys() - {"0-graph", "1-rewrite", "2-lower", "3-fuse", "4-plan"}) == [
        f"{kernel.name}-0"
    ]
    assert "aten.sin.default" in texts["0-graph"]
    assert kernel.name in texts["4-plan"]
    assert texts[f"{kernel.name}-0"].endswith(kernel.source)


def test_unusable_dump_folder_is_named(check, monkeypatch):
    monkeypatch.setenv("FERRITE_DUMP_DIR", __file__)
    with pytest.raises(RuntimeError, match="FERRITE_DUMP_DIR"):
        check(lambda x: x.sin(), randn(9))
