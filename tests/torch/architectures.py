"""Holds small architectures of transformers to PyTorch under ORTModule: plain, with PEFT's LoRA, and in bfloat16.

    python -m tests.torch.architectures [--variants plain lora bf16] [NAME ...]

Each takes a step of SGD on three shapes of batch. The self-check is off, so that it cannot hide a fault.
"""

import argparse
import copy
import sys
import time
import warnings

import peft
import torch
import transformers

from ortclip.torch import DebugOptions, LogLevel, ORTModule
from tests.torch.twins import node_names

VARIANTS = ("plain", "lora", "bf16")
SHAPES = ((2, 6), (3, 9), (4, 7))
VOCABULARY = 40

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
TOKENS = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
# With T5's first activation, a ReLU, one unit that rounds across 0 in bfloat16 can multiply either side's error by ten.
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
CONVOLUTIONS = {"conv_dim": (8, 8), "conv_kernel": (4, 2), "conv_stride": (2, 2), "num_conv_pos_embedding_groups": 2}


def tokens(rows, length):
    ids, mask = torch.randint(3, VOCABULARY, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def sentences(rows, length):
    return tokens(rows, length) | {"labels": torch.randint(2, (rows,))}


def images(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 16, 16), "labels": torch.randint(2, (rows,))}


def images_of_any_size(rows, length):
    return images(rows, length) | {"pixel_values": torch.randn(rows, 3, 32, 4 * length)}


def boxes(rows, length):
    """The loss matches boxes in SciPy, so the detector's own outputs stand in for it."""
    return {"pixel_values": images(rows, length)["pixel_values"]}


def spectrograms(rows, length):
    return {"input_features": torch.randn(rows, 8, 20), "labels": tokens(rows, length)["input_ids"]}


def waves(rows, length):
    return {"input_values": torch.randn(rows, 16 * length), "labels": torch.randint(1, VOCABULARY, (rows, 3))}


# By model type: the task, the sizes, and what makes a batch.
ARCHITECTURES = {
    "bert": ("SequenceClassification", TEXT, sentences),
    "roberta": ("MaskedLM", TEXT, tokens),
    "distilbert": ("SequenceClassification", TEXT | {"hidden_dim": 32}, sentences),
    "albert": ("MaskedLM", TEXT | {"embedding_size": 8}, tokens),
    "electra": ("MaskedLM", TEXT | {"embedding_size": 8}, tokens),
    "gpt2": ("CausalLM", TEXT, tokens),
    "gpt_neox": ("CausalLM", TEXT, tokens),
    "llama": ("CausalLM", DECODER, tokens),
    "mistral": ("CausalLM", DECODER, tokens),
    "qwen2": ("CausalLM", DECODER, tokens),
    "gemma2": ("CausalLM", DECODER, tokens),
    "phi": ("CausalLM", DECODER, tokens),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}, tokens),
    "t5": ("Seq2SeqLM", TOKENS | T5, tokens),
    "bart": ("Seq2SeqLM", TOKENS | SEQ2SEQ, tokens),
    "whisper": ("SpeechSeq2Seq", TOKENS | SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10}, spectrograms),
    "wav2vec2": ("CTC", TEXT | CONVOLUTIONS | {"num_conv_pos_embeddings": 4, "mask_time_prob": 0.0}, waves),
    "vit": ("ImageClassification", SMALL | {"image_size": 16, "patch_size": 8}, images),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}, images_of_any_size),
    "yolos": ("ObjectDetection", SMALL | {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 3}, boxes),
}


def build(name, variant):
    task, sizes, _ = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(name, **sizes))
    if variant == "lora":
        targets = ["convolution"] if name == "resnet" else "all-linear"
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    for layer in model.modules():  # in 16 bits and in attention, our masks need not be PyTorch's
        for holder in (layer, getattr(layer, "config", None)):
            for key, value in getattr(holder, "__dict__", {}).items():
                if type(value) is float and ("drop" in key or isinstance(holder, torch.nn.Dropout)):
                    setattr(holder, key, 0.0)
    return model.train()


def loss_and_gradients(model, batch, narrow):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        result = model(**batch)
    loss = result.loss if "loss" in result else result.logits.float().square().mean() + result.pred_boxes.float().mean()
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def distance(first, second):
    """The larger of the relative errors of the loss and of the whole gradient."""
    assert first[1].keys() == second[1].keys(), "other parameters get a gradient"
    a, b = (torch.cat([x.flatten() for x in gradients.values()]) for _, gradients in (first, second))
    return max(abs(first[0].item() / second[0].item() - 1), ((a - b).norm() / b.norm()).item())


def follow(name, variant):
    """Asserts that it follows PyTorch, and returns the graphs that it took and what stayed in PyTorch."""
    plain = build(name, variant)
    ours = ORTModule(copy.deepcopy(plain), DebugOptions(LogLevel.ERROR, compare=False))
    for shape in SHAPES:
        batch, narrow = ARCHITECTURES[name][2](*shape), variant == "bf16"
        theirs = loss_and_gradients(copy.deepcopy(plain), batch, narrow)
        exact, found = loss_and_gradients(plain, batch, False), loss_and_gradients(ours, batch, narrow)
        # In 16 bits, the measure is PyTorch's own distance from float32.
        limit = 3 * distance(theirs, exact) if narrow else 1e-4
        assert (error := distance(found, exact)) <= limit, (
            f"off by {error:.2g} at {shape}, where {limit:.2g} is allowed"
        )
        assert "ORTFunctionBackward" in node_names([found[0]]), "nothing ran in ONNX Runtime"
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)  # or a summed loss, such as CTC's, would diverge
        torch.optim.SGD(plain.parameters(), 0.01).step()
        ours.load_state_dict(plain.state_dict())
    return ours._engine.notes.graphs, list(ours._engine.notes.told)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    for name, variant in ((name, variant) for variant in options.variants for name in options.names):
        start = time.perf_counter()
        try:
            graphs, notes = follow(name, variant)
        except Exception as error:
            graphs, notes, failures = "FAILED", [f"{error!r:.400}"], failures + 1
        print(
            f"{name} {variant}: {graphs} graphs, {time.perf_counter() - start:.0f} s", *notes, sep="\n    ", flush=True
        )
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
