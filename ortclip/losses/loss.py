"""A user's choice of one loss."""

from dataclasses import dataclass, fields
from typing import Any

from ortclip.errors import Error
from ortclip.losses import built_in, contrastive, ctc, dice  # noqa: F401  (they enter themselves in BUILT_IN)
from ortclip.losses.base import BUILT_IN, BuiltIn
from ortclip.options import refuse_unknown


@dataclass(init=False)
class Loss:
    """A built-in loss by name, the name of a scalar output, or an onnxscript function. With none, it is guessed.

    Each takes `output` and `weight`. docs/losses.md lists the other settings of the built-in ones.
    """

    name: Any
    # Only those that differ from their defaults.
    settings: dict[str, Any]

    def __init__(self, /, name: Any = None, **settings: Any) -> None:
        if not isinstance(name, str | None) and not hasattr(name, "to_model_proto"):
            raise Error(f"loss must be a name or a function decorated with @onnxscript.script(), not {name!r}.")
        self.name, self.settings = name, {}
        # A loss that is yet to be guessed may have the settings of any.
        kinds = list(BUILT_IN.values()) if name is None else [BUILT_IN.get(self.title, BuiltIn)]
        owners = {own.name: kind for kind in kinds for own in fields(kind)}
        if kinds == [BuiltIn] and settings.get("labels", "labels") != "labels":
            del owners["labels"]
        given = {key: value for key, value in settings.items() if value is not None}
        refuse_unknown(
            "loss" if name is None else f"The loss {self.title!r}",
            given.keys() - {"follows_graph"},
            [key for key in owners if key != "follows_graph"],
        )
        for key in given:
            value = getattr(owners[key](**{key: given[key]}), key)
            if any(value != getattr(kind, key, value) for kind in kinds):
                self.settings[key] = value
        if not self.labels:
            raise Error(f"loss labels must be the name of an input, not {self.labels!r}.")

    def __hash__(self) -> int:
        return hash((self.title, frozenset(self.settings.items())))

    @property
    def title(self) -> str:
        return self.name if isinstance(self.name, str) else str(getattr(self.name, "name", self.name))

    @property
    def output(self) -> str | None:
        return self.settings.get("output")

    @property
    def labels(self) -> str:
        return str(self.settings.get("labels", BuiltIn.labels))

    @property
    def weight(self) -> float:
        return float(self.settings.get("weight", BuiltIn.weight))

    def changed(self, **changes: Any) -> "Loss":
        return Loss(**{"name": self.name, **self.settings, **changes})

    def as_table(self) -> dict[str, Any]:
        name = None if self.name is None else self.title
        return {"name": name, "output": self.output, "labels": self.labels, "weight": self.weight, **self.settings}
