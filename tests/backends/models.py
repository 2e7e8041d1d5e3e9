"""The models that every target is tried on, each with a batch."""

import functools

import numpy as np
import torch
import transformers as hf
from torch import nn

from tests.models import architectures
from tests.support import export_torch, mlp, mlp_batch

ROWS, LENGTH = 4, 7
NAMES = ("mlp", "cnn", "bert", "gpt2", "llama", "classifier")


def _cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.GELU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(6, 3)),
    )


def _bert(head=hf.BertForMaskedLM):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=architectures.WORDS, max_position_embeddings=12, **sizes)
    return architectures.Logits(head(config), "input_ids", "attention_mask")


@functools.cache
def example(name, dropout=False):
    """(model, batch, options of transform). The batch size is dynamic, and so is the length of a text."""
    if name == "mlp":
        return mlp(), mlp_batch(ROWS), {}
    torch.manual_seed(0)
    modules = {"cnn": _cnn, "bert": _bert, "gpt2": architectures.gpt2, "llama": architectures.llama}
    module = modules.get(name, functools.partial(_bert, hf.BertForSequenceClassification))().train()
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.1 * dropout
    if name == "cnn":
        inputs, labels, axes = {"x": torch.randn(ROWS, 3, 16, 16)}, np.arange(ROWS) % 3, {0: "batch"}
    elif name == "classifier":  # whose last block runs on one token
        inputs, axes = architectures.ARCHITECTURES["bert"].inputs(ROWS), {0: "batch", 1: "length"}
        labels = np.arange(ROWS) % 2
    else:
        inputs, axes = architectures.ARCHITECTURES[name].inputs(ROWS), {0: "batch", 1: "length"}
        labels = inputs["input_ids"].numpy()
    model = export_torch(module, inputs, dict.fromkeys(inputs, axes))
    batch = {key: x.numpy() for key, x in inputs.items()} | {"labels": labels}
    return model, batch, {"loss": "causal_lm"} if name in ("gpt2", "llama") else {}


def sizes(name):
    return {"batch": ROWS} if name in ("mlp", "cnn") else {"batch": ROWS, "length": LENGTH}
