"""What `freeze` folds, and what it leaves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.compiler import nested_compile_region
from torch.export import Dim

import ferrite
from against_eager import assert_values_match, compile_whole, relative_error, significant_strides
from ferrite._runtime.compiled_graph import CompiledGraph
from internals import programs


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Holder(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *args):
        return self.function(self, *args)


def frozen(model, **options):
    return compile_whole(model, options={"freeze": True, "search": "none", **options})


def run_frozen(model, *args, **options):
    """Compares with eager, and gives the program."""
    with programs() as made:
        got, want = frozen(model, **options)(*args), model(*args)
    for ours, eager in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
        assert_values_match(ours, eager)
        assert significant_strides(ours) == significant_strides(eager)
    (program,) = made
    return program


def ops_of(program):
    nodes = program.graph.nodes
    return [nodes[origin].op.split(".")[1] for step in program.steps() for origin in step.origins]


def folded_tensors(model, *args):
    """What the compiled graph is given beyond its own arguments."""
    given, usual = [], CompiledGraph.__call__

    def noted(graph, arguments):
        parameters = [arguments[position] for position in graph.program().frozen_inputs()]
        given.extend(graph.program().folding().run(parameters))
        return usual(graph, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledGraph, "__call__", noted)
        run_frozen(model, *args)
    return given


def trained(norm, mean=1.0):
    norm.running_mean.normal_(0, mean)
    norm.running_var.uniform_(0.01, 4)
    for parameter in norm.parameters():
        parameter.normal_()
    return norm.eval()


CONVOLUTIONS = {
    "plain": lambda: (nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), (2, 3, 9, 7)),
    "grouped": lambda: (nn.Conv2d(4, 8, (3, 1), 2, 2, 2, 2), nn.BatchNorm2d(8), (1, 4, 9, 7)),
    "sequence": lambda: (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6, affine=False), (2, 4, 9)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4), (2, 4, 3, 5)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_batch_norm_joins_its_convolution(device, kind):
    convolution, norm, shape = CONVOLUTIONS[kind]()
    model = nn.Sequential(convolution, trained(norm, mean=100)).to(device)
    x = randn(shape, device=device)
    with programs() as made:
        got = frozen(model)(x)
    assert made[0].rewrites()["batch_norm_folding"] == 1
    assert not any("batch_norm" in op for op in ops_of(made[0]))
    eager, exact = model(x), copy.deepcopy(model).double()(x.double())
    assert significant_strides(got) == significant_strides(eager)
    assert relative_error(got, exact) <= 2 * relative_error(eager, exact)


def test_a_half_precision_filter_whose_terms_cancel_stays_accurate(device):
    edges = nn.Conv2d(1, 1, (1, 3), bias=False)
    edges.weight.copy_(torch.tensor([1.25, -3.0, 1.75]))
    model = nn.Sequential(edges, trained(nn.BatchNorm2d(1))).to(device, torch.bfloat16)
    x = (100 + randn(1, 1, 8, 64, device=device)).bfloat16()
    exact = copy.deepcopy(model).double()(x.double())
    assert relative_error(frozen(model)(x), exact) <= 2 * relative_error(model(x), exact)


@pytest.mark.parametrize("why", ["read twice", "training", "no epsilon"])
@pytest.mark.long
def test_batch_norms_that_stay(why):
    def program(self, x):
        image = self.convolution(x)
        norm = self.norm.running_mean, self.norm.running_var, None, None, why == "training", 0.1
        y = torch.batch_norm(image, *norm[2:4], *norm[:2], *norm[4:], self.eps, False)
        return y + image if why == "read twice" else y

    model = Holder(program)
    model.convolution, model.norm = nn.Conv2d(2, 2, 1), trained(nn.BatchNorm2d(2))
    model.eps = 0.0 if why == "no epsilon" else 1e-5
    assert "batch_norm_folding" not in run_frozen(model, randn(2, 2, 3, 3)).rewrites()


def test_autocasts_weights_are_cast_once(device):
    model, x = nn.Linear(8, 16).to(device), randn(4, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        folded = folded_tensors(model, x)
    assert sorted((x.dtype, x.numel()) for x in folded) == [(torch.bfloat16, n) for n in (16, 128)]


class Attention(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.query, self.value = nn.Linear(width, width), nn.Linear(width, width // 2)
        self.key = nn.Linear(width, width // 2, bias=False)

    def forward(self, x):
        parts = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in self.children())
        query, value, key = parts
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def test_projections_merge_and_are_read_where_they_lie(device):
    model, x = Attention().to(device), randn(2, 5, 32, device=device)
    program = run_frozen(model, x, disable=["attention_kernel"])
    assert program.rewrites()["merged_projection"] == 3
    # On a GPU, PyTorch repeats the grouped heads of fp32.
    copies = ("cat", "clone") if device == "cpu" else ("cat",)
    assert [op for op in ops_of(program) if op in ("mm", "addmm", *copies)] == ["addmm"]


def test_merged_projections_that_are_returned_have_memory_of_their_own():
    model = Holder(lambda m, x: (x @ m.a, (x @ m.b).t()), a=randn(4, 8), b=randn(4, 16))
    assert run_frozen(model, x := randn(3, 4)).rewrites()["merged_projection"] == 2
    assert [y.untyped_storage().nbytes() for y in frozen(model)(x)] == [96, 192]


def test_a_gate_is_not_merged():
    model = Holder(lambda m, x: F.silu(x @ m.a) * (x @ m.b), a=randn(4, 8), b=randn(4, 8))
    assert "merged_projection" not in run_frozen(model, randn(3, 4)).rewrites()


def int8(*shape):
    return torch.randint(-100, 100, shape, dtype=torch.int8)


def int4(m, x):
    codes = torch.stack((m.codes & 15, m.codes >> 4), -1).flatten(1)
    return F.linear(x, (codes.float() - 8) * m.scale)


def halves(m, x):
    return x[:, :16] @ (m.codes & 15).float().T + x[:, 16:] @ (m.codes >> 4).float().T


LARGER = {
    "int8": lambda m, x: F.linear(x[:, :16], m.codes.float() * m.scale.exp()),
    "int4": int4,
    "int4 in halves": halves,
    "one of several": lambda m, x: x[:, :16] @ m.codes[:4].float().T,
    "one that is gathered": lambda m, x: x[:, :16] @ m.codes[m.rows].float().T,
    "broadcast": lambda m, x: x @ (m.scale * m.scale.T),
    "repeated": lambda m, x: x @ m.scale.repeat(1, 32),
}


@pytest.mark.parametrize("kind", LARGER)
def test_nothing_larger_than_its_source_is_stored(kind):
    model = Holder(LARGER[kind], codes=int8(32, 16), scale=randn(32, 1), rows=torch.arange(4))
    assert sum(x.nbytes for x in folded_tensors(model, randn(2, 32))) <= model.scale.nbytes


def test_many_values_of_one_weight_are_not_all_stored():
    def program(m, x):
        for step in range(2, 8):
            x = x @ (m.weight / step)
        return x

    model = Holder(program, weight=randn(8, 8))
    assert sum(x.nbytes for x in folded_tensors(model, randn(2, 8))) == 2 * model.weight.nbytes


def test_an_adapter_joins_its_weight():
    weights = {"weight": randn(16, 16), "up": randn(16, 2), "down": randn(2, 16)}
    model = Holder(lambda m, x: F.linear(x, m.weight + m.up @ m.down / 2), **weights)
    assert ops_of(run_frozen(model, randn(3, 16))) == ["mm"]


def test_a_result_that_is_constant_is_the_callers_own():
    model = Holder(lambda m, x: (m.weight.exp().cos()[1:], m.weight[1:], x + 1), weight=randn(4))
    compiled, x = frozen(model), randn(2)
    constant, view, _ = compiled(x)
    assert view.data_ptr() == model.weight[1:].data_ptr()
    constant.zero_()
    assert_values_match(compiled(x)[0], model(x)[0])


def test_draws_and_written_buffers_are_not_folded():
    def program(m):
        return m.count.add_(1) * 2, m.weight.exp() * torch.rand_like(m.weight)

    compiled = frozen(Holder(program, count=torch.zeros(2), weight=randn(8)))
    (one, first), (two, second) = compiled(), compiled()
    assert (one.tolist(), two.tolist()) == ([2, 2], [4, 4])
    assert not torch.equal(first, second)


@pytest.mark.long
def test_training_is_not_frozen():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    with torch.enable_grad(), programs() as made:
        got, want = (
            torch.autograd.grad(f(torch.ones(2, 4)).sum(), list(model.parameters()))
            for f in (frozen(model), model)
        )
    torch.testing.assert_close(got, want)
    assert [program.frozen_inputs() for program in made] == [[], []]


@pytest.mark.parametrize("dynamic", [False, True])
def test_weights_are_packed_on_the_host_for_static_sizes(dynamic):
    model = nn.Sequential(nn.Conv2d(4, 256, 3), nn.Flatten(2), nn.Linear(256, 72))
    compiled = compile_whole(model, options={"freeze": True})
    with programs() as made:
        for batch in (2, 3)[: 1 + dynamic]:
            x = randn(batch, 4, 18, 18)
            if dynamic:
                torch._dynamo.mark_dynamic(x, 0)
            assert_values_match(compiled(x), model(x))
    assert [program.rewrites().get("packed_weight") for program in made] == [None if dynamic else 2]


@pytest.mark.long
def test_packing_follows_onednns_flags():
    model, x = nn.Conv2d(4, 8, 3), randn(1, 4, 5, 5, dtype=torch.float32)
    compiled = frozen(model)
    with programs() as made:
        compiled(x)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            assert_values_match(compiled(x), model(x))
    assert ["packed_weight" in program.rewrites() for program in made] == [True, False]


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 3, padding=1), trained(nn.BatchNorm2d(4)))

    @nested_compile_region
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.long
def test_a_regions_weights_are_folded_for_each_call():
    program = run_frozen(nn.Sequential(Block(), Block(), Block()), randn(2, 4, 5, 5))
    (body,) = program.subgraphs()
    assert body.rewrites()["batch_norm_folding"] == 1
    assert [step.kind for step in program.steps()] == ["subgraph"] * 3


def test_inductors_option_freezes():
    model = Holder(lambda m, x: x @ m.weight.exp(), weight=randn(4, 4))
    with programs() as made:
        compile_whole(model, options={"freezing": True})(randn(2, 4))
    assert ops_of(made[0]) == ["mm"]


def test_a_package_holds_each_folded_weight_once(tmp_path):
    import safetensors.torch

    model = nn.Sequential(Block(), nn.Conv2d(4, 2, 1))
    shapes = ({0: Dim("batch", max=4)},)
    program = torch.export.export(model, (randn(2, 4, 5, 5),), dynamic_shapes=shapes)
    info = ferrite.export(program, tmp_path / "model.ferrite", {"search": "none"})
    assert (info.specializations, info.python_operators) == (2, ())
    data = info.path.read_bytes()
    weights = safetensors.torch.load(data[int.from_bytes(data[24:32], "little") :])
    assert sorted(name.split()[0] for name in weights) == ["1.bias", "1.weight", "folded", "folded"]
    loaded = ferrite.load(info.path)
    for batch in (1, 3):
        assert_values_match(loaded(x := randn(batch, 4, 5, 5)), model(x))
    with pytest.raises(ValueError, match="an export always freezes"):
        ferrite.export(program, info.path, {"freeze": False})


@pytest.mark.long
def test_a_frozen_graph_is_reported_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRITE_DUMP_DIR", str(tmp_path))
    model = nn.Sequential(Block(), nn.Conv2d(4, 4, 3), trained(nn.BatchNorm2d(4)), nn.ReLU())
    with ferrite.explain(measure=True) as report:
        run_frozen(model, randn(2, 4, 5, 5), check_accuracy=True)
    assert (report.rewrites["batch_norm_folding"], report.fallbacks) == (2, [])
    report.save(tmp_path / "report.html")
    assert any("aten.rsqrt" in x.read_text() for x in tmp_path.glob("*/*-folding.txt"))
