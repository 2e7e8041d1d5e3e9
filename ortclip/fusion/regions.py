"""A region is a piece of a graph that one custom operator can stand in for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.builder import NAMESPACE

OVERWRITES = "ortclip.overwrites"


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
    """A subclass has the name of its custom operator."""

    # The body, in the graph's order. A node that is cheap to compute again may be in several regions.
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    # The table of integers that the operator takes as its first input, if it has one.
    settings: list[int] | None = None
    # Results that the body lacks. They are placeholders, which a later region may have among its inputs.
    extras: Sequence[ir.Value] = ()
    # For an output, the input whose memory it may take: each element of that is read before it is written.
    overwrites: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    # The inputs and outputs that the operator also takes as bfloat16, where the plan has them as float32.
    narrowable: Collection[ir.Value] = ()

    @property
    def kernel(self) -> str:
        return type(self).__name__

    def operands(self) -> Sequence[ir.Value | Array | list[int]]:
        """The custom operator's inputs. The values among them are the region's."""
        return self.inputs if self.settings is None else [self.settings, *self.inputs]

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


def may_overwrite(output: ir.Value, source: ir.Value) -> bool:
    """Whether the custom operator that writes `output` may be given the memory of its input `source` for it."""
    return output.metadata_props.get(OVERWRITES) == source.name
