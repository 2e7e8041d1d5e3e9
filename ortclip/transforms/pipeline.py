"""forward -> loss -> x loss scale -> backward -> unscale -> norm -> clip -> optimizer, as one graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip import validate
from ortclip.autodiff import backward
from ortclip.autodiff.stop_gradient import remove_stops
from ortclip.backends.rewrites.fixed_sizes import with_sizes
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.finetune.head import add_head
from ortclip.finetune.lora import add_adapters
from ortclip.format.signature import Cut, Evaluated, Signature
from ortclip.frontends.parameters import biases_and_norms, choose_trainable, find_literals, float_initializers
from ortclip.frontends.reader import read_source
from ortclip.frontends.source import Source
from ortclip.globs import matching
from ortclip.graph.builder import Builder
from ortclip.graph.gc_pause import without_collecting
from ortclip.graph.io import FILES, ModelLike, files_of, to_proto
from ortclip.graph.tensor import FLOAT
from ortclip.losses.stored import stored_loss
from ortclip.optim.state import State
from ortclip.optim.update import append_update
from ortclip.optim.wrapping import Gradients
from ortclip.transforms.assembly import finished_model, finished_step, forward_and_backward, replay_objective, state_key
from ortclip.transforms.autocast import own_precision
from ortclip.transforms.inputs import sizes_of_the_model
from ortclip.transforms.objective import trace_objective
from ortclip.transforms.settings import Globs, LossLike, Settings, parse_options
from ortclip.transforms.step import Step, embed_original

_UNREACHED = "the loss has no gradient for it"
_NO_SEED = (
    "The loss scale cannot be applied: the graph has no seed that all its gradients are proportional to. "
    "The step runs with a scale of 1. If there is a seed, name it with the seed option."
)


def transform(model: ModelLike, **options: Any) -> Step:
    """Rewrites a model, or a graph that has its own gradients, into one training step. The model is not modified."""
    return build_step(*prepare(model, options))


@without_collecting()
def build_step(source: Source, settings: Settings) -> Step:
    """From a model that `prepare` has read."""
    candidates, frozen = choose_trainable(source, settings.train, settings.freeze)
    sized = with_sizes(source.model, sizes_of_the_model(source.model, settings.shapes))
    objective = trace_objective(replace(source, model=sized), candidates, settings)
    trainable = objective.reached()
    if not trainable:
        raise Error(f"Nothing would train: the loss has no gradient for {listing(candidates)}.")
    notes = [*source.notes, *objective.notes]
    if source.gradients and objective.scale is None and settings.loss_scale is not None:
        settings = replace(settings, loss_scale=None)
        notes.append(_NO_SEED)

    op = Builder("training_step", objective.op.opset)
    state = State(op)
    keys = {name: state_key(name, objective) for name in (*trainable, *objective.new_statistics)}
    gradients, terms = forward_and_backward(op, state, source, objective, keys, settings)
    append_update(op, state, gradients, settings, {keys[name] for name in biases_and_norms(source.model) & keys.keys()})

    original = (source.forward or source).model
    remove_stops(original.graph)
    losses = parse_options({}, source.forward.defaults).loss if source.forward else objective.losses
    frozen = {name: frozen.get(name, _UNREACHED) for name in float_initializers(source.model) if name not in keys}
    signature = Signature(
        batch=list(objective.batch),
        classes=objective.classes,
        statistics=list(gradients.statistics),
        frozen=frozen | find_literals(original),
        folded=source.folded,
        evaluation=Evaluated(
            outputs=[x.name or "" for x in original.graph.outputs if x.name not in source.gradients.values()],
            losses=[stored_loss(loss) for loss in losses],
            in_doubt=any(reading.is_in_doubt for reading in objective.attached.readings),
        ),
        own_gradients=bool(source.gradients) and source.forward is None,
        notes=notes,
        cut=Cut(terms=terms),
    )
    step = finished_step(op, objective.op.graph.opset_imports, state, gradients, signature, settings)
    signature.initializers = embed_original(step.model, original, keys)
    step.model.metadata_props.update(signature.to_metadata())
    step.model.meta[FILES] = files_of(source.model)
    step.state.update(source.resumed(step.state))
    return step


def prepare(model: ModelLike, options: Mapping[str, Any]) -> tuple[Source, Settings]:
    """The model that will train, with its new head and adapters, and the settings with every default filled in."""
    source = read_source(model, parse_options(options))  # which refuses nonsense before any work
    settings = parse_options(options, source.defaults)
    settings = replace(settings, precision=settings.precision or own_precision(source.model))
    add_head(source, settings.head)
    return source, replace(settings, lora=add_adapters(source, settings.lora))


def gradients(model: ModelLike, *, loss: LossLike | list[LossLike] | None = None, wrt: Globs = None) -> onnx.ModelProto:
    """A plain model whose outputs are `loss`, and `<name>_grad` for each parameter or input that `wrt` matches.

    By default that is every parameter that `transform` would train.
    """
    source, settings = prepare(model, {"loss": loss})
    if source.gradients:
        raise Error("The model already outputs its gradients.")
    initializers = list(float_initializers(source.model))
    inputs = [v.name or "" for v in source.model.graph.inputs if v.dtype and v.dtype.is_floating_point()]
    patterns = validate.strings("wrt", wrt)
    chosen = matching("wrt", patterns, [*initializers, *inputs], "float initializer or input")
    chosen -= source.constants.keys() - set(patterns)
    weights = [name for name in initializers if name in chosen] if patterns else choose_trainable(source, (), ())[0]
    objective = trace_objective(source, weights, settings)

    op = Builder("gradients", objective.op.opset)
    replay = replay_objective(op, source, objective, {}, "fp32")
    wanted = {name: objective.weights[name] for name in (weights if patterns else objective.reached())}
    wanted |= {name: tensor for name, tensor in objective.batch.items() if name in chosen}
    value, seed = replay[objective.loss.value], op.initializer("loss_grad", ir.tensor(np.float32(1)))
    results = backward(op, {value: seed}, [replay[tensor.value] for tensor in wanted.values()])
    op.output("loss", value)
    for name, gradient in zip(wanted, results, strict=True):
        op.output(f"{name}_grad", gradient)
    return to_proto(finished_model(op, objective.op.graph.opset_imports))


def update_step(parameters: Mapping[str, Array], **options: Any) -> Step:
    """The stages alone, for gradients that come from elsewhere.

    Its batch is `<name>.grad` for each parameter, multiplied by the current loss scale, and the scalar `batch_loss`.
    """
    settings = parse_options(options)
    op = Builder("update_step")
    state = State(op)
    masters = {name: state.read(name, np.asarray(array, np.float32)) for name, array in parameters.items()}
    scaled = {name: op.input(f"{name}.grad", FLOAT, master.dims) for name, master in masters.items()}
    given = Gradients(scaled, op.input("batch_loss", FLOAT, ()), op.constant(1.0))
    append_update(op, state, given, settings, {name for name, master in masters.items() if master.rank <= 1})
    signature = Signature(batch=[tensor.name for tensor in (*scaled.values(), given.loss)])
    step = finished_step(op, {}, state, given, signature, settings)
    step.model.metadata_props.update(signature.to_metadata())
    return step
