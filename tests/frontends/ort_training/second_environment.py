"""Runs on onnxruntime-training. For each case in a folder, it generates artifacts and trains with that runtime's API.

Then it runs ortclip's artifacts and two kinds of step on the same runtime. The test compares what it records.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from old_script import STEPS, generate, train, use_the_rest

import ortclip

onnx.IR_VERSION = 10  # the newest that this runtime loads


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
    generate(folder, case)
    np.savez(folder / "theirs.npz", **train(folder, batch), **use_the_rest(folder, batch))
    np.savez(folder / "ported" / "resumed.npz", **train(folder / "ported", batch, "after_two", STEPS - 2))
    np.savez(folder / "ported" / "nominal.npz", **use_the_rest(folder / "ported", batch))
    np.savez(folder / "ordinary.npz", **with_ortclip(folder, batch))
    np.savez(folder / "kept.npz", **with_ortclip(folder, batch, keep_backward=True))
    if case["in_float16"]:
        np.savez(
            folder / "half.npz", **with_ortclip(folder, batch, keep_backward=True, precision="fp16", loss_scale=64)
        )
    if case["in_parts"]:
        np.savez(folder / "parts.npz", **in_two_parts(folder, batch))
