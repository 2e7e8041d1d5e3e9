"""What stands between a generated kernel and a wrong result."""

import importlib.util
import os
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import ortclip
from ortclip.backends.backend import warn_once
from ortclip.backends.gpu import arithmetic, trial_inputs, trials
from tests.backends.gpu.models import inputs_of, old_attention, small
from tests.support import mlp, mlp_batch, normal, parse

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture(autouse=True)
def nobody_was_told_yet():
    warn_once.cache_clear()


def assert_trains_as_on_the_cpu(trainer, step, batch):
    portable = ortclip.Trainer(step, "cpu", fused=False)
    for _ in range(2):
        report, expected = trainer.step(batch), portable.step(batch)
        np.testing.assert_allclose([report.loss, report.grad_norm], [expected.loss, expected.grad_norm], rtol=1e-5)


def test_a_kernel_that_disagrees_is_named_and_replaced_by_its_body(monkeypatch):
    monkeypatch.setitem(arithmetic._FORMULAS, "Tanh", "device.tanh({0}) * 1.01")
    step = ortclip.transform(mlp())
    with pytest.warns(UserWarning, match="kernel for the map at 'forward/.*differs from that of its ONNX body"):
        trainer = ortclip.Trainer(step, "cuda")
    assert trainer.fused
    assert_trains_as_on_the_cpu(trainer, step, mlp_batch())
    with pytest.raises(ortclip.Error, match="differs from that of its ONNX body"):
        ortclip.Trainer(step, "cuda", fused=True)


@pytest.mark.parametrize("name", ["cnn", pytest.param("llama", marks=pytest.mark.slow)])
def test_every_body_can_stand_in_for_its_kernel(monkeypatch, tmp_path, name):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials.Trials, "objection", lambda *_: "it was made to fail")
    step = ortclip.transform(small(name)[1], loss="cross_entropy")
    with pytest.warns(UserWarning, match="made to fail"):
        trainer = ortclip.Trainer(step, "cuda")
    batch = {key: x.numpy() for key, x in inputs_of(name).items()}
    assert_trains_as_on_the_cpu(trainer, step, batch | {"labels": batch.get("input_ids", np.arange(5) % 3)})


def test_a_verdict_is_kept_with_the_kernel(monkeypatch):
    step = ortclip.transform(mlp())
    ortclip.Trainer(step, "cuda", fused=True)
    verdicts = list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/verdict-*"))
    assert verdicts and all(list(path.parent.glob("ortclip_*")) for path in verdicts)
    monkeypatch.delattr(trials.Trials, "objection")
    assert ortclip.Trainer(step, "cuda", fused=True).fused


def test_a_device_that_computes_wrongly_is_refused_and_gives_no_verdict(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials.Trials, "device_computes", lambda _: False)
    with pytest.raises(ortclip.Error, match="plain multiplication"):
        ortclip.Trainer(ortclip.transform(mlp()), "cuda")
    monkeypatch.setenv("ORTCLIP_SKIP_TRIALS", "1")
    with pytest.warns(UserWarning, match="ORTCLIP_SKIP_TRIALS"):
        assert ortclip.Trainer(ortclip.transform(mlp()), "cuda").fused
    assert not list(tmp_path.glob("*/verdict-*"))


@pytest.mark.parametrize("kills_the_device", [True, False])
def test_a_trial_that_fails_is_remembered_only_if_it_killed_the_device(monkeypatch, tmp_path, kills_the_device):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    step, failures = ortclip.transform(mlp()), []

    def fail(*_):
        failures.append(ortclip.Error("an illegal memory access" if kills_the_device else "out of memory"))
        raise failures[-1]

    with monkeypatch.context() as broken:
        broken.setattr(trials.Trials, "objection", fail)
        broken.setattr(trials.Trials, "device_computes", lambda _: not (failures and kills_the_device))
        with pytest.raises(ortclip.Error, match="Run the program again") if kills_the_device else pytest.warns():
            ortclip.Trainer(step, "cuda")
    with warnings.catch_warnings(record=True, action="always") as told:
        trainer = ortclip.Trainer(step, "cuda")
    assert ["crashed the GPU in an earlier run" in str(warning.message) for warning in told] == [
        True
    ] * kills_the_device
    assert_trains_as_on_the_cpu(trainer, step, mlp_batch())


