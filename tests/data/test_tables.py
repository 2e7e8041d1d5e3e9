"""A table as people save it gives the clean file's numbers, or a message with the cause, the column and the row."""

import gzip
import json

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal

import ortclip
from tests.data.small import class_names, json_lines, read, regressor, watched
from tests.support import mlp, mlp_batch, parse, same_bits

COLUMNS = {"size": [1.5, -2.25, 1234.5], "rooms": [3, 4, 1200], "age": [0.125, 7.0, 8.0], "price": [10.5, 20.0, 0.25]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
CLEAN = "size,rooms,age,price\n1.5,3,0.125,10.5\n-2.25,4,7,20\n1234.5,1200,8,0.25\n"
SEMICOLONS = CLEAN.replace(",", ";")
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return regressor(tmp_path_factory.mktemp("model") / "mlp.onnx")


def check(batch):
    assert_array_equal(batch["x"], np.float32([COLUMNS[name] for name in ("size", "rooms", "age")]).T)
    assert_array_equal(batch["labels"], COLUMNS["price"])


FILES = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "mark and CRLF.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decimal commas.csv": SEMICOLONS.replace(".", ","),
    "thousands.csv": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("1200", "1.200"),
    "quoted thousands.csv": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "case and spaces.csv": CLEAN.replace("price", "PRICE ").replace(",", ", "),
    "empty rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title.csv": "Houses, sold in May\n\n" + SEMICOLONS,
    "padded title.csv": "Houses,,,\n,,,\n" + CLEAN,
    "joined [1]*.csv": CLEAN.replace("\n-2", "\nsize,rooms,age,price\n-2"),
    "index.csv": pd.DataFrame(COLUMNS).to_csv(),
    "rows.jsonl": "\ufeff" + JSON_LINES.replace("price", "Price").replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it(name, model, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    check(read(model, tmp_path / name, label="price")[0])


def test_other_encodings_compression_and_parquet(model, tmp_path):
    (tmp_path / "wide.txt").write_text(CLEAN, "utf-16")
    with pytest.raises(ortclip.Error, match=r"not UTF-8.*--encoding"):
        read(model, tmp_path / "wide.txt", label="price")
    check(read(model, tmp_path / "wide.txt", label="price", encoding="utf-16")[0])
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    check(read(model, tmp_path / "t.csv.gz", label="price")[0])
    pd.DataFrame(COLUMNS, index=[7, 3, 5]).to_parquet(tmp_path / "t[1].parquet")
    check(read(model, tmp_path / "t[1].parquet", label="price")[0])
    (shards := tmp_path / "year=2020").mkdir()
    for number, rows in enumerate((ROWS[:1], ROWS[1:])):
        pq.write_table(pa.Table.from_pylist(rows), shards / f"{number}.parquet")
    check(read(model, shards, label="price")[0])


def test_a_damaged_archive_is_named(model, tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:10] + b"\xff" * 99)
    with pytest.raises(ortclip.Error, match=r"t\.csv\.gz: cannot be read"):
        read(model, tmp_path / "t.csv.gz", label="price")


class Dicts(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return {name: torch.tensor(float(value)) for name, value in ROWS[row].items()}


@pytest.mark.parametrize("data", [pd.DataFrame(COLUMNS, index=[7, 3, 5]), pa.table(COLUMNS), COLUMNS, ROWS, Dicts()])
def test_tables_in_memory(data, model):
    check(read(model, data, label="price")[0])


def test_a_hugging_face_dataset_gives_its_order_and_its_class_names(model):
    import datasets

    check(read(model, datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0]), label="price")[0])
    data = datasets.Dataset.from_dict({**COLUMNS, "price": ["low", "high", "mid"]}).class_encode_column("price")
    batch, task, _ = read(model, data, label="price")
    assert [task.classes[index] for index in batch["labels"]] == ["low", "high", "mid"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("price", "cost"), "no column 'price'. It has 'size', 'rooms', 'age', 'cost'"),
        (CLEAN.replace(",4,", ",,"), "row 2 of the column 'rooms' is empty"),
        (CLEAN.replace(",4,", ",four,"), "row 2 of the column 'rooms' holds 'four'. That is no number"),
        (CLEAN.replace(",4,", ",1e99,"), "row 2 of the column 'rooms' holds '1e99'. That is no finite float32"),
        (CLEAN.replace(",20", ",n/a"), "row 2 of the column 'price' holds 'n/a'. Most labels are numbers"),
        (CLEAN.replace("-2.25", "-2,25"), "row 2 has more cells than the header's 4"),
        (CLEAN + "Total\n", "row 4 of the column 'size' holds 'Total'"),
        (SEMICOLONS.replace("2.25", "2,25"), "row 2 of the column 'size' holds '-2,25'. Other numbers have .*'.'"),
        ("a;b;c;price\n1;2;3;4\n1;2,500;3;5\n", "row 2 of the column 'b' holds '2,500'.*--decimal"),
        ("id,a,b,c,price\n1,2,3,4,5.5\n", "4 values a row in 'id', 'a', 'b', 'c', but .* takes 3.*--feature"),
        ("a,b,c,Price,PRICE\n1,2,3,4,5\n", "several columns that 'price' could mean"),
        ("a,b,c,price\n", "has no rows"),
        ("", "is empty"),
        ("a;b;c;price\n1;2;3;250.000\n", "row 1 of the column 'price' holds '250.000'.*--decimal"),
        ('a,b,c,price\n"1" inch,2,3,4.5\n', "line 2 has a cell that begins with a quote"),
        ('a\tb\tc\tprice\n"1\t2\t3\t4.5\n2"\t3\t4\t5.5\n', "row 1 has a quote that is closed only in a later row"),
        pytest.param(CLEAN + "1,2,3," + "4" * 2**22 + "\n", "more than 2 MiB", id="long row", marks=pytest.mark.slow),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message, model, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ortclip.Error, match=f"t.csv: .*({message})"):
        read(model, tmp_path / "t.csv", label="price")


