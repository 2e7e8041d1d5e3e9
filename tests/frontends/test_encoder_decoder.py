"""An encoder and its decoder in separate files train as transformers' one model does."""

import numpy as np
import onnx
import pytest
import torch

import ortclip
from ortclip.data.model_files import find_model
from ortclip.frontends.encoder_decoder import load_whole, parts_in
from tests.frontends.seq2seq import WORDS, tiny_t5, tiny_whisper, write_seq2seq


def batch_for(model, words=WORDS):
    torch.manual_seed(1)
    labels, config = torch.randint(1, words, (3, 6)), model.config
    shifted = torch.cat([torch.full((3, 1), config.decoder_start_token_id), labels[:, :-1]], 1)
    labels[1, 4:] = -100
    if model.main_input_name == "input_features":
        source = {"input_features": torch.randn(3, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        mask = (torch.arange(7) < torch.tensor([[7], [4], [5]])).long()
        source = {"input_ids": torch.randint(1, words, (3, 7)), "attention_mask": mask}
    return {**source, "decoder_input_ids": shifted, "labels": labels}


def assert_first_step_agrees(model, folder, batch, tolerance):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    trained = {name: x for name, x in model.named_parameters() if "encoder.embed_positions" not in name}
    norm = torch.cat([x.grad.flatten().double() for x in trained.values()]).norm()
    step = ortclip.transform(find_model(folder), loss="cross_entropy")
    assert sum(step.state[name].size for name in step.parameters) == sum(x.numel() for x in trained.values())
    assert step.signature.batch == list(batch)
    report = ortclip.Trainer(step).step({name: x.numpy() for name, x in batch.items()})
    np.testing.assert_allclose([report.loss, report.grad_norm], [loss.item(), norm.item()], rtol=tolerance)
    return step


@pytest.mark.parametrize(
    ("build", "decoder", "under", "name"),
    [
        pytest.param(
            tiny_t5, "decoder_model", "", "encoder.block.1.layer.0.SelfAttention.q.weight", marks=pytest.mark.slow
        ),
        (tiny_whisper, "decoder_model_merged", "onnx", "model.encoder.layers.1.self_attn.q_proj.weight"),
    ],
)
def test_the_first_step_is_transformers(tmp_path, build, decoder, under, name):
    model = build()
    write_seq2seq(model, tmp_path, [decoder], under)
    step = assert_first_step_agrees(model, tmp_path, batch_for(model), 1e-4)
    assert {name, name.replace("encoder", "decoder")} <= set(step.parameters)
    assert parts_in(tmp_path).encoder == tmp_path / under / "encoder_model.onnx"


def test_one_file_can_still_be_chosen_and_a_decoder_of_another_kind_is_refused(tmp_path):
    write_seq2seq(tiny_t5(), tmp_path, ["decoder_model"])
    assert find_model(tmp_path, "encoder_model.onnx") == tmp_path / "encoder_model.onnx"
    onnx.save(onnx.load(tmp_path / "encoder_model.onnx"), tmp_path / "decoder_model.onnx")
    with pytest.raises(ortclip.Error, match="no input 'encoder_hidden_states'"):
        load_whole(tmp_path)
