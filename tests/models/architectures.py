"""Small, freshly initialised versions of well-known architectures."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn

WORDS, WIDTH, CLASSES = 50, 16, 3


class Logits(nn.Module):
    """Gives a transformers model positional arguments and one output."""

    def __init__(self, model, *arguments):
        super().__init__()
        self.model, self.arguments = model, arguments

    def forward(self, first, second=None):
        return self.model(**dict(zip(self.arguments, (first, second), strict=False))).logits


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

        self.top, self.middle, self.bottom = block(3, 4), block(4, 8), block(8, 8)
        self.merge_middle, self.merge_top = block(16, 8), block(8, 4)
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, CLASSES, 1)

    def forward(self, image):
        top = self.top(image)
        middle = self.middle(nn.functional.max_pool2d(top, 2))
        bottom = self.bottom(nn.functional.avg_pool2d(middle, 2))
        middle = self.merge_middle(torch.cat([middle, nn.functional.interpolate(bottom, scale_factor=2.0)], 1))
        return self.head(self.merge_top(torch.cat([top, self.up(middle)], 1)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.lstm = nn.LSTM(WIDTH, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(16, CLASSES)
        # PyTorch's range, but no value twice: the exporters shuffle these, and the tests find them by value.
        count = sum(parameter.numel() for parameter in self.lstm.parameters())
        values = torch.linspace(-(8**-0.5), 8**-0.5, count)[torch.randperm(count)]
        for parameter in self.lstm.parameters():
            parameter.data, values = values[: parameter.numel()].view_as(parameter).clone(), values[parameter.numel() :]

    def forward(self, words):
        return self.head(self.lstm(self.embedding(words))[0])


_ENCODER = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
# With fused attention, TorchScript cannot export Llama and the dynamo exporter cannot export T5.
_EAGER = {"attn_implementation": "eager"}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def bert():
    config = hf.BertConfig(vocab_size=WORDS, max_position_embeddings=12, **_ENCODER, **_NO_DROPOUT)
    return Logits(hf.BertForMaskedLM(config), "input_ids", "attention_mask")


def distilbert():
    sizes = {"dim": WIDTH, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 12}
    rates = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    config = hf.DistilBertConfig(vocab_size=WORDS, num_labels=CLASSES, **sizes, **rates)
    return Logits(hf.DistilBertForSequenceClassification(config), "input_ids", "attention_mask")


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = hf.GPT2Config(
        vocab_size=WORDS, n_positions=12, n_embd=WIDTH, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2, **rates
    )
    return Logits(hf.GPT2LMHeadModel(config), "input_ids")


def llama():
    config = hf.LlamaConfig(vocab_size=WORDS, num_key_value_heads=1, **_ENCODER, **_EAGER)
    return Logits(hf.LlamaForCausalLM(config), "input_ids")


def t5():
    config = hf.T5Config(
        vocab_size=WORDS, d_model=WIDTH, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, **_EAGER
    )
    return Logits(hf.T5ForConditionalGeneration(config), "input_ids", "decoder_input_ids")


def vit():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=CLASSES, **_ENCODER, **_NO_DROPOUT)
    return Logits(hf.ViTForImageClassification(config), "pixel_values")


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    return Logits(hf.ResNetForImageClassification(config), "pixel_values")


class MobileNet(nn.Module):
    """Two inverted residual blocks of MobileNet: version 2's, and version 3's with squeeze and excitation."""

    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, kernel, activation, stride=1, groups=1):
            convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())

        self.stem = unit(3, 8, 3, nn.Hardswish, stride=2)
        self.first = nn.Sequential(
            unit(8, 16, 1, nn.ReLU6), unit(16, 16, 3, nn.ReLU6, groups=16), unit(16, 8, 1, nn.Identity)
        )
        self.expand = nn.Sequential(unit(8, 16, 1, nn.Hardswish), unit(16, 16, 5, nn.Hardswish, stride=2, groups=16))
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), nn.Hardsigmoid()
        )
        self.project, self.head = unit(16, 8, 1, nn.Identity), nn.Linear(8, CLASSES)
        for layer in (self.excite[1], self.excite[3], self.head):
            nn.init.zeros_(layer.bias)  # as torchvision does

    def forward(self, image):
        x = self.stem(image)
        x = self.expand(x + self.first(x))
        return self.head(self.project(x * self.excite(x)).mean((2, 3)))


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = hf.WhisperConfig(
        vocab_size=WORDS,
        num_mel_bins=4,
        d_model=WIDTH,
        max_source_positions=6,
        max_target_positions=12,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
    )
    return Logits(hf.WhisperForConditionalGeneration(config), "input_features", "decoder_input_ids")


def _words(rows, length=7):
    # The padding index is among them.
    return torch.randint(WORDS, (rows, length))


def _padded(rows):
    return {"input_ids": _words(rows), "attention_mask": (torch.arange(7) < torch.randint(4, 8, (rows, 1))).long()}


def _images(size):
    return lambda rows: {"image": torch.randn(rows, 3, size, size)}


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], dict[str, torch.Tensor]]


ARCHITECTURES = {
    "bert": Architecture(bert, _padded),
    "distilbert": Architecture(distilbert, _padded),
    "gpt2": Architecture(gpt2, lambda rows: {"input_ids": _words(rows)}),
    "llama": Architecture(llama, lambda rows: {"input_ids": _words(rows)}),
    "t5": Architecture(t5, lambda rows: {"input_ids": _words(rows), "decoder_ids": _words(rows, 5)}),
    "vit": Architecture(vit, _images(8)),
    "resnet": Architecture(resnet, _images(32)),
    "mobilenet": Architecture(MobileNet, _images(16)),
    "unet": Architecture(UNet, _images(8)),
    "whisper": Architecture(whisper, lambda rows: {"audio": torch.randn(rows, 4, 12), "decoder_ids": _words(rows, 5)}),
    "lstm": Architecture(Tagger, lambda rows: {"words": _words(rows)}),
}
