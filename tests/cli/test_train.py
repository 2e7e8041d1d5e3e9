"""From files to a model that plain onnxruntime loads, and that beats the untuned one on rows that it has not seen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
import sklearn.metrics
import transformers
from PIL import Image
from scipy.special import log_softmax

import ortclip
from ortclip.data.model_files import find_model
from tests.data.small import (
    BAD,
    GOOD,
    OTHER,
    WORDS,
    bigrams,
    class_names,
    convolutional,
    encoder,
    regressor,
    reviews,
)
from tests.support import ROOT, infer, mlp, mlp_batch, normal, parse

TEXT = ("--data", "reviews.csv", "--text", "review", "--label", "mood")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client, and records which files were asked for."""
    asked = []
    encoder(tmp_path / "cache")
    pd.DataFrame(reviews(200)).to_csv(tmp_path / "reviews.csv", index=False)

    def snapshot_download(name, allow_patterns):
        if name != "owner/encoder":
            raise OSError("404")
        asked.extend(allow_patterns)
        return tmp_path / "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return asked


def test_texts(run, hub, tmp_path):
    code, out, told = run("train", "owner/encoder", *TEXT, "--validation", "0.1", "-o", "tuned.onnx")
    assert code == 0, told
    assert "Validation on 20 rows" in out and "F1" in out
    assert all(part in told for part in ("were cut short", "A new head", "Recipe", "linear schedule (warmup 0.1"))
    settings = (".json", ".jinja", ".txt", ".spm", ".model")
    assert all(name.endswith(settings) or ".onnx" in name or name.startswith("[0-9]_*/") for name in hub)
    held = pd.DataFrame(reviews(100, seed=1))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "cache")
    tokens = tokenizer(list(held.review), padding=True, return_tensors="np", return_token_type_ids=True)
    ortclip.transform("cache/onnx/model.onnx", head=2).export("untuned.onnx")
    before, after = (
        np.mean(np.array(class_names("tuned.onnx"))[infer(name, **tokens)["logits"].argmax(1)] == held.mood)
        for name in ("untuned.onnx", "tuned.onnx")
    )
    assert before < 0.7 and after > 0.95


@pytest.mark.slow
def test_a_run_on_texts_resumes_bit_for_bit_and_keeps_the_users_choices(run, hub):
    flags = ("--schedule", "cosine", "--total", "20", "--head-pooling", "first", "--group", "head.* lr=0.1")
    code, _, told = run("train", "cache", *TEXT, *flags, "--steps", "20", "-o", "whole.onnx")
    assert code == 0 and all(
        x in told for x in ("cosine schedule (warmup 0.1, total 20)", "pooling first", "group0/lr 0.1")
    )
    assert run("train", "cache", *TEXT, *flags, "--steps", "9", "-o", "parts.onnx")[0] == 0
    assert run("train", "cache", *TEXT, "--steps", "20", "--resume", "-o", "parts.onnx")[0] == 0
    assert onnx.load("whole.onnx") == onnx.load("parts.onnx")


