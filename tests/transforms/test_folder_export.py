"""`-o FOLDER/` gives a model with settings that are true of it, and loses nothing."""

import json
import os
import shutil

import numpy as np
import pytest
import transformers

import ortclip
from tests.data.small import encoder, json_lines, reviews, tokenizer
from tests.support import infer

CONFIG = {"model_type": "bert", "architectures": ["BertModel"], "id2label": {"0": "old"}, "hidden_size": 16}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder(folder := tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "modules.json").write_text("[]")
    (folder / "private.txt").write_text("not the model's")
    data = json_lines(tmp_path / "reviews.jsonl", *reviews(8))
    usual = {"text": "review", "label": "mood", "steps": 2, "output": "tuned/"}
    return lambda model="model", **options: ortclip.train(model, data, **usual | options)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_folder_has_the_layout_and_a_true_config_and_trains_again(tmp_path, job, run):
    arguments = ["train", "model", "--data", "reviews.jsonl", "--text", "review", "--label", "mood", "--steps", "2"]
    for _ in range(2):  # the default checkpoint goes with the output
        assert not run(*arguments, "-o", "tuned/")[0]
    expected = {".ortclip.json", "config.json", "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"}
    assert contents(tmp_path / "tuned").keys() == expected
    job("tuned", output="again/")
    for name in ("tuned", "again"):
        config = transformers.AutoConfig.from_pretrained(name)
        assert config.architectures == ["BertForSequenceClassification"]
        assert (config.id2label, config.label2id) == ({0: "negative", 1: "positive"}, {"negative": 0, "positive": 1})
    ids = np.ones((1, 3), np.int64)
    assert infer("again/onnx/model.onnx", input_ids=ids, attention_mask=ids, token_type_ids=ids)["logits"].shape == (
        1,
        2,
    )


def test_a_file_warns_of_the_settings_beside_it(job):
    with pytest.warns(UserWarning, match=r"config.json: is not true of new.onnx in 'id2label', 'architectures'"):
        job(output="model/onnx/new.onnx")


def test_a_given_tokenizer_replaces_the_models(tmp_path, job):
    tokenizer(tmp_path / "other", model_max_length=9)
    job(tokenizer="other")
    assert json.loads((tmp_path / "tuned/tokenizer_config.json").read_text())["model_max_length"] == 9


def test_only_the_earlier_model_is_replaced(tmp_path, job):
    job()
    (tmp_path / "tuned/notes").mkdir()
    (tmp_path / "tuned/notes/a.txt").write_text("mine")
    (tmp_path / "tuned/model_quantized.onnx").write_text("mine too")
    (tmp_path / "model/onnx/model.onnx").rename(tmp_path / "model/model.onnx")
    with pytest.warns(UserWarning, match="also holds 'model_quantized.onnx'"):
        job(output=tmp_path / "tuned", log="tuned/log.jsonl", checkpoint="tuned/run.safetensors")
    now = contents(tmp_path / "tuned")
    assert (now["notes/a.txt"], now["model_quantized.onnx"], now["log.jsonl"].count(b"\n")) == (b"mine", b"mine too", 2)
    assert {"model.onnx", "run.safetensors"} <= now.keys() and "onnx/model.onnx" not in now
    assert not list(tmp_path.rglob(".ortclip[-.]*-*"))


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("model/", "is also an input"),
        ("model/onnx", "the model's own folder"),
        ("reviews.jsonl/", "is a file"),
        ("project", "is no model's folder, and would lose 'config.json'"),
        ("no/tuned/", "does not exist"),
    ],
)
def test_a_folder_that_is_not_to_be_replaced_is_refused_before_training(tmp_path, job, output, problem):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text("{}")
    before, records = contents(tmp_path), []
    with pytest.raises(ortclip.Error, match=problem):
        job(output=output, on_record=records.append)
    assert contents(tmp_path) == before and not records


def test_the_working_folder_takes_a_model_and_stays(tmp_path, job, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir("here")
    job("../model", output=".")
    assert os.path.isfile("onnx/model.onnx")
    with pytest.raises(ortclip.Error, match="cannot be replaced in one step"):
        job("../model", output=".")


def test_a_stored_step_finds_its_model(tmp_path, job, run):
    assert not run("transform", "model", "--head", "3", "--loss", "cross_entropy")[0]
    assert not run("export", "model.train.onnx", "-o", "a/")[0]
    assert len(transformers.AutoConfig.from_pretrained("a").id2label) == 3
    shutil.move("model", "moved")
    assert "--model" in run("export", "model.train.onnx", "-o", "b/")[2]
    assert not run("export", "model.train.onnx", "-o", "b/", "--model", "moved")[0]
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
