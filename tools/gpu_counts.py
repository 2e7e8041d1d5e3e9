#!/usr/bin/env python3
"""Count what a step asks of a GPU, on the real CUDA provider and with no GPU.

    python tools/gpu_counts.py [WORK ...] [--portable] [--json]
    python tools/gpu_counts.py [WORK ...] --kernels [PATTERN] [--json]

The Python needs onnxruntime-gpu and Triton, and PyTorch and transformers to make the models. Each work runs in a
process of its own under cuda_dry_run.py, which says what that can and cannot show.
`--kernels` needs no provider. It counts inside each kernel, as the Triton on the path compiles it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import ortclip

OPTIMIZERS = {
    "adamw": {},
    "adam-amsgrad": {"optimizer": ortclip.Adam(amsgrad=True), "clip_value": 1.0, "no_decay": True},
    "adabound": {"optimizer": ortclip.Adam(step_bounds=(0.1, 1e-3)), "accumulate": 4},
    "lamb": {"optimizer": ortclip.Lamb(ratio_bounds=(0, 10)), "no_decay": True, "schedule": {"warmup": 10}},
    "sgd": {"optimizer": ortclip.SGD(lr=0.1, momentum=0.9, nesterov=True)},
}
# The model, the shape of its batch, and the options of transform. An update has BERT's parameters, and no model.
WORKS = {
    "bert": ("bert", (32, 128), {}),
    "bert-fixed": ("bert", (32, 128), {"shapes": {"batch": 32}}),
    "resnet18": ("resnet18", (32, 3, 64, 64), {}),
    **{
        f"resnet50-{precision}": ("resnet50", (64, 3, 224, 224), {"shapes": {"batch": 64}, "precision": precision})
        for precision in ("fp16", "bf16")
    },
    **{f"llama-{length}": ("llama", (1, length), {"loss": "causal_lm"}) for length in (2048, 4096)},
    **{f"update-{name}": ("bert", None, options) for name, options in OPTIMIZERS.items()},
}
COLUMNS = ("launches", "waits", "graph launches", "device MiB", "activations MiB", "MiB moved", "first step, s")


def export(name: str, path: Path) -> None:
    import torch
    import transformers as hf

    if name == "bert":
        config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
        model = hf.BertForSequenceClassification(config)
    elif name == "llama":
        sizes = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2}
        config = hf.LlamaConfig(
            vocab_size=8000, intermediate_size=1024, use_cache=False, attn_implementation="eager", **sizes
        )
        model = hf.LlamaForCausalLM(config)
    elif name == "resnet50":
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    else:
        config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
        model = hf.ResNetForImageClassification(config)
    text = {key: torch.ones(2, 128, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
    side = {"resnet18": 64, "resnet50": 224}.get(name)
    inputs = {"pixel_values": torch.randn(2, 3, side, side)} if side else text

    class Logits(torch.nn.ModuleList):
        def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
            return self[0](**dict(zip(inputs, arguments, strict=True))).logits

    axes = dict.fromkeys(inputs, {0: "batch", 1: "length"} if name == "llama" else {0: "batch"})
    settings = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits([model]).train(), (*inputs.values(),), path, input_names=[*inputs], dynamic_axes=axes, **settings
        )


def step_and_batch(work: str, folder: Path) -> tuple[ortclip.Step, dict[str, np.ndarray]]:
    from ortclip.transforms.pipeline import update_step

    name, shape, options = WORKS[work]
    step = ortclip.transform(folder / f"{name}.onnx", **{"precision": "fp16", "loss": "cross_entropy", **options})
    if shape is None:
        weights = {key: step.state[key] for key in step.parameters}
        return update_step(weights, **options), {f"{key}.grad": x for key, x in weights.items()} | {
            "batch_loss": np.float32(1)
        }
    batch = {key: np.ones(shape, np.float32 if name.startswith("resnet") else np.int64) for key in step.signature.batch}
    return step, batch | ({} if name == "llama" else {"labels": np.zeros(shape[0], np.int64)})


def sizes_of(shape: tuple[int, ...] | None) -> dict[str, int]:
    return dict(zip(("batch", "length"), shape or (), strict=False))


def bytes_moved(step: ortclip.Step, shape: tuple[int, ...]) -> int:
    """If each launch read each of its operands once, and wrote each result once."""
    from ortclip.backends.gpu.arithmetic import ARITHMETIC
    from ortclip.backends.gpu.fuse import planned
    from ortclip.backends.gpu.schedule.storage import Storage
    from ortclip.fusion.canonical.trace import value_of, volume

    primitives, regions, _ = planned(step.model, carries_state=True)
    storage, sizes = Storage(primitives.trace, ARITHMETIC), sizes_of(shape)
    others = [call for call in storage.calls if call not in storage.fusible and call.outputs[0] not in storage.on_host]
    tensors = [x for region in regions for x in (*region.read, *region.written)]
    tensors += [
        x for call in others if call.operator != "Reshape" for x in (*call.inputs, *call.outputs) if x is not None
    ]
    return sum(value_of(volume(x), sizes) * x.dtype.bitwidth // 8 for x in tensors)


def measure(work: str, folder: Path, portable: bool) -> dict[str, float | None]:
    from cuda_dry_run import recorded

    step, batch = step_and_batch(work, folder)
    start = time.perf_counter()
    capture = None if work == "bert-fixed" else False  # a graph would hide the launches
    trainer = ortclip.Trainer(step, "cuda", fused=False if portable else None, capture=capture)
    state = sum(buffer.size for buffer in trainer._bound._buffers[0].values()) >> 20
    trainer.step(batch)
    first = time.perf_counter() - start
    for _ in range(2):
        with recorded() as calls:
            trainer.step(batch)
    counts, moved = calls.summary(), None if portable else bytes_moved(step, WORKS[work][1] or ()) >> 20
    assert trainer.fused != portable and "invalid" not in counts
    waits, graphs, held = counts.get("wait", 0), counts.get("graph", 0), counts["device MiB"]
    return dict(
        zip(COLUMNS, (counts["launches"], waits, graphs, held, held - state, moved, round(first, 1)), strict=True)
    )


def rows_of(work: str, folder: Path, given: argparse.Namespace) -> list[dict[str, Any]]:
    name, shape, _ = WORKS[work]
    if not (path := folder / f"{name}.onnx").exists():
        export(name, path)
    if given.kernels is not None:
        from kernel_counts import kernel_counts

        rows = kernel_counts(step_and_batch(work, folder)[0].model, sizes_of(shape), given.kernels)
        return [{"work": work, **row} for row in rows]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "cache")}  # empty for the first work
    command = [sys.executable, Path(__file__).with_name("cuda_dry_run.py"), __file__, work, "--models", folder]
    command += ["--portable"] * given.portable
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return [{"work": work, **json.loads(done.stdout.splitlines()[-1])}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--portable", action="store_true", help="without the generated kernels")
    parser.add_argument("--kernels", nargs="?", const="", metavar="PATTERN", help="of a kernel's kind or layer")
    parser.add_argument("--json", action="store_true", help="one object for each work, and no table")
    parser.add_argument("--models", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.works) - WORKS.keys():
        parser.error(f"there is no work {', '.join(sorted(unknown))}")
    if given.models:
        print(json.dumps(measure(given.works[0], given.models, given.portable)))
        return
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for work in given.works or WORKS for row in rows_of(work, Path(folder), given))
        for number, row in enumerate(rows):
            if not number and not given.json:
                print(f"| {' | '.join(row)} |\n|{' --- |' * len(row)}")
            cells = ("" if value is None else str(value) for value in row.values())
            print(json.dumps(row) if given.json else f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
