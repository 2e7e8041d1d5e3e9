"""Applies an accumulation window before it is full."""

from collections.abc import Mapping

import numpy as np

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.format.signature import PREFIX, slot_key
from ortclip.optim.accumulate import GRADIENT_SUMS, POSITION
from ortclip.runtime.bound import BoundStep
from ortclip.runtime.device import bind
from ortclip.runtime.memory import Buffer
from ortclip.runtime.providers import candidates
from ortclip.transforms.sharding import update_of
from ortclip.transforms.step import Step

PAST_ANY_LENGTH = np.array(2**30, np.int64)


def in_window(key: str) -> bool:
    return key.startswith((PREFIX + "window/", GRADIENT_SUMS, slot_key("pending", "")))


def closed_window(step: Step, state: Mapping[str, Array], threads: int | None) -> BoundStep:
    """Runs the step's own update on a last batch that weighs nothing, and returns what holds the new state.

    That needs no data and no change to a running graph, which a device may have captured. It may overwrite `state`.
    """
    cut = step.signature.cut
    try:
        nothing = {name: np.zeros(state[key].shape, np.float32) for key, name in cut.every_gradient()}
        nothing |= {name: state[slot_key("pending", key)].copy() for key, name in cut.statistics.items()}
    except KeyError as error:
        raise Error(f"The step's metadata is damaged at 'cut' ({first_line(error)}).") from error
    nothing |= {name: np.zeros((), np.float32) for name in cut.scalars()}
    homes = {key: Buffer.of_array(x) if x.ndim else x for key, x in state.items()} | {POSITION: PAST_ANY_LENGTH}
    bound = bind(update_of(step.model, step.signature), homes, candidates("cpu")[0], threads=threads, fused=None)
    bound.run(nothing)
    return bound
