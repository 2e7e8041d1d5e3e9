"""Freshly initialised models, each with one batch. None has dropout, so that losses must agree."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import nn
from workloads import Logits, mlp

Case = tuple[nn.Module, torch.Tensor, torch.Tensor]


def bert(layers: int, width: int, vocabulary: int, batch: tuple[int, int]) -> Case:
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    # Every token counts, or ortclip would skip most of the last layer.
    model = Logits(transformers.BertForTokenClassification(config), masked=False)
    return model, torch.randint(1, vocabulary, batch), torch.randint(2, batch)


def llama(layers: int, width: int, vocabulary: int, batch: tuple[int, int]) -> Case:
    heads = max(3, width // 64)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        intermediate_size=width * 8 // 3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return Logits(transformers.LlamaForCausalLM(config), masked=False), *torch.randint(vocabulary, (2, *batch))


def resnet(depths: list[int], width: int, batch: int, side: int) -> Case:
    sizes = [4 * width * 2**stage for stage in range(len(depths))]
    config = transformers.ResNetConfig(embedding_size=width, depths=depths, hidden_sizes=sizes, num_labels=1000)
    model = Logits(transformers.ResNetForImageClassification(config))
    return model, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))


def cnn() -> Case:
    first = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16, 10))
    return model, torch.randn(13, 3, 22, 22), torch.randint(10, (13,))


# Small, and of odd sizes.
CHECKED = {
    "mlp": mlp,
    "cnn": cnn,
    "bert": partial(bert, 1, 32, 99, (3, 19)),
    "llama": partial(llama, 1, 48, 99, (2, 21)),
}
_BERT_BASE = partial(bert, 12, 768, 30522, (32, 128))
# At full size, and tiny. `optimizer` updates BERT's parameters, and runs no model.
WORKLOADS = {
    "optimizer": (_BERT_BASE, mlp),
    "bert-base": (_BERT_BASE, CHECKED["bert"]),
    "llama-135m": (partial(llama, 30, 576, 49152, (2, 2048)), CHECKED["llama"]),
    "resnet-50": (partial(resnet, [3, 4, 6, 3], 64, 64, 224), partial(resnet, [1], 4, 3, 16)),
}


def seeded(make: Callable[[], Case]) -> Case:
    torch.manual_seed(0)
    module, x, labels = make()
    return module.train(), x, labels
