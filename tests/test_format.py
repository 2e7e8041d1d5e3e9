"""Steps and checkpoints of format 1 must open in every later release. Never regenerate graphs/format-1."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.support import ROOT, infer

FOLDER = ROOT / "graphs/format-1"


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_format_1_run_continues_and_exports(name, fused, tmp_path):
    """The checkpoint was saved after three steps on this batch; lamb's is inside an accumulation window."""
    data = dict(np.load(FOLDER / "batch.npz"))
    fresh, resumed = (ortclip.Trainer(FOLDER / f"{name}.onnx", "cpu", fused=fused) for _ in range(2))
    assert resumed.load(FOLDER / f"{name}.checkpoint.safetensors") == {"epoch": 3}
    losses = [fresh.step(data).loss for _ in range(6)]
    assert_allclose([resumed.step(data).loss for _ in range(3)], losses[3:], rtol=1e-5)
    assert losses[-1] < losses[0]

    resumed.export(tmp_path / "tuned.onnx")
    logits = infer(tmp_path / "tuned.onnx", x=data["x"])["logits"].astype(np.float64)
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), data["labels"]])
    assert resumed.evaluate(data).loss == pytest.approx(expected, rel=1e-3)