@pytest.mark.parametrize("error", ["1.0", "1.01"])
def test_a_large_trial_sees_a_sample_of_its_results(monkeypatch, tmp_path, error):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "MOST_ELEMENTS", 20)
    monkeypatch.setattr(trial_inputs, "_PERIOD", 17)
    monkeypatch.setitem(arithmetic._FORMULAS, "Tanh", f"device.tanh({{0}}) * {error}")
    with warnings.catch_warnings(record=True, action="always") as told:
        ortclip.Trainer(ortclip.transform(mlp(), shapes={"batch": 16}), "cuda")
    assert any("differs" in str(warning.message) for warning in told) == bool(told) == (error != "1.0")


def test_without_triton_the_portable_step_runs_and_says_so_once(monkeypatch):
    find_spec, step = importlib.util.find_spec, ortclip.transform(mlp())
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "triton" else find_spec(name, *rest)
    )
    with warnings.catch_warnings(record=True, action="always") as told:
        trainer, _ = (ortclip.Trainer(step, "cuda") for _ in range(2))
    assert ["pip install triton" in str(warning.message) for warning in told] == [True]
    assert not trainer.fused
    assert_trains_as_on_the_cpu(trainer, step, mlp_batch())


def test_a_file_cannot_give_the_launcher_orders():
    step = ortclip.transform(mlp())
    orders = ir.node("Constant", [], {"value": ir.tensor([0, 1, 0, 1, 12345])}, outputs=[ir.val("orders")])
    step.model.graph.extend(
        [orders, ir.node("Launch", [orders.outputs[0]] * 2, domain="ortclip", outputs=[ir.val("y")])]
    )
    with pytest.raises(ortclip.Error, match="that it does not define"):
        ortclip.Trainer(step, "cuda")


def test_a_text_longer_than_the_table_of_positions_is_refused():
    """The plan takes the table's first rows to be as many as the text's, so the launcher must check that."""
    graph = """g (float[batch, length, 4] x) => (float[batch, length, 4] y) <int64[1] zero = {0}> {
        length = Shape<start=1, end=2>(x)
        rows = Slice(table, zero, length, zero)
        y = Add(x, rows)
    }"""
    step = ortclip.transform(parse(graph, table=np.eye(8, 4, dtype=np.float32)), loss="mse", train="table")
    trainer = ortclip.Trainer(step, "cuda", fused=True)
    batch = {name: np.full((2, 9, 4), 1 + len(name), np.float32) for name in ("x", "labels")}
    with pytest.raises(ortclip.Error, match=r"state is unchanged.* 8 4, where its readers need 9 4"):
        trainer.step(batch)
    assert_trains_as_on_the_cpu(trainer, step, {name: x[:, :8] for name, x in batch.items()})


def test_unrelated_lengths_may_share_a_name():
    graph = """g (float[batch, length, 4] source, float[batch, length, 4] target) => (float y)
        <int64[1] along = {1}> {
        encoded = MatMul(source, w)  context = ReduceMean(encoded, along)
        mixed = Mul(target, context)  centre = ReduceMean(mixed, along)  error = Sub(mixed, centre)
        squares = Mul(error, error)  y = ReduceMean<keepdims=0>(squares)
    }"""
    step = ortclip.transform(parse(graph, w=normal(4, 4)), loss="y")
    batch = {"source": normal(2, 5, 4), "target": normal(2, 3, 4, seed=1)}
    assert_trains_as_on_the_cpu(ortclip.Trainer(step, "cuda", fused=True), step, batch)


@pytest.mark.slow
def test_attention_from_before_opset_13():
    step, batch = (
        ortclip.transform(old_attention(), loss="mse"),
        {"x": normal(1, 2, 5, 4), "labels": normal(1, 2, 5, 4)},
    )
    assert_trains_as_on_the_cpu(ortclip.Trainer(step, "cuda", fused=True), step, batch)
