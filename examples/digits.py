"""Trains graphs/digits_mlp.onnxtxt on scikit-learn's handwritten digits, and prints held-out accuracy."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ortclip

MODEL = Path(__file__).parent.parent / "graphs/digits_mlp.onnxtxt"
EPOCHS, BATCH = 30, 32


def held_out_accuracy(optimizer: str, precision: str) -> float:
    images, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(np.float32(images / 16), digits, test_size=0.25, random_state=0)
    starts = range(0, len(x), BATCH)
    step = ortclip.transform(
        MODEL,
        loss="cross_entropy",
        optimizer={"name": optimizer, "lr": 0.02},
        schedule=ortclip.Schedule("cosine", warmup=20, total=EPOCHS * len(starts)),
        precision=precision,
    )
    trainer, random = ortclip.Trainer(step), np.random.default_rng(0)
    for _ in range(EPOCHS):
        order = random.permutation(len(x))
        for start in starts:
            rows = order[start : start + BATCH]
            trainer.step({"x": x[rows], "labels": y[rows]})

    with tempfile.TemporaryDirectory() as folder:
        trainer.export(f"{folder}/tuned.onnx")
        (logits,) = onnxruntime.InferenceSession(f"{folder}/tuned.onnx").run(None, {"x": x_test})
    return float((logits.argmax(1) == y_test).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=["adam", "adamw", "lamb", "sgd"])
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    given = parser.parse_args()
    runs = [(given.optimizer or "adamw", given.precision or "fp32")]
    for optimizer, precision in runs if given.optimizer or given.precision else [*runs, ("lamb", "fp16")]:
        print(f"{optimizer}, {precision}: held-out accuracy {held_out_accuracy(optimizer, precision):.1%}")
