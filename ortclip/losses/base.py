"""What the built-in losses stand on. A loss is one dataclass: its fields are its settings, and `attach` its formula."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph.replay import origin
from ortclip.graph.semantics import KINDS, LOGITS, PROBABILITIES, source_of
from ortclip.graph.tensor import Tensor
from ortclip.graph.traits import VIEWS
from ortclip.losses.attached import LossContext
from ortclip.losses.logits import binary_logits, class_logits
from ortclip.losses.output_kind import OutputKind
from ortclip.losses.terms import Total
from ortclip.options import Options, option

BUILT_IN: dict[str, type["BuiltIn"]] = {}


@dataclass(frozen=True, kw_only=True)
class BuiltIn(Options):
    """A subclass with a `name` is a loss that users can ask for."""

    _subject = "loss"
    name: ClassVar[str]
    output: str | None = option(None, "The output that the loss reads. Default: the first.", flag="loss_output")
    labels: str = option("labels", "The name of the labels' input.")
    weight: float = option(1.0, "A factor on the loss.", flag="loss_weight")
    # Whether the graph decides what `reads` and `class_axis` leave open. See format/migrations.py.
    follows_graph: bool = True

    def __init_subclass__(cls, name: str = "", **more: Any) -> None:
        super().__init_subclass__(**more)
        if name:
            cls.name, BUILT_IN[name] = name, cls

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        """Adds the loss of the output `name`, and the inputs that it needs."""
        raise NotImplementedError

    def note(self, model: LossContext, name: str, how: str = "") -> None:
        model.notes.append(f"Loss: {self.name} of {name!r} against the input {model.inputs[self.labels]}{how}.")


@dataclass(frozen=True, kw_only=True)
class OnLogits(BuiltIn):
    reads: str | None = option(None, "Default: what the graph shows.", flag="loss_reads", choices=KINDS)

    def logits(self, model: LossContext, name: str, output: Tensor, axis: int | None) -> Tensor:
        """The logits of a softmax along `axis`, or of a sigmoid. The reading is kept, so a batch can confirm it."""
        kind, is_unbounded = self._kind(model, output, axis), model.semantics.is_unbounded(output)
        in_doubt = not (is_unbounded or self.reads) if kind == LOGITS else kind != model.semantics.kind(output)
        model.readings.append(OutputKind(name, output, kind, axis, is_unbounded, in_doubt))
        if kind == LOGITS:
            return output
        model.notes.append(f"{name!r} holds {kind.replace('_', '-')}, so the loss reads the logits behind them.")
        return (binary_logits if axis is None else class_logits)(model.op, output, kind)

    def _kind(self, model: LossContext, output: Tensor, axis: int | None) -> str:
        if self.follows_graph:
            return self.reads or model.semantics.kind(output)
        call, activation = source_of(output, VIEWS).producer, "Sigmoid" if axis is None else "Softmax"
        return PROBABILITIES if call is not None and origin(call.node)[0] == activation else LOGITS


@dataclass(frozen=True, kw_only=True)
class OverClasses(OnLogits):
    class_axis: int | None = option(None, "Default: the one that the graph shows.")

    def given_axis(self, output: Tensor) -> int:
        """The class axis that was given, or else the usual one for the output's rank."""
        axis = (-1 if output.rank <= 3 else 1) if self.class_axis is None else self.class_axis
        if not -output.rank <= axis < output.rank:
            raise Error(f"class_axis is {axis}, but the loss reads {output}.")
        return axis % output.rank

    def axis(self, model: LossContext, output: Tensor) -> int:
        found = model.semantics.channel_axis(output) if self.class_axis is None and self.follows_graph else None
        is_batch = found == 0 and not model.semantics.are_exclusive(output)
        return self.given_axis(output) if found is None or is_batch else found


@dataclass(frozen=True, kw_only=True)
class IgnoringLabels(BuiltIn):
    ignore_index: int = option(IGNORED_LABEL, "A label to ignore, beside -100.")
