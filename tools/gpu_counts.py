#!/usr/bin/env python3
"""Count what a float16 step asks of a GPU, on the real CUDA provider and with no GPU.

    python tools/gpu_counts.py [WORK ...] [--portable] [--json]

The Python needs onnxruntime-gpu and Triton, and PyTorch and transformers to make the models. Each work runs in a
process of its own under cuda_dry_run.py, which says what that can and cannot show.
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
    else:
        config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
        model = hf.ResNetForImageClassification(config)
    text = {key: torch.ones(2, 128, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
    inputs = {"pixel_values": torch.randn(2, 3, 64, 64)} if name == "resnet18" else text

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
    batch = {key: np.ones(shape, np.float32 if name == "resnet18" else np.int64) for key in step.signature.batch}
    return step, batch | ({} if name == "llama" else {"labels": np.zeros(shape[0], np.int64)})


def bytes_moved(step: ortclip.Step, shape: tuple[int, ...]) -> int:
    """If each launch read each of its operands once, and wrote each result once."""
    from ortclip.backends.gpu.arithmetic import ARITHMETIC
    from ortclip.backends.gpu.fuse import planned
    from ortclip.fusion.storage import Storage
    from ortclip.fusion.tracing import value_of, volume

    primitives, regions = planned(step.model, carries_state=True)
    storage, sizes = Storage(primitives.trace, ARITHMETIC), dict(zip(("batch", "length"), shape, strict=False))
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
    with recorded() as calls:
        capture = None if WORKS[work][1] else False  # an update has fixed sizes, and a graph would hide its launches
        trainer = ortclip.Trainer(step, "cuda", fused=False if portable else None, capture=capture)
    idle = calls.summary()["device MiB"]
    trainer.step(batch)
    first = time.perf_counter() - start
    for _ in range(2):
        with recorded() as calls:
            trainer.step(batch)
    counts, moved = calls.summary(), None if portable else bytes_moved(step, WORKS[work][1] or ()) >> 20
    assert trainer.fused != portable and "invalid" not in counts
    waits, graphs, held = counts.get("wait", 0), counts.get("graph", 0), counts["device MiB"]
    return dict(
        zip(COLUMNS, (counts["launches"], waits, graphs, held, held - idle, moved, round(first, 1)), strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--portable", action="store_true", help="without the generated kernels")
    parser.add_argument("--json", action="store_true", help="one object for each work, and no table")
    parser.add_argument("--models", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.works) - WORKS.keys():
        parser.error(f"there is no work {', '.join(sorted(unknown))}")
    if given.models:
        print(json.dumps(measure(given.works[0], given.models, given.portable)))
        return
    if not given.json:
        print(f"| Work | {' | '.join(COLUMNS)} |\n|{' --- |' * (1 + len(COLUMNS))}")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TRITON_CACHE_DIR": str(Path(folder, "cache"))}  # empty for the first work
        for work in given.works or WORKS:
            if not (path := Path(folder, f"{WORKS[work][0]}.onnx")).exists():
                export(WORKS[work][0], path)
            command = [sys.executable, Path(__file__).with_name("cuda_dry_run.py"), __file__, work, "--models", folder]
            done = subprocess.run(
                [*command, *["--portable"] * given.portable], env=environment, stdout=subprocess.PIPE, check=True
            )
            row = json.loads(done.stdout.splitlines()[-1])
            cells = ("" if value is None else str(value) for value in row.values())
            print(json.dumps({"work": work, **row}) if given.json else f"| {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