def test_the_options_settle_what_is_ambiguous(model, tmp_path):
    (tmp_path / "t.csv").write_text("id;a;b;c;price\n0;1;2,500;3;5\n")
    for decimal, value in ((",", 2.5), (".", 2500)):
        batch = read(model, tmp_path / "t.csv", label="price", features=["c", "B", "a"], decimal=decimal)[0]
        assert_array_equal(batch["x"], [[3, value, 1]])


def test_the_features_show_the_decimal_mark_of_the_labels(model, tmp_path):
    (tmp_path / "t.csv").write_text("a;b;c;price\n1,5;2;3;250.000\n2;3;4;99.500\n")
    assert_array_equal(read(model, tmp_path / "t.csv", label="price", loss="mse")[0]["labels"], [250_000, 99_500])


def test_columns_go_to_the_inputs_of_their_names(tmp_path):
    graph = """m (float[batch, 2] point, int64[batch] shop, float[batch, 2] rest) => (float[batch, 2] y) {
        e = Gather(shops, shop)
        y = Sum(point, e, rest)
    }"""
    onnx.save(parse(graph, shops=np.zeros((9, 2), np.float32)), tmp_path / "m.onnx")
    (tmp_path / "t.csv").write_text('a,Shop,point,b,label\n1,7,"[2, 3]",4,"[5, 6.5]"\n')
    batch = read(tmp_path / "m.onnx", tmp_path / "t.csv")[0]
    expected = {"point": [[2, 3]], "shop": [7], "rest": [[1, 4]], "labels": [[5, 6.5]]}
    assert {name: array.tolist() for name, array in batch.items()} == expected


def labelled(labels, outputs, tmp_path, **options):
    model = regressor(tmp_path / "m.onnx", 1, outputs)
    return read(model, {"x": [0.0] * len(labels), "label": labels}, **options)


@pytest.mark.parametrize(
    ("labels", "outputs", "loss", "classes", "head", "encoded"),
    [
        (
            ["positive", " Positive", "negative", "positive.\u200b"],
            2,
            "cross_entropy",
            ["negative", "positive"],
            None,
            [1, 1, 0, 1],
        ),
        (["b", "c", "a"], 5, "cross_entropy", ["a", "b", "c"], 3, [1, 2, 0]),
        (["10", "9", "1.0", "1"], 30, "cross_entropy", ["1", "9", "10"], 3, [2, 1, 0, 0]),
        ([1, 2, 3], 3, "cross_entropy", ["1", "2", "3"], None, [0, 1, 2]),
        ([0, 2, -100], 3, "cross_entropy", ["0", "1", "2"], None, [0, 2, -100]),
        ([True, False], 1, "bce_with_logits", ["false", "true"], None, [1, 0]),
        ([3, 250000], 1, "mse", [], None, [3, 250000]),
        ([0.5, 2.0], 4, "mse", [], 1, [0.5, 2]),
    ],
)
def test_the_labels_decide_the_loss_and_the_head(labels, outputs, loss, classes, head, encoded, tmp_path):
    batch, task, _ = labelled(labels, outputs, tmp_path)
    assert (task.loss, list(task.classes), task.head, batch["labels"].tolist()) == (loss, classes, head, encoded)


