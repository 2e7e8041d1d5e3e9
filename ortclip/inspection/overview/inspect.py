"""`ortclip.inspect`: what a step holds, whether its update is sound, and what it does on data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from ortclip import validate
from ortclip.backends.registry import BACKENDS
from ortclip.errors import Error
from ortclip.files import PathLike
from ortclip.format.signature import PREFIX
from ortclip.fusion.regions import Decision
from ortclip.graph.tensor import FLOAT
from ortclip.inspection.audit.audit import Finding, audit
from ortclip.inspection.overview.overflow import NumericsReport, try_on
from ortclip.inspection.overview.overview_text import overview_text
from ortclip.inspection.parameter_rows import dims_of, parameter_rows, size_of
from ortclip.inspection.probe import BATCH_SIZE, Batch, batch_inputs
from ortclip.inspection.step_stages import stages
from ortclip.inspection.subject import Subject, SubjectLike, open_subject
from ortclip.inspection.tensors import Data, type_name
from ortclip.optim.ema import served_key
from ortclip.transforms.sharding import Sharding

JSON_FORMAT = 1
_MOST_RANKS = 2**16


@dataclass(repr=False, eq=False)
class Inspection:
    """`print` shows it as `ortclip inspect` does."""

    _step: Subject
    _findings: list[Finding]
    _trial: NumericsReport | None
    _kernels: list[Decision] | None
    _ranks: list[dict[str, int]] | None

    @property
    def passed(self) -> bool:
        """Whether the audit found no fault, and the data, if any, gave nothing that is not finite."""
        return not any(finding.faults for finding in self._findings) and not (self._trial and self._trial.non_finite)

    def __repr__(self) -> str:
        return f"<ortclip.Inspection of {self._step.title}: {'passed' if self.passed else 'failed'}>"

    def __str__(self) -> str:
        return overview_text(self.to_json())

    def to_json(self) -> dict[str, Any]:
        """The result in the schema of docs/inspect.md."""
        step, signature = self._step, self._step.step
        weights = {*signature.parameters, *signature.statistics}
        state = {key: value for key, value in step.state_inputs().items() if key not in weights}
        scalars = {key: Data(x).shown() for key, x in step.state.items() if key in state and not x.shape}
        return {
            "format": JSON_FORMAT,
            "step": step.title,
            "passed": self.passed,
            "target": signature.target,
            "settings": step.settings,
            "notes": signature.notes,
            "stages": [asdict(stage) for stage in stages(step)],
            "inputs": list(map(_described, batch_inputs(step))),
            "parameters": [asdict(row) for row in parameter_rows(step)],
            "state": [_described(value) | {"value": scalars.get(key)} for key, value in state.items()],
            "memory": _memory(step, state),
            "ranks": self._ranks,
            "audit": [asdict(finding) for finding in self._findings],
            "data": self._trial and asdict(self._trial),
            "kernels": self._kernels and list(map(asdict, self._kernels)),
        }


def inspect(
    step: SubjectLike,
    *,
    checkpoint: PathLike | None = None,
    data: Batch | None = None,
    batch_size: int = BATCH_SIZE,
    kernels: str | None = None,
    ranks: int | None = None,
) -> Inspection:
    """Lists a step's parameters and state, and audits its data flow. Only `data` needs a runtime.

    `kernels` names a provider, for which it lists what would run as which kernel. That needs no device.
    With `ranks`, it works out what each of so many will hold of a sharded state.
    """
    validate.choice("kernels", "cpu" if kernels is None else kernels, BACKENDS)
    if ranks is not None:
        validate.number("ranks", validate.integer("ranks", ranks, least=1), most=_MOST_RANKS)
    subject = open_subject(step, "step", checkpoint)
    if subject.is_checkpoint:
        raise Error(f"{subject.title}: is a checkpoint. Inspect its step, and give this file as the checkpoint option.")
    findings, trial = audit(subject), None if data is None else try_on(subject, data, batch_size)
    decisions = None if kernels is None else BACKENDS[kernels].decisions(subject.model)
    return Inspection(subject, findings, trial, decisions, None if ranks is None else _memory_by_rank(subject, ranks))


def _described(value: ir.Value) -> dict[str, Any]:
    return {"name": value.name, "type": type_name(value.dtype), "shape": dims_of(value)}


def _bytes(values: Iterable[ir.Value]) -> int:
    return int(sum(size_of(x) * x.dtype.itemsize for x in values if x.dtype and x.dtype != ir.DataType.STRING))


def _memory(step: Subject, state: Mapping[str, ir.Value]) -> dict[str, Any]:
    """The step's memory in bytes. The state beside the weights is split by slot: m, v, and so on."""
    signature, inputs = step.step, step.state_inputs()
    weights, slots = {*signature.parameters, *signature.statistics}, defaultdict(list)
    for key, value in state.items():
        slot, _, owner = key.removeprefix(PREFIX).partition("/")
        slots[slot if owner in weights else "scalars"].append(value)
    parts = {
        "trained": _bytes(inputs[name] for name in signature.parameters),
        "frozen": _bytes(step.model.graph.initializers.values()),
        "statistics": _bytes(inputs[name] for name in signature.statistics),
        "state": _bytes(state.values()),
    }
    return parts | {"total": sum(parts.values()), "slots": {slot: _bytes(values) for slot, values in slots.items()}}


def _memory_by_rank(step: Subject, ranks: int) -> list[dict[str, int]]:
    """In bytes, without activations."""
    signature, inputs = step.step, step.state_inputs()
    shares = Sharding(step.model, signature, ranks).shares
    weights = {
        key for name in (*signature.parameters, *signature.statistics) for key in (name, served_key(name, inputs))
    }
    others = inputs.keys() - weights
    states = [_bytes(inputs[key] for key in others - shares.keys())] * ranks
    for share in (share for key in others & shares.keys() for share in shares[key]):
        states[share.rank] += (share.stop - share.start) * FLOAT.numpy().itemsize
    common = {
        "weights": _bytes([*(inputs[key] for key in weights), *step.model.graph.initializers.values()]),
        "gradients": _bytes(inputs[key] for key, _ in signature.cut.every_gradient()),
    }
    return [common | {"state": state, "total": sum(common.values()) + state} for state in states]
