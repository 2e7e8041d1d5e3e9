"""onnxruntime-training's files: what `generate_artifacts` writes, and the graphs that ORTModule saves.

Their forward pass is cut out and differentiated again, which needs no training runtime and allows mixed precision.
"""

import os
from pathlib import Path

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.files import PathLike
from ortclip.frontends.ort_training.artifacts import is_training_model, read_artifacts
from ortclip.frontends.ort_training.folder import model_in, refuse_companion
from ortclip.frontends.ort_training.ortmodule import is_ortmodule_graph, read_ortmodule_graph
from ortclip.frontends.source import Source
from ortclip.frontends.weights import Weights, read_arrays
from ortclip.graph.io import ModelLike

__all__ = ["model_in", "read"]


def read(
    model: ir.Model, given: ModelLike, checkpoint: PathLike | None, weights: Weights | None, keep_backward: bool
) -> Source | None:
    """The source in such a file, or None for any other model. `given` is what it was loaded from."""
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    if is_training_model(model):
        return read_artifacts(model, path, checkpoint, {} if weights is None else read_arrays(weights), keep_backward)
    if path is not None and weights is None:
        refuse_companion(path)
    if checkpoint is not None or keep_backward:
        raise Error(
            f"{'keep_backward' if keep_backward else 'checkpoint'} is for the training_model.onnx that "
            f"onnxruntime-training's generate_artifacts writes, and {path or 'this model'} is not one. Leave it out."
        )
    if is_ortmodule_graph(model):
        return read_ortmodule_graph(model, {} if weights is None else read_arrays(weights))
    return None
