"""Published models go from files to a folder that beats them on held-out rows, and that answers alike in every library.

The data is made up from templates and tones. transformers gets the tuned weights by their values before training.
"""

import csv
import itertools
import json
import random
import shlex
import shutil
from pathlib import Path

import jiwer
import numpy as np
import onnx
import pytest
import sentence_transformers
import seqeval.metrics
import soundfile
import torch
import transformers
from huggingface_hub import snapshot_download

import ortclip
from tests.backends import wheels
from tests.data.small import json_lines

pytestmark = pytest.mark.slow
MINILM, WHISPER, T5 = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny", "google-t5/t5-small"
MINILM_IN_PYTORCH = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    return wheels.install("optimum", tmp_path_factory.mktemp("optimum"))


def served(libraries, task, inputs):
    return json.loads(wheels.python(libraries, "-m", "tests.usual_libraries", task, Path("tuned").resolve(), *inputs))


@pytest.fixture
def job(run):
    """Trains, and gives the measures of the untuned and the tuned model, and the tuned one's answers."""

    def command(*arguments):
        code, out, err = run(*map(str, arguments))
        assert code == 0, err
        return out

    def job(model, data, held, reads, label, *options, asks=()):
        labelled = [*reads, "--label", label] if label else reads
        command("train", model, "--data", data, *labelled, "-o", "tuned/", *options)
        before, after = (
            json.loads(command("evaluate", x, "--data", held, *labelled, "--json")) for x in (model, "tuned")
        )
        assert after["loss"] < before["loss"]
        answers = command("predict", "tuned", "--data", held, *reads, *asks)
        return before, after, list(map(json.loads, answers.splitlines()))

    return job


