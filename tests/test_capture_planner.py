"""Where graphs are cut. The CPU stands in for a device with graphs, and launches every segment."""

import pytest
import torch

import ferrite
from against_eager import check, leaf
from capture_cases import (
    ASCEND_CASES,
    attention_layer,
    attention_operands,
    launched_ops,
    scaled,
    unsafe,
)
from ferrite._runtime.capture import recording, rules


@pytest.fixture(autouse=True)
def cpu_with_graphs(monkeypatch):
    def refuse(*_):
        raise RuntimeError("there are no graphs here")

    monkeypatch.setitem(recording.RECORDERS, "cpu", refuse)
    monkeypatch.setattr(rules, "_users_rules", {})


def planned(program, *arguments):
    return check(program, *arguments, device="cpu", lowered=False, mode="reduce-overhead")


def kinds(report):
    return [segment.captured for segment in report.segments]


def test_a_plain_graph_is_one_segment():
    assert kinds(planned(lambda x: (x @ x).softmax(-1) @ x, torch.randn(4, 4))) == [True]


def test_capture_off_makes_no_segments_and_asks_no_rule():
    ferrite.exclude_from_capture(scaled, when=lambda: pytest.fail("the rule was asked"))
    report = check(lambda x: scaled(x) + 1, torch.randn(4), device="cpu", lowered=False)
    assert report.segments == []


def test_a_tagged_operator_is_cut_out_with_its_reason():
    report = planned(lambda x: unsafe(x @ x) @ x, torch.randn(4, 4))
    assert kinds(report) == [True, False, True]
    assert report.segments[1].cuts == [
        ("capture_tests.unsafe.default", "it is tagged cudagraph_unsafe")
    ]
    assert "it is tagged cudagraph_unsafe" in str(report)


def test_independent_work_is_reordered_into_few_segments():
    def branches(x):
        return sum(unsafe(x @ (x + i)) @ x for i in range(4))

    assert kinds(planned(branches, torch.randn(4, 4))) == [True, False, True]


def test_sizes_from_data_cut_what_depends_on_them_and_no_more():
    def program(x):
        return (x @ x).nonzero().sum(0), x.exp() @ x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = planned(program, torch.randn(4, 4))
    assert kinds(report) == [True, False]
    assert "aten.exp.default" in report.segments[0].ops
    assert ("aten.nonzero.default", "the host waits for its result") in report.segments[1].cuts


@pytest.mark.parametrize(
    "when",
    [
        lambda factor: factor > 2,
        lambda *args, **kwargs: args[1] > 2 and kwargs == {"label": ""},
        lambda tensor, by, label: by > 2,
        lambda x, **others: x.dim() == 2 and others["factor"] > 2,
    ],
)
@pytest.mark.parametrize("factor", [None, 3.0])
def test_a_rule_sees_the_arguments(when, factor):
    ferrite.exclude_from_capture(scaled, when=when)
    extra = () if factor is None else (factor,)
    report = planned(lambda x: scaled(x @ x, *extra) @ x, torch.randn(4, 4))
    assert kinds(report) == ([True] if factor is None else [True, False, True])


def test_a_rule_covers_the_backward_and_may_be_given_twice():
    for _ in range(2):
        ferrite.exclude_from_capture(torch.ops.capture_tests.scaled)
    report = planned(lambda x, w: scaled(x @ w) @ w, leaf(4, 4), leaf(4, 4))
    assert kinds(report) == [True, False, True] * 2
    assert len(report.segments[1].cuts) == 1
    assert "the backward of capture_tests.scaled" in report.segments[4].cuts[0][1]


@pytest.mark.parametrize("op", [torch.ops.aten.tanh.default, torch.ops.aten.softplus])
def test_a_rule_may_name_an_operator_that_is_lowered_or_decomposed(op):
    ferrite.exclude_from_capture(op)
    assert kinds(planned(lambda x: op(x @ x) @ x, torch.randn(4, 4))) == [True, False, True]


def test_bad_rules_are_refused():
    with pytest.raises(TypeError, match=r"operator from torch\.ops"):
        ferrite.exclude_from_capture(torch.tanh)
    with pytest.raises(TypeError, match="`when` must be a function"):
        ferrite.exclude_from_capture(scaled, when=True)


@pytest.mark.parametrize(("layout", "keep_prob", "cann", "captured"), ASCEND_CASES)
def test_ascends_rule(layout, keep_prob, cann, captured):
    for rule in rules.ascend_rules(cann):
        rules.register(rule)
    layer = torch.compile(
        attention_layer(layout, keep_prob), backend="ferrite", mode="reduce-overhead"
    )
    with ferrite.explain() as report:
        layer(*attention_operands("cpu", torch.float32), torch.tensor([5, 24])).sum().backward()
    both = {"ferrite.fusion_attention.default", "ferrite.fusion_attention_backward.default"}
    assert launched_ops(report) & both == (set() if captured else both)
    assert kinds(report) == ([True] if captured else [True, False, True]) * 2


def test_a_failed_recording_warns_once_and_the_steps_are_launched():
    def program(x):
        return ((x @ x).tanh() @ x).tanh() @ x

    compiled, x = torch.compile(program, backend="ferrite", mode="reduce-overhead"), torch.eye(4)
    with pytest.warns(UserWarning, match="recording failed: there are no graphs here") as caught:
        results = [compiled(x) for _ in range(5)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [program(x)] * 5)


def test_steps_beside_a_large_result_and_its_gradient_are_launched():
    def program(x, w, head):
        for _ in range(8):
            x = (x @ w).tanh()
        return x @ head

    operands = leaf(4096, 2), leaf(2, 2), leaf(2, 8192)
    with ferrite.explain() as report:
        result = torch.compile(program, backend="ferrite", mode="reduce-overhead")(*operands)
        result.backward(result.detach())
    assert kinds(report) == [True, False, False, True]
    assert {reason for s in report.segments for _, reason in s.cuts} == {
        "launching it spares a large copy"
    }


def test_a_number_that_sizes_nothing_reaches_kernels_through_memory():
    def program(x, position):
        seen = torch.arange(x.size(1)) <= position - 2
        return ((x * position) @ x).masked_fill(~seen, 0) @ x + max(position, 7)

    x = torch.randn(8, 8)
    compiled = torch.compile(program, backend="ferrite", mode="reduce-overhead")
    compiled(x, 2)
    with ferrite.explain() as report:
        for position in (3, 9, 5):
            torch.testing.assert_close(compiled(x, position), program(x, position))
    assert kinds(report) == [False, True]
    assert "may be new in every call" in report.segments[0].cuts[0][1]


def test_a_size_that_is_also_a_number_cuts_nothing():
    x = torch.randn(8, 8)
    torch._dynamo.mark_dynamic(x, 0)
    with ferrite.explain() as report:
        torch.compile(lambda x: x.exp() * len(x), backend="ferrite", mode="reduce-overhead")(x)
    assert kinds(report) == [True]
