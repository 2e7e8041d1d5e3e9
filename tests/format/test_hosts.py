"""The examples train in Node.js and in a browser from a step's two files, and end where PyTorch does."""

import functools
import http.server
import shutil
import subprocess
import threading

import pytest
import safetensors.numpy
import torch

import ortclip
from tests.browser import page  # noqa: F401
from tests.support import ROOT, mlp, mlp_batch, relative_error

pytestmark = pytest.mark.slow
DATA = mlp_batch(100)


def installed(host, folder, **options):
    """A copy of the example with its package, and the files to train on."""
    for name in ("node", "web"):
        shutil.copytree(ROOT / "examples" / name, folder / name, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder / host, check=True, timeout=600)
    ortclip.transform(mlp(), optimizer=ortclip.AdamW(lr=0.01), max_norm=0.5, **options).save(folder / "step.onnx")
    safetensors.numpy.save_file(DATA, folder / "data.safetensors")
    return folder / host


def distance_from_pytorch(folder):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in ortclip_weights(folder, None).items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.01)
    for start in [*range(0, 100, 32)] * 5:
        x, labels = (torch.tensor(DATA[name][start : start + 32]) for name in ("x", "labels"))
        optimizer.zero_grad()
        logits = torch.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]
        torch.nn.functional.cross_entropy(logits, labels).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
    trained = ortclip_weights(folder, folder / "checkpoint.safetensors")
    return max(relative_error(trained[name], expected.detach()) for name, expected in weights.items())


def ortclip_weights(folder, checkpoint):
    step = ortclip.Step.load(folder / "step.onnx", checkpoint)
    return {name: step.state[name] for name in step.parameters}


def test_node(tmp_path, record_property):
    program = installed("node", tmp_path) / "train.mjs"
    command = ["node", program, "step.onnx", "data.safetensors", "checkpoint.safetensors"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    record_property("distance", distance := distance_from_pytorch(tmp_path))
    assert distance < 1e-5


def test_browser(page, tmp_path, record_property):  # noqa: F811
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=installed("web", tmp_path, target="web")
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            for field, name in (("step", "step.onnx"), ("state", "step.safetensors"), ("data", "data.safetensors")):
                page.set_input_files(f"[name={field}]", tmp_path / name)
            page.click("button")
            page.wait_for_selector("button:enabled", timeout=120_000)
            assert "epoch 5" in page.inner_text("pre")
            with page.expect_download() as download:
                page.click("a")
            download.value.save_as(tmp_path / "checkpoint.safetensors")
        finally:
            server.shutdown()
    record_property("distance", distance := distance_from_pytorch(tmp_path))
    assert distance < 1e-5
