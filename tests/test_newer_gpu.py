"""A package's PTX, which NVRTC builds, as a mock of a later GPU's driver receives it."""

import shlex
import subprocess

import pytest
import torch
from torch import nn, randn

import ferrite
from emulated_gpu import LIBRARY, emulated_gpu
from ferrite import _core
from ferrite._runtime import targets

# The emulator's driver, but of another compute capability. It keeps each image, and runs none.
DRIVER = r"""
#include <dlfcn.h>
#include <cstdio>
extern "C" int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) return *value = MAJOR, 0;
  auto usual = dlsym(dlopen(EMULATOR, RTLD_NOW), "cuDeviceGetAttribute");
  return reinterpret_cast<decltype(&cuDeviceGetAttribute)>(usual)(value, attribute, device);
}
extern "C" int cuModuleLoadData(void** module, const char* image) {
  FILE* file = fopen(IMAGES, "a");
  fprintf(file, "%s\f", image);
  return *module = module, fclose(file);
}
extern "C" int cuModuleGetFunction(void** function, void* module, const char*) {
  return *function = module, 0;
}
extern "C" int cuModuleUnload(void*) { return 0; }
"""


def gpu_of(major, folder):
    path = folder / f"driver{major}.so"
    macros = [f"-DMAJOR={major}", f'-DEMULATOR="{LIBRARY}"', f'-DIMAGES="{folder}/images"']
    command = [*shlex.split(targets._default_compiler()), "-shared", "-fPIC", *macros, "-o", path]
    linked = ["-xc++", "-", "-xnone", "-Wl,--no-as-needed", LIBRARY]
    subprocess.run([*command, *linked], input=DRIVER, text=True, check=True)
    return targets.substituted("cpu", _core.cuda_target(str(path), LIBRARY, 0, LIBRARY))


def test_a_package_loads_on_a_newer_gpu(tmp_path):
    model, x = nn.Sequential(nn.Softmax(-1)), randn(4, 8)
    program = torch.export.export(model, (x,))
    with emulated_gpu():
        ferrite.export(program, tmp_path / "both", {"search": "none"})
        ferrite.export(program, tmp_path / "cubins", {"search": "none", "ptx": False})
        # The emulator would refuse PTX, so it is given the cubins.
        torch.testing.assert_close(ferrite.load(tmp_path / "both")(x), model(x))
    with gpu_of(10, tmp_path):
        ferrite.load(tmp_path / "both")
        with pytest.raises(RuntimeError, match="built for sm_90, but cpu here is sm_100"):
            ferrite.load(tmp_path / "cubins")
    images = (tmp_path / "images").read_text().split("\f")[:-1]
    assert images
    assert all(".target sm_90" in x and ".entry fused_softmax" in x for x in images)
    with gpu_of(8, tmp_path), pytest.raises(RuntimeError, match="_90, but cpu here is sm_80"):
        ferrite.load(tmp_path / "both")


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def capped_attention(q, k, v):
    return (30 * torch.tanh(q @ k.mT / 240)).softmax(-1) @ v


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "shapes", "instruction"),
    [
        (lambda x, w: (x @ w).relu(), [(128, 64), (64, 128)], "max"),
        (capped_attention, [(1, 1, 128, 64)] * 3, "mma.sync"),
    ],
    ids=["matmul", "attention"],
)
def test_hoppers_own_kernels_have_portable_stand_ins(tmp_path, function, shapes, instruction):
    operands = tuple(randn(shape).bfloat16() for shape in shapes)
    program = torch.export.export(Program(function), operands)
    with emulated_gpu(), ferrite.explain() as report:
        ferrite.export(program, tmp_path / "model", {"search": "none", "enable": "matmul_kernel"})
        got = ferrite.load(tmp_path / "model")(*operands)
    assert any("wgmma" in kernel.source for kernel in report.kernels)
    want = function(*(x.float() for x in operands))
    torch.testing.assert_close(got.float(), want, atol=0.02, rtol=0.01)
    with gpu_of(10, tmp_path):
        ferrite.load(tmp_path / "model")
    images = (tmp_path / "images").read_text()
    assert instruction in images
    assert "wgmma" not in images


@pytest.mark.long
def test_a_generated_matmul_leaves_other_sizes_to_the_library(tmp_path):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU()).bfloat16()
    rows = {0: torch.export.Dim("rows", min=100, max=5000)}
    program = torch.export.export(model, (randn(128, 64).bfloat16(),), dynamic_shapes=(rows,))
    options = {"search": "none", "enable": "matmul_kernel", "ptx": False}
    with emulated_gpu(), torch.no_grad():
        ferrite.export(program, tmp_path / "model", options)
        loaded = ferrite.load(tmp_path / "model")
        for count in (128, 101, 4500):
            x = randn(count, 64).bfloat16()
            torch.testing.assert_close(loaded(x), model(x), atol=0.01, rtol=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_ptx_runs_on_a_gpu(tmp_path, monkeypatch):
    def function(x, w):
        y = (x @ w).tanh().view(2, 4, 512, 64)
        return capped_attention(y, y, y).softmax(-1)

    usual = _core.Program.add_to

    def only_as_ptx(program, manifest, example, conditions, sources, is_findable, nvrtc=""):
        kept = manifest if nvrtc else _core.Manifest()
        usual(program, kept, example, conditions, sources, is_findable, nvrtc)

    monkeypatch.setattr(_core.Program, "add_to", only_as_ptx)
    operands = tuple(randn(shape).cuda().half() / 4 for shape in [(4096, 64), (64, 64)])
    info = ferrite.export(torch.export.export(Program(function), operands), tmp_path / "model")
    assert b"\x7fELF" not in info.path.read_bytes()
    got = ferrite.load(info.path)(*operands)
    torch.testing.assert_close(got, function(*operands), atol=1e-4, rtol=0.01)
