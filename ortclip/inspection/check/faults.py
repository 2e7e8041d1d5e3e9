"""What would train without an error and with true gradients, and still wrongly. Each function yields sentences."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortclip.backends.cpu.backend import Cpu
from ortclip.errors import listing
from ortclip.files import Array
from ortclip.fit.evaluation import Inference
from ortclip.frontends.repair.attention import is_idle_attention_dropout
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.extract import part
from ortclip.graph.io import to_proto
from ortclip.graph.replay import label
from ortclip.graph.tensor import qualified_name
from ortclip.graph.traits import COMPARISONS, GENERATORS, VIEWS, draws_random_numbers
from ortclip.inspection.check.trial import GradientRun
from ortclip.inspection.step_stages import layer_of, stage_of
from ortclip.runtime.device import bind
from ortclip.transforms.step import Step, trained_model

_LOSS_TOLERANCE = 1e-3
# Relative errors in 16 bits. Rounding alone stays below the first.
_USUAL, _GROSS = 0.05, 0.25


def in_readings(step: Step, batch: Mapping[str, Array]) -> Iterator[str]:
    """An output that is not what its loss takes it for."""
    if not step.signature.own_gradients:
        inference = Inference.of_step(step, bind(step.model, step.state, Cpu(), threads=None, fused=False))
        yield from inference.misreadings(batch, only_in_doubt=False)


def in_modes(model: ir.Model, step: Step, notes: list[str]) -> Iterator[str]:
    """Dropout that never drops, or never stops."""
    if idle := [label(node) for node in model.graph.all_nodes() if is_idle_attention_dropout(node)]:
        yield f"The dropout inside attention has a ratio but never drops, at {listing(idle)}. Leave repair on."
    if step.signature.own_gradients:
        return
    graph = trained_model(step, step.state).graph
    draws = [node for node in graph.all_nodes() if qualified_name(node) in GENERATORS]
    stays = "stays random in evaluate, predict and the tuned model"
    if masks := [label(node) for node in draws if _makes_a_mask(node)]:
        yield f"The mask that {listing(masks)} draws {stays}. Export in eval() mode, or with ONNX's Dropout."
    if noise := [label(node) for node in draws if not _makes_a_mask(node)]:
        notes.append(f"The noise that {listing(noise)} draws belongs to the model, so it {stays}.")


def _makes_a_mask(node: ir.Node) -> bool:
    if node.op_type in (*COMPARISONS, "Bernoulli", "Floor", "Round"):
        return True
    passes_on = node.op_type.startswith("RandomUniform") or node.op_type in (*VIEWS, "Add", "Sub")
    return passes_on and any(map(_makes_a_mask, node.successors()))


def in_sums(trial: GradientRun) -> Iterator[str]:
    """A loss that the runtime computes otherwise than ONNX's reference does, as when a long sum drifts."""
    model, name = trial.step.model, trial.step.signature.cut.loss
    behind = ancestors(value for node in model.graph for value in node.outputs if value.name == name)
    nodes = [node for node in model.graph if node in behind and stage_of(node) == "loss"]
    # Walking a loop in Python would take minutes.
    if any(node.domain or node.op_type in ("Loop", "Scan") for node in nodes):
        return
    makers = {value.name or "": value.producer() for node in nodes for value in reads(node)}
    names = [x for x, node in makers.items() if node is not None and stage_of(node) not in ("loss", "constant")]
    given = trial.point | dict(zip(names, trial.computing(names)(trial.point) if names else (), strict=True))
    stage = part(model, inputs=names, outputs=[name])
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(to_proto(stage)).run(None, {x.name: given[x.name] for x in stage.graph.inputs})  # type: ignore
    if not math.isclose(trial.loss, float(expected), rel_tol=_LOSS_TOLERANCE, abs_tol=1e-6):
        yield f"The runtime makes the loss {trial.loss:.6g}, where ONNX's reference makes it {float(expected):.6g}."


def in_precision(exact: GradientRun, step: Step) -> Iterator[str]:
    """A node that turns the rounding of 16 bits into a gross error, which then spoils the gradient."""
    narrow = GradientRun(step, exact.batch, like=exact)
    norms = {name: float(np.linalg.norm(gradient)) for name, gradient in exact.gradients.items()}
    # A gradient that is next to nothing is all rounding.
    telling = (name for name, norm in norms.items() if norm > 0.01 * max(norms.values()))
    errors = {name: _error(narrow.gradients[name], exact.gradients[name]) for name in telling}
    spoilt = [name for name, error in errors.items() if error > _GROSS]
    if spoilt and (found := _first_gross_error(exact, narrow)):
        node, error = found
        yield (
            f"In {step.signature.settings['precision']}, {layer_of(node)!r} is {error:.0%} off, and the gradients of "
            f"{listing(spoilt)} by up to {max(errors.values()):.0%}. "
            "Name the matmul before it in keep_fp32."
        )


def _first_gross_error(exact: GradientRun, narrow: GradientRun) -> tuple[ir.Node, float] | None:
    ours, theirs = _forward_nodes(narrow), _forward_nodes(exact)
    names = [name for name in ours if name in theirs]
    pairs = zip(*(trial.computing(names)(trial.point) for trial in (narrow, exact)), strict=True)
    worst = 0.0
    for name, (rounded, true) in zip(names, pairs, strict=True):
        error = _error(rounded, true) if rounded.shape == true.shape else 0
        if error > _GROSS and worst < _USUAL:
            return ours[name], error
        worst = max(worst, error)
    return None


def _forward_nodes(trial: GradientRun) -> dict[str, ir.Node]:
    """The forward nodes by their float results, which have the same names in every precision."""
    nodes = (node for node in trial.step.model.graph if stage_of(node) == "forward" and not draws_random_numbers(node))
    tensors = ((node.outputs[0], node) for node in nodes if isinstance(node.outputs[0].type, ir.TensorType))
    floats = ((x.name or "", node) for x, node in tensors if x.dtype is not None and x.dtype.is_floating_point())
    return {name: node for name, node in floats if name not in trial.point}


def _error(found: Array, expected: Array) -> float:
    """The relative error. Masks are left out, or their huge elements would hide all others."""
    counted = np.abs(expected) < 1e9
    true = expected[counted].astype(np.float64)
    return float(np.linalg.norm(found[counted].astype(np.float64) - true) / (np.linalg.norm(true) or 1))
