"""Recognises what kind of thing a transform was given."""

from collections.abc import Mapping
from dataclasses import dataclass

from ortclip.errors import Error
from ortclip.files import PathLike
from ortclip.format.signature import METADATA_KEY
from ortclip.frontends import ort_training
from ortclip.frontends.encoder_decoder import load_whole, parts_in
from ortclip.frontends.given_gradients import find_gradients
from ortclip.frontends.parameters import find_constants, float_initializers
from ortclip.frontends.repair.passes import needs_repaired_names, repair
from ortclip.frontends.source import Source
from ortclip.frontends.weights import Weights, bind_weights, read_arrays
from ortclip.graph.io import ModelLike
from ortclip.options import Options, option


@dataclass(frozen=True)
class SourceSettings(Options):
    repair: bool = option(True, "Undo what the exporter did to the parameters.", section="The model's file")
    weights: Weights | None = option(None, "A safetensors or .npz file with values for the graph's weights.", path=True)
    gradients: Mapping[str, str] | None = option(
        None, "PARAMETER=OUTPUT, if it has its own gradients.", flag="gradient"
    )
    seed: str | None = option(None, "The value where such a graph's backward pass starts.", alias="backward_seed")
    checkpoint: PathLike | None = option(
        None, "onnxruntime-training's checkpoint. Default: beside the model.", alias="source_checkpoint", path=True
    )
    keep_backward: bool = option(False, "Keep onnxruntime-training's gradient operators, to run on that runtime.")


def read_source(given: ModelLike, settings: SourceSettings) -> Source:
    model = load_whole(given := given if parts_in(given) else ort_training.model_in(given))
    if METADATA_KEY in model.metadata_props:
        raise Error("The model is already a training step. Transform the original, or `ortclip export` this one first.")
    if source := ort_training.read(model, given, settings.checkpoint, settings.weights, settings.keep_backward):
        if settings.gradients or settings.seed:
            raise Error("gradients and seed do not apply: onnxruntime-training's graphs name theirs. Leave them out.")
        return source
    weights = None if settings.weights is None else read_arrays(settings.weights)
    if weights is not None and (settings.gradients or not settings.repair or not needs_repaired_names(model, weights)):
        bind_weights(model, weights)
        weights = None
    if gradients := find_gradients(model, settings.gradients):
        constants = dict.fromkeys(float_initializers(model).keys() - gradients, "the graph has no gradient for it")
        return Source(model, constants, gradients, notes=["The graph has its own gradients; its backward pass stays."])
    if settings.seed is not None:
        raise Error("seed is for graphs that output their own gradients, and this one does not. Name them: gradients.")
    source = repair(model) if settings.repair else Source(model, find_constants(model))
    if weights is not None:  # a constant may be told by its values
        bind_weights(model, weights)
        source.constants = find_constants(model)
    return source
