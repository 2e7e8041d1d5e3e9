"""Fine-tunes distilgpt2 with LoRA on Python's language reference, which ships with the interpreter.

Needs torch and transformers, for the export only. Usage: python examples/distilgpt2_lora.py [FOLDER]
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
import transformers

import ortclip

NAME, LENGTH, ROWS, STEPS = "distilbert/distilgpt2", 64, 4, 40
folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
original, tuned = folder / "distilgpt2.onnx", folder / "distilgpt2.tuned.onnx"

model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False).eval()
example, sizes = (torch.zeros(2, 8, dtype=torch.int64),), [{0: "batch", 1: "length"}]
torch.onnx.export(model, example, original, output_names=["logits"], dynamic_shapes=sizes, verbose=False)

# Topics repeat one another's paragraphs, which must not end up on both sides of the split.
paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = np.array(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
rows = np.random.default_rng(0).permutation(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))
held_out, training = rows[:32], rows[32 : 32 + ROWS * STEPS]


def perplexity(path):
    """Of a model's file on the held-out text, without ortclip."""
    logits = torch.tensor(onnxruntime.InferenceSession(path).run(["logits"], {"input_ids": held_out})[0])
    targets = torch.tensor(held_out[:, 1:]).flatten()
    return math.exp(torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets))


print(f"Held-out perplexity before: {perplexity(original):.1f}")
step = ortclip.transform(
    original,
    loss="causal_lm",
    lora=ortclip.LoRA(["*.c_attn", "*.c_proj", "*.c_fc"], rank=8, alpha=16),
    optimizer=ortclip.AdamW(lr=1e-3),
)
print(f"Training {sum(step.state[name].size for name in step.parameters):,} values")
trainer = ortclip.Trainer(step)
for ids in training.reshape(STEPS, ROWS, LENGTH):
    trainer.step({"input_ids": ids, "labels": ids})
trainer.export(tuned)  # the original graph, with the adapters merged into its weights
print(f"Held-out perplexity after: {perplexity(tuned):.1f}")
