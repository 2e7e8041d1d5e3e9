"""`check --data` catches what would train wrongly with true gradients."""

import numpy as np
import onnx
import pytest

import ortclip
from ortclip.backends.cpu import long_sums
from ortclip.inspection.check.obstacles import check
from ortclip.transforms import objective
from tests.support import cli, normal, parse

CONSTANTS = "<float half = {0.5}, float one = {1}, int64[1] last = {-1}>"


@pytest.fixture
def faults(tmp_path):
    def run(model, labels=None, x=None, **options):
        labels = np.arange(16) % 4 if labels is None else labels
        np.savez(tmp_path / "data.npz", x=normal(16, 4) if x is None else x, labels=labels)
        findings = check(model, tmp_path / "data.npz", **options)
        assert not findings.obstacles and findings.passed == (not findings.faults)
        return " ".join(findings.faults)

    return run


def model_of(body, x="n, 4", y="n, 4", **weights):
    text = f"g (float[{x}] x) => (float[{y}] y) {CONSTANTS} {{ h = MatMul(x, w) {body} }}"
    return parse(text, w=normal(4, 4, seed=1), **weights)


def test_probabilities_that_are_read_as_logits(faults):
    model = model_of("y = Softmax(h)")
    assert not faults(model, loss="cross_entropy")
    assert "sums to 1 along axis 1" in faults(model, loss=ortclip.Loss("cross_entropy", reads="logits"))


def test_logits_that_are_read_as_probabilities(faults):
    loss = ortclip.Loss("cross_entropy", reads="probabilities")
    assert "it runs from" in faults(model_of("a = Abs(h) y = Add(a, half)"), loss=loss)


def test_the_wrong_class_axis(faults):
    model, data = model_of("y = Softmax(h)", "n, 4, 4", "n, 4, 4"), (np.ones((16, 4), np.int64), normal(16, 4, 4))
    assert not faults(model, *data, loss="cross_entropy")
    assert "Set the loss's class_axis" in faults(model, *data, loss=ortclip.Loss("cross_entropy", class_axis=1))


def test_dropout_that_never_drops(faults):
    model = model_of("p = Softmax(h) [inside] d = Dropout(p, half) y = MatMul(d, v)", v=normal(4, 4))
    model.producer_name = "pytorch"
    assert not faults(model)
    assert "never drops, at 'inside'" in faults(model, repair=False)


def test_a_mask_that_stays_random(faults):
    body = "[draw] u = RandomUniformLike(h) odds = {} k = Less(u, odds) m = Cast<to=1>(k) y = Mul(h, m)"
    assert not faults(model_of(body.format("Identity(half)")))
    assert "'draw' draws stays random" in faults(model_of(body.format("Sigmoid(x)")))
    assert not faults(model_of("e = RandomNormalLike(h) y = Add(h, e)"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_angles_in_16_bits(faults, monkeypatch, precision):
    model = model_of(
        "f = Constant<value = float[4, 1] {3000, 1000, 300, 100}>() a = MatMul(x, f) [sine] s = Sin(a) "
        "d = Dropout(h, half, on) y = Mul(d, s)",
        on=np.True_,
    )
    assert not faults(model, precision=precision)
    monkeypatch.setattr(objective, "_without_parameters", lambda *_: set())
    assert f"In {precision}, 'sine' is" in faults(model, precision=precision)


@pytest.mark.slow
def test_a_sum_that_drifts(tmp_path, monkeypatch):
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { y = Add(x, b) }", b=np.ones(3, np.float32))
    np.savez(tmp_path / "data.npz", x=np.full((2**21, 3), 0.3, np.float32), labels=np.zeros((2**21, 3), np.float32))
    assert check(model, tmp_path / "data.npz", loss="mse", batch_size=2**21).passed
    monkeypatch.setattr(long_sums, "_MOST_TERMS", np.inf)
    [fault] = check(model, tmp_path / "data.npz", loss="mse", batch_size=2**21).faults
    assert "ONNX's reference makes it 1.69" in fault


def test_the_command_fails_on_a_fault(tmp_path):
    onnx.save(model_of("u = Bernoulli(x) y = Mul(h, u)"), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=np.full((8, 4), 0.5, np.float32), labels=np.arange(8) % 4)
    result = cli("check", tmp_path / "model.onnx", "--data", tmp_path / "data.npz")
    assert result.returncode == 1 and "Fault: The mask" in result.stdout and "would train wrongly" in result.stdout