def test_a_model_keeps_its_head_and_its_order_for_classes_that_it_knows(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}))
    batch, task, _ = labelled(["negative", "positive"], 2, tmp_path)
    assert (batch["labels"].tolist(), task.head) == ([1, 0], None)
    assert labelled(["cat", "dog"], 2, tmp_path)[1].head == 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "A", "a", "b"], "row 2 .* holds 'A'. Other rows have 'a'"),
        (["yes", "no", "N/A"], "row 3 .* missing label"),
        (["yes", "YES"], "only the class 'yes'"),
        ([f"name {n}" for n in range(50)], "too many for classes"),
        (["b", '["a", "b"]', "b"], "row 2 .* several classes in a row"),
        (["$5", "$7.50", "$9"], "row 1 .* write the number alone"),
    ],
)
def test_doubtful_labels_are_refused(labels, message, tmp_path):
    with pytest.raises(ortclip.Error, match=message):
        labelled(labels, 2, tmp_path)


def test_a_label_that_may_be_misspelt_is_named(tmp_path):
    assert "two have the labels 'postive'" in labelled(["positive", "negative"] * 10 + ["postive"], 3, tmp_path)[2]


def test_named_classes_stay_apart_and_in_order(tmp_path):
    assert labelled(["a", "A", "B"], 3, tmp_path, classes=["b", "a", "A"])[0]["labels"].tolist() == [1, 2, 0]


def trainer():
    return ortclip.Trainer(ortclip.transform(mlp(), loss="cross_entropy"))


