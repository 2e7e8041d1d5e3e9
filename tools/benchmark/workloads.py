"""The models and batches. All are freshly initialised from one seed, so that losses must agree but for dropout."""

import json
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn


class Logits(nn.Module):
    """If it is `padded`, token 0 is hidden."""

    def __init__(self, model, masked=True, padded=False):
        super().__init__()
        self.model, self.masked, self.padded = model, masked, padded

    def forward(self, x):
        if isinstance(x, dict):
            return self.model(**x, use_cache=False).logits
        masked = self.masked or torch.jit.is_tracing()  # without a mask, a decoder does not export
        if not masked or x.is_floating_point():
            return self.model(x).logits
        return self.model(x, attention_mask=(x != 0).long() if self.padded else torch.ones_like(x)).logits


class Tagger(nn.Module):
    def __init__(self, words=10000, width=256, tags=17):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, tags)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0])


def mlp():
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(32, 64), torch.randint(10, (32,))


def bert(layers=6, batch=8, vocabulary=30522, every_token=False, dropout=0.0):
    sizes = {"hidden_size": 384, "num_hidden_layers": layers, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(
        vocab_size=vocabulary, **sizes, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    head = transformers.BertForTokenClassification if every_token else transformers.BertForSequenceClassification
    model, tokens = Logits(head(config)), torch.randint(1, vocabulary, (batch, 128))
    return model, tokens, torch.randint(2, tokens.shape if every_token else (batch,))


def padded_bert():
    model, tokens, labels = bert(dropout=0.1)
    model.padded = True
    return model, tokens * (torch.arange(128) < torch.randint(32, 129, (8, 1))), labels


def llama(length=2048):
    """Without a mask, PyTorch takes its quickest causal attention."""
    sizes = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1024}
    config = transformers.LlamaConfig(vocab_size=8000, num_key_value_heads=2, use_cache=False, **sizes)
    return Logits(transformers.LlamaForCausalLM(config), masked=False), *torch.randint(8000, (2, 1, length))


def llama_65m():
    sizes = {"hidden_size": 576, "num_hidden_layers": 8, "num_attention_heads": 9, "intermediate_size": 1536}
    config = transformers.LlamaConfig(vocab_size=32000, num_key_value_heads=3, use_cache=False, **sizes)
    return Logits(transformers.LlamaForCausalLM(config), masked=False), *torch.randint(32000, (2, 2, 128))


def lstm():
    return Tagger(), torch.randint(10000, (32, 64)), torch.randint(17, (32, 64))


def distilgpt2(length=128):
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return Logits(transformers.GPT2LMHeadModel(config)), *torch.randint(50257, (2, 4, length))


def t5():
    """The sizes of t5-small."""
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(dropout_rate=0, decoder_start_token_id=0))
    source, (given, labels) = torch.randint(1, 32128, (8, 128)), torch.randint(1, 32128, (2, 8, 64))
    x = {"input_ids": source, "attention_mask": torch.ones_like(source), "decoder_input_ids": given}
    return Logits(model), x, labels


def whisper():
    """The sizes of whisper-tiny."""
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    given, labels = torch.randint(50257, (2, 2, 64))
    return Logits(model), {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": given}, labels


def resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    return (
        Logits(transformers.ResNetForImageClassification(config)),
        torch.randn(16, 3, 64, 64),
        torch.randint(10, (16,)),
    )


def resnet50():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))
    return Logits(model), torch.randn(8, 3, 160, 160), torch.randint(10, (8,))


def vit():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1536}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10, **sizes))
    return Logits(model), torch.randn(8, 3, 224, 224), torch.randint(10, (8,))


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
    "bert-padded": padded_bert,
    "distilgpt2": distilgpt2,
    "distilgpt2-lora": lambda: distilgpt2(256),
    "llama": llama,
    "t5": t5,
    "whisper": whisper,
    "vit": vit,
    "lstm": lstm,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "mobilenet": mobilenet,
    "cnn": cnn,
    # Ten times the parameters, and ten times the batch. Every token counts, so that no layer is cheaper than another.
    "bert-x1": lambda: bert(1, 2, 200, every_token=True),
    "bert-x10-layers": lambda: bert(12, 2, 200, every_token=True),
    "bert-x10-batch": lambda: bert(1, 20, 200, every_token=True),
    "llama-65m": llama_65m,
    "llama-1024": lambda: llama(1024),
    "llama-8192": lambda: llama(8192),
}
WITH_DROPOUT = ("bert-padded",)
ON_IMAGES = ("vit", "resnet18", "resnet50", "mobilenet", "cnn")
# The layers that get adapters of rank 8.
ADAPTED = {"distilgpt2-lora": ["c_attn"]}


def build(name):
    torch.manual_seed(0)
    module, x, labels = WORKLOADS[name]()
    return module.train(), x, labels


def as_trained(name, module):
    if name not in ADAPTED:
        return module
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=ADAPTED[name], fan_in_fan_out=True)
    return peft.inject_adapter_in_model(config, module)


def loss_of(module, x, labels):
    return F.cross_entropy(module(x).flatten(0, -2), labels.flatten())


def convolution_backward_flops(dy, x, w, *arguments, **_):
    """PyTorch's own formula counts a grouped weight gradient as a dense one."""
    return 2 * math.prod(dy) * math.prod(w[1:]) * sum(arguments[-1][:2])


def attention_flops(q, k, *_, **__):
    """Hidden keys count too."""
    return 4 * math.prod(q) * k[-2]


def write_onnx(
    module: nn.Module, x: torch.Tensor, path: Path, *, dynamic: bool = True, any_length: bool = False
) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (x,),
            path,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"} | ({1: "length"} if any_length else {})} if dynamic else None,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )


def export(name, folder: Path) -> float:
    """Writes the model, batch.npz and options.json. Returns the floating-point operations of the step's matmuls."""
    from torch.utils.flop_counter import FlopCounterMode

    module, x, labels = build(name)
    np.savez(folder / "batch.npz", **x if isinstance(x, dict) else {"x": x}, labels=labels)
    if isinstance(x, dict):
        sys.path.append(str(Path(__file__).parents[2]))
        from tests.frontends.seq2seq import write_seq2seq

        write_seq2seq(module.model, folder / "model", ["decoder_model"])
    elif name.startswith("llama"):  # TorchScript cannot export grouped heads in fused attention
        module.model.set_attn_implementation("eager")
        write_onnx(module, x[:, :16], folder / "model.onnx", any_length=True)
        module.model.set_attn_implementation("sdpa")
    else:
        write_onnx(module, x, folder / "model.onnx")
    options = {"lora": [f"*.{layer}" for layer in ADAPTED[name]]} if name in ADAPTED else {}
    (folder / "options.json").write_text(json.dumps(options))
    module = as_trained(name, module)
    formulas = {
        torch.ops.aten.convolution_backward: convolution_backward_flops,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *x, **__: (
            2 * attention_flops(*x)
        ),
    }
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # its LSTM would hide the matmuls
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, without_onednn:
        loss_of(module, x, labels).backward()
    return counter.get_total_flops()
