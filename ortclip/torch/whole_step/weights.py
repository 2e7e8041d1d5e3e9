"""Copies trained weights back into a PyTorch module."""

import os
from collections.abc import Mapping, Sequence

import torch

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import PREFIX, entries_of
from ortclip.tensor_files import read_tensors
from ortclip.transforms.step import Step


def copy_weights(source: Trainer | Step | Mapping[str, Array] | PathLike, module: torch.nn.Module) -> None:
    """Copies trained parameters and running statistics into the module, from a trainer, a step or a checkpoint."""
    validate.instance("module", module, torch.nn.Module)
    state, folded = _read(source)
    own = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
    # A weight whose name the step needed is kept as model/<name>_.
    renamed = {f"model/{name}_": name for name in own}
    weights = {renamed.get(key, key): array for key, array in state.items() if not key.startswith(PREFIX)}
    if computed := [name for name in weights if name in folded]:
        raise Error(
            f"The exporter folded other values into {listing(computed)}, so nothing was copied. "
            "Make the step with ortclip.torch.transform, or export with optimize=False."
        )
    if strangers := [name for name in weights if name not in own]:
        raise Error(f"{type(module).__name__} has no parameter or buffer {listing(strangers)}. Nothing was copied.")
    if unfit := [name for name, array in weights.items() if tuple(array.shape) != own[name].shape]:
        raise Error(f"{type(module).__name__} has another shape for {listing(unfit)}. Nothing was copied.")
    with torch.no_grad():
        for name, array in weights.items():
            own[name].copy_(torch.tensor(array))


def _read(source: Trainer | Step | Mapping[str, Array] | PathLike) -> tuple[Mapping[str, Array], Sequence[str]]:
    """The state, and which of its keys hold folded values."""
    if isinstance(source, Trainer):
        return source.state(), source.live.step.signature.folded
    if isinstance(source, Step):
        return source.state, source.signature.folded
    if isinstance(source, str | os.PathLike):
        return read_tensors(source)[0], entries_of(source).get("folded", ())
    validate.instance("source", source, Trainer, Step, Mapping, str)
    return source, ()
