"""A row in a padded batch gives what transformers gives for it alone."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch.nn import functional as F

import ortclip
from tests.data.small import byte_tokenizer, model_for, watched
from tests.support import export_torch, infer

TEXTS, MOODS = ["calm", "a rough sea", "flat", "gales all of the night"], [0, 1, 0, 1]
DATA = {"text": TEXTS, "label": MOODS}
SIZES = {"vocab_size": 260, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
USUAL = SIZES | {"initializer_range": 0.5, "use_cache": False, "attn_implementation": "eager"}


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


def exported(kind, config, tokenizer, folder, names=("input_ids", "attention_mask")):
    torch.manual_seed(0)
    model, mask = kind(config).eval(), torch.tensor([[1, 1, 1, 1, 0], [1] * 5])
    example = {"input_ids": 7 * mask, "attention_mask": mask, "position_ids": torch.arange(2, 7).repeat(2, 1)}
    axes = {name: {0: "batch", 1: "length"} for name in names}
    onnx.save(
        export_torch(ByPosition(model, names).eval(), {x: example[x] for x in names}, axes), folder / "model.onnx"
    )
    config.architectures = [kind.__name__]
    config.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model


def loss_of_rows_alone(model, tokenizer):
    logits = [model(input_ids=tokenizer(text, return_tensors="pt").input_ids).logits for text in TEXTS]
    return F.cross_entropy(torch.cat(logits), torch.tensor(MOODS)).item()


@pytest.mark.parametrize(
    "settings", [{"pad_token": None}, {"pad_token": "<pad>"}, {"pad_token": "<|turn|>", "padding_side": "left"}]
)
def test_a_decoders_classifier_reads_the_last_real_token(settings, tmp_path):
    """It finds that token by the pad_token_id of its config, and counts positions from the left."""
    tokenizer, config = byte_tokenizer(**settings), transformers.GPT2Config(**USUAL, pad_token_id=3)
    model = exported(transformers.GPT2ForSequenceClassification, config, tokenizer, tmp_path)
    assert watched(tmp_path / "model.onnx", DATA, text="text").loss == pytest.approx(
        loss_of_rows_alone(model, tokenizer), rel=1e-4
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_are_counted_as_roberta_counts_them(side, tmp_path):
    tokenizer, config = byte_tokenizer(padding_side=side), transformers.RobertaConfig(**USUAL, intermediate_size=8)
    names = ("input_ids", "attention_mask", "position_ids")
    model = exported(transformers.RobertaForSequenceClassification, config, tokenizer, tmp_path, names)
    assert watched(tmp_path / "model.onnx", DATA, text="text").loss == pytest.approx(
        loss_of_rows_alone(model, tokenizer), rel=1e-4
    )


def test_padding_on_the_left_is_the_tokenizers_and_predicts_nothing(tmp_path):
    model = model_for(tokenizer := byte_tokenizer(padding_side="left"), tmp_path)
    seen, ended = watched(model, {"text": TEXTS}, text="text"), [f"{text}</s>" for text in TEXTS]
    assert seen.batches[0]["input_ids"].tolist() == tokenizer(ended, padding=True).input_ids
    rows = [np.array([tokenizer(text).input_ids]) for text in ended]
    logits = [infer(model, input_ids=ids, attention_mask=ids * 0 + 1)["logits"][0, :-1] for ids in rows]
    expected = F.cross_entropy(*(torch.tensor(np.concatenate(x)) for x in (logits, [ids[0, 1:] for ids in rows])))
    assert seen.loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_model_without_a_mask_gets_no_padding(tmp_path):
    tokenizer, config = byte_tokenizer(), transformers.BertConfig(**USUAL, intermediate_size=8)
    exported(transformers.BertForSequenceClassification, config, tokenizer, tmp_path, ["input_ids"])
    seen = watched(tmp_path / "model.onnx", DATA, text="text", shuffle=True, steps=None, epochs=1)
    rows = [ids for batch in seen.batches for ids in batch["input_ids"].tolist()]
    assert sorted(rows) == sorted(tokenizer(TEXTS).input_ids) and len(seen.batches) == 3
    assert "only rows of one length" in seen.notes
    with pytest.raises(ortclip.Error, match=r"Padding changes this model's results.*--batch-size 1"):
        watched(tmp_path / "model.onnx", DATA, text="text")


@pytest.mark.parametrize("pooling", ["last", "mean", "first"])
def test_padding_does_not_reach_a_new_head(pooling, tmp_path):
    model = model_for(byte_tokenizer(padding_side="left"), tmp_path, decoder=False)
    ortclip.transform(model, head={"classes": 2, "pooling": pooling}).export(tmp_path / "headed.onnx")
    rows = [np.array([byte_tokenizer()(text).input_ids]) for text in TEXTS]
    logits = [infer(tmp_path / "headed.onnx", input_ids=x, attention_mask=x * 0 + 1)["logits"] for x in rows]
    expected = F.cross_entropy(torch.tensor(np.concatenate(logits)), torch.tensor(MOODS)).item()
    assert watched(model, DATA, text="text", head={"pooling": pooling}).loss == pytest.approx(expected, rel=1e-5)


ANSWERS = ["still water", "high waves", "no swell", "storm"]


def ranking_loss(model, questions, answers, pool, counts=lambda i, j: True):
    def embedded(text):
        ids = np.array([byte_tokenizer()(text).input_ids])
        return pool(torch.tensor(infer(model, input_ids=ids, attention_mask=ids * 0 + 1)["last_hidden_state"][0]))

    first, second = (F.normalize(torch.stack(list(map(embedded, side))).double()) for side in (questions, answers))
    counted = torch.tensor([[counts(i, j) for j in range(len(answers))] for i in range(len(questions))])
    return F.cross_entropy((first @ second.T / 0.05).where(counted, -torch.inf), torch.arange(len(first))).item()


def test_embeddings_are_pooled_and_prompted_as_sentence_transformers_serves_them(tmp_path):
    model, data = model_for(byte_tokenizer(), tmp_path, decoder=False), {"q": TEXTS, "a": ANSWERS}
    (config := tmp_path / "1_Pooling/config.json").parent.mkdir()
    prompts = {"prompts": {"query": "ask: ", "passage": "tell: "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    sides = [f"ask: {x}" for x in TEXTS], [f"tell: {x}" for x in ANSWERS]
    for mode, pool in {
        "mean_tokens": lambda x: x.mean(0),
        "lasttoken": lambda x: x[-1],
        "cls_token": lambda x: x[0],
    }.items():
        config.write_text(json.dumps({"pooling_mode_max_tokens": False, f"pooling_mode_{mode}": True}))
        loss = watched(model, data, text=["q", "a"], loss="contrastive").loss
        assert loss == pytest.approx(ranking_loss(model, *sides, pool), rel=1e-4)
    config.write_text(json.dumps({"pooling_mode": "max"}))
    with pytest.raises(ortclip.Error, match="served with the pooling 'max'"):
        watched(model, data, text=["q", "a"], loss="contrastive")


def test_copies_of_a_match_and_matches_of_a_copy_are_no_negatives(tmp_path):
    model = model_for(byte_tokenizer(), tmp_path, decoder=False)
    questions, answers = [*TEXTS, "calm", "wind"], [*ANSWERS, "a mirror", "storm"]
    matches = set(zip(questions, answers, strict=True))
    expected = ranking_loss(
        model, questions, answers, lambda x: x.mean(0), lambda i, j: i == j or (questions[i], answers[j]) not in matches
    )
    seen = watched(model, {"q": questions, "a": answers}, text=["q", "a"], loss="contrastive")
    assert seen.loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ortclip.Error, match="column 's', which this run's loss cannot use"):
        watched(model, {"q": TEXTS, "a": ANSWERS, "s": [0.9, 0, 1, 0]}, text=["q", "a"], label="s", loss="contrastive")
