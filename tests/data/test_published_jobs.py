"""From files, the first loss and gradient norm of published models are those of transformers, in float32."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers as hf

import ortclip
from tests.data.test_sound import tone
from tests.frontends.seq2seq import write_seq2seq
from tests.models.exporters import export

pytestmark = pytest.mark.slow

CLIPS = [tone(1.0) * tone(1.0, pitch=3), tone(0.7, pitch=200) + tone(0.7, pitch=1234)]


def assert_first_step_is_theirs(folder, data, model, batch, **options):
    records = []
    usual = {"steps": 1, "shuffle": False, "precision": "fp32", "output": folder.parent / "tuned"}
    ortclip.train(folder, data, on_record=records.append, **usual, **options)
    (loss := model(**batch).loss).backward()
    norm = torch.stack([x.grad.double().norm() for x in model.parameters() if x.grad is not None]).norm()
    assert (records[0]["loss"], records[0]["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)


def clips_in(folder):
    for index, clip in enumerate(CLIPS):
        soundfile.write(folder / f"{index}.wav", clip, 16000, "FLOAT")
    return [folder / f"{index}.wav" for index in range(len(CLIPS))]


def save_export(model, example, folder):
    model.config.save_pretrained(folder)
    axes = {name: {0: "batch", 1: "length"} for name in example} | {"logits": {0: "batch", 1: "positions"}}
    onnx.save(export(model, example, "torchscript", dynamic_axes=axes, opset_version=18), folder / "model.onnx")


def test_t5(tmp_path):
    model, tokenizer = (x.from_pretrained("google-t5/t5-small") for x in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer))
    tokenizer.save_pretrained(folder := write_seq2seq(model, tmp_path / "t5", ["decoder_model"]))
    rows = {"source": ["The tide is high at noon.", "Calm sea"], "target": ["Flut.", "Die See ist heute ruhig."]}
    batch = tokenizer(rows["source"], padding=True, return_tensors="pt")
    batch["labels"] = padded(tokenizer(text_target=rows["target"]).input_ids)
    assert_first_step_is_theirs(folder, rows, model, batch, text="source", label="target")


def test_whisper(tmp_path):
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    hf.AutoProcessor.from_pretrained("openai/whisper-tiny").save_pretrained(folder := tmp_path / "whisper")
    write_seq2seq(model, folder, ["decoder_model"])
    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny", language="de", task="transcribe")
    rows = {"audio": clips_in(tmp_path), "label": ["Ein Ton, der schwankt.", "Zwei"]}
    batch = processor.feature_extractor(CLIPS, sampling_rate=16000, return_tensors="pt")
    batch["labels"] = padded(processor.tokenizer(rows["label"]).input_ids)[:, 1:]
    assert_first_step_is_theirs(folder, rows, model, batch, audio="audio", language="de")


def test_wav2vec2(tmp_path):
    name, folder = "facebook/wav2vec2-base-960h", tmp_path / "wav2vec2"
    model, processor = hf.AutoModelForCTC.from_pretrained(name), hf.AutoProcessor.from_pretrained(name)
    model.config.ctc_loss_reduction = "mean"
    processor.save_pretrained(folder)
    features = [{"input_values": processor(clip, sampling_rate=16000).input_values[0]} for clip in CLIPS]
    batch = processor.feature_extractor.pad(features, return_tensors="pt")
    save_export(model, dict(batch), folder)
    batch["labels"] = padded(processor.tokenizer(["A SLOW HUM", "IT'S TWO"]).input_ids)
    assert_first_step_is_theirs(
        folder, {"audio": clips_in(tmp_path), "label": ["A slow hum.", "It's two"]}, model, batch, audio="audio"
    )


def test_a_tagger(tmp_path):
    name, folder, names = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "tagger", ["O", "B-LOC", "I-LOC"]
    torch.manual_seed(0)
    model = hf.AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(names)))
    (tokenizer := hf.AutoTokenizer.from_pretrained(name)).save_pretrained(folder)
    words, tags = [["Ebbing", "at", "Penmarc'h", "Point"], ["Ouessant"]], [[0, 0, 1, 2], [1]]
    batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    save_export(model, {name: batch[name] for name in ("input_ids", "attention_mask")}, folder)
    labels = np.full(batch.input_ids.shape, -100)
    for row, own in enumerate(tags):
        labels[row, [batch.word_to_tokens(row, word).start for word in range(len(own))]] = own
    rows = {"tokens": words, "ner_tags": [[names[tag] for tag in own] for own in tags]}
    assert_first_step_is_theirs(folder, rows, model, {**batch, "labels": torch.tensor(labels)}, text="tokens")
