"""Applies an accumulation window before it is full."""

from collections.abc import Mapping

import numpy as np

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.format.signature import PREFIX, slot_key
from ortclip.graph.extract import part
from ortclip.optim.accumulate import GRADIENT_SUMS, POSITION
from ortclip.runtime.bound import BoundStep
from ortclip.runtime.device import bind
from ortclip.runtime.providers import candidates
from ortclip.transforms.step import Step

_PAST_ANY_LENGTH = np.array(2**30, np.int64)


def in_window(key: str) -> bool:
    return key.startswith((PREFIX + "window/", GRADIENT_SUMS, slot_key("pending", "")))


def closed_window(step: Step, state: Mapping[str, Array], threads: int | None) -> BoundStep:
    """Runs the step's own update on a last batch that weighs nothing, and returns what holds the new state.

    That needs no data and no change to a running graph, which a device may have captured. Every rank can do it alone.
    """
    cut = step.signature.cut
    try:
        nothing = {name: np.zeros_like(state[key]) for key, name in step.signature.cut.every_gradient()}
        nothing |= {name: state[slot_key("pending", key)] for key, name in cut.statistics.items()}
        scalars = (cut.loss, cut.count, *(term.count for term in step.signature.cut.terms))
        nothing |= {name: np.zeros((), np.float32) for name in scalars}
    except KeyError as error:
        raise Error(f"The step's metadata is damaged at 'cut' ({first_line(error)}).") from error
    update = part(step.model, inputs=nothing)
    update.graph.inputs[:] = [value for value in update.graph.inputs if value.name not in step.signature.batch]
    bound = bind(update, {**state, POSITION: _PAST_ANY_LENGTH}, candidates("cpu")[0], threads=threads, fused=None)
    bound.run(nothing)
    return bound