@pytest.mark.slow
def test_texts_with_a_model_of_the_hub(run):
    pd.DataFrame(reviews(100)).to_csv("reviews.csv", index=False)
    name = "Xenova/all-MiniLM-L6-v2"
    code, _, told = run("train", name, *TEXT, "--validation", "0.1", "-o", "tuned.onnx")
    assert code == 0, told
    held = {"the acting is wonderful": "positive", "a terrible, boring waste": "negative", "poor": "negative"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(find_model(name).parent.parent)
    logits = infer("tuned.onnx", **tokenizer(list(held), padding=True, return_tensors="np"))["logits"]
    assert [class_names("tuned.onnx")[index] for index in logits.argmax(1)] == list(held.values())


@pytest.mark.slow
def test_ten_times_the_rows_take_little_more_memory():
    done = subprocess.run([sys.executable, ROOT / "tools/table_scaling.py", "60000"], capture_output=True, text=True)
    assert float(re.findall(r"([\d.]+) times the memory", done.stdout)[0]) < 1.5, done.stdout


@pytest.mark.slow
def test_pairs_teach_an_encoder_which_texts_belong_together(tmp_path):
    model, pairs = encoder(tmp_path), {"query": GOOD + BAD, "passage": OTHER}
    options = {"text": ["query", "passage"], "loss": "contrastive", "optimizer": "muon", "ema": 0.9}
    ortclip.train(model, pairs, **options, output=tmp_path / "tuned.onnx")

    def nearest(path):
        ids = np.array([[WORDS.index(x) for x in ("[CLS]", word, "[SEP]")] for word in GOOD + BAD + OTHER])
        (states,) = infer(path, input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0).values()
        return list(sklearn.metrics.pairwise.cosine_similarity(*np.split(states.mean(1), 2)).argmax(1))

    assert nearest(model) != nearest(tmp_path / "tuned.onnx") == list(range(6))


def write_chats(count):
    random = np.random.default_rng(0)
    pairs = [(str(word), "yes" if word in GOOD else "no") for word in random.choice(GOOD + BAD, count)]
    rows = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_chats(run, tmp_path):
    model, flags = bigrams(tmp_path / "smollm"), ("--data", "chats.jsonl", "--lora", "*_proj")
    write_chats(64)
    code, out, told = run("train", "smollm/", *flags, "--adapter", "out/", "--epochs", "30", "--validation", "0.1")
    assert code == 0, told
    assert "perplexity" in out and "Wrote out and out.checkpoint.safetensors." in out
    assert "assistant's turns only" in told and not list(tmp_path.glob("*.tuned.onnx"))
    assert run("train", "smollm/", *flags, "--adapter", "out/", "--epochs", "30", "-o", "tuned.onnx")[0] == 0
    ids = np.array([[WORDS.index(word) for word in ("assistant", "yes", "no")]])
    before, after = (infer(name, input_ids=ids)["logits"][0] for name in (model, "tuned.onnx"))
    answers, end = [WORDS.index("yes"), WORDS.index("no")], WORDS.index("<|end|>")
    assert after[0].argmax() in answers and list(after[1:].argmax(1)) == [end, end] != list(before[1:].argmax(1))
    # Questions that no training row has. The loss is on the answer and its end.
    chat = "<|start|> user the {} <|end|> <|start|> assistant {} <|end|>"
    held = [chat.format(word, "yes" if word in GOOD else "no").split() for word in GOOD + BAD]
    held = np.array([[WORDS.index(word) for word in row] for row in held])

    def held_out_loss(name):
        logits = infer(name, input_ids=held)["logits"][:, -3:-1]
        return -np.take_along_axis(log_softmax(logits, -1), held[:, -2:, None], -1).mean()

    assert held_out_loss("tuned.onnx") < 0.5 * held_out_loss(model)
    # The folder holds what the merged model gained.
    config = json.loads(Path("out/adapter_config.json").read_text())
    a, b = (x for _, x in sorted(safetensors.numpy.load_file("out/adapter_model.safetensors").items()))
    words = onnx.numpy_helper.to_array(next(x for x in onnx.load(model).graph.initializer if x.name == "words"))
    assert after == pytest.approx(before + config["lora_alpha"] / config["r"] * words[ids[0]] @ a.T @ b.T, abs=1e-4)


@pytest.mark.slow
def test_an_adapter_is_checked_before_training_and_its_run_may_be_repeated(run, tmp_path):
    bigrams(tmp_path / "smollm")
    write_chats(16)
    command = ("train", "smollm", "--data", "chats.jsonl", "--steps", "2", "--adapter", "a.onnx_adapter")
    code, _, told = run(*command)
    assert code == 2 and "has no adapters" in told and "Training on" not in told
    assert [run(*command, "--lora", "*_proj")[0] for _ in range(2)] == [0, 0]
    assert Path("a.base.onnx").exists()
    code, _, told = run(*command, "--lora", "*_proj", "-o", "a.base.onnx")
    assert code == 2 and "two outputs" in told


@pytest.mark.parametrize("outputs", [1, 4], ids=["its own layer", "a new head"])
def test_labels_in_large_units_are_learnt_as_well_as_any(outputs, tmp_path):
    x, held = normal(200, 3), normal(100, 3, seed=1)
    model, tuned = regressor(tmp_path / "mlp.onnx", outputs=outputs), tmp_path / "tuned.onnx"

    def price(x):
        return 3e5 + x @ [3e4, -2e4, 1e4]

    run = ortclip.train(model, {"x": list(x), "price": price(x)}, label="price", epochs=40, output=tuned, threads=1)
    (predicted,) = infer(tuned, x=held).values()
    assert sklearn.metrics.r2_score(price(held), predicted[:, 0]) > 0.95 and "their units" in " ".join(run.notes)
    again = ortclip.train(tuned, {"x": list(x), "price": price(x)}, label="price", steps=2, output=tmp_path / "b.onnx")
    assert "their units" not in " ".join(again.notes)


def test_an_input_that_the_whole_batch_shares_and_a_rate_in_python(tmp_path):
    model = parse(
        "m (float[batch, 4] x, float[3] scales) => (float[batch, 3] y) { h = MatMul(x, w)  y = Mul(h, scales) }",
        w=normal(4, 3),
    )
    data, records = {"x": normal(8, 4), "scales": np.float32([1, 2, 3]), "labels": normal(8, 3, seed=1)}, []
    ortclip.train(model, data, loss="mse", lr=0.5, output=tmp_path / "tuned.onnx", on_record=records.append)
    expected = np.mean((data["x"] @ normal(4, 3) * data["scales"] - data["labels"]) ** 2)
    assert (records[0]["loss"], records[0]["lr"]) == pytest.approx((expected, 0.5))


def test_images(run, tmp_path):
    random, colours = np.random.default_rng(0), {"Leaf": (90, 140, 90), "rust": (140, 90, 90), "sky": (90, 90, 140)}
    convolutional(tmp_path / "resnet.onnx")

    def picture(name, height=8, width=8):
        return np.uint8(np.clip(random.normal(colours[name], 30, (height, width, 3)), 0, 255))

    for name in colours:
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(picture(name, 10 + number, 12)).save(f"photos/{name}/{number}.JPG")
    code, _, told = run("train", "resnet.onnx", "--data", "photos/")
    assert code == 0, told
    assert class_names("resnet.tuned.onnx") == list(colours)
    held = (np.stack([picture(name) for name in colours for _ in range(10)]) / 255 - (0.485, 0.456, 0.406)) / 0.226
    ortclip.transform("resnet.onnx", head=3).export("untuned.onnx")
    before, after = (
        np.mean(infer(name, pixels=np.float32(held.transpose(0, 3, 1, 2)))["logits"].argmax(1) == np.arange(30) // 10)
        for name in ("untuned.onnx", "resnet.tuned.onnx")
    )
    assert before < 0.7 and after > 0.9


def test_a_table(run, tmp_path):
    x, held = normal(400, 3), normal(100, 3, seed=1)
    pd.DataFrame(x, columns=list("abc")).assign(price=x @ [3, -2, 1] + 5).to_parquet("table.parquet")
    regressor(tmp_path / "mlp.onnx")
    code, _, told = run("train", "mlp.onnx", "--data", "table.parquet", "--label", "price")
    assert code == 0, told
    before, after = (
        np.mean((infer(name, x=held)["y"][:, 0] - held @ [3, -2, 1] - 5) ** 2)
        for name in ("mlp.onnx", "mlp.tuned.onnx")
    )
    assert after < before / 100


def test_tensorboard_has_the_numbers_of_the_log(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    records, trainer = [], ortclip.Trainer(ortclip.transform(mlp()))
    ortclip.train(trainer, mlp_batch(80), validation=0.2, tensorboard=tmp_path / "board", on_record=records.append)
    data, found = next((tmp_path / "board").glob("events.*")).read_bytes(), {}
    while data:  # each record is its length, a checksum, the event and another checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert [found[2, tag] for tag in ("train/loss", "train/lr", "validation/f1")] == pytest.approx(
        [records[1]["loss"], 1e-3, records[2]["validation_f1"]]
    )


def test_f1_is_scikit_learns_and_perplexity_follows_from_the_logits(tmp_path):
    batch = mlp_batch(60)
    logits, halves = infer(mlp(), x=batch["x"])["logits"], (slice(25), slice(25, None))
    for loss, labels, predicted in (
        ("cross_entropy", batch["labels"], logits.argmax(1)),
        ("bce_with_logits", np.float32(batch["x"][:, :3] > 0), logits > 0),
    ):
        trainer = ortclip.Trainer(ortclip.transform(mlp(), loss=loss))
        result = trainer.evaluate([{"x": batch["x"][rows], "labels": labels[rows]} for rows in halves])
        assert result.f1 == pytest.approx(sklearn.metrics.f1_score(labels, predicted, average="macro"))
        assert result.perplexity is None
    ids = np.array([[6, 7, 8, 9]])
    odds = np.exp(infer(bigrams(tmp_path), input_ids=ids)["logits"][0, :-1].astype(float))
    likelihood = (odds / odds.sum(1, keepdims=True))[np.arange(3), ids[0, 1:]].prod()
    trainer = ortclip.Trainer(ortclip.transform(tmp_path / "model.onnx", loss="causal_lm"))
    assert trainer.evaluate({"input_ids": ids, "labels": ids}).perplexity == pytest.approx(likelihood ** (-1 / 3), 1e-4)


def test_arrays_keep_their_defaults(run):
    np.savez("data.npz", **mlp_batch(64))
    code, out, told = run("train", "model.onnx", "--data", "data.npz", "--json")
    assert (code, json.loads(out)["steps"]) == (0, 2) and "lr 0.001" in told and "schedule" not in told
    code, _, told = run("train", "model.onnx", "--data", "data.npz", "--label", "y", "-o", "other.onnx")
    assert code == 2 and "'label' cannot apply" in told


@pytest.mark.slow
def test_finding_a_model(run, hub):
    Path("two").mkdir()
    for name in ("a", "b", "a.tuned"):
        onnx.save(mlp(), f"two/{name}.onnx")
    assert find_model("two", "b.onnx") == Path("two/b.onnx")
    assert run("transform", "owner/encoder", "--head", "2")[0] == 0 and Path("encoder.train.onnx").exists()
    assert run("check", "two", "--model-file", "b.onnx")[0] == 0
    for name, message in {
        "two": "several models: 'a.onnx', .*--model-file",
        "two/c": "no such file",
        "missing/model.onnx": "no such file[.]",
        "owner/other": "no such file or folder, and the Hugging Face hub did not give it",
    }.items():
        with pytest.raises(ortclip.Error, match=message):
            find_model(name)


@pytest.mark.slow
def test_the_core_needs_none_of_the_libraries(tmp_path):
    program = f"""
import sys
sys.modules |= dict.fromkeys("duckdb pyarrow tokenizers huggingface_hub jinja2 PIL tensorboardX pandas".split())
import ortclip, ortclip.cli
model = {str(ROOT / "graphs/digits_mlp.onnxtxt")!r}
ortclip.train(model, {{"x": [[0] * 64], "labels": [1]}}, output="tuned.onnx")
ortclip.train(model, "table.csv", label="y", output="tuned.onnx")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (tmp_path / "tuned.onnx").exists() and 'pip install ".[data]"' in done.stderr.splitlines()[-1]
