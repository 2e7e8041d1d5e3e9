"""The files under graphs/ort-training, and what onnxruntime-training computed from them."""

import shutil
import types
from pathlib import Path

import numpy as np

from tests.support import ROOT

GRAPHS = ROOT / "graphs" / "ort-training"
MODELS = ("mlp", "cnn", "bert")


def section(file, name):
    with np.load(file) as arrays:
        if name in arrays:
            return arrays[name]
        return {key.removeprefix(f"{name}/"): arrays[key] for key in arrays if key.startswith(f"{name}/")}


def recorded(model, name, kind="artifacts"):
    return section(GRAPHS / model / f"{kind}.npz", name)


def artifacts(model="mlp"):
    return GRAPHS / model / "artifacts"


def copied(folder, model="mlp"):
    return shutil.copytree(artifacts(model), folder / "artifacts")


def ported_script():
    """old_script.py, with its import changed."""
    module, text = types.ModuleType("ported"), Path(__file__).with_name("old_script.py").read_text()
    exec(text.replace("from onnxruntime.training import", "from ortclip.training import"), vars(module))
    return module


def largest_difference(actual, expected):
    """Over every tensor of `expected`."""
    assert expected
    return max(float(np.abs(actual[name] - array).max()) for name, array in expected.items())


def first_gradients(trainer):
    """After one step of Adam without a clip, m is a tenth of the gradient."""
    state = trainer.state()
    return {name: state[f"ortclip/m/{name}"].astype(np.float64) * 10 for name in trainer.weights()}
