"""The parameters, gradients, moments and properties that a Module and an Optimizer share."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Generic, Self, TypeVar

import numpy as np

from ortclip.errors import Error
from ortclip.files import Array, PathLike, as_path
from ortclip.frontends.ort_training.checkpoint import Checkpoint, read_checkpoint
from ortclip.frontends.ort_training.checkpoint_writer import write_checkpoint

_T = TypeVar("_T")


class CheckpointState:
    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.parameters = {name: array.copy() for name, array in checkpoint.parameters.items()}
        self.checkpoint = checkpoint
        self.gradients: dict[str, Array] = {}

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: PathLike) -> Self:
        return cls(read_checkpoint(checkpoint_uri))

    @classmethod
    def save_checkpoint(cls, state: Self, checkpoint_uri: PathLike, include_optimizer_state: bool = False) -> None:
        """In the format of onnxruntime-training 1.19.2. An older file is replaced only once the new one is whole."""
        state.require_values()
        progress = state.checkpoint.progress if include_optimizer_state else None
        write_checkpoint(replace(state.checkpoint, path=as_path(checkpoint_uri), progress=progress))

    @property
    def parameters(self) -> "Parameters":
        return Parameters(self)

    @property
    def properties(self) -> "Properties":
        return Properties(self.checkpoint.properties)

    def require_values(self) -> None:
        if not self.checkpoint.parameters:
            raise Error(f"{self.checkpoint.path}: is nominal. Give it values with Module.copy_buffer_to_parameters.")


class Parameter:
    def __init__(self, state: CheckpointState, name: str) -> None:
        self._state, self.name = state, name

    @property
    def data(self) -> Array:
        return self._state.checkpoint.parameters[self.name]

    @data.setter
    def data(self, value: Any) -> None:
        old, new = self.data, np.asarray(value)
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise Error(f"{self.name!r} is {old.dtype}{list(old.shape)}, not {new.dtype}{list(new.shape)}.")
        self._state.checkpoint.parameters[self.name] = np.array(new, old.dtype, order="C")

    @property
    def grad(self) -> Array | None:
        """The sum over the calls since the last reset."""
        return self._state.gradients.get(self.name)

    @property
    def requires_grad(self) -> bool:
        return self.name not in self._state.checkpoint.frozen

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class _Named(Generic[_T]):
    """Unlike a dict, it iterates over pairs of a name and a value."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> _T:
        return self._entries[name]  # type: ignore[no-any-return]

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[tuple[str, _T]]:
        return ((name, self[name]) for name in sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(sorted(self._entries))


class Parameters(_Named[Parameter]):
    def __init__(self, state: CheckpointState) -> None:
        super().__init__(state.checkpoint.parameters)
        self._state = state

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise KeyError(f"Parameter {name} not found.")
        return Parameter(self._state, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self[name].data = value


class Properties(_Named[int | float | str]):
    def __setitem__(self, name: str, value: int | float | str) -> None:
        if not isinstance(name, str) or not isinstance(value, Real | str):
            raise Error(f"A property has a name and a number or a string, not {name!r} and a {type(value).__name__}.")
        if isinstance(value, Integral) and not -(2**63) <= int(value) < 2**63:
            raise Error(f"The property {name!r} does not fit in 64 bits. Store it as a string.")
        number = int(value) if isinstance(value, Integral) else value
        self._entries[name] = number if isinstance(number, int | str) else float(np.float32(number))
