"""Trains an export beside its module, and says whether they agree, or else whether the user was told."""

import contextlib
import copy
import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

import ortclip
from tests.models.exporters import export
from tests.models.idioms import assembled
from tests.support import infer

STEPS, LR = 3, 0.05
# What each kind of file has no trace of. There, one note says so.
_NEVER = {"frozen"}
_SCRIPT = {"detach", "detach-self", "detach-scale", "detach-clone", "straight-through", "reversal", "detached-weight"}
_SCRIPT |= {"no-grad", "codebook", "buffer", "running-mean", "blur"}
TRACELESS = {
    "dynamo-unoptimized": _NEVER,
    "dynamo": _NEVER | {"detach-clone"},
    "torchscript-training": _NEVER | _SCRIPT,
    "torchscript": _NEVER | _SCRIPT | {"scaled"},  # it looks like a Linear without a bias
}


def built(recipe, exporter):
    """The module in the mode that the exporter writes, and its input."""
    torch.manual_seed(0)
    module, x = assembled(*recipe)
    return module.train(exporter != "torchscript"), x


def exported(recipe, exporter):
    """None if PyTorch cannot export it."""
    module, x = built(recipe, exporter)
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return export(copy.deepcopy(module), {"x": x}, exporter)
    except (RuntimeError, ValueError):
        return None
    finally:
        logging.disable(logging.NOTSET)


def verdict(recipe, exporter, model):
    """One of "exact", "warned", "traceless", "refused" and "silently different", and the notes."""
    module, x = built(recipe, exporter)
    # TorchScript runs the module as it exports, which moves the running statistics.
    stored = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in model.graph.initializer}
    module.load_state_dict({name: t for name, t in stored.items() if ".running_" in name}, strict=False)
    with warnings.catch_warnings(action="ignore"):
        start, labels = copy.deepcopy(module).eval()(x).detach(), torch.randn_like(copy.deepcopy(module)(x))
    try:
        step = ortclip.transform(model, loss="mse", optimizer=ortclip.SGD(lr=LR), max_norm=None)
        trainer = ortclip.Trainer(step, "cpu", threads=1)
        for _ in range(STEPS):
            trainer.step({"x": x.numpy(), "labels": labels.numpy()})
    except ortclip.Error as error:
        return "refused", [str(error)]
    with tempfile.TemporaryDirectory() as folder:
        trainer.export(Path(folder) / "tuned.onnx")
        ours = infer(Path(folder) / "tuned.onnx", x=x.numpy())["logits"]
    optimizer = torch.optim.SGD(module.parameters(), lr=LR)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x), labels).backward()
        optimizer.step()
    theirs = module.eval()(x).detach()
    # How far the outputs have moved needs no parameter's name or layout.
    if np.linalg.norm(ours - theirs.numpy()) <= 1e-3 * (theirs - start).norm().item():
        return "exact", step.notes
    if any(note.startswith("Warning") for note in step.notes):
        return "warned", step.notes
    if TRACELESS[exporter] & set(recipe) and any("cannot show" in note for note in step.notes):
        return "traceless", step.notes
    return "silently different", step.notes
