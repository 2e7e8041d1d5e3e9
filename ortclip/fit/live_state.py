"""A step's state while it trains, as the loop and the checkpoints see it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ortclip.files import STATE, Array, Claim, PathLike, staged, write_tensors
from ortclip.fit.evaluation import Inference
from ortclip.fit.fair_lock import FairLock, locked
from ortclip.format.integrity import checksum, model_marks
from ortclip.format.signature import PREFIX
from ortclip.graph.io import files_of
from ortclip.optim.ema import served_key
from ortclip.runtime.batch import describe_inputs
from ortclip.runtime.bound import BoundStep
from ortclip.runtime.ranks import Ranks
from ortclip.transforms.step import Step, origin_at, state_metadata


class LiveState:
    """It lies in the provider's memory, and is the same on all ranks. Views hold until the next step."""

    def __init__(self, step: Step, bound: BoundStep) -> None:
        self.step = Step(step.model, {}, step.signature, step._sources)  # without a second copy of the state
        self.keys, self.ranks, self.lock, self._bound = dict.fromkeys(step.state), Ranks(), FairLock(), bound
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

    def views(self) -> dict[str, Array]:
        return {key: self.view(key) for key in self.keys}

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
    def save(self, path: PathLike, entries: Mapping[str, Any]) -> None:
        """Only the first rank writes."""
        if self.ranks.rank == 0:
            with staged(path, *files_of(self.step.model), *origin_at(self.step, path), claim=Claim(STATE)) as stand_in:
                state = self.views()
                metadata = state_metadata(self.step, **self.model_marks, checksum=checksum(state), **entries)
                write_tensors(stand_in, state, metadata)

    @locked
    def restore(self, state: Mapping[str, Array]) -> None:
        """On this rank alone. Keys that the step lacks are left out."""
        for key in (key for key in state if key in self.keys):
            self._bound.write(key, state[key])
        self.stalled = 0

    @locked
    def adopt(self, choose: Callable[[], Mapping[str, Array]]) -> None:
        """All ranks take the first one's state, with what it chooses."""
        self.ranks.on_first(lambda: self.restore(choose()))
        for key in self.keys if self.ranks.size > 1 else ():
            self.restore({key: self.ranks.from_first(self.view(key))})
