"""A region is a piece of a graph that one custom operator can stand in for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.editor import Editor
from ortclip.graph.functions import DOMAIN

_OVERWRITES = "ortclip.overwrites"


class Declined(Exception):
    """A backend has no kernel for this case of a pattern. The message says why."""


@dataclass(frozen=True)
class Decision:
    """What became of one pattern, at one place in a step."""

    kernel: str
    place: str
    # The operators that the kernel stands in for.
    operators: tuple[str, ...] = ()
    # Why the runtime's own operators run instead.
    refusal: str | None = None


@dataclass(eq=False, kw_only=True)
class Region:
    """A backend extends this with what its kernel must know."""

    # The body, in the graph's order. A node that is cheap to compute again may be in several regions.
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    # Results that the body lacks. They are placeholders, which a later region may have among its inputs.
    extras: Sequence[ir.Value] = ()
    # For an output, the input whose memory it may take: each element of that is read before it is written.
    overwrites: Mapping[ir.Value, ir.Value] = field(default_factory=dict)

    @property
    def kernel(self) -> str:
        return type(self).__name__

    def decision(self) -> Decision:
        operators = tuple(node.op_type for node in self.nodes if node.op_type != "Constant")
        return Decision(self.kernel, place_of(self.nodes[-1]), operators)


def place_of(node: ir.Node) -> str:
    """Its stage, and the parameter or the model's node that it belongs to."""
    return node.metadata_props.get(NAMESPACE, "")


def stage_of(node: ir.Node) -> str:
    """Such as "forward", "backward" or "optimizer"."""
    return place_of(node).partition("/")[0]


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
