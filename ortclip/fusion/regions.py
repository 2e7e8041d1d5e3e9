"""A region is a piece of a graph that one custom operator can stand in for."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.editor import Editor
from ortclip.graph.functions import DOMAIN

_OVERWRITES = "ortclip.overwrites"


class Kind(enum.Enum):
    # Elementwise work, casts, broadcasts and random masks.
    MAP = enum.auto()
    # Maps around reductions over the same axes.
    ROWS = enum.auto()
    # The same work on each of a list of tensors.
    MANY = enum.auto()
    # A hand-shaped kernel: attention, a product, a convolution, a scatter.
    TEMPLATE = enum.auto()


@dataclass(eq=False, kw_only=True)
class Region:
    """A backend extends this with what its kernel must know."""

    kind: Kind
    # The body, in the graph's order. A node that is cheap to compute again may be in several regions.
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    # For an output, the input whose memory it may take: each element of that is read before it is written.
    overwrites: Mapping[ir.Value, ir.Value] = field(default_factory=dict)


def stage_of(node: ir.Node) -> str:
    """Such as "forward", "backward" or "optimizer"."""
    return node.metadata_props.get(NAMESPACE, "").partition("/")[0]


def is_update(namespace: str) -> bool:
    """Whether it belongs to neither the forward nor the backward pass."""
    return namespace.partition("/")[0] not in ("forward", "cast", "loss", "backward")


def stand_in(
    edit: Editor, region: Region, operator: str, operands: Iterable[object], scratch: int = 0, **attributes: object
) -> ir.Node:
    """Adds a custom operator whose first outputs take the place of the region's. The body stays behind, dead.

    Once all regions have one, remove the dead nodes and sort the graph.
    """
    with edit.before(region.nodes[-1]):
        results = edit.emit(f"{DOMAIN}::{operator}", operands, attributes, len(region.outputs) + scratch)
    node = results[0].producer()
    assert node is not None
    for old, new in zip(region.outputs, results, strict=False):
        edit.substitute(old, new)
        if old in region.overwrites:
            new.metadata_props[_OVERWRITES] = region.overwrites[old].name or ""
    return node


def may_overwrite(output: ir.Value, source: ir.Value) -> bool:
    """Whether the custom operator that writes `output` may be given the memory of its input `source` for it."""
    return output.metadata_props.get(_OVERWRITES) == source.name
