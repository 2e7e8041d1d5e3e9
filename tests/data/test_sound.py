"""Clips become what the model's feature extractor gives, and transcripts what its tokenizer does."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import soundfile
import transformers
from numpy.testing import assert_allclose

import ortclip
from tests.data.small import class_names, read, reader_for, watched
from tests.support import normal, parse

ALPHABET = ["<unk>", "|", "A", "B", "'", "<pad>"]


def tone(seconds=0.2, rate=16000, pitch=440):
    return (0.4 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def listener(folder, mask=False, normalize=False):
    """A CTC model with a frame for every 320 samples."""
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: index for index, x in enumerate(ALPHABET)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"conv_kernel": [400], "conv_stride": [320]}))
    masked = "m = Cast<to=1>(attention_mask)  v = Mul(input_values, m)" if mask else "v = Identity(input_values)"
    graph = f"""g (float[batch, samples] input_values {", int64[batch, samples] attention_mask" * mask})
        => (float[batch, frames, 6] logits) {{
        {masked}
        one = Constant<value_ints=[1]>()
        x = Unsqueeze(v, one)
        c = Conv<strides=[320]>(x, filters)
        t = Transpose<perm=[0, 2, 1]>(c)
        h = Relu(t)
        logits = MatMul(h, out)
    }}"""
    onnx.save(parse(graph, filters=normal(8, 1, 400, scale=0.1), out=normal(8, 6, seed=1)), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return listener(tmp_path_factory.mktemp("listener"))


def table(folder, *rows):
    pd.DataFrame(rows, columns=["audio", "label"]).to_csv(folder / "clips.csv", index=False)
    return folder / "clips.csv"


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 8000), ("flac", 44100), ("mp3", 48000), ("ogg", 22050)])
def test_any_format_rate_and_channels(suffix, rate, model, tmp_path):
    soundfile.write(tmp_path / f"a.{suffix}", tone(0.5, rate)[:, None] * [1.5, 0.5], rate)
    [samples] = read(model, table(tmp_path, (f"a.{suffix}", "A")))[0]["input_values"]
    assert len(samples) == 8000
    assert_allclose(samples[800:-800], tone(0.5)[800:-800], atol=1e-3 if suffix in ("wav", "flac") else 0.03)


def test_paths_and_bytes_are_padded_as_by_transformers(tmp_path):
    model, clips, files = listener(tmp_path, mask=True, normalize=True), [tone(0.1), tone(0.2)], []
    for index, clip in enumerate(clips):
        files.append(tmp_path / f"{index}.wav")
        soundfile.write(files[-1], clip, 16000, "FLOAT")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path)
    expected = extractor(clips, sampling_rate=16000, padding=True, return_attention_mask=True)
    stored = [{"bytes": file.read_bytes(), "path": None} for file in files]
    pd.DataFrame({"audio": stored, "label": ["A", "B"]}).to_parquet(tmp_path / "a.parquet")
    columns = (files, stored, [file.read_bytes() for file in files])
    for data in (tmp_path / "a.parquet", *({"audio": column, "label": ["A", "B"]} for column in columns)):
        batch = read(model, data)[0]
        assert_allclose(batch["input_values"], expected.input_values, atol=1e-5)
        assert_allclose(batch["attention_mask"], expected.attention_mask)
        assert batch["frame_counts"].tolist() == [4, 9]


def test_transcripts_are_spelt_in_the_alphabet_and_padding_is_not_aligned(tmp_path):
    model = listener(tmp_path, mask=True)
    for name, seconds in (("a.wav", 0.3), ("b.wav", 0.1)):
        soundfile.write(tmp_path / name, tone(seconds), 16000)
    rows = [("a.wav", "Ab, b’a!"), ("b.wav", "B")]
    run = watched(model, table(tmp_path, *rows))
    assert run.batches[0]["labels"].tolist() == [[2, 3, 1, 3, 4, 2], [3, *[-100] * 5]]
    assert "cannot write them: '!', ','" in run.notes and "the blank 5" in run.notes
    assert run.loss == pytest.approx(np.mean([watched(model, table(tmp_path, row)).loss for row in rows]), rel=1e-5)


def test_classes_from_folders(model, tmp_path):
    for name, pitch in (("high/1.wav", 900), ("low/1.flac", 200)):
        (tmp_path / name).parent.mkdir()
        soundfile.write(tmp_path / name, tone(pitch=pitch), 16000)
    assert watched(model, tmp_path).batches[0]["labels"].tolist() == [0, 1]
    assert class_names(tuned := model.with_name("tuned.onnx")) == ["high", "low"]
    assert read(tuned, table(tmp_path, ("low/1.flac", "low")), purpose="evaluate")[0]["labels"].tolist() == [1]
    assert reader_for(tuned, purpose="predict").read(tmp_path / "low").names == ["1.flac"]


@pytest.mark.parametrize(
    ("samples", "text", "message"),
    [
        (None, "A", "'audio' holds 'b.wav'. There is no such file"),
        (b"<html>", "A", "'audio' holds 'b.wav'. It is no whole WAV"),
        (np.zeros(61_000), "A", "'audio' .* lasts 61.000 s, and the model takes 0.025 to 60 s"),
        (np.zeros(0), "A", "'audio' .* lasts 0.000 s"),
        (np.full(100, np.nan), "A", "'audio' .* no numbers"),
        (np.zeros(100), "AAA", "'label' holds 'AAA'. Its clip is too short"),
        (np.zeros(100), "A 7", "'label' .* cannot write '7'"),
        (np.zeros(100), " ", "'label' is empty"),
    ],
)
def test_bad_rows_are_named(samples, text, message, model, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), 16000)
    if isinstance(samples, bytes):
        (tmp_path / "b.wav").write_bytes(samples)
    elif samples is not None:
        soundfile.write(tmp_path / "b.wav", samples, 1000, "FLOAT")
    with pytest.raises(ortclip.Error, match=f"clips.csv: row 2 of the column {message}"):
        read(model, table(tmp_path, ("a.wav", "A"), ("b.wav", text)))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_a_file_that_is_cut_off_is_refused(suffix, model, tmp_path):
    soundfile.write(file := tmp_path / f"a.{suffix}", normal(64000, scale=0.1), 16000)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(ortclip.Error, match=r"row 1 .* (cut off|no whole)"):
        read(model, table(tmp_path, (file.name, "A")))


def test_an_mp3_is_not_cut_at_a_wrong_estimate_of_its_length(model, tmp_path):
    samples = np.append(normal(16000, scale=0.2), np.zeros(64000))
    soundfile.write(file := tmp_path / "a.mp3", samples, 16000, bitrate_mode="VARIABLE", compression_level=0.3)
    whole, rows = file.read_bytes(), table(tmp_path, (file.name, "A"))
    file.write_bytes(whole + b"TAG" + b" " * 125)
    assert read(model, rows)[0]["input_values"].shape == (1, 80000)
    for content in (whole[whole.index(whole[:2], 4) :], whole * 2):  # without its header, and two in one
        file.write_bytes(content)
        with pytest.raises(ortclip.Error, match="states another length"):
            read(model, rows)


def test_held_out_clips_are_measured_without_padding(model, tmp_path):
    for name, seconds in (("a.wav", 0.9), ("b.wav", 0.1)):
        soundfile.write(tmp_path / name, tone(seconds), 16000)
    rows, still = [("a.wav", "A"), ("b.wav", "B")], {"steps": 1, "lr": 1e-12, "output": tmp_path / "tuned.onnx"}
    alone = [watched(model, table(tmp_path, row)).loss for row in rows]
    run = ortclip.train(model, table(tmp_path, *rows), validation=table(tmp_path, *rows), **still)
    assert run.validation.loss == pytest.approx(np.mean(alone), rel=1e-4)


@pytest.mark.parametrize(("kind", "settings", "most"), [("Whisper", {"chunk_length": 1}, "1"), ("AST", {}, "10.24")])
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_what_an_extractor_would_cut_is_refused(kind, settings, most, tmp_path):
    model = listener(tmp_path)
    getattr(transformers, f"{kind}FeatureExtractor")(**settings).save_pretrained(tmp_path)
    soundfile.write(tmp_path / "a.wav", tone(float(most) + 0.01), 16000)
    with pytest.raises(ortclip.Error, match=f"takes 0.025 to {most} s"):
        read(model, table(tmp_path, ("a.wav", "A")))
