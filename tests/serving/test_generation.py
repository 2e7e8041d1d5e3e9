"""`predict` generates what transformers' greedy search does, from each layout of files."""

import json
import shutil
from unittest import mock

import onnx
import pytest
import torch
import transformers

import ortclip
from ortclip.runtime.session import Session
from tests.data.small import TURNS, byte_tokenizer
from tests.frontends import decoders
from tests.frontends.seq2seq import tiny_t5, write_seq2seq
from tests.models.exporters import export

pytestmark = pytest.mark.filterwarnings("ignore:Some texts reached the limit")
TEXTS = ["one", "a longer text", "two", "six", "?"]


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, key, value):
        (cache := transformers.DynamicCache()).update(key, value, 0)
        logits = self.model(input_ids, attention_mask, position_ids, cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = byte_tokenizer(TURNS + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ones, past = torch.ones(2, 5, dtype=torch.long), ["past_key_values.0.key", "past_key_values.0.value"]
    example = {"input_ids": ones[:, :3], "attention_mask": ones, "position_ids": ones[:, :3].cumsum(1)}
    example |= {name: torch.zeros(2, 2, 2, 8) for name in past}
    axes = {name: {0: "batch", 2 if name in past else 1: f"{name[:4]}_length"} for name in example}
    outputs = ["logits", "present.0.key", "present.0.value"]
    exported = export(WithCache(model).eval(), example, "torchscript", output_names=outputs, dynamic_axes=axes)
    onnx.save(exported, folder / "model.onnx")
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    tokenizer = byte_tokenizer()
    model = tiny_t5(len(tokenizer), initializer_factor=3.0, eos_token_id=2, pad_token_id=1)
    tokenizer.save_pretrained(folder := write_seq2seq(model, tmp_path_factory.mktemp("t5")))
    return folder, model, tokenizer


def by_transformers(model, tokenizer, prompts, **settings):
    """One row at a time."""
    rows = (model.generate(torch.tensor([ids]), do_sample=False, **settings)[0] for ids in prompts)
    new = (row[0 if model.config.is_encoder_decoder else len(ids) :] for row, ids in zip(rows, prompts, strict=True))
    return [{"text": tokenizer.decode(row, skip_special_tokens=True)} for row in new]


@pytest.mark.parametrize(
    "removed", [(), ("decoder_model_merged",), ("decoder_model_merged", "decoder_with_past_model")], ids=str
)
def test_an_encoder_with_any_of_its_decoders(t5, removed, tmp_path):
    folder, model, tokenizer = t5
    shutil.copytree(folder, tmp_path / "t5", ignore=lambda *_: [f"{name}.onnx" for name in removed])
    expected = by_transformers(model, tokenizer, tokenizer(TEXTS).input_ids, max_new_tokens=12)
    assert len({row["text"] for row in expected}) > 2
    assert ortclip.predict(tmp_path / "t5", {"source": TEXTS}, text="source", max_new_tokens=12) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": list(range(4, 40))},
        {"eos_token_id": list(range(4, 150)), "min_new_tokens": 5},
        {"repetition_penalty": 3.0, "suppress_tokens": list(range(20, 250))},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(12, 260))},
        {"begin_suppress_tokens": list(range(200)), "forced_eos_token_id": 50},
        {"bad_words_ids": [[x] for x in range(8, 260)] + [[4, 5], [5, 5], [6, 7], [7, 7]]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_decoder_follows_its_generation_config(llama, settings):
    folder, model, tokenizer = llama
    (folder / "generation_config.json").write_text(json.dumps(settings := {"max_new_tokens": 12, **settings}))
    expected = by_transformers(model, tokenizer, tokenizer(TEXTS).input_ids, **settings)
    assert ortclip.predict(folder, {"text": TEXTS}, text="text") == expected


def test_a_chat_gets_its_template_and_only_new_tokens_are_fed(llama):
    folder, model, tokenizer = llama
    (folder / "generation_config.json").write_text("{}")
    chat = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with mock.patch.object(Session, "run", autospec=True, side_effect=Session.run) as run:
        found = ortclip.predict(folder, [{"messages": chat}], max_new_tokens=4)
    assert found == by_transformers(model, tokenizer, [prompt], max_new_tokens=4)
    assert [call.args[1]["input_ids"].shape[1] for call in run.call_args_list] == [len(prompt), 1, 1, 1]


def test_a_decoder_of_the_model_builder(tmp_path):
    onnx.save(decoders.built(), tmp_path / "model.onnx")
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    stated = {"context_length": 12, "eos_token_id": [], "decoder": {"head_size": decoders.SIZE}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": stated}))
    ids, weights = torch.tensor(decoders.IDS), [torch.tensor(w).double() for w in decoders.WEIGHTS.values()]
    while ids.shape[1] < 12:
        ids = torch.cat([ids, decoders.in_pytorch(ids, *weights)[:, -1:].argmax(-1)], 1)
    expected = [{"text": text} for text in tokenizer.batch_decode(ids[:, 5:], skip_special_tokens=True)]
    assert ortclip.predict(tmp_path, {"input_ids": decoders.IDS}) == expected
