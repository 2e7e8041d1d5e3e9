"""Writes a tuned model, as one file or as a folder."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ortclip.errors import Error, listing
from ortclip.files import FOLDER, MODEL, Claim, PathLike, as_path, model_kind, staged
from ortclip.frontends.layout import beside
from ortclip.graph.io import write_model
from ortclip.tensor_files import TensorData
from ortclip.transforms.folder_export import FolderExport
from ortclip.transforms.step import Step, exported_model, inputs_of
from ortclip.transforms.tuned_settings import false_keys

_NAMED_MODEL = Claim(MODEL)


def write_export(
    step: Step,
    state: Mapping[str, TensorData],
    path: PathLike,
    claim: Claim = _NAMED_MODEL,
    original: Path | None = None,
) -> None:
    """`original` tells where the model of a stored step is, whose layout a folder gets."""
    if model_kind(path) == FOLDER and claim.named:
        writing = FolderExport(step, as_path(path), original).staged(state)
    else:
        writing = staged_export(step, state, as_path(path), claim)
    with writing:
        pass


@contextmanager
def staged_export(step: Step, state: Mapping[str, TensorData], path: Path, claim: Claim) -> Iterator[Path]:
    """Yields the written file, before it moves into place."""
    with staged(path, *inputs_of(step, path), claim=claim) as stand_in:
        write_model(model := exported_model(step, state), stand_in)
        yield stand_in
    with suppress(Error):  # config.json may be another program's
        config = beside(path).settings("config.json")
        if config.keys() & {"model_type", "architectures", "id2label"} and (keys := false_keys(config, model)):
            problem = f"is not true of {path.name} in {listing(keys)}, so a library would misread its outputs"
            remedy = "Give -o FOLDER/ to get the model with settings of its own"
            warnings.warn(f"{beside(path).file('config.json')}: {problem}. {remedy}.", stacklevel=2)
