import functools
import gc
import os
from contextlib import nullcontext

import pytest
import torch

pytest.register_assert_rewrite("against_eager", "random_programs")

import against_eager  # noqa: E402
from emulated_gpu import emulated_gpu  # noqa: E402
from ferrite._repairs.registry import STAGES  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail when there is no GPU")
    parser.addoption(
        "--require-browser", action="store_true", help="fail when there is no Chromium"
    )
    parser.addoption("--emulate-cuda", action="store_true", help="run CUDA code on CPU tensors")


def pytest_configure(config):
    if config.getoption("--require-cuda") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-cuda: PyTorch finds no GPU")
    # TF32 would hide errors a thousand times larger than the tolerance.
    torch.backends.cudnn.allow_tf32 = False
    # For a figure in its log, Dynamo would flush the processor's caches at every compilation.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    # Workers share the cores, but each keeps two threads so that parallel loops are tested.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(2, torch.get_num_threads() // workers))


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def pytest_generate_tests(metafunc):
    """A witness also runs without its repair, and must fail then unless PyTorch has the fix."""
    if marker := metafunc.definition.get_closest_marker("witness"):
        (name,) = marker.args
        fixed_in = marker.kwargs.get("fixed_in")
        # A nightly or a vendor's build, such as 2.16.0a0, counts as its release.
        is_fixed = fixed_in is not None and release_of(torch.__version__) >= release_of(fixed_in)
        reason = f"this PyTorch needs the repair {name}"
        needed = pytest.mark.xfail(not is_fixed, reason=reason, strict=True)
        without = pytest.param(marker, marks=needed, id="unrepaired")
        metafunc.parametrize("repairs", [pytest.param(None, id="repaired"), without], indirect=True)


def pytest_collection_finish():
    gc.freeze()  # what is imported by now stays, and every full collection would walk it


def pytest_unconfigure():
    gc.unfreeze()  # else newer Tritons list their objects as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRITE_CACHE_DIR", str(tmp_path_factory.mktemp("ferrite")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch")))
        yield


@pytest.fixture(autouse=True)
def fresh_state(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    with emulated_gpu() if request.config.getoption("--emulate-cuda") else nullcontext():
        yield
    assert torch._dynamo.config.assume_static_by_default, "later tests would get dynamic shapes"


@pytest.fixture(autouse=True)
def repairs(request, monkeypatch):
    """Leaves out the repair that a witness names, on the device where PyTorch needs it."""
    if marker := getattr(request, "param", None):
        device = marker.kwargs.get("device", "cpu")
        if request.node.callspec.params.get("device", device) != device:
            pytest.skip(f"the fault is shown on {device}")
        for stage in STAGES:
            others = [x for x in stage.repairs if x.name != marker.args[0]]
            monkeypatch.setattr(stage, "repairs", others)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def check(device):
    """`against_eager.check` on each device; arguments are written for the CPU and moved."""
    return functools.partial(against_eager.check, device=device)
