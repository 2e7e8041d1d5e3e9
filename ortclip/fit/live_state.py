"""A step's state while it trains, as the loop and the checkpoints see it."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortclip.files import STATE, Array, Claim, PathLike, staged
from ortclip.fit.evaluation import Inference
from ortclip.fit.fair_lock import FairLock, locked
from ortclip.format.integrity import checksum, model_marks
from ortclip.format.signature import PREFIX
from ortclip.graph.io import files_of
from ortclip.optim.ema import served_key
from ortclip.runtime.batch import describe_inputs
from ortclip.runtime.bound import Bound
from ortclip.runtime.ranks import Ranks
from ortclip.tensor_files import Deferred, TensorData, streamed
from ortclip.transforms.step import Step, origin_at, state_metadata

_LONGEST_CHECKSUM = 2**32 - 1


class LiveState:
    """It lies in the provider's memory, and is the same on all ranks. Views hold until the next step.

    If it is `sharded`, all ranks must view the optimizer's tensors together, and such a view holds until the next one.
    """

    def __init__(self, step: Step, bound: Bound) -> None:
        self.step = Step(step.model, {}, step.signature, step._sources)  # without a second copy of the state
        self.keys = {key: (x.shape, x.dtype) for key, x in step.state.items()}
        self.ranks, self.sharded, self.lock, self._bound = Ranks(), False, FairLock(), bound
        batch = (value for value in step.model.graph.inputs if value.name in step.signature.batch)
        self.inputs = describe_inputs(batch, step.signature.classes, step.signature.ignored_labels())
        # The updates in a row that were skipped with no smaller loss scale left to try.
        self.stalled = 0

    @functools.cached_property
    def model_marks(self) -> dict[str, int]:
        return model_marks(self.step.model, self.step.signature)

    def inference(self) -> Inference:
        """A new one. Its sessions have a copy of the frozen weights."""
        return Inference.of_step(self.step, self._bound)

    def view(self, key: str) -> Array:
        return self._bound.read(key)

    def views(self) -> dict[str, Deferred]:
        return {key: Deferred(*layout, functools.partial(self.view, key)) for key, layout in self.keys.items()}

    def weight_views(self) -> dict[str, Array]:
        signature = self.step.signature
        averages = (served_key(key, self.keys) for key in (*signature.parameters, *signature.statistics))
        return {key: self.view(key) for key in {*signature.parameters, *signature.statistics, *averages}}

    @locked
    def scalars(self) -> dict[str, Array]:
        """Copies of the hyperparameters, the loss scale and the counters."""
        scalars = [v.name or "" for v in self.step.model.graph.inputs if v.shape == () and v.name not in self.inputs]
        return {key: self.view(key).copy() for key in scalars if key.startswith(PREFIX)}

    @locked
    def save(self, path: PathLike, entries: Mapping[str, Any], *, together: bool = True) -> None:
        """The first rank writes. `together`, as a sharded state always is, all ranks call and all get its error."""
        pending = ((key, self.view(key)) for key in sorted(self.keys))

        def see_through() -> None:
            collections.deque(pending if self.sharded else (), maxlen=0)

        def metadata(crc: int) -> dict[str, str]:
            return state_metadata(self.step, **self.model_marks, checksum=crc, **entries)

        def write() -> None:
            try:
                spared = [*files_of(self.step.model), *origin_at(self.step, path)]
                crc, header = 0, metadata(_LONGEST_CHECKSUM)
                with staged(path, *spared, claim=Claim(STATE)) as new, streamed(new, self.views(), header) as put:
                    for key, array in pending:
                        put(key, array)
                        crc = checksum({key: array}, crc)
                    header |= metadata(crc)
            finally:
                see_through()  # the others still send the rest

        if self.ranks.rank:
            see_through()
        if together or self.sharded:
            self.ranks.on_first(write)
        elif not self.ranks.rank:
            write()

    @locked
    def restore(self, state: Mapping[str, TensorData]) -> None:
        """On this rank alone. Keys that the step lacks are left out."""
        for key in (key for key in state if key in self.keys):
            self._bound.write(key, state[key])
        self.stalled = 0

    @locked
    def adopt(self, choose: Callable[[], Mapping[str, TensorData]]) -> None:
        """All ranks take what the first one chooses."""
        chosen: dict[str, TensorData] = {}

        def keys() -> list[str]:
            chosen.update(choose())
            return [key for key in chosen if key in self.keys]

        for key in self.ranks.on_first(keys):
            shape, dtype = self.keys[key]
            array = np.empty(shape, dtype) if self.ranks.rank else np.asarray(chosen[key], dtype)
            self._bound.write(key, self.ranks.from_first(array))
        self.stalled = 0
