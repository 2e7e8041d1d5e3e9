"""Whether a model can train: what would train, what would not and why, and every obstacle at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortclip.autodiff import differentiable_ancestors
from ortclip.autodiff.registry import GRADIENTS, LOWERINGS, REFUSALS, ZERO_GRADIENT
from ortclip.autodiff.reverse_mode import Blocked
from ortclip.backends.cpu.backend import Cpu
from ortclip.errors import Error
from ortclip.files import PathLike
from ortclip.frontends.parameters import choose_trainable, float_initializers
from ortclip.frontends.source import Source
from ortclip.graph.dataflow import ancestors, reads, subgraphs
from ortclip.graph.io import ModelLike
from ortclip.graph.replay import label, origin
from ortclip.graph.tensor import qualified_name
from ortclip.graph.traits import SHAPE_READERS
from ortclip.inspection.check import faults
from ortclip.inspection.check.finite_differences import GradientCheck, compare_gradients
from ortclip.inspection.check.trial import GradientRun, first_batch
from ortclip.iterables import grouped
from ortclip.runtime.providers import onnxruntime
from ortclip.runtime.session import Session
from ortclip.transforms.objective import trace_objective
from ortclip.transforms.pipeline import prepare, transform
from ortclip.transforms.settings import OPTION_NAMES, Settings
from ortclip.transforms.step import Step

_NO_GRADIENT = "Freeze the parameters that come before it, or register a rule with ortclip.gradient."
_NO_KERNEL = "Export the model with standard operators."
# Operators that the reverse walk never has to pass.
_HARMLESS = ZERO_GRADIENT | SHAPE_READERS | {"Constant"}


@dataclass(frozen=True)
class Obstacle:
    reason: str
    operator: str | None = None
    nodes: Sequence[str] = ()
    remedy: str | None = None


@dataclass
class Findings:
    obstacles: list[Obstacle] = field(default_factory=list)
    # The number of values in each parameter that would train.
    parameters: dict[str, int] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)
    # Parameters that are meant to train, but whose gradient would have to pass an obstacle.
    blocked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gradients: list[GradientCheck] = field(default_factory=list)
    # What would train without an error, but wrongly.
    faults: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.obstacles or self.faults or any(found.verdict == "differs" for found in self.gradients))


def check(
    model: ModelLike,
    data: PathLike | None = None,
    *,
    batch_size: int | None = None,
    progress: Callable[[Sequence[str]], Iterable[str]] = iter,
    **options: Any,
) -> Findings:
    """Raises Error for an unreadable file or a wrong option. What is wrong with the model is a finding."""
    if data is not None:
        onnxruntime()  # names the command that installs it
    source, settings = prepare(model, options)
    findings, step = Findings(notes=list(source.notes)), None
    try:
        step = transform(model, **options)
    except Error as error:
        if _blames_an_option(error):
            raise
        _explain(findings, source, settings, error)
    else:
        findings.parameters = {name: step.state[name].size for name in step.parameters}
        findings.frozen, findings.notes = step.frozen, step.notes
    _try_runtime(findings, source.model, step)
    if data is not None and (step is None or findings.obstacles):
        findings.notes.append("The gradients were not compared, because the model cannot train yet.")
    elif data is not None and step is not None:
        batch = first_batch(step, data, batch_size)
        plain = options | {"target": None, "accumulate": 1}
        if (settings.target, settings.accumulate) != (None, 1):
            step = transform(model, **plain)
        # Finite differences need all of float32's digits.
        exact = step if settings.precision == "fp32" else transform(model, **plain | {"precision": "fp32"})
        try:
            trial = GradientRun(exact, batch)
            findings.gradients = compare_gradients(trial, findings.notes, progress)
            findings.faults += faults.in_readings(exact, batch)
            findings.faults += faults.in_modes(source.model, exact, findings.notes)
            findings.faults += faults.in_sums(trial)
            findings.faults += () if exact is step else faults.in_precision(trial, step)
        except Error as error:
            findings.obstacles.append(Obstacle(str(error)))
    return findings


def _blames_an_option(error: Error) -> bool:
    """Whether the message begins with the name of an option."""
    return str(error).partition(":")[0] in OPTION_NAMES


def _explain(findings: Findings, source: Source, settings: Settings, error: Error) -> None:
    """Finds out as much as can be known about a model that the transform refused."""
    weights = float_initializers(source.model)
    try:
        candidates, findings.frozen = choose_trainable(source, settings.train, settings.freeze)
    except Error:
        candidates, findings.frozen = [], {name: source.constants.get(name, "frozen by options") for name in weights}
    if isinstance(error, Blocked):
        objective = trace_objective(source, candidates, settings)
        stuck = {(operator, node) for operator, _, node in error.obstacles}
        nested = {c: [c.node, *(n for g in subgraphs(c.node) for n in g.all_nodes())] for c in objective.op.calls}
        calls = [call for call, nodes in nested.items() if not stuck.isdisjoint(map(origin, nodes))]
        behind = differentiable_ancestors(x for call in calls for x in call.operands if x is not None)
        reached = objective.reached()
        findings.frozen |= dict.fromkeys(sorted(set(candidates) - set(reached)), "the loss has no gradient for it")
        findings.blocked = [name for name in reached if objective.weights[name] in behind]
        findings.notes += objective.notes
        findings.obstacles += _grouped(error.obstacles, _NO_GRADIENT)
        candidates = reached
    else:
        # The trace stopped at its first problem, so the rest is read off the graph.
        nodes = [] if source.gradients else _without_rule(source.model, [weights[name] for name in candidates])
        before = ancestors(value for node in nodes for value in reads(node)).union(nodes)
        findings.blocked = [name for name in candidates if before.intersection(weights[name].consumers())]
        named = [(qualified_name(node), label(node)) for node in nodes]
        reasons = ((kind, REFUSALS.get(kind, "it has no gradient rule"), name) for kind, name in named)
        findings.obstacles += [Obstacle(str(error)), *_grouped(reasons, _NO_GRADIENT)]
    blocked = set(findings.blocked)
    tensors = {name: weights[name].const_value for name in candidates if name not in blocked}
    findings.parameters = {name: tensor.size for name, tensor in tensors.items() if tensor is not None}


def _without_rule(model: ir.Model, weights: Sequence[ir.Value]) -> list[ir.Node]:
    """Nodes between a weight and an output that certainly block a gradient: foreign ones, and those refused."""
    needed, varying, found = ancestors(model.graph.outputs), set(weights), []
    for node in model.graph:
        operator = qualified_name(node)
        if node in needed and operator not in _HARMLESS and not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
            known = operator in GRADIENTS or operator in LOWERINGS or node.op_identifier() in model.functions
            if not known and (node.domain or operator in REFUSALS):
                found.append(node)
    return found


def _grouped(entries: Iterable[tuple[str, str, str]], remedy: str) -> list[Obstacle]:
    alike = grouped(dict.fromkeys(entries), lambda entry: entry[:2])
    return [Obstacle(reason, operator, [x[2] for x in same], remedy) for (operator, reason), same in alike.items()]


def _try_runtime(findings: Findings, model: ir.Model, step: Step | None) -> None:
    try:
        runtime = onnxruntime()
    except Error as error:
        findings.notes.append(f"The step was not loaded in a runtime. {error}")
        return
    if step is not None:
        try:
            Session(step.model, Cpu(), threads=1, fused=False)
            return
        except Error as error:
            findings.obstacles.append(Obstacle(str(error)))
    # The runtime stops at the first operator that it does not know.
    schemas: list[Any] = getattr(runtime.capi._pybind_state, "get_all_operator_schema", list)()
    known = {(schema.domain, schema.name) for schema in schemas} | {key[:2] for key in model.functions}
    live = ancestors(model.graph.outputs)
    unknown = [n for n in model.graph.all_nodes() if schemas and n in live and (n.domain, n.op_type) not in known]
    entries = ((qualified_name(node), "ONNX Runtime has no such operator", label(node)) for node in unknown)
    findings.obstacles += _grouped(entries, _NO_KERNEL)
