"""libferrite.so, called through ctypes. tests/test_export_models.py runs it with no Python."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_size_t, c_void_p, py_object, pythonapi
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import ferrite
from ferrite._runtime import targets

LIBTORCH = bytes(Path(torch.__file__).parent / "lib")
CAPSULE = b"dltensor_versioned"
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
_capsule_of = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", pythonapi)
)

library = ctypes.CDLL(str(Path(ferrite.__file__).parent / "lib" / "libferrite.so"))
library.ferrite_last_error.restype = library.ferrite_input_name.restype = c_char_p
library.ferrite_input_name.argtypes = c_void_p, c_size_t
library.ferrite_run.argtypes = (c_void_p, *[POINTER(c_void_p), c_size_t] * 2, c_void_p)


def succeed(status):
    if status != 0:
        raise RuntimeError(library.ferrite_last_error().decode())


def load(path, device=None, libtorch=LIBTORCH):
    model = c_void_p()
    succeed(library.ferrite_load(bytes(path), device, libtorch, byref(model)))
    return model


def run(model, *tensors, stream=None):
    capsules = [x if x is None else x.__dlpack__(max_version=(1, 0)) for x in tensors]
    inputs = (c_void_p * len(tensors))(*(x and _pointer_of(x, CAPSULE) for x in capsules))
    outputs = (c_void_p * library.ferrite_output_count(model))()
    succeed(library.ferrite_run(model, inputs, len(inputs), outputs, len(outputs), stream))
    return [x and torch.from_dlpack(_capsule_of(x, CAPSULE, None)) for x in outputs]


class Kernels(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(2, 4096).T)

    def forward(self, x, calls):
        calls.add_(1)
        y = (x.unsqueeze(-1) * self.weight).relu()
        return y, y[1:, 3], x.shape[0], None


class Libraries(Kernels):
    def forward(self, x, calls):
        y, *rest = super().forward(x, calls)
        (count,) = torch.while_loop(lambda n: n < 3, lambda n: (n + 1,), (calls * 0,))
        return y.sort(-1).values + count, *rest


@pytest.fixture(scope="module", params=[Kernels, Libraries])
def exported(request, tmp_path_factory):
    model = request.param()
    dynamic = {0: Dim("rows", min=20, max=30)}, None
    program = torch.export.export(model, (randn(24, 4096), torch.tensor(0)), dynamic_shapes=dynamic)
    info = ferrite.export(program, tmp_path_factory.mktemp("c") / "model", {"search": "none"})
    assert info.needs_libtorch == (request.param is Libraries)
    return model, info


@pytest.fixture(autouse=True)
def on_the_processor(monkeypatch):
    monkeypatch.setattr(targets, "_substitutes", {})


def test_threads_get_eagers_results_which_outlive_the_model(exported):
    model, info = exported
    loaded = load(info.path)
    assert library.ferrite_input_count(loaded) == 2
    assert [library.ferrite_input_name(loaded, i) for i in range(3)] == [b"x", b"calls", None]
    inputs = [x for n in range(20, 31) for x in (randn(n, 4096), randn(4096, n).T)]
    counts = torch.zeros(len(inputs), dtype=torch.int64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x, calls: run(loaded, x, calls), inputs, counts))
    library.ferrite_free(loaded)
    assert counts.tolist() == [1] * len(inputs)
    for x, (*tensors, rows, nothing) in zip(inputs, results, strict=True):
        assert_close(tensors, list(model(x, torch.tensor(0))[:2]))
        assert (rows.item(), nothing) == (len(x), None)


def test_libtorch_is_loaded_only_if_it_is_needed(exported, tmp_path):
    _, info = exported
    if info.needs_libtorch:
        with pytest.raises(RuntimeError, match=r"needs libtorch 2\.11 or later: .*libtorch_cpu"):
            load(info.path, libtorch=bytes(tmp_path))
    else:
        loaded = load(info.path, libtorch=bytes(tmp_path))
        assert run(loaded, randn(20, 4096), torch.tensor(0))[2] == 20


def test_each_fault_is_named_before_anything_runs(exported, tmp_path):
    _, info = exported
    loaded, calls = load(info.path, b"cpu"), torch.tensor(0)
    (tmp_path / "cut").write_bytes(info.path.read_bytes()[:-1])
    for call, message in [
        (lambda: run(loaded, calls), "has 2 inputs and 4 outputs, not 1 and 4"),
        (lambda: run(loaded, None, calls), "input x is null"),
        (lambda: run(loaded, randn(31, 4096), calls), "is 31, but must be between 20 and 30"),
        (lambda: run(loaded, randn(20, 4096).half(), calls), "must be float32, but is float16"),
        (lambda: run(loaded, randn(20, 4096).cfloat(), calls), "input x must be float32"),
        (lambda: run(loaded, torch.tensor(1.0), calls), "must have 2 dimensions"),
        (lambda: succeed(library.ferrite_run(None, None, 0, None, 0, None)), "given null"),
        (lambda: succeed(library.ferrite_load(None, None, None, None)), "needs a path"),
        (lambda: load(tmp_path / "cut"), "is truncated"),
        (lambda: load(info.path, b"cuda:0"), "exported for cpu, and cannot run on cuda:0"),
        (lambda: load(info.path, b"cpu:x"), "is not a device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert calls == 0


def test_an_operator_that_needs_python_is_named_at_export_and_at_load(tmp_path):
    class Histogram(nn.Module):
        def forward(self, x):
            return x.histc(4, -1, 1)

    info = ferrite.export(torch.export.export(Histogram(), (x := randn(9),)), tmp_path / "model")
    assert "It runs only under Python, for aten.histc.default." in str(info)
    assert_close(ferrite.load(info.path)(x), x.histc(4, -1, 1))
    with pytest.raises(RuntimeError, match=r"runs only under Python.*aten\.histc\.default"):
        load(info.path)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(256, 512), nn.LayerNorm(512)

    def forward(self, x):
        heads = self.norm(F.gelu(self.up(x))).unflatten(-1, (8, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True) + 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_a_gpus_work_runs_on_the_callers_stream(tmp_path):
    model, x = Block().cuda().half(), randn(16, 512, 256).cuda().half()
    loaded = load(ferrite.export(torch.export.export(model, (x,)), tmp_path / "model").path)
    want, late, stream = model(x), torch.zeros_like(x), torch.cuda.Stream()
    run(loaded, x)  # loading kernels may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        late.copy_(x)
    (got,) = run(loaded, late, stream=stream.cuda_stream)
    stream.synchronize()
    assert_close(got, want, atol=0.02, rtol=0.01)
