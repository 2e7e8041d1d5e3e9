"""To predict and to evaluate, data is read as the model was tuned, and the task is the model's."""

import json

import numpy as np
import pytest

import ortclip
from tests.data.small import (
    TURNS,
    WORDS,
    byte_tokenizer,
    convolutional,
    encoder,
    model_for,
    read,
    reader_for,
    regressor,
    reviews,
    watched,
)
from tests.data.test_images import PICTURE, folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = encoder(tmp_path_factory.mktemp("classifier"))
    watched(model, reviews(8), text="review", label="mood", max_length=5)
    return model.with_name("tuned.onnx")


def test_a_tuned_model_knows_its_columns_classes_and_length(classifier):
    rows = {"id": [1, 2], "review": ["a good plot , so good", "bad"], "sample_weight": [1, 2]}
    batch, task, _ = read(classifier, rows, purpose="predict")
    assert (task.kind, task.classes, task.head) == ("classes", ["negative", "positive"], None)
    assert [WORDS[x] for x in batch["input_ids"][0]] == ["[CLS]", "a", "good", "plot", "[SEP]"]
    assert "labels" not in batch
    assert read(classifier, {"prompt": ["bad"]}, purpose="predict")[0]["input_ids"].shape == (1, 3)


def test_evaluation_keeps_the_order_of_the_model_and_refuses_other_classes(classifier):
    rows = {"review": ["good", "fine"], "mood": ["Positive", "1"]}
    assert read(classifier, rows, purpose="evaluate")[0]["labels"].tolist() == [1, 1]
    with pytest.raises(ortclip.Error, match=r"row 1 of the column 'mood' holds 'cat'. That is none of the classes"):
        read(classifier, rows | {"mood": ["cat", "dog"]}, purpose="evaluate")


def test_an_encoder_embeds_with_the_pooling_that_it_was_tuned_with(tmp_path):
    model, pairs = encoder(tmp_path), {"q": ["good", "bad"], "d": ["fine film", "dull"]}
    assert read(model, pairs, text="q", purpose="predict")[1].loss_settings == {"pooling": "mean"}
    watched(model, pairs, text=["q", "d"], loss={"name": "contrastive", "pooling": "first"})
    batch, task, _ = read(model.with_name("tuned.onnx"), pairs, text="d", purpose="predict")
    assert (task.kind, task.loss_settings["pooling"], batch["input_ids"].shape) == ("embeddings", "first", (2, 4))
    assert read(model.with_name("tuned.onnx"), pairs, purpose="evaluate")[0]["input_ids"].shape == (2, 2, 4)


def test_prompts_end_where_the_model_goes_on(tmp_path):
    tokenizer = byte_tokenizer(TURNS + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}")
    model, question = model_for(tokenizer, tmp_path), [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    answered = [*question, {"role": "assistant", "content": "Ho"}]
    for data in ({"messages": [question]}, {"messages": [answered]}, {"prompt": ["Hi"], "completion": ["Ho"]}):
        batch, task, _ = read(model, data, purpose="predict")
        assert (batch["input_ids"].tolist(), task.kind) == ([expected], "text")
    assert read(model, {"text": ["Hi"]}, purpose="predict")[0]["input_ids"].tolist() == [tokenizer("Hi").input_ids]
    for data in ({"text": ["Hi there"]}, {"prompt": ["Hi there"]}):
        with pytest.raises(ortclip.Error, match=r"row 1 .* more than 6 tokens"):
            read(model, data, purpose="predict", max_length=6)


def test_numbers_are_found_by_name_with_or_without_the_label(tmp_path):
    model, rows = regressor(tmp_path / "m.onnx"), {"a": [1, 2], "b": [3, 4], "c": [5, 6], "price": [1.5, 2.5]}
    watched(model, rows, label="price")
    for data in (rows, {name: rows[name] for name in "cab"}):
        batch, task, _ = read(tmp_path / "tuned.onnx", data, purpose="predict")
        assert (batch["x"].tolist(), task.kind) == ([[1, 3, 5], [2, 4, 6]], "amounts")


def test_a_folder_needs_no_classes_to_predict(tmp_path):
    photos, names = folder(tmp_path), {"id2label": {"0": "b", "1": "a"}}
    PICTURE.save(photos / "loose.png")
    (tmp_path / "config.json").write_text(json.dumps(names))
    model = convolutional(tmp_path / "m.onnx", classes=2)
    assert reader_for(model, purpose="predict").read(photos).names == ["a/1.png", "b/1.png", "loose.png"]
    assert reader_for(model, purpose="predict").read(photos / "loose.png").names == ["loose.png"]
    np.testing.assert_array_equal(read(model, photos, purpose="evaluate")[0]["labels"], [1, 0])
