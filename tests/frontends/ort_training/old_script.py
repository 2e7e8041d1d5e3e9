"""A program for onnxruntime-training. The tests run it there, and on ortclip with nothing changed but its import."""

import onnx
from onnxruntime.training import api, artifacts, onnxblock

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


def generate(folder, case):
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


def opened(folder, checkpoint):
    state = api.CheckpointState.load_checkpoint(folder / checkpoint)
    has_batch_norm = any(
        "running" in node_input.name for node_input in onnx.load(folder / "my_eval_model.onnx").graph.input
    )
    evaluation = None if has_batch_norm else folder / "my_eval_model.onnx"  # the original's is invalid then
    module = api.Module(folder / "my_training_model.onnx", state, evaluation)
    return state, module, api.Optimizer(folder / "my_optimizer_model.onnx", module), evaluation


def train(folder, batch, checkpoint="my_checkpoint", steps=STEPS):
    (state, module, optimizer, _), results, losses = opened(folder, checkpoint), {}, []
    for index in range(steps):
        losses.append(module(*(batch[name] for name in module.input_names())))
        if index == 0:
            results |= {f"grad/{name}": p.grad.copy() for name, p in state.parameters if p.requires_grad}
        optimizer.step()
        module.lazy_reset_grad()
        if index == 1 and checkpoint == "my_checkpoint":
            for name, value in {"epoch": 2, "best": 0.1, "note": "größer"}.items():
                state.properties[name] = value
            api.CheckpointState.save_checkpoint(state, folder / "after_two", include_optimizer_state=True)
    results |= {f"final/{name}": parameter.data for name, parameter in state.parameters}
    return results | {"losses": losses, "properties": repr(sorted(state.properties))}


def use_the_rest(folder, batch):
    """A nominal checkpoint filled from a buffer, summed gradients, the scheduler and evaluation."""
    flat = opened(folder, "my_checkpoint")[1].get_contiguous_parameters()
    _, module, optimizer, evaluation = opened(folder, "my_nominal_checkpoint")
    module.copy_buffer_to_parameters(flat, trainable_only=False)
    inputs, numbers = [batch[name] for name in module.input_names()], [module.get_parameters_size(), *flat.numpy()]
    module(*inputs)
    optimizer.step()  # until now, the original's optimizer has no state, and its scheduler would crash
    module.lazy_reset_grad()
    for counts in ((2, 3), (11, 6)):
        scheduler = api.LinearLRScheduler(optimizer, *counts, 0.01)
        for _ in range(4):
            numbers += [module(*inputs), module(*(x[:2] for x in inputs)), optimizer.get_learning_rate()]
            optimizer.step()
            scheduler.step()
            module.lazy_reset_grad()
    return {"numbers": [*numbers, *([module.eval()(*inputs)] if evaluation else [])]}
