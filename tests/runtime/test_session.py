"""What every session does, whatever its provider."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import ortclip
import ortclip.torch
from ortclip.backends.gpu.backend import InterpretedCuda
from ortclip.graph.io import load_model
from ortclip.runtime.session import Binding, Failure
from ortclip.runtime.size_guard import ExtentGuard
from ortclip.torch import memory
from tests.support import mlp, mlp_batch, parse, same_bits

SCORES = "g (float[b, n, 8] q) => (float[b, n, n] y) {{ k = Transpose <perm = [0, 2, 1]> (q)  y = {}(q, k) }}"


def test_the_extent_of_every_batch_is_judged_and_seldom_worked_out(monkeypatch):
    model, asked = load_model(parse(SCORES.format("MatMul"))), []
    guard, sizes = ExtentGuard(model, model, 2**31 - 1), ExtentGuard._sizes
    monkeypatch.setattr(ExtentGuard, "_sizes", lambda *arguments: asked.append(1) or sizes(*arguments))
    for length in (*range(1, 2000, 7), 2**14 - 1):
        guard.check({"q": (8, length, 8)})
    assert len(asked) < 10
    for shape in ((8, 2**14, 8), (1, 2**16, 8), (2**19, 64, 8)):
        with pytest.raises(ortclip.Error, match=rf"'y' would have the shape \[{shape[0]}, {shape[1]}, {shape[1]}\]"):
            guard.check({"q": shape})


def test_generated_kernels_may_have_more_elements():
    source, running = load_model(parse(SCORES.format("MatMul"))), load_model(parse(SCORES.format("MatMul")))
    running.graph[-1].domain, running.graph[-1].op_type = "ortclip", "Launch"
    guard = ExtentGuard(source, running, 2**31 - 1)
    guard.check({"q": (8, 2**16, 8)})
    with pytest.raises(ortclip.Error, match="elements"):
        guard.check({"q": (2**14, 2**14, 8)})


def test_emptying_the_arena_runs_no_step(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    step = ortclip.transform(mlp())

    def trained():
        trainer = ortclip.Trainer(step, "cuda", fused=False)
        return [trainer.step(mlp_batch(rows)) for rows in (4, 8, 6, 16)], trainer.state()

    usual = trained()
    monkeypatch.setattr(InterpretedCuda, "arena", "cpu:0")
    tried = trained()
    assert tried[0] == usual[0] and same_bits(tried[1], usual[1])


@pytest.mark.parametrize("stage", ["backward", "optimizer"])
def test_a_failure_says_whether_the_state_may_have_changed(monkeypatch, tmp_path, stage):
    trainer = ortclip.Trainer(ortclip.transform(mlp(), optimizer="lamb"), "cpu", fused=False)
    trainer.save(checkpoint := tmp_path / "saved.safetensors")
    graph = trainer._bound.session.model.graph
    last_weight = next(v for v in graph.outputs if v.name == f"{trainer._step.parameters[-1]}.next").producer()
    node = last_weight if stage == "optimizer" else next(n for n in graph if n.name.startswith("backward/"))

    def run(binding):
        cause = f"while running {node.op_type} node. Name:'{node.name}' Status Message: Failed to allocate memory"
        raise Failure(binding._session.failing, RuntimeError(cause))

    with monkeypatch.context() as patch:
        patch.setattr(Binding, "run", run)
        with pytest.raises(ortclip.Error, match="partly updated" if stage == "optimizer" else "is unchanged"):
            trainer.step(mlp_batch())
    if stage == "optimizer":
        for refused in (lambda: trainer.step(mlp_batch()), lambda: trainer.save(checkpoint), trainer.weights):
            with pytest.raises(ortclip.Error, match="Load a checkpoint"):
                refused()
        trainer.load(checkpoint)
    assert trainer.step(mlp_batch()).updated


def test_the_runtime_gets_only_aligned_tensors_from_pytorch(monkeypatch):
    addresses, as_buffer = [], memory.as_buffer
    monkeypatch.setattr(memory, "as_buffer", lambda x: addresses.append(x.data_ptr()) or as_buffer(x))
    flat, gradients = torch.linspace(-1, 1, 8), torch.linspace(2, 3, 8)
    ours, theirs = torch.nn.Parameter(flat[1:]), torch.nn.Parameter(flat[1:].clone())
    ours.grad, theirs.grad = gradients[1:], gradients[1:].clone()
    for optimizer in (ortclip.torch.AdamW([ours]), torch.optim.AdamW([theirs])):
        for _ in range(3):
            optimizer.step()
    torch.testing.assert_close(flat[1:], theirs.detach())
    assert flat[0] == -1 and addresses and not any(address % 16 for address in addresses)


@pytest.mark.parametrize("rows", [0, 2])
def test_a_value_without_dlpack_becomes_a_tensor(rows):
    import onnxruntime

    array = np.arange(rows * 3, dtype=np.float16).reshape(rows, 3)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)

    class Old:
        element_type, shape, data_ptr, device_name = value.element_type, value.shape, value.data_ptr, value.device_name

    assert torch.equal(memory.as_tensor(Old(), torch.device("cpu")), torch.from_numpy(array))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "true"}, "true")])
def test_telemetry_is_off_before_the_runtime_loads_unless_the_user_has_chosen(given, expected):
    program = """if True:
        import os, sys
        from ortclip.runtime.providers import onnxruntime
        class Watch:
            def find_spec(self, name, *_):
                if name == "onnxruntime":
                    print(os.environ["ORT_DISABLE_TELEMETRY"], flush=True)
                    os._exit(0)
        sys.meta_path.insert(0, Watch())
        onnxruntime()
    """
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | given
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [expected]


@pytest.mark.parametrize("mishap", [None, Failure("not now"), KeyboardInterrupt()], ids=repr)
def test_the_first_batch_counts_once_however_its_capture_goes(monkeypatch, mishap):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(InterpretedCuda, "captures_unasked", lambda *_: True)
    step = ortclip.transform(mlp(), shapes={"batch": 16})
    tried, usual = (ortclip.Trainer(step, name, fused=False) for name in ("cuda", "cpu"))
    runs, run = itertools.count(), Binding.run

    def unlucky(binding):
        if next(runs) == 3 and mishap:
            raise mishap
        run(binding)

    monkeypatch.setattr(Binding, "run", unlucky)
    for trainer in (tried, usual):
        trainer.set(lr=0.02)
    if isinstance(mishap, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            tried.step(mlp_batch())
    for seed in range(3):
        assert tried.step(mlp_batch(seed=seed)) == usual.step(mlp_batch(seed=seed))
    assert same_bits(tried.state(), usual.state()) and next(runs) > 6