def test_a_table_and_a_dataset_train_as_their_arrays_do(tmp_path, monkeypatch):
    monkeypatch.setattr("ortclip.data.spool._BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("ortclip.data.tables.ROWS_IN_PIECE", 16)
    arrays = mlp_batch(100)
    frame = pd.DataFrame(arrays["x"]).assign(kind=np.array(["ant", "bee", "cow"])[arrays["labels"]])
    dataset = torch.utils.data.TensorDataset(*map(torch.tensor, arrays.values()))
    trainers = trainer(), trainer(), trainer()
    for one, data, options in zip(trainers, (arrays, frame, dataset), ({}, {"label": "kind"}, {}), strict=True):
        ortclip.train(one, data, epochs=2, validation=0.2, **options)
        assert same_bits(one.weights(), trainers[0].weights())
    trainers[1].export(tmp_path / "tuned.onnx")
    assert class_names(tmp_path / "tuned.onnx") == ["ant", "bee", "cow"]


def test_validation_data_follows_the_training_data(tmp_path):
    model, output = regressor(tmp_path / "m.onnx", 2, 2), tmp_path / "tuned.onnx"
    data = {"a": [1, -1] * 8, "b": [0, 0] * 8, "kind": ["up", "down"] * 8}
    held = {"b": [0], "kind": ["Up"], "a": [1]}
    run = ortclip.train(model, data, label="kind", validation=held, validate_every=1000, output=output)
    assert run.validation.accuracy == 1
    with pytest.raises(ortclip.Error, match=r"row 1 .* 'left'. That is none of the classes 'down', 'up'"):
        ortclip.train(model, data, label="kind", validation={"a": [0], "b": [0], "kind": ["left"]}, output=output)


def test_a_tuned_model_remembers_the_order_of_its_columns(model, tmp_path):
    ortclip.train(model, COLUMNS, label="price", steps=2, output=tmp_path / "tuned.onnx")
    check(read(tmp_path / "tuned.onnx", {"id": [1, 2, 3], **dict(reversed(COLUMNS.items()))}, label="price")[0])


def test_a_json_number_is_never_read_as_grouped_digits(model, tmp_path):
    rows = [{"a": 1.234, "b": "0,5", "c": 1, "label": 0.5}, {"a": 2.125, "b": "1,5", "c": 2, "label": 7}]
    batch = read(model, json_lines(tmp_path / "t.jsonl", *rows))[0]
    assert_array_equal(batch["x"], np.float32([[1.234, 0.5, 1], [2.125, 1.5, 2]]))
    with pytest.raises(ortclip.Error, match="Other numbers have the decimal mark"):
        read(model, json_lines(tmp_path / "t.jsonl", rows[0], rows[1] | {"a": "2,5"}))


def test_a_test_split_is_never_trained_on(model, tmp_path):
    for split in ("train", "test"):
        pd.DataFrame(COLUMNS).to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    for data in (tmp_path, COLUMNS | {"split": ["train", "train", "test"]}):
        with pytest.raises(ortclip.Error, match="holds several splits"):
            read(model, data, label="price", features=["size", "rooms", "age"])


def test_a_folder_above_the_tables_is_not_taken_for_images(model, tmp_path):
    (tmp_path / "data").mkdir()
    pd.DataFrame(COLUMNS).to_parquet(tmp_path / "data/train.parquet")
    with pytest.raises(ortclip.Error, match="has no Parquet files, nor images"):
        read(model, tmp_path, label="price")


def test_what_is_not_used_is_named_or_refused(model):
    options = {"label": "price", "features": ["size", "rooms", "age"]}
    notes = read(model, COLUMNS | {"street": list("abc")}, **options, max_length=9, separator=";")[2]
    assert "not used: 'street'" in notes and "'max_length', 'separator' do not apply" in notes
    with pytest.raises(ortclip.Error, match="'sample_weight', which this run's loss cannot use"):
        read(model, COLUMNS | {"sample_weight": [1, 0, 2]}, **options)
    with pytest.warns(UserWarning, match="no input for the arrays 'ids'"):
        ortclip.train(trainer(), mlp_batch() | {"ids": np.arange(16)})
    with pytest.raises(ortclip.Error, match="'loss_mask', which the step cannot use"):
        ortclip.train(trainer(), mlp_batch() | {"loss_mask": np.ones(16)})


def test_the_classes_of_a_files_schema_keep_their_names_and_their_order(tmp_path):
    import datasets

    data = datasets.Dataset.from_dict({"x": [0.0] * 3, "label": [2, 0, 2]})
    data.cast_column("label", datasets.ClassLabel(names=["low", "mid", "high"])).to_parquet(tmp_path / "t.parquet")
    batch, task, _ = read(regressor(tmp_path / "m.onnx", 1, 3), tmp_path / "t.parquet")
    assert (task.classes, task.head, batch["labels"].tolist()) == (["low", "mid", "high"], None, [2, 0, 2])


def test_lists_of_a_schemas_classes_are_no_amounts(tmp_path):
    import datasets

    data = datasets.Dataset.from_dict({"x": [0.0] * 2, "label": [[2], [0]]})
    data = data.cast_column("label", datasets.Sequence(datasets.ClassLabel(names=["joy", "fear", "awe"])))
    batch, task, _ = read(regressor(tmp_path / "m.onnx", 1, 1), data)
    assert (task.loss, task.head, batch["labels"].tolist()) == ("bce_with_logits", 3, [[0, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [([-1, 0, 1, 2], "row 1 .* -1 often marks a missing label"), (["bug", "billing,bug"], "row 2 .* several classes")],
)
def test_labels_that_would_cost_the_head_or_join_classes_are_refused(labels, message, tmp_path):
    with pytest.raises(ortclip.Error, match=message):
        labelled(labels, 3, tmp_path)


def test_a_head_of_many_numbered_classes_stays_and_no_names_outlive_their_head(tmp_path):
    def data(labels):
        return {"x": [0.0] * len(labels), "label": labels}

    first, tuned = tmp_path / "first.onnx", tmp_path / "tuned.onnx"
    watched(regressor(tmp_path / "m.onnx", 1, 150), data(list(range(1, 151)) * 2), label="label", output=first)
    watched(first, data(list(range(1, 121)) * 2), label="label")
    assert class_names(tuned) == [str(number) for number in range(1, 151)]
    ortclip.transform(first, head=150).export(tuned)
    assert "id2label" not in str(onnx.load(tuned).metadata_props)
    watched(regressor(tmp_path / "m.onnx", 1, 1), data(["no", "yes"]), label="label", output=first)
    watched(first, data([0.5, 7.5]), label="label")
    assert "id2label" not in str(onnx.load(tuned).metadata_props)
