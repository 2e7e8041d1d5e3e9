"""Runs on onnxruntime-training. For each case in a folder, it generates artifacts and trains with that runtime's API.

Then it runs ortclip's two kinds of step on the same runtime. The test compares what it records.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.training import api, artifacts, onnxblock

import ortclip

onnx.IR_VERSION = 10  # the newest that this runtime loads
STEPS = 5


class Penalized(onnxblock.Block):
    """A loss that also reads a parameter."""

    def build(self, output):
        blocks = onnxblock.blocks
        penalty = blocks.ReduceMean(keepdims=False)(blocks.Pow(2.0)("head.weight"))
        return blocks.Add()(onnxblock.loss.CrossEntropyLoss()(output), penalty)


LOSSES = {
    **{kind.name: lambda kind=kind: kind for kind in artifacts.LossType},
    "ignoring_zero": lambda: onnxblock.loss.CrossEntropyLoss(ignore_index=0),
    "summed": lambda: onnxblock.loss.CrossEntropyLoss(reduction="sum"),
    "penalized": Penalized,
    "own": lambda: None,
}
OPTIMIZERS = {
    "adamw": lambda: artifacts.OptimType.AdamW,
    "sgd": lambda: artifacts.OptimType.SGD,
    "tuned": lambda: onnxblock.optim.AdamW(
        betas=(0.8, 0.9), eps=1e-3, weight_decay=0.5, clip_grad=onnxblock.optim.ClipGradNorm(0.1)
    ),
    "uncorrected": lambda: onnxblock.optim.AdamW(bias_correction=False, eps=1e-3),
}


def with_training_api(folder, case, batch):
    artifacts.generate_artifacts(
        onnx.load(folder / "forward.onnx"),
        requires_grad=case["trainable"],
        frozen_params=case["frozen"],
        loss=LOSSES[case["loss"]](),
        optimizer=OPTIMIZERS[case["optimizer"]](),
        artifact_directory=folder,
        prefix="my_",
        nominal_checkpoint=True,
    )
    state = api.CheckpointState.load_checkpoint(folder / "my_checkpoint")
    module = api.Module(folder / "my_training_model.onnx", state)
    optimizer, results, losses = api.Optimizer(folder / "my_optimizer_model.onnx", module), {}, []
    for index in range(STEPS):
        losses.append(module(*(batch[name] for name in module.input_names())))
        if index == 0:
            results |= {f"grad/{name}": state.parameters[name].grad.copy() for name in case["trainable"]}
        optimizer.step()
        module.lazy_reset_grad()
        if index == 1:
            api.CheckpointState.save_checkpoint(state, folder / "after_two", include_optimizer_state=True)
    return results | {"losses": losses} | {f"final/{name}": state.parameters[name].data for name, _ in state.parameters}


def with_ortclip(folder, batch, **options):
    trainer = ortclip.Trainer(ortclip.transform(folder, **options), "cpu", threads=1, fused=False)
    reports = [trainer.step(batch) for _ in range(STEPS)]
    results = {"losses": [report.loss for report in reports], "scale": reports[0].loss_scale}
    results |= {f"final/{key}": array for key, array in trainer.state().items()}
    before = trainer.state()
    if batch["x"].dtype.kind == "f":
        skipped = trainer.step(batch | {"x": batch["x"] * np.nan}).skipped
        kept = (np.array_equal(x, trainer.state()[key]) for key, x in before.items() if not key.startswith("ortclip/"))
        results["survives_nan"] = skipped and all(kept)
    return results


def in_two_parts(folder, batch):
    step = ortclip.transform(folder, keep_backward=True, accumulate=2)
    trainer = ortclip.Trainer(step, "cpu", threads=1, fused=False)
    for rows in (slice(1), slice(1, None)):
        trainer.step({name: array[rows] for name, array in batch.items()})
    return {f"grad/{name}": trainer.state()[f"ortclip/m/{name}"] * 10 for name in step.parameters}


for folder in sorted(Path(sys.argv[1]).iterdir()):
    print(folder.name, flush=True)
    case, batch = json.loads((folder / "case.json").read_text()), dict(np.load(folder / "batch.npz"))
    np.savez(folder / "theirs.npz", **with_training_api(folder, case, batch))
    np.savez(folder / "ordinary.npz", **with_ortclip(folder, batch))
    np.savez(folder / "kept.npz", **with_ortclip(folder, batch, keep_backward=True))
    if case["in_float16"]:
        np.savez(
            folder / "half.npz", **with_ortclip(folder, batch, keep_backward=True, precision="fp16", loss_scale=64)
        )
    if case["in_parts"]:
        np.savez(folder / "parts.npz", **in_two_parts(folder, batch))
