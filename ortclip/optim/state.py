"""The tensors that a step carries from one run to the next."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.host_memory import untouched_zeros


class State:
    """State is an input `X` with an output `X.next`. It is never an initializer: optimizers fold and merge those."""

    def __init__(self, op: Builder) -> None:
        self.op = op
        self.initial: dict[str, Array] = {}
        self.hyperparameters: list[str] = []
        # Whether the update that is being built takes effect. None: always.
        self.condition: Tensor | None = None
        self._inputs: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        return self._inputs[key]

    def read(self, key: str, initial: Array | np.generic) -> Tensor:
        if key not in self._inputs:
            self.initial[key] = array = np.asarray(initial)
            self._inputs[key] = self.op.input(key, ir.DataType.from_numpy(array.dtype), array.shape)
        return self._inputs[key]

    def zeros(self, key: str, like: str) -> Tensor:
        return self.read(key, untouched_zeros(self.initial[like].shape, np.float32))

    def hyperparameter(self, name: str, value: float) -> Tensor:
        """A scalar that the host may change between steps."""
        if PREFIX + name not in self.hyperparameters:
            self.hyperparameters.append(PREFIX + name)
        # In float32, 1 - beta would be 1% off at beta = 0.999999, and a count would be rounded.
        exact = name.rpartition("/")[2].startswith("beta") or name in ("ema", "schedule_total")
        return self.read(PREFIX + name, np.float64(value) if exact else np.float32(value))

    def write(self, key: str, value: Tensor) -> None:
        self.op.output(key + NEXT, self.op.assume(value, self[key].dims))

    @contextmanager
    def only_if(self, condition: Tensor) -> Iterator[None]:
        """Guards the updates made inside. `condition` must imply the present one, as those from `when` do."""
        outer, self.condition = self.condition, condition
        try:
            yield
        finally:
            self.condition = outer

    def when(self, condition: Tensor) -> Tensor:
        return condition if self.condition is None else self.condition & condition

    def update(self, key: str, value: Tensor) -> None:
        """Writes under the present condition."""
        assert self.condition is not None
        self.write_if(self.condition, key, value)

    def write_if(self, condition: Tensor, key: str, value: Tensor) -> None:
        # A select, because multiplying by 0 would turn an inf into NaN.
        self.write(key, self.op.Where(condition, value, self[key]))
