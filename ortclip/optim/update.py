"""From scaled gradients to the next state: accumulate, unscale, norm, skip, clip, optimizer, loss scale."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip import validate
from ortclip.errors import Error, suggestion
from ortclip.format.signature import UPDATES, slot_key
from ortclip.graph import functions
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import DOUBLE, FLOAT, Tensor
from ortclip.graph.traits import COPIES
from ortclip.iterables import grouped
from ortclip.optim import grad_norm, stages
from ortclip.optim.accumulate import accumulating
from ortclip.optim.ema import AVERAGE, average_statistic, track_average
from ortclip.optim.grad_norm import GlobalNorm
from ortclip.optim.groups import Group, ParamGroup, param_groups
from ortclip.optim.loss_scaling import SMALLEST_SCALE, DynamicLossScale, LossScale, adjust_scale, current_scale
from ortclip.optim.optimizers import OPTIMIZERS, AdamW, Form, Optimizer, check_hyperparameter
from ortclip.optim.parameter import Stage, UpdateRule, trace_rule
from ortclip.optim.schedules import Schedule, lr_factor
from ortclip.optim.skip import skipping
from ortclip.optim.state import State
from ortclip.optim.wrapping import Gradients
from ortclip.options import Options, option


@dataclass(frozen=True)
class UpdateSettings(Options):
    optimizer: Optimizer = option(AdamW, "Default: adamw.", section="Optimizer", kinds=OPTIMIZERS, main="name")
    groups: Sequence[Group] = option((), "Globs with settings of their own: 'head.* lr=1e-2'.", flag="group")
    no_decay: bool = option(False, "No weight decay on biases and norms.")
    ema: float | None = option(None, "Average the weights with this decay, for validation and export: 0.99.")
    accumulate: int = option(1, "Micro-batches per update.", least=1)
    schedule: Schedule | None = option(None, "The decay.", section="Schedule", kinds={"": Schedule}, main="decay")
    max_norm: float | None = option(1.0, "The global norm to clip at, or none.", section="Clipping", infinite=True)
    clip_eps: float = option(1e-6, "Added to the norm.", least=0)
    norm_type: float = option(2.0, "The p of the norm, or inf.", above=0, infinite=True)
    clip_value: float | None = option(None, "Also clip each element to this size.")
    report: Sequence[str] = option((), "Output grad_norm or trust_ratio for each parameter.")
    loss_scale: LossScale = option(
        DynamicLossScale,
        "dynamic, none or a number. Default: dynamic.",
        section="Loss scale",
        kinds={"": DynamicLossScale},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_norm", "clip_value", "ema"):
            if getattr(self, name) is not None:
                check_hyperparameter(name, getattr(self, name))
        if not isinstance(self.loss_scale, DynamicLossScale | None):
            validate.number("loss_scale", self.loss_scale, least=SMALLEST_SCALE)
        for group in self.groups:
            group.applied_to(self.optimizer)


def append_update(
    op: Builder, state: State, batch: Gradients, settings: UpdateSettings, undecayed: Collection[str] = ()
) -> None:
    measure = functools.partial(_global_norm, op, settings.norm_type)
    update = skipping(op, state, measure, functools.partial(_descend, op, state, settings, undecayed))
    if settings.accumulate > 1:
        update = accumulating(op, state, update, settings.accumulate)

    scale = current_scale(state, settings.loss_scale)
    with op.scope("unscale"):
        # One scalar divides the norm and scales the update, which saves a pass over the gradients.
        divisor = op.Cast(scale, to=DOUBLE)
    outcome = update(batch, divisor)
    if isinstance(settings.loss_scale, DynamicLossScale):
        with op.scope("loss_scale"):
            adjust_scale(op, state, settings.loss_scale, outcome.updated, outcome.overflowed)
    with op.scope("report"):
        is_empty = op.Equal(batch.all_labels(), 0)
        op.output("loss", op.Where(is_empty, math.nan, batch.loss))  # a mean of nothing, as in PyTorch
        op.output("grad_norm", outcome.grad_norm)
        op.output("loss_scale", scale)
        op.output("skipped", outcome.skipped)
        op.output("updated", outcome.updated)
        for name, value in outcome.reports.items():
            op.output(name, value)


def _global_norm(op: Builder, norm_type: float, batch: Gradients, divisor: Tensor) -> GlobalNorm:
    with op.scope("norm"):
        squares = {name: grad_norm.squared_norm(op, gradient) for name, gradient in batch.scaled.items()}
        l2_norm = op.Sqrt(grad_norm.total(op, list(squares.values())))
        scaled_norm = grad_norm.p_norm(op, list(batch.scaled.values()), norm_type, l2_norm)
    with op.scope("unscale"):
        true_norm = op.named("norm", scaled_norm / divisor)
        return GlobalNorm(true_norm, op.Cast(true_norm, to=FLOAT), squares, divisor)


def _descend(
    op: Builder, state: State, settings: UpdateSettings, undecayed: Collection[str], batch: Gradients, total: GlobalNorm
) -> dict[str, Tensor]:
    """Clips, and updates every parameter and statistic. Returns the reports that were asked for."""
    with op.scope("clip"):
        coefficient = clip_coefficient(op, state, total.exact, settings)
    with op.scope("unscale"):
        gradient_factor = op.named("gradient_factor", coefficient / total.divisor)
    offered = _optimize(op, state, batch.scaled, gradient_factor, settings, undecayed)
    with op.scope("statistics"):
        for key, value in batch.statistics.items():
            state.update(key, value)
            if settings.ema is not None:
                average_statistic(op, state, key, value, settings.ema)
    if "grad_norm" in settings.report:
        with op.scope("report"):
            norms = {name: op.Sqrt(square) / total.divisor for name, square in total.squares.items()}
            offered["grad_norm"] = {name: op.Cast(value, to=FLOAT) for name, value in norms.items()}
    for report in settings.report:
        if report not in offered:
            raise Error(f"report: this optimizer has no {report!r}. {suggestion(report, ['grad_norm', *offered])}")
    return {f"{report}/{name}": value for report in settings.report for name, value in offered[report].items()}


def clip_coefficient(op: Builder, state: State, true_norm: Tensor, settings: UpdateSettings) -> Tensor:
    """min(1, max_norm / (norm + epsilon)), with no branch and no read by the host."""
    if settings.max_norm is None:
        return op.constant(1, DOUBLE)
    max_norm = op.Cast(state.hyperparameter("max_norm", settings.max_norm), to=DOUBLE)
    return op.named("coefficient", op.Min(1.0, max_norm / (true_norm + settings.clip_eps)))


def _optimize(
    op: Builder,
    state: State,
    gradients: Mapping[str, Tensor],
    gradient_factor: Tensor,
    settings: UpdateSettings,
    undecayed: Collection[str],
) -> dict[str, dict[str, Tensor]]:
    """Updates every parameter, and returns what the stages offer to report."""
    with op.scope("schedule"):
        done = state.read(UPDATES, np.int64(0))
        state.update(UPDATES, done + 1)
        factor = lr_factor(op, state, settings.schedule, op.Cast(done, to=DOUBLE)) if settings.schedule else None
        shared = {"t": op.Cast(done + 1, to=DOUBLE), "gradient_factor": gradient_factor}
    for name in ("clip_value", "ema"):
        if (value := getattr(settings, name)) is not None:
            shared[name] = state.hyperparameter(name, value)
    reports: dict[str, dict[str, Tensor]] = {}
    for group in param_groups(
        settings.optimizer, settings.groups, list(gradients), undecayed if settings.no_decay else ()
    ):
        for form, names in _by_form(state, group).items():
            extras = {"clips_values": "clip_value" in shared, "averages": "ema" in shared}
            rule = _registered(op, update_rule(group.optimizer, op.opset, form, **extras))
            with op.scope("optimizer"):
                scalars = _scalars(op, state, group, rule, shared, factor)
            for name in names:
                with op.scope(f"optimizer/{name}"):
                    for report, result in _apply_rule(op, state, rule, name, scalars | {"gradient": gradients[name]}):
                        reports.setdefault(report, {})[name] = result
    return reports


def _by_form(state: State, group: ParamGroup) -> dict[Form, list[str]]:
    def form_of(name: str) -> Form:
        return group.optimizer.form_of(state.initial[name].shape, looked_up=_is_looked_up(state[name].value))

    return grouped(group.parameters, form_of)


def _is_looked_up(value: ir.Value) -> bool:
    readers = (node for node, place in value.uses() if place == 0)
    return any(x.op_type == "Gather" or (x.op_type in COPIES and _is_looked_up(x.outputs[0])) for x in readers)


def update_rule(
    optimizer: Optimizer, opset: int, form: Form = None, *, clips_values: bool = False, averages: bool = False
) -> UpdateRule:
    first: list[Stage] = [stages.unscale_and_clip, *([stages.clip_by_value] if clips_values else [])]
    last: list[Stage] = [track_average] if averages else []
    return trace_rule(type(optimizer).__name__, [*first, *optimizer.stages_for(form), *last], opset)


def _registered(op: Builder, rule: UpdateRule) -> UpdateRule:
    """Groups whose chains differ get functions of different names."""
    function, base = rule.function, rule.function.name
    for number in range(2, len(op.functions) + 3):
        if functions.fingerprint(op.functions.setdefault(function.name, function)) == functions.fingerprint(function):
            break
        function.name = f"{base}_{number}"
    return rule


def _scalars(
    op: Builder, state: State, group: ParamGroup, rule: UpdateRule, shared: Mapping[str, Tensor], factor: Tensor | None
) -> dict[str, Tensor]:
    values = group.optimizer.hyperparameters()

    @functools.cache
    def scalar(name: str) -> Tensor:
        if name in shared and not (name == "t" and name in values):  # an optimizer may count for itself
            return op.cast(shared[name], DOUBLE)
        if name not in values:
            raise Error(f"A stage reads the unknown scalar {name!r}. {suggestion(name, [*values, 't'])}")
        value = op.cast(state.hyperparameter(group.folders.get(name, "") + name, values[name]), DOUBLE)
        return value * factor if name == "lr" and factor is not None else value

    return {name: op.named(name, op.Cast(formula(op, scalar), to=FLOAT)) for name, formula in rule.formulas.items()}


def _apply_rule(
    op: Builder, state: State, rule: UpdateRule, name: str, given: Mapping[str, Tensor]
) -> list[tuple[str, Tensor]]:
    assert state.condition is not None
    # The select is inside the function, where a kernel can leave the tensors untouched instead.
    arguments = {**given, "apply": state.condition, "weight": state[name]}
    if AVERAGE in rule.slots:  # what is exported before any update
        state.read(slot_key(AVERAGE, name), state.initial[name].copy())
    arguments |= {s: state.zeros(slot_key(s, name), like=name) for s in rule.slots}
    keys = [name, *(slot_key(slot, name) for slot in rule.stored)]
    shapes = [state[name].dims] * len(keys) + [()] * len(rule.reports)
    inputs = [arguments[value.name or ""] for value in rule.function.inputs]
    results = functions.call(op, rule.function, inputs, [Inferred(ir.TensorType(FLOAT), dims) for dims in shapes])
    for key, result in zip(keys, results, strict=False):
        state.write(key, result)
    return list(zip(rule.reports, results[len(keys) :], strict=True))
