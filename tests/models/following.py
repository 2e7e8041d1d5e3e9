"""Holds a trainer to PyTorch, step by step, from the same weights."""

import copy

import numpy as np
import onnx
import torch

import ortclip

STEPS, TOLERANCE = 10, 1e-3
# High, so that parameters which wrongly move together soon show.
LR = 1e-2


def stripped(model):
    """The model without any of the exporter's metadata, as other tools leave it."""
    model = copy.deepcopy(model)
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    return model


def trainer_for(model, **options):
    step = ortclip.transform(model, loss="cross_entropy", optimizer=ortclip.AdamW(lr=LR), **options)
    return step, ortclip.Trainer(step, "cpu", threads=1)


def torch_step(module, inputs):
    """Draws labels, and leaves the gradients in the module. Returns the batch, the loss and the gradient's norm."""
    logits = module(*inputs.values())
    logits = logits.movedim(-1, 1) if logits.ndim == 3 else logits
    labels = torch.randint(logits.shape[1], logits[:, 0].shape)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    module.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    return {name: x.numpy() for name, x in (inputs | {"labels": labels}).items()}, loss.item(), norm.item()


def assert_close(report, loss, norm):
    assert report.updated
    np.testing.assert_allclose((report.loss, report.grad_norm), (loss, norm), rtol=TOLERANCE, err_msg="loss and norm")


def locate(module, weights):
    """For each weight, the positions of its elements among all of the module's parameters.

    A weight that has a parameter's name and shape must be that parameter. The others are found by their random values.
    """
    parameters = dict(module.named_parameters())
    flat = torch.cat([p.detach().ravel() for p in parameters.values()]).numpy()
    starts = dict(zip(parameters, np.cumsum([0, *(p.numel() for p in parameters.values())]), strict=False))
    for name, parameter in module.named_parameters(remove_duplicate=False):  # a tied one has several names
        starts[name] = next(starts[first] for first, p in parameters.items() if p is parameter)
        parameters[name] = parameter
    places = {}
    for name, array in weights.items():
        if name in parameters and np.array_equal(array.ravel(), parameters[name].detach().ravel()):
            places[name] = starts[name] + np.arange(array.size)
            continue
        owner = name.partition("+")[0].rpartition(".")[0]
        nearby = np.concatenate(
            [starts[n] + np.arange(p.numel()) for n, p in parameters.items() if n.startswith(owner)]
        )
        nearby = nearby[np.argsort(flat[nearby])]
        places[name] = nearby[np.searchsorted(flat[nearby], array.ravel())]
        assert np.array_equal(flat[places[name]], array.ravel()), name
    return places


def follow(module, model, inputs, rows=4, **options):
    """Before each step PyTorch takes over the trainer's weights. Returns the step and the trainer."""
    step, trainer = trainer_for(model, **options)
    places = locate(module, trainer.weights())
    for _ in range(STEPS):
        flat = torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()
        for name, array in trainer.weights().items():
            flat[places[name]] = torch.from_numpy(array).ravel()
        torch.nn.utils.vector_to_parameters(flat, module.parameters())
        batch, loss, norm = torch_step(module, inputs(rows))
        assert_close(trainer.step(batch), loss, norm)
    gradients = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in module.parameters()])
    trained = np.concatenate(list(places.values()))
    assert set(gradients.nonzero().ravel().tolist()) <= set(trained.tolist()), "a parameter does not train"
    return step, trainer


def follow_freely(module, model, inputs, rows=4, **options):
    """For weights that have no name to be found by: both train by themselves, with plain SGD, which drifts least."""
    step = ortclip.transform(model, loss="cross_entropy", optimizer=ortclip.SGD(lr=0.1), **options)
    trainer, optimizer = ortclip.Trainer(step, "cpu", threads=1), torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(STEPS):
        batch, loss, norm = torch_step(module, inputs(rows))
        optimizer.step()
        assert_close(trainer.step(batch), loss, norm)
    return step, trainer


def interface(model):
    return [[value.name for value in values] for values in (model.graph.input, model.graph.output)], [
        (opset.domain, opset.version) for opset in model.opset_import
    ]


def exported(trainer, folder):
    trainer.export(folder / "tuned.onnx")
    onnx.checker.check_model(folder / "tuned.onnx", full_check=True)
    return onnx.load(folder / "tuned.onnx")
