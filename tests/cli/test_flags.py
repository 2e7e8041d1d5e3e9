"""Flags, TOML keys and keywords all follow from one declaration."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import ortclip
from ortclip.losses.base import BUILT_IN
from ortclip.losses.built_in import ElementwiseLoss
from ortclip.options import option
from tests.support import infer, mlp_batch, normal


@pytest.fixture
def new_loss():
    @dataclass(frozen=True, kw_only=True)
    class Pinball(ElementwiseLoss, name="pinball"):
        quantile: float = option(0.5, "The quantile to predict.", above=0, below=1)

        def terms(self, op, output, labels):
            return op.Max(self.quantile * (labels - output), (self.quantile - 1) * (labels - output))

    yield
    del BUILT_IN["pinball"]


def test_a_new_loss_with_a_setting_is_one_class(new_loss, run, tmp_path):
    (tmp_path / "run.toml").write_text('[loss]\nname = "pinball"\nquantile = 0.9')
    assert run("transform", "model.onnx", "--loss", "pinball", "--quantile", "0.9", "-o", "flags.onnx")[0] == 0
    assert run("transform", "model.onnx", "--config", "run.toml", "-o", "file.onnx")[0] == 0
    x = mlp_batch(5)["x"]
    logits = infer("model.onnx", x=x)["logits"]
    error = (labels := normal(*logits.shape)) - logits
    for step in (
        "flags.onnx",
        "file.onnx",
        ortclip.transform("model.onnx", loss=ortclip.Loss("pinball", quantile=0.9)),
    ):
        loss = ortclip.Trainer(step).evaluate({"x": x, "labels": labels}).loss
        assert loss == pytest.approx(np.where(error > 0, 0.9 * error, -0.1 * error).mean(), rel=1e-5)
    told = " ".join(run("train", "--help")[1].replace("│", "").split())
    assert "The quantile to predict. For pinball. Default: 0.5." in told
    code, _, told = run("transform", "model.onnx", "--loss", "pinball", "--quantile", "2")
    assert code == 2 and "quantile must be less than 1" in told


def test_a_loss_has_no_settings_but_its_own():
    assert ortclip.Loss("cross_entropy", label_smoothing=0.1).settings == {"label_smoothing": 0.1}
    with pytest.raises(ortclip.Error, match="'cross_entropy' has no option 'blank'"):
        ortclip.Loss("cross_entropy", blank=1)


def test_the_table_run_holds_the_options_of_the_run_and_flags_win(run, tmp_path):
    np.savez("data.npz", **mlp_batch(40))
    (tmp_path / "runs").mkdir()
    text = 'output = "logits"\nmax_norm = 0.5\n[run]\nepochs = 9\nbatch_size = 10\noutput = "tuned.onnx"\nthreads = 1'
    (tmp_path / "runs/a.toml").write_text(text)
    code, out, told = run(
        "train", "model.onnx", "--data", "data.npz", "--config", "runs/a.toml", "--epochs", "2", "--json"
    )
    assert code == 0 and "clip at 0.5" in told
    assert json.loads(out)["steps"] == 8 and (tmp_path / "runs/tuned.onnx").exists()
    assert run("transform", "model.onnx", "--config", "runs/a.toml")[0] == 0
