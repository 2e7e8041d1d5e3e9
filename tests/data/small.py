"""Tiny models with their settings beside them, and a way to see what a reader makes of some data."""

import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import ortclip
from ortclip.data.model_files import beside
from ortclip.data.options import DataOptions
from ortclip.data.reader import Reader
from ortclip.fit.model_spec import spec_of_model
from ortclip.graph.io import load_model
from ortclip.losses import Loss
from tests.support import normal, parse

GOOD, BAD, OTHER = ["good", "great", "fine"], ["bad", "awful", "dull"], ["the", "film", "was", "so", "a", "plot"]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "<|start|>", "<|end|>"]
WORDS = [*SPECIAL, *GOOD, *BAD, *OTHER, "system", "user", "assistant", "yes", "no", ",", "."]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tokenizer(folder, *, wraps=True, **settings):
    made = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    made.add_special_tokens(SPECIAL)
    if wraps:
        special = [(name, WORDS.index(name)) for name in ("[CLS]", "[SEP]")]
        made.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    made.enable_padding(length=64, pad_id=1)  # as many published ones have
    folder.mkdir(parents=True, exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"pad_token": "[PAD]", "eos_token": "<|end|>", **settings})
    )


def encoder(folder):
    """Laid out like a repository of the hub."""
    tokenizer(folder, model_max_length=16)
    model = parse(
        """encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask,
                    int64[batch, length] token_type_ids) => (float[batch, length, 16] last_hidden_state) {
            w = Gather(words, input_ids)
            t = Gather(types, token_type_ids)
            x = Add(w, t)
            last_hidden_state = Tanh(x)
        }""",
        words=normal(len(WORDS), 16, scale=0.3),
        types=normal(2, 16, seed=1, scale=0.1),
    )
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx")
    return folder / "onnx/model.onnx"


def bigrams(folder, template=TEMPLATE):
    tokenizer(folder, wraps=False, chat_template=template)
    (folder / "config.json").write_text(json.dumps({"architectures": ["BigramForCausalLM"]}))
    graph = f"""bigrams (int64[batch, length] input_ids) => (float[batch, length, {len(WORDS)}] logits) {{
        x = Gather(words, input_ids)
        logits = MatMul(x, out_proj)
    }}"""
    onnx.save(
        parse(graph, words=normal(len(WORDS), 16), out_proj=normal(16, len(WORDS), seed=1)), folder / "model.onnx"
    )
    return folder / "model.onnx"


TURNS = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)


def byte_tokenizer(template=TURNS, **settings):
    """A token for each byte, so that decoding gives the very text. Like Llama's, it puts <s> before a text."""
    names = ["<s>", "<pad>", "</s>", "<|turn|>"]
    made = Tokenizer(models.BPE({x: i for i, x in enumerate(names + sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(names)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=template, **special | settings)


def model_for(tokenizer, folder, decoder=True):
    """A model that looks each token up, in a folder with the tokenizer."""
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"architectures": ["BigramForCausalLM" if decoder else "Bag"]}))
    size, name = len(tokenizer), "logits" if decoder else "last_hidden_state"
    graph = f"""g (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, {size if decoder else 8}] {name}) {{
        x = Gather(words, input_ids)
        {name} = {"MatMul(x, out)" if decoder else "Tanh(x)"}
    }}"""
    weights = {"words": normal(size, 8)} | ({"out": normal(8, size, seed=1)} if decoder else {})
    onnx.save(parse(graph, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def watched(model, data, **options):
    """A run of two steps in float32, unshuffled, with the batches that it fed and the loss of the untrained model."""
    batches, records, step = [], [], ortclip.Trainer.step
    usual = {"steps": 2, "shuffle": False, "threads": 1, "precision": "fp32", "output": model.with_name("tuned.onnx")}
    with mock.patch.object(ortclip.Trainer, "step", lambda self, batch: batches.append(batch) or step(self, batch)):
        run = ortclip.train(model, data, on_record=records.append, **usual | options)
    return SimpleNamespace(batches=batches, loss=records[0]["loss"], notes=" ".join(run.notes))


def json_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def regressor(path, features=3, outputs=1):
    graph = f"""mlp (float[batch, {features}] x) => (float[batch, {outputs}] y) {{
        h = Gemm(x, w1, b1)
        a = Relu(h)
        y = Gemm(a, w2, b2)
    }}"""
    weights = {"w1": normal(features, 16, scale=0.3), "w2": normal(16, outputs, seed=1, scale=0.3)}
    onnx.save(parse(graph, **weights, b1=normal(16, scale=0.1), b2=normal(outputs, scale=0.1)), path)
    return path


def convolutional(path, shape="batch, 3, 8, 8", classes=10):
    first = "Transpose<perm=[0, 3, 1, 2]>" if shape.endswith(", 3") else "Identity"
    graph = f"""cnn (float[{shape}] pixels) => (float[batch, {classes}] logits) {{
        x = {first}(pixels)
        c = Conv(x, filters)
        r = Relu(c)
        p = GlobalAveragePool(r)
        f = Flatten(p)
        logits = Gemm<transB=1>(f, fc)
    }}"""
    onnx.save(parse(graph, filters=normal(8, 3, 3, 3, scale=0.2), fc=normal(classes, 8, seed=1)), path)
    return path


def reviews(count, seed=0):
    """Sorted by mood."""
    random = np.random.default_rng(seed)
    rows = []
    for mood, words in (("negative", BAD), ("positive", GOOD)):
        for _ in range(count // 2):
            text = [*random.choice(OTHER, random.integers(1, 9)), random.choice(words)]
            rows.append({"review": " ".join(random.permutation(text)), "mood": mood})
    return rows


def reader_for(model, loss=None, purpose="train", **options):
    return Reader(spec_of_model(load_model(model), beside(model), Loss(loss)), DataOptions(**options), {}, purpose)


def read(model, data, loss=None, **options):
    """All rows as one batch, the task, and the notes."""
    reader = reader_for(model, loss, **options)
    examples = reader.read(data)
    return examples.batch(np.arange(len(examples))), reader.task, " ".join([*examples.notes, *reader.task.notes])


def class_names(path):
    return list(json.loads({x.key: x.value for x in onnx.load(path).metadata_props}["id2label"]).values())
