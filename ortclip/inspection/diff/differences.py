"""What a comparison found, for the text and the page to show."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.divergence import RunComparison
from ortclip.inspection.diff.edits import Alignment
from ortclip.inspection.diff.vertices import Vertex
from ortclip.inspection.step_stages import Stage
from ortclip.inspection.subject import Subject


@dataclass(repr=False, eq=False)
class Differences:
    # "models", "model_and_step", "steps" or "checkpoints".
    kind: str
    changes: list[Change]
    a: Subject
    b: Subject
    alignment: Alignment = field(default_factory=lambda: Alignment((), ()))
    stages: list[Stage] = field(default_factory=list)
    forward: list[Change] = field(default_factory=list)
    data: RunComparison | None = None

    def __bool__(self) -> bool:
        return bool(self.changes or self.kind == "model_and_step" or (self.data and self.data.first))

    def renamed(self) -> Iterator[tuple[Vertex, Vertex]]:
        return ((x, y) for x, y in self.alignment.pairs.items() if x.is_interface and x.name != y.name)

    def steps(self) -> list[Subject]:
        return [side for side in (self.a, self.b) if side.signature]
