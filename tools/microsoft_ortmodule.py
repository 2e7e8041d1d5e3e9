"""Trains with ortclip's optimizers under Microsoft's own ORTModule, and holds the result to plain PyTorch.

    python tools/microsoft_ortmodule.py --environment DIR

builds in DIR, once, the environment that onnxruntime-training 1.19.2 needs, and runs there. That takes micromamba, a
C++ compiler and several minutes. Without the option it runs in the present environment.
"""

import argparse
import copy
import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONDA_PACKAGES = ("python=3.11", "pytorch=2.6.0=cpu_mkl*", "pip", "setuptools<80", "ninja")
PIP_PACKAGES = ("onnxruntime-training-cpu==1.19.2", "onnx-ir", "onnxscript", "safetensors", "rich", "typer")
STEPS, TOLERANCE = 20, 1e-4


def run_in(folder):
    python, finished = folder / "bin" / "python", folder / "finished"
    variables = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    if not finished.exists():
        for command in (
            ["micromamba", "create", "--yes", "--prefix", folder, "--channel", "conda-forge", *CONDA_PACKAGES],
            [python, "-m", "pip", "install", *PIP_PACKAGES],
            [python, "-m", "onnxruntime.training.ortmodule.torch_cpp_extensions.install"],
        ):
            subprocess.run(command, env=variables, check=True)
        finished.touch()
    return subprocess.run([python, __file__], env=variables, check=False).returncode


def lamb_step(parameters, moments, t):
    """PyTorch has no LAMB, so this is the paper's, with ortclip's defaults."""
    for p in parameters:
        m, v = moments.get(p, (0, 0))
        moments[p] = m, v = 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
        u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.01 * p.data
        p.data -= 1e-2 * p.data.norm() / u.norm() * u


def largest_gaps(name):
    """Between the two runs' losses, gradient norms and final weights."""
    import torch
    from onnxruntime.training.ortmodule import ORTModule
    from torch import nn

    import ortclip.torch

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    wrapped = ORTModule(copy.deepcopy(plain))
    optimizer = getattr(ortclip.torch, name)(wrapped.parameters(), lr=1e-2, max_norm=0.3, loss_scale="dynamic")
    reference, moments = None if name == "Lamb" else getattr(torch.optim, name)(plain.parameters(), lr=1e-2), {}
    loss_gap = norm_gap = 0.0
    for t in range(1, STEPS + 1):
        x = torch.randn(32, 16)
        labels, logits = x[:, :4].argmax(1), wrapped(x)
        if "ORTModule" not in logits.grad_fn.name():
            sys.exit("Microsoft's ORTModule fell back to PyTorch.")
        optimizer.zero_grad()
        optimizer.backward(nn.functional.cross_entropy(logits, labels))
        optimizer.step()
        plain.zero_grad()
        (loss := nn.functional.cross_entropy(plain(x), labels)).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        reference.step() if reference else lamb_step(plain.parameters(), moments, t)
        loss_gap = max(abs(optimizer.report.loss - loss.item()), loss_gap)
        norm_gap = max(abs(optimizer.report.grad_norm - norm.item()), norm_gap)
    gaps = [(a - b).abs().max() for a, b in zip(wrapped.parameters(), plain.parameters(), strict=True)]
    return loss_gap, norm_gap, torch.stack(gaps).max().item()


def run_here():
    os.environ["ORTMODULE_FALLBACK_POLICY"] = "FALLBACK_DISABLE"
    warnings.simplefilter("ignore", FutureWarning)
    import onnx
    import onnxruntime
    import torch

    # ORTModule calls the profiler even on a build without CUDA, where that raises.
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *arguments: None
    versions = {"onnxruntime-training": onnxruntime, "torch": torch, "onnx": onnx}
    print(f"Python {platform.python_version()}", *(f"{name} {x.__version__}" for name, x in versions.items()), sep=", ")
    failed = False
    for name in ("Adam", "AdamW", "Lamb"):
        loss, norm, weights = gaps = largest_gaps(name)
        passed = all(gap < TOLERANCE for gap in gaps)
        failed |= not passed
        verdict = "passed" if passed else "FAILED"
        print(
            f"{name}: {verdict}. Largest gaps in {STEPS} steps: loss {loss:.1e}, norm {norm:.1e}, weights {weights:.1e}"
        )
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--environment", type=Path, metavar="DIR")
    environment = parser.parse_args().environment
    sys.exit(run_in(environment.resolve()) if environment else run_here())
