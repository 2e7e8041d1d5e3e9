"""The texts that an encoder's decoder learns to write."""

import json

import onnx
import pytest
import torch
import transformers

import ortclip
from tests.data.small import WORDS, read, tokenizer
from tests.support import normal, parse

ROWS = {"source": ["a good film", "plot"], "target": ["yes", "no , so bad"]}
COLUMNS = {"text": "source", "label": "target"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer(folder := tmp_path_factory.mktemp("joined"))
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": 4}))
    graph = f"""g (int64[batch, source] input_ids, int64[batch, target] decoder_input_ids)
        => (float[batch, target, {len(WORDS)}] logits) {{ logits = Gather(words, decoder_input_ids) }}"""
    onnx.save(parse(graph, words=normal(len(WORDS), len(WORDS))), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("length", [None, 4])
def test_the_decoder_reads_the_target_one_token_behind(length, model):
    own = transformers.AutoTokenizer.from_pretrained(model.parent)
    targets = own(
        text_target=ROWS["target"], padding=True, truncation=True, max_length=length or 99, return_tensors="pt"
    )
    labels = torch.where(targets.attention_mask == 1, targets.input_ids, -100)
    shifted = transformers.models.bart.modeling_bart.shift_tokens_right(labels, own.pad_token_id, 4)
    batch, task, notes = read(model, ROWS, max_length=length, **COLUMNS)
    assert (batch["labels"].tolist(), task.loss, task.prefix) == (labels.tolist(), "cross_entropy", (4,))
    assert batch["decoder_input_ids"][labels >= 0].tolist() == shifted[labels >= 0].tolist()
    assert ("1 of the targets were cut short" in notes) == bool(length)


def test_a_reference_is_never_cut_and_predicting_needs_none(model):
    with pytest.raises(ortclip.Error, match=r"row 2 of the column 'target' .* more than 4 tokens"):
        read(model, ROWS, purpose="evaluate", max_length=4, **COLUMNS)
    batch, task, _ = read(model, ROWS, purpose="predict", text="source")
    assert (task.kind, task.prefix) == ("text", (4,)) and not batch.keys() & {"labels", "decoder_input_ids"}
