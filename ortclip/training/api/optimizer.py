"""Applies a Module's summed gradients, with the settings of optimizer_model.onnx."""

import warnings

import numpy as np

from ortclip import validate
from ortclip.files import PathLike, as_path
from ortclip.format.signature import NEXT, PREFIX, UPDATES, slot_key
from ortclip.frontends.ort_training.checkpoint import Progress
from ortclip.frontends.ort_training.optimizer import SLOTS, optimizer_state, read_optimizer
from ortclip.optim.optimizers import check_hyperparameter
from ortclip.training.api.module import Module
from ortclip.transforms.pipeline import update_step

_FIRST_RATE = 1e-3


class Optimizer:
    def __init__(self, optimizer_uri: PathLike, module: Module) -> None:
        validate.instance("module", module, Module)
        options, self._state = read_optimizer(as_path(optimizer_uri)), module.state
        checkpoint, gradients = self._state.checkpoint, self._state.gradients
        step = update_step(gradients, loss_scale=None, **options)
        self._slots = {
            theirs: ours for theirs, ours in SLOTS.items() if slot_key(ours, module.trainable[0]) in step.state
        }
        optimizer_state(checkpoint, {name: x.shape for name, x in gradients.items()})  # refuses moments that do not fit
        checkpoint.progress = self.progress = checkpoint.progress or Progress(0, _FIRST_RATE, {})
        for name, gradient in gradients.items():
            # The training runtime expects a first moment even of SGD.
            fresh = {slot: np.zeros(gradient.shape, np.float32) for slot in self._slots or ["momentum0"]}
            self.progress.moments[name] = fresh | self.progress.moments.get(name, {})
        self._scalars = {key: x for key, x in step.state.items() if key.startswith(PREFIX) and not x.ndim}
        self._session, self._rate = module.open(step.model), self.progress.lr

    def step(self) -> None:
        """If a gradient is not finite, it warns and changes nothing."""
        self._state.require_values()
        parameters, progress = self._state.checkpoint.parameters, self.progress
        feeds = self._scalars | {
            PREFIX + "lr": np.array(self._rate, np.float32),
            "batch_loss": np.zeros((), np.float32),
        }
        feeds[UPDATES] = np.array(progress.updates, feeds[UPDATES].dtype)
        for name, gradient in self._state.gradients.items():
            feeds |= {name: np.asarray(parameters[name], np.float32), f"{name}.grad": np.asarray(gradient, np.float32)}
            feeds |= {slot_key(ours, name): progress.moments[name][theirs] for theirs, ours in self._slots.items()}
        results = dict(zip(self._session.outputs, self._session.run(feeds), strict=True))
        if results[UPDATES + NEXT] == progress.updates:
            warnings.warn("A step was skipped, because a gradient is not finite.", stacklevel=2)
            return
        progress.updates += 1
        for name in self._state.gradients:
            parameters[name] = results[name + NEXT].astype(parameters[name].dtype, copy=False)
            progress.moments[name] |= {slot: results[slot_key(ours, name) + NEXT] for slot, ours in self._slots.items()}

    def set_learning_rate(self, learning_rate: float) -> None:
        self._rate = check_hyperparameter("lr", learning_rate)

    def get_learning_rate(self) -> float:
        return float(np.float32(self._rate))
