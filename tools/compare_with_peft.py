"""Holds the LoRA of examples/smollm2_lora.py to PEFT's, and measures its peak memory. Prints the figures as JSON.

Usage: python -m tools.compare_with_peft FOLDER [--layers N] [--targets GLOB...].
Needs onnxruntime-genai beside the test extra.
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortclip
from examples import smollm2_lora as example

STEPS = 10


def train(folder, targets):
    """The peak is Linux's of this process, from reading the model to the last step."""
    step = example.step_of(folder, targets)
    step.export_adapter(f"{folder}-start")
    trainer = ortclip.Trainer(step)
    losses = [trainer.step(batch).loss for batch in example.batches(folder, STEPS)]
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    example.export(trainer, folder, Path(f"{folder}-tuned"))
    trainer.export_adapter(f"{folder}-peft")
    trainer.export_adapter(f"{folder}.onnx_adapter")
    return {"losses": losses, "peak_mib": round(peak)}


def logits_of(file, ids, adapter_file=None):
    """With float activations. Rounded to 8 bits, as the builder has them, they turn a last digit into a whole logit."""
    model = onnx.load(file)
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 0
    session, options = onnxruntime.InferenceSession(model.SerializeToString()), onnxruntime.RunOptions()
    if adapter_file:
        (adapter := onnxruntime.LoraAdapter()).Load(adapter_file)
        options.add_active_adapter(adapter)
    caches = (x for x in session.get_inputs() if x.name.startswith("past"))
    empty = {x.name: np.zeros((1, x.shape[1], 0, 64), np.float32) for x in caches}
    return session.run(["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}, options)[0]


def in_peft(folder, layers, ids):
    """Its own losses from the same first adapters, and its logits with the trained ones."""
    import peft
    import torch
    import transformers

    def adapted(path):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            example.NAME, dtype="float32", num_hidden_layers=layers
        )
        return peft.PeftModel.from_pretrained(base, path, is_trainable=True)

    model, losses = adapted(f"{folder}-start"), []
    parameters = [x for x in model.parameters() if x.requires_grad]
    settings = ortclip.AdamW(lr=example.RATE)
    optimizer = torch.optim.AdamW(parameters, settings.lr, settings.betas, settings.eps, settings.weight_decay)
    for batch in example.batches(folder, STEPS):
        tokens = torch.tensor(batch["input_ids"])
        (loss := model(tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, adapted(f"{folder}-peft")(torch.tensor(ids)).logits.detach().numpy()


def measure(folder, precision, layers, targets):
    if not folder.exists():
        example.build(folder, precision, f"num_hidden_layers={layers}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        figures = fresh.submit(train, folder, targets).result()
    ids = next(example.batches(folder, 1))["input_ids"]
    merged = logits_of(f"{folder}-tuned/model.onnx", ids)
    others = {"runtime_adapter": logits_of(f"{folder}.base.onnx", ids, f"{folder}.onnx_adapter")}
    others["untuned"] = logits_of(f"{folder}.base.onnx", ids)
    if precision == "fp32":
        losses, others["peft"] = in_peft(folder, layers, ids)
        figures["loss_gap_to_peft"] = float(np.abs(np.subtract(losses, figures["losses"])).max())
    figures["logit_gaps"] = {name: float(np.abs(logits - merged).max()) for name, logits in others.items()}
    return figures | {"answers": list(example.answers(f"{folder}-tuned"))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=30, help="Fewer than the model's 30 make a quick trial.")
    parser.add_argument("--targets", nargs="+", default=example.TARGETS)
    given = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    figures = {name: measure(given.folder / name, name, given.layers, given.targets) for name in ("fp32", "int4")}
    print(json.dumps(figures, indent=1))
