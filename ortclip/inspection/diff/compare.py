"""`ortclip.diff`: two models, a model and its step, two steps, or two checkpoints."""

from dataclasses import asdict, replace
from typing import Any

import onnx_ir as ir

from ortclip import validate
from ortclip.errors import Error
from ortclip.files import PathLike
from ortclip.format.signature import ORIGINAL_KEY, PREFIX
from ortclip.frontends.repair.passes import repair
from ortclip.frontends.repair.undo import SOURCES
from ortclip.inspection.diff.changes import Change, change_of, compare_models, compare_tables, flattened, named_layer
from ortclip.inspection.diff.diff_text import diff_text
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.divergence import TOLERANCE, compare_runs
from ortclip.inspection.diff.forward import forward_changes
from ortclip.inspection.diff.page import write_page
from ortclip.inspection.probe import BATCH_SIZE, Batch
from ortclip.inspection.step_stages import stage_of, stages
from ortclip.inspection.subject import Subject, SubjectLike, open_subject
from ortclip.inspection.tensors import Data
from ortclip.transforms.step import unrepaired

JSON_FORMAT = 1


class Diff(Differences):
    """True if the two sides differ. `print` shows it as `ortclip diff` does."""

    def __repr__(self) -> str:
        return f"<ortclip.Diff of {self.kind}: {len(self.changes)} changes>"

    def __str__(self) -> str:
        return diff_text(self)

    def to_json(self) -> dict[str, Any]:
        """The result in the schema of docs/diff.md."""
        return {
            "format": JSON_FORMAT,
            "kind": self.kind,
            "a": self.a.title,
            "b": self.b.title,
            "equal": not self,
            "changes": [vars(change).copy() for change in self.changes],
            "renamed": [{"subject": x.kind, "a": x.name, "b": y.name} for x, y in self.renamed()],
            "stages": [asdict(stage) for stage in self.stages],
            "forward": [vars(change).copy() for change in self.forward],
            "data": self.data and asdict(self.data),
        }

    def save_html(self, path: PathLike, *, stage: str | None = None, param: str | None = None) -> None:
        """Writes one page that needs no network. It opens at the parameter or the stage, if one is named."""
        write_page(self, path, stage, param)


def diff(
    a: SubjectLike,
    b: SubjectLike,
    *,
    data: Batch | None = None,
    batch_size: int = BATCH_SIZE,
    tolerance: float = TOLERANCE,
) -> Diff:
    """Compares by structure: names and the order of nodes make no difference.

    Each side is a model, a step or the path of a checkpoint. With `data`, both are run, and the first paired tensor
    whose relative change is above `tolerance` is named.
    """
    validate.number("tolerance", tolerance, least=0)
    left, right = open_subject(a, "a"), open_subject(b, "b")
    if left.is_checkpoint or right.is_checkpoint:
        if data is not None:
            raise Error("A checkpoint cannot be run on data. Compare two models or two steps.")
        return _checkpoints(left, right)
    result = _graphs(left, right) if bool(left.signature) == bool(right.signature) else _model_and_step(left, right)
    if data is not None:
        result.data = compare_runs(left, right, *_paired_names(result), data, batch_size, tolerance)
    return result


def _checkpoints(a: Subject, b: Subject) -> Diff:
    """Against a plain model, only the weights count that the checkpoint has."""
    sides = [side.state for side in (a, b)]
    for index, side in enumerate((a, b)):
        if not side.is_checkpoint and not side.signature:
            weights = {key: x for key, x in sides[1 - index].items() if not key.startswith(PREFIX)}
            sides[index], sides[1 - index] = _as_in_checkpoint(side.model, weights), weights
        elif side.signature and not side.state:
            raise Error(f"{side.title}: its state file is missing, so there is nothing to compare a checkpoint with.")
    return Diff("checkpoints", [*_settings(a, b), *_state(*sides)], a, b)


