"""Recurrent layers from real Keras and tf2onnx, which are installed in an environment of their own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortclip
from tests.support import infer

pytestmark = pytest.mark.slow
PACKAGES = ("tensorflow-cpu==2.22.1", "keras==3.16.0", "tf2onnx==1.17.0")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    python = folder / "environment/bin/python"
    subprocess.run([sys.executable, "-m", "venv", folder / "environment"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    subprocess.run([python, Path(__file__).with_name("keras_models.py"), folder], check=True)
    return folder


def test_a_step_of_sgd_is_keras_own(exports):
    for name in ("gru", "gru_reset_before", "masked_bidirectional_gru", "lstm", "simple_rnn"):
        theirs = np.load(exports / f"{name}.npz")
        step = ortclip.transform(exports / f"{name}.onnx", optimizer=ortclip.SGD(lr=0.5), max_norm=None)
        trainer = ortclip.Trainer(step)
        report = trainer.step({"x": theirs["x"], "labels": theirs["labels"]})
        np.testing.assert_allclose(
            [report.loss, report.grad_norm], [theirs["loss"], theirs["norm"]], 1e-5, err_msg=name
        )
        trainer.export(tuned := exports / f"{name}.tuned.onnx")
        [after] = infer(tuned, x=theirs["x"]).values()
        np.testing.assert_allclose(after, theirs["after"], atol=1e-5, err_msg=name)
