"""Steps and checkpoints of format 1 must open in every later release. Never write those in graphs/ again."""

import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.support import ROOT, infer

FOLDER = ROOT / "graphs/format-1"
OPTIONS = {
    "lora": {"lora": ortclip.LoRA("*", rank=2, alpha=4)},
    "head": {"head": ortclip.Head(4), "train": "norm.*"},
    "window": {"accumulate": 4, "batch_norm": "train", "freeze": "hidden.*"},
}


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


def assert_continues_as_it_did(trainer, name, export):
    data, results = dict(np.load(FOLDER / "batch.npz")), np.load(FOLDER / "results.npz")
    assert_allclose([trainer.step(data).loss for _ in range(2)], results[f"{name}/losses"][:2], rtol=1e-5)
    assert trainer.load(FOLDER / f"{name}.checkpoint.safetensors") == {"epoch": 3}
    assert_allclose([trainer.step(data).loss for _ in range(6)], results[f"{name}/losses"][6:], rtol=1e-4)
    trainer.export(export)
    assert [node.op_type for node in onnx.load(export).graph.node] == list(results[f"{name}/operators"])
    assert_allclose(infer(export, x=data["x"])["logits"], results[f"{name}/logits"], atol=1e-4)
    assert_allclose(trainer.predict({"x": data["x"]})["logits"], results[f"{name}/logits"], atol=1e-4)


@pytest.mark.parametrize("name", [*OPTIONS, "target"])
def test_adapters_heads_targets_and_open_windows_continue_as_they_did(name, fused, tmp_path):
    trainer = ortclip.Trainer(FOLDER / f"{name}.onnx", "cpu", fused=fused)
    assert_continues_as_it_did(trainer, name, tmp_path / "tuned.onnx")
    assert ortclip.inspect(FOLDER / f"{name}.onnx").passed


@pytest.mark.parametrize("name", OPTIONS)
def test_a_format_1_checkpoint_fits_the_model_transformed_anew(name, tmp_path):
    step = ortclip.transform(FOLDER / "model.onnx", loss="cross_entropy", optimizer={"lr": 0.02}, **OPTIONS[name])
    assert_continues_as_it_did(ortclip.Trainer(step, "cpu"), name, tmp_path / "tuned.onnx")


STOPPED = {
    "table": ("model.onnx", "rows.csv", {"label": "kind"}),
    "texts": ("encoder", "reviews.csv", {"text": "review", "label": "mood"}),
}


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_of_e6553dd_ends_as_the_unbroken_one_did(name, tmp_path, monkeypatch):
    """It is given none of the transform's options, which the checkpoint records."""
    monkeypatch.chdir(shutil.copytree(ROOT / "graphs/e6553dd" / name, tmp_path / name))
    (model, data, options), results, records = STOPPED[name], dict(np.load("results.npz")), []
    options = options | {"epochs": 4, "batch_size": 8, "validation": 0.2, "keep_best": True, "patience": 9}
    ortclip.train(
        model, data, output="tuned.onnx", checkpoint="run.safetensors", resume=True, on_record=records.append, **options
    )
    assert_allclose([x["loss"] for x in records if "loss" in x], results.pop("losses")[7:], rtol=1e-4)
    scores = [x["validation_loss"] for x in records if "validation_loss" in x]
    assert_allclose(scores, results.pop("validation")[1:], rtol=1e-4)
    expected = results.pop("logits")
    assert_allclose(infer("tuned.onnx", **results)["logits"], expected, atol=1e-4)


def test_a_step_of_e6553dd_continues_evaluates_and_exports(fused, tmp_path):
    folder = ROOT / "graphs/e6553dd/table"
    results, trainer = np.load(folder / "step.results.npz"), ortclip.Trainer(folder / "step.onnx", "cpu", fused=fused)
    batch = {name: results[name] for name in ("x", "labels")}
    trainer.load(folder / "step.checkpoint.safetensors")
    assert_allclose([trainer.step(batch).loss for _ in range(5)], results["losses"][3:], rtol=1e-5)
    assert trainer.evaluate(batch).loss == pytest.approx(results["evaluation"], rel=1e-5)
    trainer.export(tmp_path / "tuned.onnx")
    assert_allclose(infer(tmp_path / "tuned.onnx", x=batch["x"])["logits"], results["logits"], atol=1e-5)
    assert "huber, delta=0.3\n" in str(ortclip.inspect(folder / "step.onnx"))


def test_a_stopped_run_of_e6553dd_that_is_fed_otherwise_now_goes_on_only_as_a_new_run(tmp_path, monkeypatch):
    """That release did not put sentence-transformers' prompt before a text."""
    monkeypatch.chdir(shutil.copytree(ROOT / "graphs/e6553dd/texts", tmp_path / "texts"))
    prompts = '{"prompts": {"mood": "the "}, "default_prompt_name": "mood"}'
    (tmp_path / "texts/encoder/config_sentence_transformers.json").write_text(prompts)
    (model, data, options), records = STOPPED["texts"], []
    options = options | {"batch_size": 8, "validation": 0.2, "output": "tuned.onnx", "steps": 9}
    with pytest.raises(ortclip.Error, match=r"an earlier release, which fed some data .* otherwise.*--state"):
        ortclip.train(model, data, checkpoint="run.safetensors", resume=True, **options)
    ortclip.train(model, data, state="run.safetensors", on_record=records.append, **options)
    ortclip.train(model, data, on_record=(fresh := []).append, **options)
    assert records[0]["loss"] < fresh[0]["loss"]
