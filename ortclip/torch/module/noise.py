"""Moves the drawing of random numbers from the graph to PyTorch.

So torch.manual_seed, a resumed run and activation checkpointing all work as they do without ORTModule.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from ortclip.graph.editor import Editor
from ortclip.graph.flow import is_read, remove_dead_nodes
from ortclip.graph.tensor import FLOAT
from ortclip.graph.traits import RANDOM, constant_of
from ortclip.torch.module.size_conditions import Sizes

FX_NODE = "pkg.torch.onnx.fx_node"


@dataclass(frozen=True)
class Noise:
    """One more float32 input of the graph. `shape` holds numbers and formulas of the inputs' sizes."""

    operator: str
    shape: tuple[Any, ...]
    keep: float = 1.0

    def draw(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.float32, device=device)
        if self.operator == "Dropout":
            return empty.bernoulli_(self.keep).div_(self.keep or 1)
        return empty.normal_() if "Normal" in self.operator else empty.uniform_()


def hoist_noise(model: ir.Model, sizes: Sizes) -> list[Noise]:
    """Draws whose shape depends on data, or is unknown, stay in the graph."""
    op, graph, found = Editor(model), model.graph, list[Noise]()
    # The exporter gives a shape only to the last of the nodes that stand for one PyTorch operator.
    results = {node.metadata_props.get(FX_NODE): node.outputs[0] for node in graph}
    for node in [node for node in graph if node.op_type in RANDOM]:
        result, keep = node.outputs[0], _kept_share(node)
        like = result if node.op_type == "Dropout" else results[node.metadata_props.get(FX_NODE)]
        if keep is None or like.shape is None or like.dtype is None:
            continue
        shape = tuple(dim if isinstance(dim, int) else sizes.formula(dim.value) for dim in like.shape)
        if any(dim is None for dim in shape):
            continue
        given = op.input(f"noise/{len(found)}", FLOAT, like.shape)
        found.append(Noise(node.op_type, shape, keep))
        with op.before(node, f"{node.name}/noise"):
            op.substitute(result, _reading(op, node, given))
    remove_dead_nodes(graph)
    return found


def _kept_share(node: ir.Node) -> float | None:
    """None for a node that draws nothing, or that draws in a way of its own."""
    if node.op_type != "Dropout":
        usual = {"low": 0.0, "high": 1.0, "mean": 0.0, "scale": 1.0}
        standard = all(node.attributes.get_float(name, value) == value for name, value in usual.items())
        return 1.0 if standard and node.op_type.endswith("Like") else None
    settings = [constant_of(value) for value in node.inputs[1:]]
    if len(settings) < 2 or any(map(is_read, node.outputs[1:])):
        return None
    ratio, training = (0 if setting is None else setting[()] for setting in settings)
    return 1 - float(str(ratio)) if ratio and training else None  # through text, 0.1 is Python's 0.1 again


def _reading(op: Editor, node: ir.Node, noise: ir.Value) -> ir.Value:
    if "dtype" in node.attributes:
        return op.Cast(noise, to=node.attributes["dtype"].as_int())
    cast = op.CastLike(noise, node.inputs[0])
    return op.Mul(node.inputs[0], cast) if node.op_type == "Dropout" else cast
