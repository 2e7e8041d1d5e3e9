"""One contender on one workload, in a process of its own. Each is the `stages` of `turns.serve`."""

import functools
import importlib.util
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
from turns import serve

THREADS, PRECISION = int(os.environ["OMP_NUM_THREADS"]), os.environ["PRECISION"]
# The shapes of MiniLM's 22.6 million parameters.
LAYER = [(384, 384), (384,)] * 4 + [(1536, 384), (1536,), (384, 1536)] + [(384,)] * 5
UPDATE_SHAPES = [(30522, 384), (512, 384), (2, 384), (384,), (384,), *LAYER * 6]
SCALE = 1024.0


def random_arrays(seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in UPDATE_SHAPES]


def ortclip_step(workload, folder, **options):
    from ortclip import Trainer, transform
    from ortclip.transforms.pipeline import update_step

    yield
    fused = options.pop("fused", True)
    if workload in ("adamw", "lamb"):
        weights = {str(index): array for index, array in enumerate(random_arrays(0))}
        trainer = Trainer(
            update_step(weights, optimizer=workload, loss_scale=SCALE), "cpu", threads=THREADS, fused=fused
        )
        batch = {f"{index}.grad": array for index, array in enumerate(random_arrays(1))} | {"batch_loss": np.float32(0)}
        yield lambda: trainer.step(batch).grad_norm
    options |= json.loads((folder / "options.json").read_text())
    transform(next(folder.glob("model*")), loss="cross_entropy", precision=PRECISION, **options).save(
        folder / "step.onnx"
    )
    trainer = Trainer(folder / "step.onnx", "cpu", threads=THREADS, fused=fused)
    batch = dict(np.load(folder / "batch.npz"))
    yield lambda: trainer.step(batch).loss


def timm_lamb():
    """Importing timm itself would need torchvision, which its optimizers do not."""
    root = Path(importlib.util.find_spec("timm").origin).parent
    for name, path in (("timm", root), ("timm.optim", root / "optim")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    return importlib.import_module("timm.optim.lamb").Lamb


def torch_update(workload):
    import torch

    weights = [torch.from_numpy(array).requires_grad_() for array in random_arrays(0)]
    gradients = [torch.from_numpy(array) for array in random_arrays(1)]
    if workload == "adamw":
        optimizer = torch.optim.AdamW(weights, fused=True)
    else:
        optimizer = timm_lamb()(weights, max_grad_norm=None)
    scaler = torch.amp.GradScaler("cpu", SCALE)
    scaler.scale(torch.zeros(()))

    def step():
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        return norm.item()

    def restore():  # PyTorch unscales and clips in place; this is not timed
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone() if weight.grad is None else weight.grad.copy_(gradient)

    step.prepare = restore
    return step


def torch_step(workload, folder, compiled=False, ortmodule=False, channels_last=False):
    import torch
    import workloads

    if ortmodule:
        import ortclip.torch
    if workload in workloads.ADAPTED:
        import peft  # noqa: F401
    yield
    if workload in ("adamw", "lamb"):
        yield torch_update(workload)
    module, x, labels = workloads.build(workload)
    module = workloads.as_trained(workload, module)
    if channels_last:
        module, x = module.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if ortmodule:
        module, optimizer = ortclip.torch.ORTModule(module), ortclip.torch.AdamW(parameters, max_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, fused=True)
    loss_of = torch.compile(workloads.loss_of) if compiled else workloads.loss_of

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=PRECISION == "bf16"):
            loss = loss_of(module, x, labels)
        loss.backward()
        if not ortmodule:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    yield step


def trainable(model):
    return [t.name for t in model.graph.initializer if t.data_type == 1 and t.dims and "running_" not in t.name]


def ort_training_step(workload, folder):
    import onnx

    onnx.IR_VERSION = 10
    from onnxruntime import SessionOptions
    from onnxruntime.training import api, artifacts, onnxblock

    yield
    model, batch = onnx.load(folder / "model.onnx"), np.load(folder / "batch.npz")
    del model.graph.input[1:]
    for node in model.graph.node:
        if node.op_type == "LayerNormalization":  # it crashes without these outputs
            node.output.extend(f"{node.output[0]}_{name}" for name in ("mean", "deviation"))
    optimizer = onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.01, clip_grad=onnxblock.optim.ClipGradNorm(1.0))
    artifacts.generate_artifacts(
        model, trainable(model), [], artifacts.LossType.CrossEntropyLoss, optimizer, artifact_directory=folder
    )
    options = SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer, x, labels = api.Optimizer(folder / "optimizer_model.onnx", module), batch["x"], batch["labels"]

    def step():
        module.lazy_reset_grad()
        loss = module(x, labels)
        optimizer.step()
        return float(loss)

    yield step


def onnxsim_step(workload, folder):
    """Adam without clipping or decay, which is all that its loop has. It wants fixed shapes and a loss in the graph."""
    import onnx
    import onnx.parser
    from onnxsim.compile_training import compile_training_loop

    yield
    model, batch = onnx.load(folder / "model.onnx"), np.load(folder / "batch.npz")
    del model.graph.input[1:]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(batch["x"])
    classes = model.graph.output.pop().type.tensor_type.shape.dim[-1].dim_value
    target = np.float32(batch["labels"][..., None] == np.arange(classes)) / -np.float32(batch["labels"].size)
    loss = onnx.parser.parse_graph(
        f"""loss (float{list(target.shape)} target) => (float loss) {{
            p = Softmax(logits)  log_p = Log(p)  terms = Mul(log_p, target)  loss = ReduceSum<keepdims=0>(terms)
        }}"""
    )
    loss.ClearField("name")
    model.graph.MergeFrom(loss)
    loop, feeds = compile_training_loop(model, "loss", trainable(model)), {"x": batch["x"], "target": target}
    yield lambda: loop(feeds, 1e-3)


CONTENDERS = {
    "ortclip": ortclip_step,
    "portable": functools.partial(ortclip_step, fused=False),
    "recompute": functools.partial(ortclip_step, recompute=6),
    "ORTModule": functools.partial(torch_step, ortmodule=True),
    "eager": torch_step,
    "compile": functools.partial(torch_step, compiled=True),
    "eager-nhwc": functools.partial(torch_step, channels_last=True),
    "compile-nhwc": functools.partial(torch_step, compiled=True, channels_last=True),
    "ort-training": ort_training_step,
    "onnxsim": onnxsim_step,
}


if __name__ == "__main__":
    contender, workload, folder = sys.argv[1:]
    serve(CONTENDERS[contender](workload, Path(folder)))
