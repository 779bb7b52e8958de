"""The report's answer to "why is my model not faster?"."""

import json
import time

import pytest
import torch
from torch import nn, randn

import ferrite
from ferrite._report.findings import findings_in


def compiled(function, **settings):
    return torch.compile(function, backend="ferrite", options={"search": "none"}, **settings)


def code_at(slowdown):
    assert slowdown.line.startswith(f"{__file__}:")
    return slowdown.line.partition(": ")[2]


def saved(report, folder):
    report.save(folder / "report.json")
    return json.loads((folder / "report.json").read_text())


@torch.compiler.disable
def pause(seconds):
    time.sleep(seconds)


def test_whole_graph_has_nothing_to_act_on():
    with ferrite.explain() as report:
        compiled(lambda x: x + 1)(randn(3))
    assert report.graph_breaks == report.recompilations == report.uncompiled == []
    assert report.findings == []


def test_break_deep_in_a_model_is_listed_once_with_its_line():
    def scaled(x):
        return x * x.sum().item()

    class Block(nn.Module):
        def forward(self, x):
            return scaled(x + 1) + 1

    with ferrite.explain() as report:
        compiled(nn.Sequential(nn.Tanh(), Block()))(randn(3))
    (found,) = report.graph_breaks
    assert (found.function, code_at(found)) == ("scaled", "return x * x.sum().item()")
    assert "Tensor.item()" in found.cause
    assert "in a tensor" in found.remedy
    assert not found.is_measured
    assert str(report).splitlines()[2] == "Most worth acting on:"


def test_break_inside_pytorch_has_the_users_line_and_function():
    weight = nn.Parameter(randn(3))
    weight.grad, optimiser = randn(3), torch.optim.SGD([weight])

    def update():
        optimiser.step()

    with ferrite.explain() as report:
        compiled(update)()
    assert {(x.function, code_at(x)) for x in report.graph_breaks} == {
        ("update", "optimiser.step()")
    }
    assert report.findings[0].cause.startswith("in PyTorch's optimizer.py")


def test_break_in_a_loop_leaves_the_function_uncompiled():
    def program(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    with ferrite.explain() as report:
        compiled(program)(randn(3))
    (found,) = report.uncompiled
    assert code_at(found) == code_at(report.graph_breaks[0]) == 'print(end="")'
    assert "loop" in found.cause
    assert [finding.title for finding in report.findings] == ["program runs uncompiled"]


def test_recompilations_name_the_guard_and_then_the_limit():
    def program(x, name):
        x = x + 1
        return x * 2 if name == "a" else x * len(name)

    fast = compiled(program)
    with ferrite.explain() as report, torch._dynamo.config.patch(recompile_limit=2):
        for name in ("a", "bb", "ccc", "dddd"):
            fast(randn(3), name)
    (again,), (given_up,) = report.recompilations, report.uncompiled
    assert (again.cause, again.count) == ("a guard failed: name == 'a'", 1)
    assert code_at(again) == code_at(given_up) == 'return x * 2 if name == "a" else x * len(name)'
    assert again.seconds > 0
    assert "recompile limit, when a guard failed: name == 'bb'" in given_up.cause
    assert "recompile_limit" in given_up.remedy
    assert report.findings[0].title == "program runs uncompiled"


def test_recompilation_of_pytorchs_own_modules_has_the_calling_line():
    model = nn.Sequential(nn.Dropout(), nn.Tanh())
    fast = compiled(model)
    with ferrite.explain() as report:
        for is_training in (True, False):
            model.train(is_training)
            fast(randn(3))
    (found,) = report.recompilations
    assert (found.function, code_at(found)) == ("forward", "fast(randn(3))")
    assert "training == True" in found.cause


def test_graph_that_runs_as_written_names_its_function():
    @compiled
    def program(x, y):
        x.add_(1)
        return x * y

    base = randn(8)
    with ferrite.explain() as report:
        program(randn(4), randn(4))
        program(base[:4], base[2:6])
    (found,) = report.uncompiled
    assert (found.function, code_at(found)) == ("program", "def program(x, y):")
    assert found.cause == "it writes to inputs that overlap"


def test_other_backends_are_not_covered():
    def program(x):
        print(end="")
        return x + 1

    compiled(program)
    with ferrite.explain() as report:
        for size in (3, 4):
            torch.compile(program, backend="eager")(randn(size))
    assert report.graph_breaks == report.recompilations == []


def test_time_in_python_goes_to_its_break_and_shares_add_up(device, tmp_path):
    def inner(x):
        x = x.cos()
        pause(0)
        return x.sin()

    def program(x, w):
        x = inner(x @ w).mode().values
        pause(0.1)
        return x + 1

    fast, x = compiled(program), randn(8, 8, device=device)
    with ferrite.explain(measure=True) as report:
        for _ in range(4):
            fast(x, x)
    slow = max(report.graph_breaks, key=lambda found: found.seconds)
    assert (code_at(slow), slow.count, slow.is_measured) == ("pause(0.1)", 4, True)
    assert slow.seconds >= 0.4
    assert report.findings[0].line == slow.line
    data = saved(report, tmp_path)
    steps = [step for graph in data["graphs"] for step in graph["steps"]]
    assert {step["kind"] for step in steps} == {"kernel", "library", "fallback"}
    assert all(step["runs"] == 4 and step["share"] > 0 for step in steps)
    assert sum(part["share"] for part in steps + data["graph_breaks"]) == pytest.approx(1)


def test_time_between_calls_is_not_blamed_on_a_last_break():
    fast = compiled(lambda x: (x + 1).sum().item())
    with ferrite.explain(measure=True) as report:
        for _ in range(4):
            fast(randn(3))
            time.sleep(0.05)
    (found,) = report.graph_breaks
    assert (found.count, found.is_measured) == (4, False)
    assert report.findings[0].title == "Most of the time is outside compiled code"


def test_unmeasured_fallbacks_are_ranked_by_their_data():
    def program(small, large):
        return small.sort().values, large.kthvalue(2).values

    with ferrite.explain() as report:
        compiled(program)(randn(9), randn(300, 300))
    assert [finding.title.split(".")[1] for finding in report.findings] == ["kthvalue", "sort"]
    assert "estimated" in report.findings[0].cost


def test_matmuls_and_launches_are_named_where_they_take_the_time(tmp_path):
    """With times put in the place of the measured ones, as if from a GPU."""
    with ferrite.explain(measure=True) as report:
        compiled(lambda x: ((x + 1) @ x).relu())(randn(8, 8))
    data = saved(report, tmp_path)

    def remedies(*seconds):
        for step, own in zip(data["graphs"][0]["steps"], seconds, strict=True):
            step.update(device="cuda:0", seconds=own, share=own / sum(seconds))
        return [finding.remedy for finding in findings_in(data)]

    (for_matmuls,) = remedies(1e-4, 1e-2, 1e-4)
    (for_launches,) = remedies(3e-6, 3e-6, 3e-6)
    assert "autocast" in for_matmuls
    assert "reduce-overhead" in for_launches
    assert remedies(1e-4, 1e-4, 1e-4) == []


def test_users_text_cannot_steer_the_terminal():
    scope = {"torch": torch}
    exec(compile("def f(x):\n    return x.sort()", "a\x1b[2Jb.py", "exec"), scope)
    with ferrite.explain() as report:
        compiled(scope["f"])(randn(3))
    assert str(report).count("a?[2Jb.py:2") == 2
