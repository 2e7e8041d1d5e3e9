"""From a PyTorch module to one training step that needs no PyTorch, and the trained weights back."""

import glob
import inspect
import os
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike, read_tensors
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import PREFIX
from ortclip.frontends.parameters import float_initializers
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.traits import behind
from ortclip.torch.module.call import Call, exporting
from ortclip.torch.module.guards import Surroundings, readable
from ortclip.torch.module.interception import Assumption, FunctionCall
from ortclip.torch.module.trace import Trace, trace
from ortclip.torch.module.wrapper import ORTModule
from ortclip.torch.operators.conversion import to_onnx
from ortclip.torch.operators.expansion import OBSTACLE, name_of
from ortclip.torch.size_checks import check_sizes
from ortclip.transforms import pipeline
from ortclip.transforms.step import Step


def transform(module: torch.nn.Module, example_inputs: Any, **options: Any) -> Step:
    """`ortclip.transform` of the module, in its present train or eval mode. The module is not modified.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"ortclip.torch.transform takes a torch.nn.Module, not a {type(module).__name__}.")
    module = module.module if isinstance(module, ORTModule) else module
    try:
        with torch.enable_grad():
            call = Call(module, Surroundings(module), _arguments(module, example_inputs))
            traced = trace(call)
        model = _with_weights(module, call, traced, _converted(traced))
    except Error as error:
        raise Error(f"{type(module).__name__} cannot be exported. {error}") from error

    wanted = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    others = [glob.escape(name) for name in float_initializers(model) if name not in wanted]
    options["freeze"] = [*validate.strings("freeze", options.get("freeze")), *others]
    if not any(options.get(name) for name in ("train", "lora", "head")):
        options["train"] = wanted  # by name, since a scalar would otherwise pass for a constant
    options.setdefault("repair", False)  # no exporter has damaged this model
    checked = check_sizes(model, traced.sizes)
    source, settings = pipeline.prepare(model, options)
    if checked:
        source.notes.append(f"The module's code looks at sizes, so the step takes only batches with {checked}.")
    return pipeline.build_step(source, settings)


def copy_weights(source: Trainer | Step | Mapping[str, Array] | PathLike, module: torch.nn.Module) -> None:
    """Copies trained parameters and running statistics into the module, from a trainer, a step or a checkpoint."""
    validate.instance("module", module, torch.nn.Module)
    if isinstance(source, str | os.PathLike):
        source = read_tensors(source)[0]
    state = source.state() if isinstance(source, Trainer) else source.state if isinstance(source, Step) else source
    validate.instance("source", state, Trainer, Step, Mapping, str)
    own = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
    # A weight whose name the step needed is kept as model/<name>_.
    renamed = {f"model/{name}_": name for name in own}
    weights = {renamed.get(key, key): array for key, array in state.items() if not key.startswith(PREFIX)}
    if strangers := [name for name in weights if name not in own]:
        raise Error(f"{type(module).__name__} has no parameter or buffer {listing(strangers)}. Nothing was copied.")
    if unfit := [name for name, array in weights.items() if tuple(array.shape) != own[name].shape]:
        raise Error(f"{type(module).__name__} has another shape for {listing(unfit)}. Nothing was copied.")
    with torch.no_grad():
        for name, array in weights.items():
            own[name].copy_(torch.tensor(array))


def _arguments(module: torch.nn.Module, example: Any) -> dict[int | str, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    return dict(enumerate(example if isinstance(example, tuple | list) else (example,)))


def _converted(traced: Trace) -> ir.Model:
    for node in traced.module.graph.nodes:
        if isinstance(node.target, Assumption):
            raise Error(f"Its Python code depends on the values in a tensor{node.target.where}. Use torch.where.")
        if isinstance(node.target, FunctionCall):
            raise Error(f"It calls the autograd.Function {node.target.__name__!r}, which needs Python. Use ORTModule.")
        if OBSTACLE in node.meta:
            raise Error(f"A step cannot hold {name_of(node)}: {node.meta[OBSTACLE]}. Use ORTModule.")
    with exporting():
        return to_onnx(traced.module.graph, counts_faults=False)


def _with_weights(module: torch.nn.Module, call: Call, traced: Trace, model: ir.Model) -> ir.Model:
    """Turns the module's tensors into initializers, and names everything as the module does."""
    graph, names = model.graph, call.names
    news = zip(traced.changed, graph.outputs[len(traced.names) :], strict=True)
    changed = [names[index] for index, new in news if not _is_statistic(graph.inputs[index], new)]
    if changed := [name for name in changed if not name.endswith("num_batches_tracked")]:
        raise Error(f"It changes {listing(changed)} in place, and a step carries only BatchNorm's. Use ORTModule.")
    del graph.outputs[len(traced.names) :]
    remove_dead_nodes(graph)

    own, inputs = len(call.surroundings.tensors), list(graph.inputs)
    public = [*map(readable, names[:own]), *(_argument_name(module, name) for name in names[own:])]
    public += [f"output{'_' if name else ''}{name}" if name[:1] in "0123456789" else name for name in traced.names]
    values = ir.convenience.create_value_mapping(graph)
    for name in values.keys() & set(public):
        values[name].name = f"inner/{name}"
    for index, (value, name) in enumerate(zip((*inputs, *graph.outputs), public, strict=True)):
        value.name = name if name not in public[:index] else f"{name}_{index}"
    for value, tensor in zip(inputs[:own], call.tensors, strict=False):
        graph.inputs.remove(value)
        if value.uses() or isinstance(tensor, torch.nn.Parameter):
            value.const_value = ir.tensor(tensor.detach().to("cpu", copy=True).contiguous(), name=value.name)
            graph.register_initializer(value)
    return model


def _is_statistic(old: ir.Value, new: ir.Value) -> bool:
    """Whether a BatchNormalization makes the one of the other, as the step will by itself."""
    node = behind(new, ("Identity",)).producer()
    return node is not None and node.op_type == "BatchNormalization" and node in old.consumers()


def _argument_name(module: torch.nn.Module, path: str) -> str:
    """`0.mask` is `batch.mask` if the first argument of forward is called batch."""
    position, dot, rest = path.partition(".")
    if not position.isdigit():
        return path
    formal = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in formal if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names[int(position)] if int(position) < len(names) else f"input_{position}") + dot + rest
