"""Tags on words, and several classes in a row."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

import ortclip
from tests.data.small import byte_tokenizer, class_names, encoder, json_lines, model_for, read, watched

TOKENS, TAGS = [["good,", "film"], ["a", "\u200b", "plot"]], [["B-PER", "I-PER"], ["O", "O", "B-PER"]]
NAMES = ["O", "B-PER", "I-PER"]
NUMBERS = [[NAMES.index(tag) for tag in row] for row in TAGS]
X = -100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("encoder"))


def conll(line, top=""):
    return top + "\n".join("".join(map(line.format, *row)) for row in zip(TOKENS, TAGS, strict=True))


FILES = {
    "a.jsonl": "".join(json.dumps({"tokens": x, "ner_tags": y}) + "\n" for x, y in zip(TOKENS, TAGS, strict=True)),
    "python.csv": pd.DataFrame({"tokens": TOKENS, "ner_tags": TAGS}).to_csv(),
    "spaces.csv": "tokens,ner_tags\n"
    + "".join(f'"{" ".join(x)}",{" ".join(y)}\n' for x, y in zip(TOKENS, TAGS, strict=True)),
    "a.conll": conll("{} NN I-NP {}\n", "-DOCSTART- -X- -X- O\n\n"),
    "a.txt": conll("{}\t{}\r\n", "# id = 1\n") + "\n\n",
}


@pytest.mark.parametrize("name", FILES)
def test_a_tag_is_on_the_first_token_of_its_word(name, model, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    for options in ({}, {"text": "tokens", "label": "ner_tags"}):
        batch, task, _ = read(model, tmp_path / name, **options)
        assert (task.kind, task.classes, task.head) == ("tags", ["B-PER", "I-PER", "O"], 3)
        assert batch["labels"].tolist() == [[X, 0, X, 1, X], [X, 2, 2, 0, X]]
        np.testing.assert_array_equal(batch["word_starts"], batch["labels"] != X)


def test_conllu(model, tmp_path):
    lines = ["# text", "1-2\tgood film" + "\t_" * 8, "1\tgood\t_\tADJ" + "\t_" * 6, "2\t#\t_\tSYM" + "\t_" * 6]
    (tmp_path / "a.conllu").write_text("\n".join(lines))
    batch, task, _ = read(model, tmp_path / "a.conllu", label="upos")
    assert (task.classes, batch["labels"].tolist()) == (["ADJ", "SYM"], [[X, 0, 1, X]])


def test_numbers_get_their_names_from_a_schema_or_the_user(model, tmp_path):
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "tags": datasets.List(datasets.ClassLabel(names=NAMES)),
    }
    rows = {"tokens": TOKENS, "tags": NUMBERS}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    for data, named, names in ((tmp_path / "a.parquet", (), NAMES), (rows, NAMES, NAMES), (rows, (), list("012"))):
        batch, task, _ = read(model, data, classes=named)
        assert (list(task.classes), batch["labels"].tolist()) == (names, [[X, 1, X, 2, X], [X, 0, 0, 1, X]])


def test_a_byte_level_tokenizer_gets_a_space_before_each_word(tmp_path):
    tokenizer = byte_tokenizer()
    batch = read(model_for(tokenizer, tmp_path, decoder=False), {"tokens": [["ab", "c"]], "tags": [["B-X", "O"]]})[0]
    assert tokenizer.decode(batch["input_ids"][0]) == "<s> ab c"


def test_a_tagger_keeps_its_head_and_tags_plain_text(model, tmp_path):
    watched(model, {"tokens": TOKENS, "tags": TAGS}, label="tags", classes=NAMES)
    tuned = model.with_name("tuned.onnx")
    assert class_names(tuned) == NAMES
    batch, task, _ = read(tuned, {"tokens": [["film"]], "tags": [["I-PER"]]})
    assert (task.head, batch["labels"].tolist()) == (None, [[X, 2, X]])
    batch, task, _ = read(tuned, {"text": ["good, film"]}, purpose="predict")
    assert (task.kind, task.classes, batch["word_starts"].tolist()) == ("tags", NAMES, [[0, 1, 0, 1, 0]])


@pytest.mark.parametrize(
    ("tokens", "tags", "message"),
    [
        (["a", "film"], ["O"], "row 3 of the column 'tags' .* one tag for each word of 'tokens'"),
        (["a"] * 15, ["O"] * 15, "row 3 of the column 'tokens' .* more than 16 tokens"),
        ([], [], "row 3 .* no words"),
        (["a"], [None], "row 3 .* no list of texts"),
        (["a"], [" "], "row 3 of the column 'tags' is empty"),
    ],
)
def test_bad_rows_are_named(tokens, tags, message, model, tmp_path):
    rows = ({"tokens": x, "tags": y} for x, y in zip([*TOKENS, tokens], [*TAGS, tags], strict=True))
    with pytest.raises(ortclip.Error, match=f"a.jsonl: {message}"):
        read(model, json_lines(tmp_path / "a.jsonl", *rows))


def test_lists_without_commas_and_lines_without_tags_are_refused(model, tmp_path):
    (tmp_path / "a.csv").write_text("tokens,tags\n['a' 'film'],['O' 'B-X']\n")
    with pytest.raises(ortclip.Error, match=r"row 1 .* no list in JSON"):
        read(model, tmp_path / "a.csv")
    (tmp_path / "a.conll").write_text("a O\n\nfilm\n")
    with pytest.raises(ortclip.Error, match="line 3 has 1 fields, but the first word has 2"):
        read(model, tmp_path / "a.conll")


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ([[], ["bug", "billing"], ["Bug"]], None),
        (["[]", "['bug', 'billing']", '["bug"]'], None),
        (["[]", "bug; billing", "bug"], "bce_with_logits"),
    ],
)
def test_several_classes_in_a_row(labels, loss, model):
    rows = {"text": ["a", "bad film", "bad"], "label": labels}
    assert watched(model, rows, label="label", loss=loss).batches[0]["labels"].tolist() == [[0, 0], [1, 1], [0, 1]]
    batch, task, _ = read(model.with_name("tuned.onnx"), {"text": ["a"], "label": ["billing"]}, purpose="evaluate")
    assert (task.kind, task.classes, batch["labels"].tolist()) == ("multi_label", ["billing", "bug"], [[1, 0]])
