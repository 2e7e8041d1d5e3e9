"""Builds the training step of a PyTorch module."""

import glob
from typing import Any

import onnx_ir as ir
import torch

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.frontends.parameters import float_initializers
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.traits import behind
from ortclip.torch.module.lowering import tracing
from ortclip.torch.module.wrapper import ORTModule
from ortclip.torch.operators.conversion import to_onnx
from ortclip.torch.operators.exact import needs_check
from ortclip.torch.operators.expansion import FAULT_COUNTS, OBSTACLE, name_of
from ortclip.torch.versions import why_unsupported
from ortclip.torch.whole_step.checks import check_sizes, check_values
from ortclip.torch.whole_step.export import Exported, export
from ortclip.transforms import pipeline
from ortclip.transforms.inputs import BATCH
from ortclip.transforms.step import Step


def transform(module: torch.nn.Module, example_inputs: Any, **options: Any) -> Step:
    """`ortclip.transform` of the module, in its present train or eval mode. The module is not modified.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"ortclip.torch.transform takes a torch.nn.Module, not a {type(module).__name__}.")
    module = module.module if isinstance(module, ORTModule) else module
    if reason := why_unsupported():
        raise Error(reason)
    try:
        with torch.enable_grad():
            exported = export(module, example_inputs)
        model = _with_weights(exported, _converted(exported))
    except Error as error:
        raise Error(f"{type(module).__name__} cannot be exported. {error}") from error

    wanted = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    others = [glob.escape(name) for name in float_initializers(model) if name not in wanted]
    options["freeze"] = [*validate.strings("freeze", options.get("freeze")), *others]
    if not any(options.get(name) for name in ("train", "lora", "head")):
        options["train"] = wanted  # by name, since a scalar would otherwise pass for a constant
    options.setdefault("repair", False)  # no exporter has damaged this model
    if any(x.shape and x.shape[0] == 1 for x in model.graph.inputs[:1]):
        # The trace has fixed this too, so the step must not free it as it does for a file.
        options["shapes"] = {BATCH: 1} | dict(options.get("shapes") or {})
    checked = check_sizes(model, exported.lowered.module.graph)
    source, settings = pipeline.prepare(model, options)
    if checked:
        source.notes.append(f"The module's code looks at sizes, so the step takes only batches with {checked}.")
    return pipeline.build_step(source, settings)


def _converted(exported: Exported) -> ir.Model:
    graph, checked = exported.lowered.module.graph, []
    for node in graph.nodes:
        if OBSTACLE in node.meta:
            raise Error(f"A step cannot hold {name_of(node)}: {node.meta[OBSTACLE]}. Use ORTModule.")
        counters = node.meta.get(FAULT_COUNTS, {}).items()
        node.meta[FAULT_COUNTS] = {counter: count for counter, count in counters if needs_check(node.target, counter)}
        checked += [name_of(node)] if node.meta[FAULT_COUNTS] else []
    with tracing():
        model = to_onnx(graph)
    if checked:
        check_values(model, len(model.graph.outputs) - 1 - len(exported.lowered.changed), checked)
    return model


def _with_weights(exported: Exported, model: ir.Model) -> ir.Model:
    """Turns the module's tensors into initializers, and names everything as the module does."""
    graph, lowered, names = model.graph, exported.lowered, [*exported.tensors, *exported.arguments]
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    news = zip(reversed(lowered.changed), reversed(outputs), strict=False)
    changed = [names[index] for index, new in news if not _is_statistic(inputs[index], new)]
    if changed := [name for name in changed if not name.endswith("num_batches_tracked")]:
        raise Error(f"It changes {listing(changed)} in place, and a step carries only BatchNorm's. Use ORTModule.")
    # A result that is an input is no output.
    results = {
        outputs[p - len(inputs)]: x for p, x in zip(lowered.results, exported.results, strict=True) if p >= len(inputs)
    }
    graph.outputs.clear()
    graph.outputs.extend(results)
    remove_dead_nodes(graph)

    names += [f"output{'_' if name else ''}{name}" if name[:1] in "0123456789" else name for name in results.values()]
    values = ir.convenience.create_value_mapping(graph)
    for name in values.keys() & set(names):
        values[name].name = f"inner/{name}"
    for index, (value, name) in enumerate(zip((*inputs, *results), names, strict=True)):
        value.name = name if name not in names[:index] else f"{name}_{index}"
    for value, tensor in zip(inputs, exported.tensors.values(), strict=False):
        graph.inputs.remove(value)
        if value.uses() or isinstance(tensor, torch.nn.Parameter):
            value.const_value = ir.tensor(tensor.detach().to("cpu", copy=True).contiguous(), name=value.name)
            graph.register_initializer(value)
    return model


def _is_statistic(old: ir.Value, new: ir.Value) -> bool:
    """Whether a BatchNormalization makes the one of the other, as the step will by itself."""
    node = behind(new, ("Identity",)).producer()
    return node is not None and node.op_type == "BatchNormalization" and node in old.consumers()
