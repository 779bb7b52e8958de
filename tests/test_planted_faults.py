import re
import runpy
import shutil

from faulty_build import faulty_python

MODEL = """\
import torch, ferrite

def model(x, w):
    y = (x @ w).tanh() * 4
    z = (y @ w + 1).reshape(-1, 4)
    return (torch.nn.functional.silu(z) * 2).t() @ z.cos()  # the faulty line

def crashing(x):
    return (x + 1).cumprod(1).sigmoid().view(x.shape[0] * 2, 4).sum(1)

torch.manual_seed(0)
x, w = torch.randn(6, 8, device={device!r}), torch.randn(8, 8, device={device!r})
options = {{"check_accuracy": True}}
try:
    torch.compile(crashing, backend="ferrite", dynamic=True)(x)
except RuntimeError as error:
    print(error)
with ferrite.explain() as report:
    try:
        torch.compile(model, backend="ferrite", dynamic=True, options=options)(x, w)
    finally:
        print("kernels:", *(k.name for k in report.kernels if "aten.silu.default" in k.ops))
"""


def test_faults_are_named_and_reproduced(device, tmp_path, capsys):
    run = faulty_python(tmp_path)
    (tmp_path / "model.py").write_text(MODEL.format(device=device))
    process = run(tmp_path / "model.py")
    assert "internal error in Ferrite: a planted fault" in process.stdout, process.stderr
    (kernel,) = process.stdout.rpartition("kernels:")[2].split()
    message = process.stderr.rpartition("AccuracyError: ")[2]
    assert message.startswith(f"Ferrite's kernel {kernel} differs from PyTorch")
    assert f"{tmp_path}/model.py:6: return (torch.nn.functional.silu(z) * 2)" in message
    assert "model.py:4" not in message

    crash, mismatch = re.findall(r"To reproduce it, run: python (\S+)", process.stderr)
    scripts = {
        shutil.move(crash, tmp_path): "a planted fault",
        shutil.move(mismatch, tmp_path): "AccuracyError: Ferrite's kernel fused_",
    }
    (tmp_path / "model.py").unlink()
    for script, symptom in scripts.items():
        again = run(script)
        assert again.returncode == 1
        assert symptom in again.stderr
        runpy.run_path(script)  # with the real lowerings
        assert capsys.readouterr().out == "No fault showed.\n"
