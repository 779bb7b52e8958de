import torch
from torch import randn

import ferrite
from against_eager import compile_whole, leaf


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
    report = check(lambda x: [part + 1 for part in (x * 2).sort(1)], randn(4, 9), lowered=False)
    assert [name.rpartition(".")[0] for name in report.fallbacks] == ["aten.sort"]


def test_complex_numbers_fall_back(check):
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
