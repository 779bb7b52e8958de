"""A nested region, and each branch of `cond`, is compiled once and invoked from C++."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

import ferrite
from against_eager import assert_values_match, check_calls, compile_whole, leaf, outcome_of
from capture_cases import unsafe
from durations import mostly_long
from ferrite import _core
from ferrite._debug import verdict
from ferrite._frontend import graph_compiler, trace_cache
from ferrite._runtime.capture import recording, rules
from internals import programs

REGION = "higher_order.invoke_subgraph"


@pytest.fixture(autouse=True)
def regions_stay():
    """Newer releases inline a region that is called once, and these tests would then meet none."""
    config, name = torch._dynamo.config, "inline_single_use_invoke_subgraph"
    with config.patch({name: False} if hasattr(config, name) else {}):
        yield


@nested_compile_region
def block(x, weight):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight)


def stack(x, *weights):
    for weight in weights:
        x = block(x, weight)
    return x * 2


def operands(layers, rows=5, trains=False):
    tensors = [randn(rows, 8), *(randn(8, 8) / 3 for _ in range(layers))]
    return [x.requires_grad_(trains) for x in tensors]


def document_of(report, folder):
    report.save(folder / "report.json")
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_region_is_compiled_once_for_each_pass(device, trains, dynamic):
    calls = [operands(4, rows, trains) for rows in (5, 11)[: 1 + dynamic]]
    with programs() as made:
        report = check_calls(stack, calls, device=device, dynamic=dynamic)
    assert {len(program.subgraphs()) for program in made} == {1}
    assert [step.kind for step in made[0].steps()].count("subgraph") == 4
    assert sum("aten.gelu.default" in kernel.ops for kernel in report.kernels) == 1


def test_gradients_in_two_layouts_share_one_forward(check):
    with programs() as made:
        check(lambda x, v, w: block(block(x, v), w).sum(), *operands(2, trains=True))
    assert len(made[0].subgraphs()) == 1


@nested_compile_region
def dropped(x):
    return F.dropout(x.exp(), 0.5)


@pytest.mark.parametrize("trains", mostly_long([False, True], 1))
def test_python_runs_no_function_for_an_invocation(device, trains):
    def count(layers):
        def program(x, *weights):
            for weight in weights:
                x = dropped(block(x, weight).tanh())
            return x.sum()

        torch.compiler.reset()
        compiled = compile_whole(program, dynamic=False)
        x, *weights = (x.to(device) for x in operands(layers))
        x.requires_grad_(trains)
        events = []
        for _ in range(3):
            events.clear()
            sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_filename)))
            try:
                compiled(x, *weights)
            finally:
                sys.setprofile(None)
        # AOTAutograd's wrapper has work for each saved tensor, with or without regions.
        return sum(event == "call" and "/_functorch/" not in file for event, file in events)

    assert count(2) == count(6)


def test_results_that_are_views(check):
    @nested_compile_region
    def sliced(x, w):
        return (x @ w).sin()[1:, 2:].T, x.detach().cos().unsqueeze(0).expand(3, -1, -1)

    def program(x, w):
        a, b = sliced(x, w)
        c, d = sliced(x * 2, w)
        return a, c[1:] + 1, b + d

    for trains in (False, True):
        check(program, *operands(1, trains=trains))
        check(program, *operands(1, trains=trains), dynamic=True)


def test_operands_that_are_views(check):
    def program(x, w):
        return block(x[:8], w[8:]) + block(x[1:9], w[1:9]) + block(x[3:11].T, w[::2])

    check(program, randn(16, 8), randn(16, 8), tolerance=1e-4)
    check(program, leaf(16, 8), leaf(16, 8), tolerance=1e-4)


def test_an_operand_is_read_before_a_later_write(check):
    def program(x, w):
        y = block(x, w)
        x.mul_(2)
        return y, block(x, w)

    check(program, *operands(1))


@nested_compile_region
def shifted(x, shift):
    return (x + shift).sin()


@pytest.mark.witness("region_with_written_operand")
def test_the_backward_reads_an_operand_as_it_was_before_a_write(check):
    def program(x, shift):
        y = shifted(x, shift)
        shift.add_(1)
        return y

    check(program, leaf(5), randn(5))


def test_the_caller_may_change_an_operand_that_eager_does_not_save(device):
    x, shift = randn(64, 5, device=device, requires_grad=True), randn(5, device=device)
    want = (x + shift).cos()
    y = compile_whole(lambda x, shift: shifted(x, shift))(x, shift)
    shift.add_(1)
    assert_values_match(torch.autograd.grad(y.sum(), x)[0], want)


def test_a_weight_that_changes_before_the_backward_is_refused(device):
    x, weight = (x.to(device).requires_grad_() for x in operands(1))
    y = compile_whole(stack)(x, weight)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.witness("region_with_several_gradients")
def test_a_result_that_the_loss_does_not_use(device):
    @nested_compile_region
    def pair(x):
        return x.sin(), x.sqrt()

    x = torch.zeros(3, device=device, requires_grad=True)
    used, _ = compile_whole(lambda x: pair(x))(x)
    assert_values_match(torch.autograd.grad(used.sum(), x)[0], x.cos())


def test_a_region_that_the_loss_does_not_use(device):
    @nested_compile_region
    def root(x):
        return x.sqrt()

    x = torch.zeros(3, device=device, requires_grad=True)
    used, _ = compile_whole(lambda x: (root(x + 1), root(x * 2)))(x)
    assert_values_match(torch.autograd.grad(used.sum(), x)[0], torch.full_like(x, 0.5))


def test_a_result_and_an_operand_without_gradients(check):
    @nested_compile_region
    def counted(x, y):
        return x.sin() * y, (x > y).sum(0)

    with programs() as made:
        check(lambda x, y: counted(counted(x, y)[0], y), leaf(4, 3), randn(4, 3))
    assert made[0].subgraphs()


def test_constants_and_regions_within_regions(check):
    @nested_compile_region
    def outer(x, w):
        return block(block(x, w), w) * torch.tensor([1.0, 2.0] * 4, device=x.device)

    for trains in (False, True):
        check(lambda x, w: outer(outer(x, w), w), *operands(1, trains=trains), tolerance=1e-4)


@pytest.mark.witness("floats_of_a_region")
def test_floats_within_a_region_of_dynamic_sizes(check, device):
    norms = [nn.LayerNorm(8, eps, device=device).requires_grad_(False) for eps in (0.1, 0.1, 0.5)]

    @nested_compile_region
    def normed(x, norm):
        return norm(x).exp()

    def program(x):
        for norm in norms:
            x = normed(x, norm)
        return x

    with programs() as made:
        check(program, leaf(5, 8), dynamic=True, tolerance=1e-4)
    assert [step.kind for step in made[0].steps()].count("subgraph") == 3


@pytest.mark.witness("region_returning_its_operand", fixed_in="2.16")
def test_a_write_through_a_result_that_is_the_operand(check):
    @nested_compile_region
    def idle(x):
        return F.dropout(x, training=False)

    outcome = outcome_of(check, lambda x: idle(x).add_(1) * 2, randn(5), lowered=False)
    # A Dynamo that sees the alias refuses the region, under any backend.
    assert isinstance(outcome, ferrite.Report) or "Input-to-output aliasing" in str(outcome)


@pytest.mark.witness("region_with_symbolic_float")
@pytest.mark.parametrize("trains", [False, True])
def test_a_float_that_changes_between_calls(device, trains):
    @nested_compile_region
    def scaled(x, factor):
        return x.sin() * factor

    calls = [[randn(5).requires_grad_(trains), factor] for factor in (0.5, 1.5, 2.5)]
    check_calls(
        lambda x, by: scaled(scaled(x * by, by), by + 1), calls, device=device, dynamic=True
    )


def test_attention_and_convolution_in_a_module(device):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(8, 8, 3, padding=1)

        @nested_compile_region
        def forward(self, x):
            y = self.convolution(x).relu()
            return x + (y @ y.mT / 4).softmax(-1) @ y

    model = nn.Sequential(Layer(), Layer(), Layer()).to(device)
    x = randn(2, 8, 16, 16, device=device, requires_grad=True)
    with ferrite.explain() as report:
        got, want = (
            torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])
            for run in (compile_whole(model), model)
        )
    assert_values_match(
        torch.cat([g.flatten() for g in got]),
        torch.cat([g.flatten() for g in want]),
        tolerance=1e-4,
    )
    assert report.fallbacks == []


@pytest.mark.parametrize("trains", [False, True])
def test_each_invocation_draws_afresh(device, trains):
    compiled = compile_whole(lambda x: (dropped(x), dropped(x)))
    x = torch.zeros(4000, device=device, requires_grad=trains)
    first, *others = (*compiled(x), *compiled(x))
    for other in others:
        assert 0.45 < (first == other).float().mean() < 0.55
    if trains:
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@nested_compile_region
def dropped_within(x):
    return dropped(x) * 2


def assert_backward_has_the_draws(program, device):
    x = torch.zeros(4000, device=device, requires_grad=True)
    y = compile_whole(program)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.witness("recomputed_region")
@pytest.mark.parametrize(
    "program",
    [lambda x: checkpoint(lambda y: dropped(y) * 2, x, use_reentrant=False), dropped_within],
    ids=["checkpoint", "region"],
)
def test_draws_of_a_region_within(device, program):
    assert_backward_has_the_draws(lambda x: program(x), device)


@pytest.mark.parametrize(
    "draw",
    [lambda y: F.dropout(y, 0.5), lambda y: y * torch.poisson(y.detach())],
    ids=["generated", "library"],
)
def test_draws_of_a_checkpoint_within_a_region(device, draw):
    @nested_compile_region
    def region(x):
        return checkpoint(lambda y: draw(y.exp()), x, use_reentrant=False)

    with ferrite.explain() as report:
        assert_backward_has_the_draws(lambda x: region(x), device)
    assert "graph" not in report.fallbacks


def test_draws_under_a_memory_budget(device):
    with torch._functorch.config.patch(activation_memory_budget=0):
        assert_backward_has_the_draws(lambda x: dropped(x) * 2, device)


def test_draws_of_a_region_that_has_no_backward_in_one_call(device):
    assert_backward_has_the_draws(lambda x: dropped(x) * (dropped(x).detach() < 3), device)


def test_draws_in_a_graph_that_runs_uncompiled(device):
    counts = torch.zeros(3, device=device)
    written, overlapping = counts[:2], counts[1:]

    def program(x):
        written.add_(overlapping.sum())
        return dropped(x) * 2

    with ferrite.explain() as report:
        assert_backward_has_the_draws(program, device)
    assert report.fallbacks == ["graph"]


def test_an_error_inside_is_raised():
    @nested_compile_region
    def picked(x, index):
        return x[index] + 1

    compiled = compile_whole(lambda x, index: picked(x, index) * 2)
    with pytest.raises(IndexError):
        compiled(randn(3), torch.tensor([3]))


def test_a_region_that_writes_to_an_operand_is_left_to_pytorch(check):
    @nested_compile_region
    def counting(x, count):
        count.add_(1)
        return x * count

    with torch.no_grad():
        report = check(lambda x, n: counting(counting(x, n), n), randn(3), randn(3), lowered=False)
    assert len(report.fallbacks) == 2
    assert "it writes to its operands" in str(report)


def test_a_region_whose_size_depends_on_data_is_left_to_pytorch(check):
    @nested_compile_region
    def positive(x):
        return x[x > 0] * 2

    report = check(lambda x: (positive(x) + 1, positive(x - 1) + 1), randn(50), lowered=False)
    assert report.fallbacks == [REGION] * 2
    assert "depends on data" in str(report)


def test_a_size_from_data_within_a_region(check):
    @nested_compile_region
    def total(x):
        return x[x > 0].sum() + x

    report = check(lambda x: total(total(x) - 20), randn(50), lowered=False)
    assert REGION not in report.fallbacks


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda a, b: (a @ b).sin(), lambda a, b: a.cos() * b[0], (x, w))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_cond_runs_the_branch_that_is_taken(device, trains, dynamic):
    def plain(x, w):
        if torch.compiler.is_compiling():
            return branching(x, w)
        return (x @ w).sin() if x.sum() > 0 else x.cos() * w[0]

    calls = [
        [(randn(5, 8) + by).requires_grad_(trains), operands(1, trains=trains)[1]] for by in (1, -1)
    ]
    report = check_calls(plain, calls, device=device, dynamic=dynamic)
    assert {"aten.sin.default", "aten.cos.default"} < {op for k in report.kernels for op in k.ops}


def test_cond_on_a_size_with_results_of_two_sizes(device):
    def program(x):
        return torch.cond(x.shape[0] > 4, lambda y: y[:2] * 2, lambda y: y[:3] * 3, (x,)).sum(0)

    compiled = compile_whole(program, dynamic=True)
    with ferrite.explain() as report:
        for rows in (6, 4):
            x = randn(rows, 7, device=device)
            assert_values_match(compiled(x), (x[:2] * 2 if rows > 4 else x[:3] * 3).sum(0))
    assert report.fallbacks == []


def test_the_kernels_inside_are_timed_and_dumped(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRITE_DUMP_DIR", str(tmp_path))
    with ferrite.explain(measure=True) as report:
        compile_whole(stack)(*(x.to(device) for x in operands(3)))
    kernels = document_of(report, tmp_path)["kernels"]
    assert len(kernels) > 1
    assert all(kernel["seconds"] is not None for kernel in kernels)
    assert list(tmp_path.glob("*/subgraph0-*gelu*.txt"))


def test_the_accuracy_check_reaches_the_kernels_inside(check, monkeypatch):
    options = {"check_accuracy": True}
    check(stack, *operands(2, trains=True), options=options)
    monkeypatch.setattr(verdict, "wrong_elements", lambda got, *_: got == got)
    with pytest.raises(ferrite.AccuracyError, match="layer_norm"):
        compile_whole(stack, options=options)(*operands(2))


def test_a_second_start_traces_nothing(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_FEWEST_NODES", 0)
    check_calls(stack, [operands(3, trains=True)], device=device)
    torch.compiler.reset()
    monkeypatch.setattr(graph_compiler, "ImportedGraph", lambda _: pytest.fail("it was imported"))
    assert check_calls(stack, [operands(3, trains=True)], device=device).kernels


@pytest.fixture
def planned(check, monkeypatch):
    """The CPU stands in for a device with graphs, and launches every segment."""
    monkeypatch.setitem(recording.RECORDERS, "cpu", None)
    return lambda *call: check(*call, lowered=False, mode="reduce-overhead").segments


@pytest.mark.parametrize("trains", [False, True])
def test_regions_are_captured_with_the_steps_around_them(planned, trains):
    segments = planned(stack, *operands(3, trains=trains))
    assert [segment.captured for segment in segments] == [True] * (1 + trains)


def test_what_cannot_be_captured_keeps_its_region_out(planned):
    @nested_compile_region
    def guarded(x):
        return unsafe(x.sin())

    before, region, after = planned(lambda x: guarded(x @ x) @ x, randn(4, 4))
    assert (before.captured, after.captured) == (True, True)
    reason = "its subgraph has capture_tests.unsafe.default: it is tagged cudagraph_unsafe"
    assert region.cuts == [(REGION, reason)]


def test_the_backward_of_an_excluded_operator_stays_out_too(planned, monkeypatch):
    monkeypatch.setattr(rules, "_users_rules", {})
    ferrite.exclude_from_capture(torch.ops.aten.gelu)
    reasons = {why for x in planned(stack, *operands(2, trains=True)) for _, why in x.cuts}
    assert any("aten.gelu.default: exclude_from_capture names it" in why for why in reasons)
    assert any("it is the backward of aten.gelu.default" in why for why in reasons)


def test_cond_is_not_captured(planned):
    cuts = [cut for segment in planned(branching, *operands(1)) for cut in segment.cuts]
    assert cuts == [("higher_order.cond", "the host waits for its predicate")]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:Ferrite runs a segment uncaptured")
def test_replays_give_eagers_results_and_draw_afresh():
    before = _core.counters().replays
    calls = [operands(6, trains=True) for _ in range(6)]
    check_calls(stack, calls, device="cuda", mode="reduce-overhead", tolerance=1e-4)
    assert _core.counters().replays > before

    def program(x):
        return torch.stack([dropped(x) for _ in range(12)])

    before, compiled = _core.counters().replays, compile_whole(program, mode="reduce-overhead")
    masks = torch.cat([compiled(torch.zeros(256, device="cuda")) for _ in range(6)])
    assert len(masks.unique(dim=0)) == 12 * 6
    assert _core.counters().replays > before


def test_a_region_is_exported_once(tmp_path, device):
    class Layer(nn.Linear):
        @nested_compile_region
        def forward(self, x):
            return x + super().forward(x).tanh()

    model = nn.Sequential(*(Layer(8, 8) for _ in range(3))).to(device)
    shapes = ({0: torch.export.Dim("rows", min=3, max=12)},)
    with torch.no_grad(), programs() as made:
        program = torch.export.export(model, (randn(4, 8, device=device),), dynamic_shapes=shapes)
        loaded = ferrite.load(ferrite.export(program, tmp_path / "model.ferrite").path)
        assert_values_match(loaded(x := randn(7, 8, device=device)), model(x))
    assert [step.kind for step in made[0].steps()] == ["subgraph"] * 3
    assert len(made[0].subgraphs()) == 1
