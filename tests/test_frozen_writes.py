"""However a frozen parameter changes, the next call sees it."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, randn

from against_eager import assert_values_match, compile_whole
from ferrite import _core
from ferrite._runtime import frozen
from internals import programs


class Model(nn.Module):
    """Its weight is folded, and is read as it is too."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(8, 8))
        self.register_buffer("mean", randn(8))
        self.register_buffer("variance", torch.rand(8) + 1)

    def forward(self, x):
        return x @ (self.weight * self.variance.rsqrt() - self.mean) @ self.weight


@pytest.fixture
def call(device):
    """Compares a frozen call of any `Model` with eager, and gives the result."""
    compiled = compile_whole(lambda model, x: model(x), options={"freeze": True})
    x = randn(3, 8, device=device)

    @torch.no_grad()
    def compare(model):
        got = compiled(model, x)
        assert_values_match(got, model(x))
        return got

    with programs() as made:
        yield compare
    assert len(made[0].frozen_inputs()) == 3


@pytest.fixture
def foldings():
    """Its length is how many times something has been folded."""
    with mock.patch.object(frozen, "_Folded", wraps=frozen._Folded) as made:
        yield made.mock_calls


def step(model, **kind):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.Adam([model.weight], lr=0.5, **kind).step()


def update_statistics(model):
    x = randn(4, 8, device=model.mean.device) + 5
    nn.functional.batch_norm(x, model.mean, model.variance, training=True)


def swap_buffers(model):
    model.mean.data, model.variance.data = model.variance.data, model.mean.data.abs() + 1


def regrow(model):
    storage = model.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(256)
    model.weight.data.normal_()


def write_compiled(model):
    compile_whole(lambda x: x.add_(1))(model.weight.data)


def other_state(model):
    return Model().to(model.mean.device).state_dict()


WRITES = {
    "in place": lambda m: m.weight.mul_(2),
    "data": lambda m: m.weight.data.mul_(2),
    "one element": lambda m: m.weight.data.__setitem__((7, 7), 5.0),
    "view": lambda m: m.weight.T[2].add_(1),
    "out": lambda m: torch.add(m.mean, 1, out=m.mean.data),
    "storage": lambda m: m.mean.untyped_storage().fill_(0),
    "regrown storage": regrow,
    "state_dict": lambda m: m.state_dict()["weight"].zero_().add_(randn(())),
    "load_state_dict": lambda m: m.load_state_dict(other_state(m)),
    "assigned state": lambda m: m.load_state_dict(other_state(m), assign=True),
    "optimiser": step,
    "foreach optimiser": lambda m: step(m, foreach=True),
    "fused optimiser": lambda m: step(m, fused=True),
    "foreach on data": lambda m: torch._foreach_mul_([m.weight.data, m.mean.data], 2),
    "running statistics": update_statistics,
    "compiled write": write_compiled,
    "new data": lambda m: setattr(m.weight, "data", m.weight.data + 1),
    "swapped data": swap_buffers,
    "set_": lambda m: m.mean.set_(m.mean + 1),
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(m.weight + 1)),
    "vector": lambda m: nn.utils.vector_to_parameters(m.weight.flatten() + 1, [m.weight]),
    "round trip": lambda m: m.half().float(),
}


def test_writes(call, device):
    for name, write in WRITES.items():
        model = Model().to(device)
        before = call(model)
        call(model)
        with torch.no_grad():
            write(model)
        assert not torch.equal(call(model), before), name


@pytest.mark.parametrize("name", ["data", "new data", "new parameter", "assigned state"])
@pytest.mark.long
def test_writes_under_inductors_setting(call, device, name):
    """With it, Dynamo makes parameters attributes of the graph instead of its inputs."""
    with torch._inductor.config.patch(freezing=True):
        call(model := Model().to(device))
        with torch.no_grad():
            WRITES[name](model)
        call(model)
        call(Model().to(device))


def test_writes_to_inference_tensors(call, device):
    with torch.inference_mode():
        model = Model().to(device)
        call(model)
        model.weight.add_(1)
        call(model)


ALIASES = {
    "detached": lambda m: m.weight.detach(),
    "numpy": lambda m: m.weight.detach().numpy(),
    "dlpack": lambda m: np.from_dlpack(m.mean),
    "shared memory": lambda m: m.share_memory().mean.numpy(),
}


@pytest.mark.parametrize("device", ["cpu"])
def test_writes_through_an_alias_that_is_held(call):
    for make in ALIASES.values():
        for is_earlier in (True, False):
            model = Model()
            if not is_earlier:
                call(model)
            alias = make(model)
            for _ in range(2):
                call(model)
                alias += 1
            del alias
            call(model)


@pytest.mark.parametrize("device", ["cpu"])
def test_writes_to_memory_that_pytorch_does_not_own(call):
    model, memory = Model(), np.ones(8, np.float32)
    model.mean = torch.from_numpy(memory)
    call(model)
    memory[3] = 7
    call(model)


def test_another_place_in_one_storage(call, device):
    model, both = Model().to(device), randn(2, 8, device=device)
    for row in both:
        model.mean = row
        call(model)


def test_each_graph_sees_a_write(call, device):
    model, x = Model().to(device), randn(8, device=device)
    other = compile_whole(lambda: x * model.mean.exp(), options={"freeze": True})
    for _ in range(2):
        call(model)
        assert_values_match(other(), x * model.mean.exp())
        model.mean.data.add_(1)


def test_instances_take_turns_and_are_folded_once(call, device, foldings):
    models = [Model().to(device), Model().to(device)]
    models.append(copy.deepcopy(models[0]))
    for model in models * 3:
        call(model)
    assert len(foldings) == 3


def test_an_unchanged_parameter_is_not_read_again(foldings):
    compiled, x = compile_whole(model := Model(), options={"freeze": True}), randn(3, 8)
    with torch.no_grad(), mock.patch.object(_core, "checksum", wraps=_core.checksum) as checksum:
        compiled(x)
        compiled(x)
        checksum.reset_mock()
        compiled(x)
        assert checksum.call_count == 0
        model.weight.data_ptr()  # which a writer would ask for
        compiled(x)
        compiled(x)
        assert (checksum.call_count, len(foldings)) == (1, 1)


def test_what_was_folded_goes_with_its_module(call, device):
    call(Model().to(device))
    model = Model().to(device)
    with mock.patch.object(frozen, "_Folded", wraps=frozen._Folded) as made:
        call(model)
        (folded,) = map(weakref.ref, made.call_args.args[2])
        made.reset_mock()
    gc.collect()
    assert folded() is not None
    del model
    gc.collect()
    assert folded() is None


def test_threads_share_a_frozen_module(call, device, foldings):
    call(model := Model().to(device))
    model.weight.data.add_(1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [model] * 16))
    assert len(foldings) == 2
