"""What can be shown of the CUDA target without a GPU."""

import ctypes
import gc

import pytest
import torch

from against_eager import compile_whole
from durations import mostly_long
from emulated_gpu import LIBRARY, emulated_gpu
from ferrite import _core
from ferrite._runtime import targets
from random_programs import check_program, generate


@pytest.fixture(scope="module")
def nvrtc():
    return _core.offline_cuda_target(targets.nvrtc_library())


@pytest.mark.parametrize("seed", mostly_long(range(20, 36), 6))
def test_random_program_is_right_and_builds_with_nvrtc(nvrtc, seed):
    with emulated_gpu():
        report = check_program(generate(seed), options={"search": "none"})
    for kernel in report.kernels:
        for launch in kernel.source.split("// ---- next launch ----"):
            assert "__global__" in launch
            assert nvrtc.build(launch) > 0


def test_failed_build_quotes_nvrtc(nvrtc):
    with pytest.raises(RuntimeError, match="no_such_name"):
        nvrtc.build("__global__ void kernel() { no_such_name(); }")


def test_missing_nvrtc(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC.*absent-nvrtc"):
        _core.cuda_target(LIBRARY, str(tmp_path / "absent-nvrtc.so"), 0).build("")


def test_missing_driver(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)driver.*absent-cuda"):
        _core.cuda_target(str(tmp_path / "absent-cuda.so"), LIBRARY, 0)


def test_failed_launch_names_the_kernel_and_the_cause():
    compiled = compile_whole(lambda x, i: x[i] + 1)
    with emulated_gpu(), pytest.raises(RuntimeError, match=r"(?s)fused_index_add.*ASSERT"):
        compiled(torch.zeros(6, 6), torch.tensor([0, 6]))


def test_a_reset_unloads_the_kernels_of_earlier_compilations():
    module_count = ctypes.CDLL(LIBRARY).emulated_module_count
    counts = []
    for width in range(8, 13):
        with emulated_gpu():
            compile_whole(lambda x: x.softmax(1), dynamic=False)(torch.randn(4, width))
        counts.append(module_count())
        torch.compiler.reset()
        gc.collect()
    assert 0 < counts[-1] <= counts[1]


def test_a_reset_completes_when_cuda_has_failed(monkeypatch):
    questions = []

    def fail():
        questions.append("is it capturing")
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    compile_whole(lambda x: x.cos())(torch.randn(4))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", fail)
        torch.compiler.reset()
    assert questions
