"""Each file of an encoder-decoder model gets the trained weights."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import ortclip
from ortclip.frontends.encoder_decoder import parts_in
from tests.frontends.seq2seq import tiny_t5, tiny_whisper, write_seq2seq
from tests.frontends.test_encoder_decoder import batch_for
from tests.support import infer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return write_seq2seq(tiny_t5(), tmp_path_factory.mktemp("t5"))


def logits_of_each_decoder(folder, batch):
    """Of the last token: from whole sequences, and from that token with the cache of the others."""
    parts, tokens = parts_in(folder), batch["decoder_input_ids"]
    source = {name: x for name, x in batch.items() if name not in ("decoder_input_ids", "labels")}
    mask = {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
    given = {**mask, "encoder_hidden_states": infer(parts.encoder, **source)["last_hidden_state"]}
    earlier = infer(parts.decoder, input_ids=tokens[:, :-1], **given)
    cache = {name.replace("present", "past_key_values"): x for name, x in earlier.items() if name != "logits"}
    results = [
        infer(parts.decoder, input_ids=tokens, **given),
        infer(parts.cached, input_ids=tokens[:, -1:], **mask, **cache),
        infer(parts.merged, input_ids=tokens, **given, **cache, use_cache_branch=np.array([False])),
        infer(parts.merged, input_ids=tokens[:, -1:], **given, **cache, use_cache_branch=np.array([True])),
    ]
    return [result["logits"][:, -1] for result in results]


def trained(folder, batch, **options):
    settings = {"loss": "cross_entropy", "optimizer": ortclip.SGD(lr=0.1), "max_norm": None}
    trainer = ortclip.Trainer(ortclip.transform(folder, **settings, **options))
    for _ in range(2):
        trainer.step(batch)
    return trainer


@pytest.mark.parametrize("build", [tiny_t5, tiny_whisper])
def test_every_decoder_gives_what_pytorch_does_after_the_same_steps(tmp_path, t5, build):
    """A fresh model's biases and norms are all equal, so that the exporter has merged them."""
    model = build()
    folder = t5 if build is tiny_t5 else write_seq2seq(model, tmp_path / "model", under="onnx")
    batch = batch_for(model)
    arrays = {name: x.numpy() for name, x in batch.items()}
    trained(folder, arrays).export(f"{tmp_path}/tuned/")

    weights = [x for name, x in model.named_parameters() if "encoder.embed_positions" not in name]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    for logits in logits_of_each_decoder(tmp_path / "tuned", arrays):
        np.testing.assert_allclose(logits, model(**batch).logits[:, -1].detach(), atol=2e-5)
    again = ortclip.Trainer(ortclip.transform(tmp_path / "tuned", loss="cross_entropy")).step(arrays)
    assert again.loss == pytest.approx(model(**batch).loss.item(), rel=1e-4)


def test_adapters_are_merged_into_files_with_external_data_and_other_copies_are_named(tmp_path, t5):
    folder = shutil.copytree(t5, tmp_path / "model")
    for file in list(folder.glob("*.onnx")):
        onnx.save(onnx.load(file), file, save_as_external_data=True, location=f"{file.name}_data")
    other = onnx.load(t5 / "decoder_model.onnx")
    weight = next(x for x in other.graph.initializer if x.name.startswith("onnx::MatMul"))
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(other, folder / "decoder_model_O2.onnx")
    (folder / "encoder_model_quantized.onnx").touch()
    batch = {name: x.numpy() for name, x in batch_for(tiny_t5()).items()}
    trainer = trained(folder, batch, lora=["*.q", "*.v", "/lm_head/MatMul"])
    with pytest.warns(UserWarning, match=r"left out 'decoder_model_O2.onnx', 'encoder_model_quantized.onnx',"):
        trainer.export(f"{tmp_path}/tuned/")

    names = {file.name for file in folder.iterdir()} - {"decoder_model_O2.onnx", "encoder_model_quantized.onnx"}
    assert {file.name for file in (tmp_path / "tuned").glob("[!.]*")} == names
    trainer.export(tmp_path / "joined.onnx")
    expected = infer(tmp_path / "joined.onnx", **{k: x for k, x in batch.items() if k != "labels"})["logits"][:, -1]
    assert np.abs(expected - logits_of_each_decoder(t5, batch)[0]).max() > 0.01
    for logits in logits_of_each_decoder(tmp_path / "tuned", batch):
        np.testing.assert_allclose(logits, expected, atol=2e-5)


def test_what_cannot_be_written_back_is_refused_before_training(tmp_path, t5):
    batch, records = {name: x.numpy() for name, x in batch_for(tiny_t5()).items()}, []
    with pytest.raises(ortclip.Error, match="cannot be written back: the tuned model has other layers"):
        ortclip.train(t5, batch, loss="cross_entropy", head=50, output=f"{tmp_path}/tuned/", on_record=records.append)
    assert not records and not list(tmp_path.iterdir())
