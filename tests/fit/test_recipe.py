"""The precision that a run chooses where the user names none."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ortclip
from ortclip.backends.cpu.backend import Cpu
from ortclip.format.signature import entries_of
from tests.data.small import convolutional, encoder, regressor, reviews
from tests.support import mlp, mlp_batch, normal

TEXTS = {"text": "review", "label": "mood"}


@pytest.fixture
def precision_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder(tmp_path / "encoder")
    pd.DataFrame(reviews(40)).assign(stars=normal(40)).to_csv("reviews.csv", index=False)

    def train(model="encoder", data="reviews.csv", is_fast=True, **options):
        monkeypatch.setattr(Cpu, "has_fast_bfloat16", lambda self, fused: is_fast)
        options = {"steps": 2, "provider": "cpu", "output": "tuned.onnx", "checkpoint": "run.safetensors"} | options
        notes = ortclip.train(model, data, **options).notes
        return entries_of(Path("run.safetensors"))["settings"]["precision"], any("Recipe: bfloat16" in x for x in notes)

    return train


def test_texts_train_in_bfloat16_where_it_is_fast(precision_of):
    assert precision_of(**TEXTS) == ("bf16", True)
    assert precision_of(**TEXTS, is_fast=False) == ("fp32", False)
    assert precision_of(**TEXTS, precision="fp32") == ("fp32", False)


def test_images_do_too(precision_of, tmp_path):
    for index, name in enumerate(["cat", "dog"] * 2):
        Path("pets", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8, 3), 50 * index, np.uint8)).save(f"pets/{name}/{index}.png")
    assert precision_of(convolutional(tmp_path / "cnn.onnx", classes=2), "pets") == ("bf16", True)


def test_arrays_features_and_amounts_keep_float32(precision_of, tmp_path):
    assert precision_of(mlp(), mlp_batch()) == ("fp32", False)
    assert precision_of(text="review", label="stars") == ("fp32", False)
    pd.DataFrame(normal(40, 3), columns=list("abc")).assign(label=[0, 1] * 20).to_csv("rows.csv", index=False)
    assert precision_of(regressor(tmp_path / "mlp.onnx", outputs=2), "rows.csv") == ("fp32", False)


@pytest.mark.parametrize("was_fast", [False, True])
def test_a_resumed_run_keeps_its_precision_on_another_machine(precision_of, was_fast):
    first, _ = precision_of(**TEXTS, is_fast=was_fast)
    assert precision_of(**TEXTS, is_fast=not was_fast, steps=4, resume=True) == (first, False)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="Linux tells the processor's instructions")
def test_the_cpu_knows_its_instructions():
    assert Cpu().has_fast_bfloat16(None) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    assert not Cpu().has_fast_bfloat16(False)
