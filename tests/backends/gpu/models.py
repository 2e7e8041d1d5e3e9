"""An MLP, a CNN with BatchNorm, BERT and Llama, at any width."""

import torch
import transformers as hf
from torch import nn

from tests.models.architectures import Logits
from tests.models.exporters import export
from tests.support import normal, parse

WORDS = 50
NAMES = ("mlp", "cnn", "bert", "llama")


def module_of(name, head=8, dropout=0.0, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 4 * head, "intermediate_size": 6 * head, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 200, **options}
    if name == "mlp":
        return nn.Sequential(nn.Linear(13, 4 * head), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4 * head, 3))
    if name == "cnn":
        first = nn.Conv2d(3, head, 3, padding=1, bias=False), nn.BatchNorm2d(head), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(head, 2 * head, 3, 2, groups=2, bias=False), nn.BatchNorm2d(2 * head), nn.ReLU()
        return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * head, 3))
    if name == "bert":
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = hf.BertForTokenClassification(hf.BertConfig(num_labels=3, **sizes, **rates))
    else:
        config = hf.LlamaConfig(num_key_value_heads=2, use_cache=False, attention_dropout=dropout, **sizes)
        model = hf.LlamaForCausalLM(config)
    return Logits(model, "input_ids", "attention_mask")


def inputs_of(name, rows=3, length=7):
    if name in ("mlp", "cnn"):
        return {"x": torch.randn(rows + 2, *((13,) if name == "mlp" else (3, 14, 14)))}
    mask = (torch.arange(length) < torch.randint(length // 2 + 1, length + 1, (rows, 1))).long()
    return {"input_ids": torch.randint(1, WORDS, (rows, length)), "attention_mask": mask}


def exported(name, module, exporter="torchscript-training", **options):
    """The batch size is dynamic, and so is a text's length."""
    inputs = inputs_of(name)
    axes = {0: "batch"} if "x" in inputs else {0: "batch", 1: "length"}
    if "torchscript" in exporter:
        options |= {"dynamic_axes": dict.fromkeys(inputs, axes), "keep_initializers_as_inputs": True}
    else:
        options |= {"dynamic_shapes": (axes,) * len(inputs)}
    return export(module.train(), inputs, exporter, **options)


def small(name, **options):
    """With fused attention, TorchScript cannot export Llama."""
    module = module_of(name, **options, **({"attn_implementation": "eager"} if name == "llama" else {}))
    return module, exported(name, module)


def old_attention():
    """A Softmax from before opset 13, as in many published models, once it is converted: the heads become rows."""
    graph = """g (float[batch, 2, length, 4] x) => (float[batch, 2, length, 4] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  turned = Transpose<perm=[0, 1, 3, 2]>(k)
        scores = MatMul(q, turned)  sizes = Shape(scores)  rows = Flatten<axis=3>(scores)  weights = Softmax(rows)
        p = Reshape(weights, sizes)  y = MatMul(p, v)
    }"""
    return parse(graph, **{name: normal(4, 4, seed=seed) / 2 for seed, name in enumerate(("wq", "wk", "wv"))})
