"""Finds the files that belong together, by the names that onnxruntime-training gives them."""

import os
from pathlib import Path

from ortclip.errors import Error, listing
from ortclip.graph.io import ModelLike

TRAINING_MODEL = "training_model.onnx"
# Best first: the later ones hold more operators that only the training runtime has.
_ORTMODULE_GRAPHS = ("torch_exported", "post_processed", "optimized_pre_grad", "optimized", "execution_model")


def model_in(given: ModelLike) -> ModelLike:
    """The graph that a folder stands for. Anything else stands for itself."""
    if not isinstance(given, str | os.PathLike) or not os.path.isdir(given):
        return given
    folder = Path(given)
    for pattern in (f"*{TRAINING_MODEL}", *(f"*_{stage}_training.onnx" for stage in _ORTMODULE_GRAPHS)):
        found = sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise Error(f"{folder}: holds several training graphs: {listing(found)}. Give the path of one.")
        if found:
            return folder / found[0]
    raise Error(f"{folder}: is a folder with no {TRAINING_MODEL} and no graph of ORTModule. Give a model's file.")


def beside(model: Path, name: str) -> Path:
    """Where `generate_artifacts` puts its file `name`: in the model's folder, with the model's prefix."""
    prefix = model.name.removesuffix(TRAINING_MODEL) if model.name.endswith(TRAINING_MODEL) else ""
    return model.with_name(prefix + name)


def refuse_companion(path: Path) -> None:
    for name in ("eval_model.onnx", "optimizer_model.onnx"):
        model = path.with_name(path.name.removesuffix(name) + TRAINING_MODEL)
        if path.name.endswith(name) and model.is_file():
            raise Error(f"{path}: has no weights to train. Transform {model.name!r} beside it, or their folder.")
