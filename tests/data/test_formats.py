"""Awkward values, drawn from a seed and saved in every format, give the same batch from each."""

import csv
import gzip
import json

import datasets
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.data.small import byte_tokenizer, convolutional, json_lines, model_for, read
from tests.support import normal, parse

ROWS = 12
FLOATS = [1.234, -0.001, 1e-30, 3e20, 1234.567, 0.1, 2.0, 100.0]
IDS = [2**53 + 1, 2**63 - 1, -(2**63), 0, 1000, 123456789012345678]
PIECES = ['"', "'", ",", ";", "\t", "\n", "|", "\\", " ", "#", "é", "漢", "🌊", "null", "NaN", "1,5", "[", "{", "007"]


def in_every_format(rows, folder):
    names = list(rows[0])
    flat = [[json.dumps(x) if isinstance(x, list) else x for x in row.values()] for row in rows]
    for name, separator in {"t.csv": ",", "semicolons.csv": ";", "t.tsv": "\t"}.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([names, *flat])
        yield folder / name
    yield json_lines(folder / "t.jsonl", *rows)
    (folder / "t.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=1, ensure_ascii=False).encode()))
    yield folder / "t.json.gz"
    (folder / "parts").mkdir()
    for number, row in enumerate(rows):  # each with the types of its own values
        pq.write_table(pa.Table.from_pylist([row]), folder / f"parts/{number:02}.parquet")
    yield folder / "parts"
    pq.write_table(table := pa.Table.from_pylist(rows), folder / "t.parquet")
    yield from (folder / "t.parquet", table, datasets.Dataset(table), pd.DataFrame(rows), rows)
    yield {name: [row[name] for row in rows] for name in names}


def text(random):
    """Not with both a tab and a line end, which in TSV look like a row that a stray quote has swallowed."""
    drawn = "".join(random.choice(PIECES, 5)) + "x" + "".join(random.choice(PIECES, 2))
    return drawn.replace("\t", "") if "\n" in drawn else drawn


@pytest.mark.parametrize("seed", range(3))
def test_numbers(seed, tmp_path):
    random = np.random.default_rng(seed)
    graph = """g (float[n, 3] x, int64[n] id, float[n, 2] pair) => (float[n, 2] out) { out = MatMul(x, w) }"""
    onnx.save(parse(graph, w=normal(3, 2)), tmp_path / "m.onnx")
    x, ids, kinds = random.choice(FLOATS, (ROWS, 5)), random.choice(IDS, ROWS), random.permutation(ROWS) % 2
    rows = [
        {"a": int(a) if a in (2, 100) else a, "A": b, "Y": c, "id": id_, "pair": pair, "y": ["no", "yes"][kind]}
        for (a, b, c, *pair), id_, kind in zip(x.tolist(), ids.tolist(), kinds, strict=True)
    ]
    expected = {"x": np.float32(x[:, :3]), "id": ids, "pair": np.float32(x[:, 3:]), "labels": kinds}
    for data in in_every_format(rows, tmp_path):
        batch = read(tmp_path / "m.onnx", data, label="y")[0]
        assert {name: x.tolist() for name, x in batch.items()} == {n: x.tolist() for n, x in expected.items()}, data


@pytest.mark.parametrize("seed", range(3))
def test_texts(seed, tmp_path):
    random, tokenizer = np.random.default_rng(seed), byte_tokenizer()
    model, rows = model_for(tokenizer, tmp_path), [{"text": text(random), "label": n % 2} for n in range(ROWS)]
    expected = tokenizer([row["text"] for row in rows], padding=True).input_ids
    for data in in_every_format(rows, tmp_path):
        assert read(model, data)[0]["input_ids"].tolist() == expected, data


@pytest.mark.parametrize("seed", range(2))
def test_chats(seed, tmp_path):
    random, tokenizer, chats = np.random.default_rng(seed), byte_tokenizer(), []
    for number in range(ROWS // 2):
        function = {"name": "f", "arguments": {f"key{number}": [text(random), IDS[number]][number % 2]}}
        turns = [{"role": role, "content": text(random)} for role in ("user", "assistant", "tool", "assistant")]
        chats.append([turns[0], turns[1] | {"tool_calls": [{"function": function}]}, *turns[2:]])
    model, expected = model_for(tokenizer, tmp_path), tokenizer.apply_chat_template(chats, padding=True).input_ids
    rows = [{"row": number, "messages": chat} for number, chat in enumerate(chats)]
    for data, batch in (batches := [(data, read(model, data)[0]) for data in in_every_format(rows, tmp_path)]):
        assert batch["input_ids"].tolist() == expected, data
        assert_array_equal(batch["labels"], batches[0][1]["labels"])


@pytest.mark.parametrize("seed", range(2))
def test_images(seed, tmp_path):
    random, model = np.random.default_rng(seed), convolutional(tmp_path / "m.onnx")
    grey = random.choice([0, 1, 127, 254, 255], (8, 8)).astype(np.uint8)
    plain, deep = Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257)
    forms = {
        **{f"{mode}.png": plain.convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")},
        **{f"{mode}.tiff": plain.convert(mode) for mode in ("L", "RGB", "CMYK")},
        **{f"plain.{suffix}": plain for suffix in ("bmp", "gif", "pgm", "webp")},
        **{f"deep.{suffix}": deep for suffix in ("png", "tiff", "pgm")},
        "colour.ppm": plain.convert("RGB"),
    }
    for name, image in forms.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        image.save(tmp_path / "photos" / name / name, lossless=True)
    pixels = read(model, tmp_path / "photos", image_mean=0, image_std=1)[0]["pixels"]
    np.testing.assert_allclose(pixels, np.broadcast_to(grey / 255, (len(forms), 3, 8, 8)), atol=1e-7)
