"""What a run takes from a checkpoint: all that was not asked for anew if it resumes, and less if it is a new run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.fit.accumulation import in_window
from ortclip.format.signature import LOSS_SCALE, PREFIX, UPDATES, typed
from ortclip.optim.accumulate import GRADIENT_SUMS, POSITION
from ortclip.optim.ema import served_key
from ortclip.tensor_files import TensorData
from ortclip.transforms.step import Step, read_state

State = dict[str, TensorData]


def continued(step: Step, path: Path, own: dict[str, Array], asked: Mapping[str, float] | None) -> State:
    """The state of a resumed run. `own` has the trainer's scalars, and `asked` what they were when the run began.

    A setting that is asked for as before stays as the run left it. One that is asked for differently wins.
    """
    saved, entries = read_state(step, path, lambda key: _is_setting(key) or in_window(key))
    then, now = _settings(entries, path), step.signature.settings
    if asked is None:  # not recorded, so only the settings as a whole can be compared
        asked = {key: value.item() for key, value in own.items()} if then == now else {}
    for key in step.signature.hyperparameters:
        if asked.get(key) != own[key].item():
            saved[key] = own[key]
    saved_scale = np.asarray(saved.get(LOSS_SCALE, 1), np.float32)
    if then.get("loss_scale") != now.get("loss_scale"):
        saved = {key: value for key, value in saved.items() if not key.startswith(LOSS_SCALE)}
    state = own | saved
    if saved.get(POSITION, 0):
        if POSITION not in own:
            raise Error(f"{path}: was saved inside an accumulation window, which a step without one cannot finish.")
        if (change := np.asarray(state.get(LOSS_SCALE, 1), np.float32) / saved_scale) != 1:
            state |= {key: np.asarray(value) * change for key, value in saved.items() if key.startswith(GRADIENT_SUMS)}
    return state


def restarted(step: Step, path: Path) -> State:
    """What a new run takes: the weights, and the moments where they stay right.

    A schedule and the moments' bias correction read one count, so where the schedule starts again, the moments do too.
    """
    saved, entries = read_state(step, path, lambda key: key.startswith(PREFIX))
    then, now = _settings(entries, path), step.signature.settings
    weights = {key: value for key, value in saved.items() if not key.startswith(PREFIX)}
    inputs = dict.fromkeys(value.name or "" for value in step.model.graph.inputs)
    weights |= {served_key(key, inputs): value for key, value in weights.items()}  # an average starts from them too
    moments = [key for key in inputs if key.startswith(PREFIX) and not _is_setting(key) and not in_window(key)]
    same_optimizer = not then or _optimizer(then) == _optimizer(now)
    if same_optimizer and not now.get("schedule") and saved.keys() >= set(moments):
        return weights | {key: saved[key] for key in moments}
    return weights


def _is_setting(key: str) -> bool:
    """A hyperparameter of any step, the loss scale or one of its counters."""
    name = key.removeprefix(PREFIX)
    if name == key or key == UPDATES:
        return False
    return "/" not in name or name.startswith(("group", "no_decay/", "loss_scale/"))


def _settings(entries: Mapping[str, Any], path: Path) -> dict[str, Any]:
    return typed(entries.get("settings", {}), dict[str, Any], f"{path}: its metadata")


def _optimizer(settings: Mapping[str, Any]) -> object:
    """The names of the main one, and of those that groups have for themselves."""
    groups = [group for group in settings.get("groups") or () if isinstance(group, dict) and "optimizer" in group]
    tables = [(group.get("params"), group.get("optimizer")) for group in (settings, *groups)]
    return [(params, table.get("name") if isinstance(table, dict) else table) for params, table in tables]
