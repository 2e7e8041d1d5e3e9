"""The settings of one loss."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np

from ortclip import validate
from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph.semantics import KINDS

_CLASSIFICATION = ("reads", "class_axis", "label_smoothing", "class_weights", "ignore_index")
# The settings that each built-in loss reads, beside `output`, `labels` and `weight`.
BUILT_IN = {
    "cross_entropy": _CLASSIFICATION,
    "causal_lm": ("reads", "label_smoothing", "class_weights"),
    "mse": (),
    "l1": (),
    "huber": ("delta",),
    "bce_with_logits": ("reads", "pos_weight"),
    "kl_div": ("reads", "class_axis"),
    "distillation": ("reads", "class_axis", "temperature"),
    "ctc": ("reads", "class_axis", "blank", "lengths", "label_lengths", "zero_infinity"),
    "contrastive": ("temperature", "pooling"),
    "dice": ("reads", "class_axis", "ignore_index", "exclusive", "smooth"),
}
POOLINGS = ("mean", "first", "last")


@dataclass(frozen=True)
class Loss:
    """A built-in loss by name, the name of a scalar output, or an onnxscript function. With none, it is guessed."""

    # Whether the graph decides what `reads` and `class_axis` leave open.
    follows_graph: ClassVar[bool] = True

    name: Any = None
    _: KW_ONLY
    output: str | None = None
    labels: str = "labels"
    weight: float = 1.0
    class_axis: int | None = None
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None
    # A label that is ignored, as -100 always is.
    ignore_index: int = IGNORED_LABEL
    pos_weight: Sequence[float] | None = None
    delta: float = 1.0
    # By default 0.05 for the contrastive loss, else 1.
    temperature: float | None = None
    # What the output holds: "logits", "probabilities" or "log_probabilities".
    reads: str | None = None
    # CTC's blank class, which may count from the end, and the tensors that count each row's frames and labels.
    blank: int = 0
    lengths: str | None = None
    label_lengths: str | None = None
    zero_infinity: bool = False
    pooling: str = "mean"
    # Whether Dice's classes exclude one another. Its labels are then classes, and else a mask for each.
    exclusive: bool | None = None
    smooth: float = 1e-5

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None) and not hasattr(self.name, "to_model_proto"):
            raise Error(f"loss must be a name or a function decorated with @onnxscript.script(), not {self.name!r}.")
        validate.instance("loss output", self.output or "", str)
        if not isinstance(self.labels, str) or not self.labels:
            raise Error(f"loss labels must be the name of an input, not {self.labels!r}.")
        validate.choice("loss reads", KINDS[0] if self.reads is None else self.reads, KINDS)
        validate.number("loss weight", self.weight)
        validate.integer("class_axis", 0 if self.class_axis is None else self.class_axis)
        validate.number("label_smoothing", self.label_smoothing, least=0, most=1)
        validate.integer("ignore_index", self.ignore_index)
        validate.number("delta", self.delta, above=0)
        if self.temperature is None:
            object.__setattr__(self, "temperature", 0.05 if self.name == "contrastive" else 1.0)
        validate.number("temperature", self.temperature, above=0)
        validate.integer("blank", self.blank)
        for setting in ("lengths", "label_lengths"):
            if (name := getattr(self, setting)) is not None and not (isinstance(name, str) and name):
                raise Error(f"loss {setting} must be the name of an input or an output, not {name!r}.")
        validate.instance("zero_infinity", self.zero_infinity, bool)
        validate.choice("loss pooling", self.pooling, POOLINGS)
        validate.instance("exclusive", False if self.exclusive is None else self.exclusive, bool)
        validate.number("smooth", self.smooth, above=0)
        for setting in ("class_weights", "pos_weight"):
            if (given := getattr(self, setting)) is not None:
                numbers = np.array(given, object, ndmin=1).tolist()
                object.__setattr__(self, setting, tuple(validate.number(setting, n, least=0) for n in numbers))
        if self.name is not None:
            self._refuse_unread_settings()

    def _refuse_unread_settings(self) -> None:
        read = ["name", "weight", "output"]
        if isinstance(self.name, str) and self.name in BUILT_IN:
            read += ["labels", *BUILT_IN[self.name]]
        for field in fields(self):
            unset = 1.0 if field.name == "temperature" else field.default
            if field.name not in read and getattr(self, field.name) != unset:
                raise Error(f"The loss {self.title!r} has no setting {field.name}.")

    @property
    def title(self) -> str:
        return self.name if isinstance(self.name, str) else str(getattr(self.name, "name", self.name))
