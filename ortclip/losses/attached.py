"""A model as its losses see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from ortclip.errors import Error, suggestion
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim
from ortclip.graph.replay import Replay
from ortclip.graph.semantics import Semantics
from ortclip.graph.tensor import Tensor
from ortclip.losses.output_kind import OutputKind
from ortclip.losses.terms import Total

if TYPE_CHECKING:
    from ortclip.losses.base import BuiltIn


class LossOperands(NamedTuple):
    """What a built-in loss has compared, for the metrics."""

    loss: "BuiltIn"
    output: Tensor
    labels: Tensor
    class_axis: int | None
    # For CTC, how many frames of each row are no padding.
    frames: Tensor | None = None


@dataclass
class LossContext:
    """A model's inputs and outputs while losses are added to it."""

    op: Builder
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # Replays a user's function, with its inputs bound.
    replay: Callable[[Builder, dict[ir.Value, Tensor]], Replay]
    # The other tensors that the model computes, which a loss may name too.
    inner: Mapping[str, Tensor] = field(default_factory=dict)
    # The size of the batch, and if each row holds several examples, how many, as a vector of one element.
    rows: Dim | None = None
    members: Tensor | None = None
    # The means that a scalar output is the sum of, where the graph no longer shows them.
    parts: Mapping[Tensor, list[Total]] = field(default_factory=dict)
    classes: dict[str, int | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    compared: list[LossOperands] = field(default_factory=list)
    readings: list[OutputKind] = field(default_factory=list)

    @cached_property
    def semantics(self) -> Semantics:
        return Semantics(self.op)


def output_of(model: LossContext, wanted: str | None) -> tuple[str, Tensor]:
    floats = [name for name, x in model.outputs.items() if x.is_float and not x.is_sequence]
    name = wanted or next((n for n in floats if model.outputs[n].known_dims != ()), next(iter(floats), None))
    known = {n: x for n, x in {**model.outputs, **model.inner}.items() if x.is_float and not x.is_sequence}
    if name not in known:
        raise Error(f"The loss needs the float output {name!r}, which the model lacks. {suggestion(name, known)}")
    return name, known[name]