def write_csv(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def split(rows, training, held):
    rows = random.Random(0).sample(list(rows), training + held)
    return rows[:training], rows[training:]


def weights_in(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def with_tuned_weights(module, original, *files):
    """Exporters rename and transpose weights, so each is known by its values."""
    parameters = {x.detach().numpy().tobytes(): x for x in module.parameters()}
    for file in files:
        tuned = weights_in(Path("tuned", file))
        for name, array in weights_in(Path(original, file)).items():
            for turn in (np.asarray, np.transpose):
                if (parameter := parameters.pop(turn(array).tobytes(), None)) is not None:
                    parameter.data = torch.tensor(turn(tuned[name]))
    assert len(parameters) <= 2  # BERT's pooler is not exported
    return module.eval()


@torch.no_grad()
def minilm_with_head():
    """The tuned folder's tokenizer and class names, its encoder, and its head."""
    original = snapshot_download(MINILM, allow_patterns="onnx/model.onnx")
    encoder = with_tuned_weights(transformers.AutoModel.from_pretrained(MINILM_IN_PYTORCH), original, "onnx/model.onnx")
    weight, bias = (torch.tensor(weights_in("tuned/onnx/model.onnx")[f"head.{name}"]) for name in ("weight", "bias"))
    names = transformers.AutoConfig.from_pretrained("tuned").id2label
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    return tokenizer, names, lambda tokens: encoder(**tokens)[0][0].detach() @ weight.T + bias


def test_embeddings_are_sentence_transformers(run):
    texts = ["A cat sat on the mat.", "Ünïcode, too!", "word " * 400]
    shutil.copytree(snapshot_download(MINILM_IN_PYTORCH, allow_patterns=["*.json", "*.txt"]), "minilm")
    shutil.copy(Path(snapshot_download(MINILM, allow_patterns="onnx/model.onnx"), "onnx/model.onnx"), "minilm")
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    Path("minilm/config_sentence_transformers.json").write_text(json.dumps(prompts))
    out = run("predict", "minilm", "--data", write_csv("new.csv", ["text"], zip(texts)))[1]
    expected = sentence_transformers.SentenceTransformer(MINILM_IN_PYTORCH, **prompts).encode(texts)
    np.testing.assert_allclose([json.loads(line)["embedding"] for line in out.splitlines()], expected, atol=1e-5)


def test_tuned_embeddings(job, optimum):
    shutil.copytree(snapshot_download(MINILM_IN_PYTORCH, allow_patterns=["*.json", "*.txt"]), "minilm")
    shutil.copy(Path(snapshot_download(MINILM, allow_patterns="onnx/model.onnx"), "onnx/model.onnx"), "minilm")
    opposites = {"hot": "cold", "large": "small", "old": "new", "wet": "dry", "fast": "slow", "dark": "bright"}
    things = ["road", "room", "river", "engine", "forest", "kitchen"]
    rows = [(f"a {a} {x}", f"a {b} {x}", f"a very {a} {x}") for a, b in opposites.items() for x in things]
    training, held = split(rows, 28, 8)
    header = ["anchor", "positive", "negative"]
    files = (write_csv(name, header, x) for name, x in (("triplets.csv", training), ("held.csv", held)))
    before, after, answers = job("minilm", *files, [], None, "--epochs", 8, "--lr", 1e-4, asks=["--text", "anchor"])
    assert after["recall"] > before["recall"] + 0.5
    expected = served(optimum, "embeddings", [row[0] for row in held])
    np.testing.assert_allclose([answer["embedding"] for answer in answers], expected, atol=1e-5)


def test_a_decoder_of_the_model_builder(job, tmp_path):
    genai = wheels.install("genai", tmp_path / "genai")
    build = "import sys; from examples.smollm2_lora import build; build(*sys.argv[1:])"
    wheels.python(genai, "-c", build, tmp_path / "smollm2", "fp32", "num_hidden_layers=2")
    training, held = split(
        ([f"Ferry {x} leaves the north pier at noon, and is back by dusk."] for x in range(99)), 32, 4
    )
    files = (write_csv(name, ["text"], x) for name, x in (("texts.csv", training), ("held.csv", held)))
    job("smollm2", *files, ["--text", "text"], None, "--lr", 1e-3, asks=["--max-new-tokens", 1])
    prompts = ["Ferry 7 leaves", "Ferry 120 leaves the"]
    answers = ortclip.predict("tuned", {"text": prompts}, text="text", max_new_tokens=8)
    assert answers == served(genai, "continuations", prompts) and all("pier" in x["text"] for x in answers)


def test_classes(job, optimum):
    moods = {"fresh": "superb moving delightful clever gripping", "rotten": "dull clumsy tedious shallow awful"}
    things, forms = ["film", "plot", "acting", "ending"], ["The {} is {}.", "I found its {} quite {}, on the whole."]
    rows = [
        (form.format(x, word), mood) for mood in moods for word in moods[mood].split() for x in things for form in forms
    ]
    training, held = split(rows, 60, 20)
    files = (write_csv(name, ["review", "mood"], x) for name, x in (("reviews.csv", training), ("held.csv", held)))
    before, after, answers = job(MINILM, *files, ["--text", "review"], "mood")
    assert after["accuracy"] == np.mean([x["label"] == mood for x, (_, mood) in zip(answers, held, strict=True)])
    assert after["accuracy"] >= 0.9 > before["accuracy"]
    tokenizer, names, logits = minilm_with_head()
    shares = (logits(tokenizer(text, return_tensors="pt")).mean(0).softmax(0) for text, _ in held)
    assert answers == [{"label": names[int(x.argmax())], "score": pytest.approx(float(x.max()), 1e-4)} for x in shares]
    assert answers == [pytest.approx(x, abs=1e-4) for x in served(optimum, "classes", [text for text, _ in held])]


def test_tags(job, optimum):
    def tagged(text, kind):
        return [(word, f"{'I' if place else 'B'}-{kind}" if kind else "O") for place, word in enumerate(text.split())]

    people = ["Ada Okonkwo", "Tomasz", "Mei Ling Zhou", "Ravi Subramanian", "Ingrid"]
    places = ["Oslo", "Buenos Aires", "Ouagadougou", "New South Wales"]
    sentences = itertools.product(people, ["flew to", "has never seen", "left", "works in"], places)
    rows = [zip(*tagged(a, "PER"), *tagged(b, ""), *tagged(c, "LOC"), strict=True) for a, b, c in sentences]
    training, held = split((dict(zip(["tokens", "ner_tags"], map(list, row), strict=True)) for row in rows), 64, 16)
    files = json_lines(Path("tags.jsonl"), *training), json_lines(Path("held.jsonl"), *held)
    before, after, answers = job(MINILM, *files, ["--text", "tokens"], "ner_tags")
    expected = seqeval.metrics.f1_score([row["ner_tags"] for row in held], [row["label"] for row in answers])
    assert after["entity_f1"] == pytest.approx(expected) and expected > before["entity_f1"] + 0.5
    tokenizer, names, logits = minilm_with_head()
    for row, answer in zip(held, answers, strict=True):
        tokens = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        starts = [tokens.word_ids().index(word) for word in range(len(row["tokens"]))]
        assert answer == {"label": [names[index] for index in logits(tokens)[starts].argmax(1).tolist()]}
    assert answers == served(optimum, "tags", [" ".join(row["tokens"]) for row in held])


def test_text_to_text(job, optimum, run):
    """From the export that the refusal of a model without one advises."""
    advice = shlex.split(run("train", T5, "--data", "pairs.csv")[2].rpartition("optimum-cli")[2])
    wheels.python(optimum, "-m", "optimum.commands.optimum_cli", *advice[:-1], Path("t5").resolve())
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    pairs = itertools.product(
        ["red", "green", "small", "old", "fast", "heavy"], ["car", "house", "dog", "boat", "hat", "tree"]
    )
    training, held = split(((f"a {kind} {thing}", f"The {thing} is {kind}.") for kind, thing in pairs), 32, 4)
    files = (write_csv(name, ["source", "target"], x) for name, x in (("pairs.csv", training), ("held.csv", held)))
    before, after, answers = job("t5/", *files, ["--text", "source"], "target", "--lr", 1e-3)
    assert after["accuracy"] > before["accuracy"]
    with_tuned_weights(model, "t5", "encoder_model.onnx", "decoder_model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    written = (model.generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=256)[0] for source, _ in held)
    assert answers == [{"text": tokenizer.decode(ids, skip_special_tokens=True)} for ids in written]
    assert answers == served(optimum, "text_to_text", [source for source, _ in held])


def test_speech(job, optimum):
    rows, seconds = [], np.arange(16000) / 16000
    for number, pitch in enumerate([200, 2000, 220, 2200, 240, 2400, 260, 2600, 230, 2300]):
        soundfile.write(f"{number}.wav", 0.3 * np.sin(2 * np.pi * pitch * seconds), 16000)
        rows.append((f"{number}.wav", "a low hum" if pitch < 1000 else "a high whistle"))
    files = (
        write_csv(name, ["path", "transcript"], x) for name, x in (("clips.csv", rows[:8]), ("held.csv", rows[8:]))
    )
    options = "--batch-size", 2, "--epochs", 3, "--lr", 1e-4, "--language", "en"
    before, after, answers = job(WHISPER, *files, ["--audio", "path"], "transcript", *options)
    assert after["wer"] == jiwer.wer([text for _, text in rows[8:]], [x["text"] for x in answers]) < before["wer"]
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    files = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
    with_tuned_weights(model, snapshot_download(WHISPER, allow_patterns=list(files)), *files)
    model.generation_config = transformers.GenerationConfig.from_pretrained("tuned")
    processor = transformers.AutoProcessor.from_pretrained("tuned")
    features = processor([soundfile.read(path)[0] for path, _ in rows[8:]], sampling_rate=16000, return_tensors="pt")
    assert [x["text"] for x in answers] == processor.batch_decode(model.generate(**features), skip_special_tokens=True)
    assert answers == served(optimum, "speech", [Path(path).resolve() for path, _ in rows[8:]])
