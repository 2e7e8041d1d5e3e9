"""Trains one small transformer with stages taken away, and plots what happens to docs/why-stages.png.

The task is to reverse a sequence of tokens. Each variant gets the same weights and batches under three conditions:
as it is; with a loss 65,536 times smaller, as a mean over that many more tokens would make each token's gradient;
and with one batch in 25 whose loss is 1000 times too large, as a corrupt example would make it.
"""

import io
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnx
import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op
from torch import nn

import ortclip

TOKENS, LENGTH, WIDTH, STEPS, SEEDS = 16, 8, 32, 400, 3
VARIANTS = {
    "float32": {"precision": "fp32"},
    "float16, every stage": {"precision": "fp16"},
    "float16, no loss scale": {"precision": "fp16", "loss_scale": None},
    "float16, no clip": {"precision": "fp16", "max_norm": None},
    "float32, no clip": {"precision": "fp32", "max_norm": None},
}
# The factor on the loss, and on every 25th batch's beside that.
CONDITIONS = {"ordinary": (1.0, 1.0), "small gradients": (2.0**-16, 1.0), "rare spikes": (1.0, 1000.0)}


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids):
        return self.head(self.layer(self.tokens(ids) + self.positions)).flatten(0, 1)


@script()
def weighted(logits, labels: INT64["tokens"], factor: FLOAT[1]):  # noqa: F821
    picked = op.GatherElements(op.LogSoftmax(logits), op.Unsqueeze(labels, [1]), axis=1)
    return -op.ReduceMean(picked * factor, keepdims=0)


def exported(seed):
    torch.manual_seed(seed)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(32, LENGTH, dtype=torch.long),)
        options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
        torch.onnx.export(Reverser(), example, file, input_names=["ids"], output_names=["logits"], **options)
    return onnx.load_model_from_string(file.getvalue())


def losses(model, seed, options, factor, spike):
    # Epsilon and max_norm shrink with the loss, so that only the precision can tell the conditions apart.
    settings = {"optimizer": ortclip.AdamW(lr=3e-3, eps=1e-8 * factor), "max_norm": factor, "clip_eps": 1e-6 * factor}
    trainer = ortclip.Trainer(ortclip.transform(model, loss=weighted, **settings | options), "cpu", threads=1)
    random, curve = np.random.default_rng(seed), []
    for step in range(STEPS):
        ids = random.integers(TOKENS, size=(32, LENGTH))
        weight = factor * (spike if step % 25 == 12 else 1)
        curve.append(trainer.step({"ids": ids, "labels": ids[:, ::-1].ravel(), "factor": [weight]}).loss / weight)
    return curve


def main():
    models = [exported(seed) for seed in range(SEEDS)]
    figure, axes = plt.subplots(1, len(CONDITIONS), figsize=(12, 3.4), sharey=True, layout="constrained")
    for axis, (condition, stress) in zip(axes, CONDITIONS.items(), strict=True):
        for (variant, options), style in zip(VARIANTS.items(), ["-", "--", "-", "-", ":"], strict=True):
            curves = np.array([losses(model, seed, options, *stress) for seed, model in enumerate(models)])
            ends = curves[:, -20:].mean(1)
            print(f"{condition:16} {variant:24} {np.median(ends):.2g} ({ends.min():.2g} to {ends.max():.2g})")
            axis.semilogy(np.median(curves, 0), style, label=variant, linewidth=1.2)
        axis.set(title=condition, xlabel="step")
    axes[0].set(ylabel=f"cross-entropy, median of {SEEDS} seeds")
    axes[0].legend()
    figure.savefig(Path(__file__).parent.parent / "docs/why-stages.png", dpi=90)


if __name__ == "__main__":
    main()