def _as_in_checkpoint(model: ir.Model, weights: dict[str, ir.TensorProtocol]) -> dict[str, ir.TensorProtocol]:
    """A checkpoint has the repaired names and layouts, unless its step was made without repair."""

    def shared(model: ir.Model) -> dict[str, ir.TensorProtocol]:
        tensors = {name: value.const_value for name, value in model.graph.initializers.items() if name in weights}
        return {name: x for name, x in tensors.items() if x is not None}

    repair(repaired := model.clone())
    return max(shared(repaired), shared(model), key=lambda own: sum(own[n].shape == weights[n].shape for n in own))


def _settings(a: Subject, b: Subject) -> list[Change]:
    changes = compare_tables("setting", flattened(a.settings), flattened(b.settings))
    return list(changes) if a.settings and b.settings else []


def _state(a: dict[str, ir.TensorProtocol], b: dict[str, ir.TensorProtocol]) -> list[Change]:
    found = compare_tables("weight", {key: Data(x) for key, x in a.items()}, {key: Data(x) for key, x in b.items()})
    changes = [
        replace(c, subject="state") if c.name.startswith(PREFIX) else replace(c, layer=named_layer(c.name))
        for c in found
    ]
    return sorted(changes, key=lambda change: change.subject != "weight")


def _graphs(a: Subject, b: Subject) -> Diff:
    alignment, changes = compare_models(a.model, b.model, ports="name" if b.signature else "auto")
    if not b.signature:
        return Diff("models", changes + [change_of(edit) for edit in alignment.edits], a, b, alignment)
    for edit in alignment.edits:
        changes.append(replace(change_of(edit), stage=stage_of(edit.vertex.node) if edit.vertex.node else None))
    # A key that only one side has is already reported, as an input.
    state = _state(*({key: x for key, x in side.state.items() if key in a.state and key in b.state} for side in (a, b)))
    return Diff("steps", [*_settings(a, b), *changes, *state], a, b, alignment, stages(b))


def _model_and_step(a: Subject, b: Subject) -> Diff:
    """`changes` says how the model differs from the one that the step trains, which is usually not at all."""
    step, model = (a, b) if a.signature else (b, a)
    if ORIGINAL_KEY not in step.model.metadata_props:
        raise Error(f"{step.title}: holds no model to compare with. Compare it with another step.")
    original = unrepaired(step.original())
    alignment, changes = compare_models(*((original, model.model) if step is a else (model.model, original)))
    unknown = set() if step.state else {*step.step.parameters, *step.step.statistics}
    partners = alignment.pairs if step is b else {y: x for x, y in alignment.pairs.items()}
    for edit in alignment.edits:
        if edit.action == "changed" and (edit.vertex.kind == "weight" or edit.vertex.operator == "Constant"):
            value = partners.get(edit.vertex, edit.vertex).values[0]
            # Whether a weight is also an input is the transform's business.
            hidden = ("is an input", "value") if unknown & value.meta.get(SOURCES, {value.name}) else ("is an input",)
            if not (edit := edit._replace(details={k: x for k, x in edit.details.items() if k not in hidden})).details:
                continue
        changes.append(change_of(edit))
    return Diff("model_and_step", changes, a, b, alignment, stages(step), list(forward_changes(step.original(), step)))


def _paired_names(result: Diff) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """The tensors to compare, in the order in which they are computed, and the renamed inputs.

    A step's forward pass keeps the names of the model's values, so the original's names find them there.
    """
    back = {y: x for x, y in result.alignment.pairs.items()}
    pairs = [
        (u.name or "", v.name or "")
        for y in result.alignment.b
        if y in back and y.kind in ("node", "output") and not y.place and y.operator != "Constant"
        for u, v in zip(back[y].values, y.values, strict=False)
    ]
    if result.kind == "model_and_step":  # a graph's own backward pass differs by the loss scale, as it should
        nodes = (node for node in result.steps()[0].model.graph if stage_of(node) not in ("forward", "cast"))
        others = {value.name for node in nodes for value in node.outputs}
        pairs = [pair for pair in pairs if pair[bool(result.b.signature)] not in others]
    return list(dict.fromkeys(pairs)), {y.name: x.name for x, y in result.renamed() if x.kind == "input"}
