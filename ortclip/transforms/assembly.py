"""Puts the parts of a step into one graph."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.autodiff import backward, differentiable_ancestors
from ortclip.autodiff.recompute import recompute_activations
from ortclip.autodiff.stop_gradient import remove_stops
from ortclip.backends.graph_optimizers import suit_unsafe_optimizers
from ortclip.backends.registry import BACKENDS
from ortclip.backends.rewrites.fixed_sizes import fold_sizes
from ortclip.format.signature import NEXT, PREFIX, REPORTS, Cut, CutTerm, Signature
from ortclip.frontends.source import Source
from ortclip.graph import functions
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.losses.terms import total
from ortclip.optim.accumulate import running_statistic
from ortclip.optim.loss_scaling import current_scale
from ortclip.optim.state import State
from ortclip.optim.wrapping import Gradients, OtherTerm
from ortclip.transforms.autocast import Autocast, replay_lowered
from ortclip.transforms.objective import Objective
from ortclip.transforms.settings import Settings
from ortclip.transforms.step import Step

IR_VERSION = 10
_BARE_CPU = (
    "The step has real 16-bit operators, which ortclip runs on any provider. "
    "To run it on a CPU without ortclip, transform with the target cpu."
)


def state_key(name: str, objective: Objective) -> str:
    """A weight keeps its name, unless the step needs that name for something else."""
    reserved = name in (*REPORTS, "__metadata__") or name in objective.batch or name.startswith(PREFIX)
    clashes = name.endswith(NEXT) and name.removesuffix(NEXT) in objective.weights
    return f"model/{name}_" if reserved or clashes else name


def replay_objective(
    op: Builder, source: Source, objective: Objective, given: Mapping[Tensor, Tensor], precision: str
) -> Autocast:
    """Copies the objective into `op`. Weights that are not `given` become initializers again."""
    bound = {x.value: op.input(name, x.dtype, x.known_dims) for name, x in objective.batch.items()}
    for value, copy in bound.items():
        copy.value.metadata_props.update(value.metadata_props)
    bound |= {x.value: replacement for x, replacement in given.items()}
    for name, x in objective.weights.items():
        if x not in given and (data := source.model.graph.initializers[name].const_value) is not None:
            bound[x.value] = op.cast(op.initializer(name, data), FLOAT)
    terms = (x for term in objective.terms for x in (term.mean, term.count))
    results = (objective.loss, *terms, *objective.new_statistics.values(), *objective.gradients.values())
    return replay_lowered(op, objective.op, bound, results, precision, objective.wide)


def forward_and_backward(
    op: Builder, state: State, source: Source, objective: Objective, keys: Mapping[str, str], settings: Settings
) -> tuple[Gradients, list[CutTerm]]:
    """`keys` gives the key of the state for each weight that trains, and for each running statistic.

    The second result is the cut's `terms`.
    """
    given = {}
    for name, key in keys.items():
        data = source.model.graph.initializers[name].const_value
        given[objective.weights[name]] = state.read(key, np.asarray(data and data.numpy(), np.float32))
        if name in objective.new_statistics:
            with op.scope("accumulate"):
                given[objective.weights[name]] = running_statistic(op, state, key, settings.accumulate)
    scale = current_scale(state, settings.loss_scale)
    given |= {} if objective.scale is None else {objective.scale: scale}
    replay = replay_objective(op, source, objective, given, settings.precision or "fp32")

    def result(x: Tensor) -> Tensor:
        with op.scope("cast"):
            return op.cast(replay[x.value], FLOAT)

    def at_cut(x: Tensor, namespace: str, name: str) -> Tensor:
        """A value of its own, which data parallelism can replace without touching other readers."""
        with op.scope(namespace):
            y = op.named(name, op.Identity(x))
        y.contents = None  # or its readers would be folded where the sizes are fixed
        return y

    means, shares = [result(term.mean) for term in objective.terms], []
    with op.scope("loss"):
        if len(means) > 1:
            shares = [at_cut(op.constant(1.0), "loss", "share") for _ in means]
            means = [mean * share for mean, share in zip(means, shares, strict=True)]
        loss = total(means)
    trainable = {key: state[key] for name, key in keys.items() if name not in objective.new_statistics}
    if objective.gradients:
        passes = [{keys[name]: result(objective.gradients[name]) for name in keys if keys[name] in trainable}]
    else:
        passes = _backward_passes(op, means if settings.accumulate > 1 else [loss], trainable, scale, settings)
    scaled = [{key: at_cut(x, f"backward/{key}", "gradient") for key, x in found.items()} for found in passes]
    value = at_cut(loss, "loss", "value")
    counts = [at_cut(result(term.count), "loss", "count") for term in objective.terms]
    with op.scope("loss"):
        count = counts[0] if len(scaled) == len(counts) else at_cut(total(counts), "loss", "count")
    statistics = {
        keys[n]: at_cut(result(x), f"statistics/{keys[n]}", "new") for n, x in objective.new_statistics.items()
    }
    gradients = Gradients(scaled[0], value, count, statistics, list(map(OtherTerm, scaled[1:], counts[1:])))
    own = [{}, *map(_names, scaled[1:]), *[{}] * len(shares)]
    terms = [CutTerm(x.name, share.name, names) for x, share, names in zip(counts, shares, own, strict=False)]
    return gradients, terms


def _backward_passes(
    op: Builder, losses: Sequence[Tensor], weights: Mapping[str, Tensor], scale: Tensor, settings: Settings
) -> list[dict[str, Tensor]]:
    """The scaled gradients of each loss: the first one's for every weight, the others' for those that they reach."""
    with op.scope("loss_scale"):
        seed = op.named("seed", op.Identity(scale))
    forward, passes = list(op.calls), list[dict[str, Tensor]]()
    for loss in losses:
        reached = differentiable_ancestors([loss]) if passes else set(weights.values())
        chosen = {key: x for key, x in weights.items() if x in reached}
        passes.append(dict(zip(chosen, backward(op, {loss: seed}, list(chosen.values()), forward), strict=True)))
    if settings.recompute is not None:
        recompute_activations(op, seed, [x for found in passes for x in found.values()], settings.recompute)
    return passes


def _names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {key: x.name for key, x in tensors.items()}


def finished_model(op: Builder, opsets: Mapping[str, int]) -> ir.Model:
    """`opsets` gives the versions of the model's other domains."""
    remove_dead_nodes(op.graph)
    remove_stops(op.graph)
    called = {(node.domain, node.op_type) for node in op.graph.all_nodes()}
    for domain in sorted({domain for domain, _ in called} - {""}):
        op.graph.opset_imports[domain] = opsets.get(domain, 1)
    used = [function for name, function in op.functions.items() if (functions.DOMAIN, name) in called]
    version = max(IR_VERSION, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", op.opset)]))
    return ir.Model(op.graph, ir_version=version, producer_name="ortclip", functions=used)


def finished_step(
    op: Builder, opsets: Mapping[str, int], state: State, cut: Gradients, signature: Signature, settings: Settings
) -> Step:
    """Completes `signature`. The caller writes it to the model once it has no more to add."""
    if settings.shapes or (settings.target and BACKENDS[settings.target].compiles):
        fold_sizes(op)
    model = finished_model(op, opsets)
    signature.settings, signature.target = settings.to_json(), settings.target
    signature.parameters, signature.hyperparameters = list(cut.scaled), state.hyperparameters
    signature.cut = Cut(cut.loss.name, cut.count.name, _names(cut.scaled), _names(cut.statistics), signature.cut.terms)
    if settings.target is not None:
        state.initial |= BACKENDS[settings.target].adapt_step(model, signature.notes, fixed=bool(settings.shapes))
        suit_unsafe_optimizers(model)
    elif settings.precision not in ("fp32", None):
        signature.notes.append(_BARE_CPU)
    return Step(model, state.initial, signature)
