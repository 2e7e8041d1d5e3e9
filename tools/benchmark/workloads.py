"""The models and batches. All are freshly initialised from one seed, without dropout, so that losses must agree."""

import math
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn


class Logits(nn.Module):
    def __init__(self, model, masked=True):
        super().__init__()
        self.model, self.masked = model, masked

    def forward(self, x):
        masked = self.masked or torch.jit.is_tracing()  # without a mask, a decoder does not export
        mask = {"attention_mask": torch.ones_like(x)} if masked and not x.is_floating_point() else {}
        return self.model(x, **mask).logits


def mlp():
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(32, 64), torch.randint(10, (32,))


def bert(layers=6, batch=8, vocabulary=30522, every_token=False):
    sizes = {"hidden_size": 384, "num_hidden_layers": layers, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(
        vocab_size=vocabulary, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    head = transformers.BertForTokenClassification if every_token else transformers.BertForSequenceClassification
    model, tokens = Logits(head(config)), torch.randint(1, vocabulary, (batch, 128))
    return model, tokens, torch.randint(2, tokens.shape if every_token else (batch,))


def distilgpt2():
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return Logits(transformers.GPT2LMHeadModel(config)), *torch.randint(50257, (2, 4, 128))


def resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    return (
        Logits(transformers.ResNetForImageClassification(config)),
        torch.randn(16, 3, 64, 64),
        torch.randint(10, (16,)),
    )


def mobilenet():
    config = transformers.MobileNetV2Config(num_labels=10, classifier_dropout_prob=0, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    return Logits(model), torch.randn(16, 3, 96, 96), torch.randint(10, (16,))


def cnn():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU()

    blocks = *block(3, 32, 1), *block(32, 64, 2), *block(64, 64, 1), *block(64, 128, 2), *block(128, 128, 1)
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


WORKLOADS = {
    "mlp": mlp,
    "bert": bert,
    "bert-tokens": lambda: bert(every_token=True),
    "distilgpt2": distilgpt2,
    "resnet18": resnet18,
    "mobilenet": mobilenet,
    "cnn": cnn,
    # Ten times the parameters, and ten times the batch. Every token counts, so that no layer is cheaper than another.
    "bert-x1": lambda: bert(1, 2, 200, every_token=True),
    "bert-x10-layers": lambda: bert(12, 2, 200, every_token=True),
    "bert-x10-batch": lambda: bert(1, 20, 200, every_token=True),
}


def build(name):
    torch.manual_seed(0)
    module, x, labels = WORKLOADS[name]()
    return module.train(), x, labels


def loss_of(module, x, labels):
    return F.cross_entropy(module(x).flatten(0, -2), labels.flatten())


def convolution_backward_flops(dy, x, w, *arguments, **_):
    """PyTorch's own formula counts a grouped weight gradient as a dense one."""
    return 2 * math.prod(dy) * math.prod(w[1:]) * sum(arguments[-1][:2])


def write_onnx(module: nn.Module, x: torch.Tensor, path: Path, *, dynamic: bool = True) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (x,),
            path,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}} if dynamic else None,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )


def export(name, folder: Path) -> float:
    """Writes model.onnx and batch.npz, and returns the floating-point operations of the step's matrix products."""
    from torch.utils.flop_counter import FlopCounterMode

    module, x, labels = build(name)
    np.savez(folder / "batch.npz", x=x.numpy(), labels=labels.numpy())
    write_onnx(module, x, folder / "model.onnx")
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: convolution_backward_flops}
    )
    with counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss_of(module, x, labels).backward()
    return counter.get_total_flops()
