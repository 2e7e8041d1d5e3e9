"""The training API's one schedule."""

from ortclip import validate
from ortclip.optim.optimizers import check_hyperparameter
from ortclip.training.api.optimizer import Optimizer


class LinearLRScheduler:
    """Gives the rates of onnxruntime-training 1.19.2, whose Python binding swaps the two counts.

    So the rate rises over `total_step_count` updates, and then falls to 0 at `warmup_step_count`, or at once if that
    is behind it.
    """

    def __init__(self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float) -> None:
        validate.instance("optimizer", optimizer, Optimizer)
        self._end = validate.integer("warmup_step_count", warmup_step_count, least=0)
        self._peak = validate.integer("total_step_count", total_step_count, least=0)
        self._optimizer = optimizer
        optimizer.progress.lr = check_hyperparameter("lr", initial_lr)
        self.step()

    def step(self) -> None:
        progress = self._optimizer.progress
        if progress.updates < self._peak:
            factor = progress.updates / self._peak
        else:
            factor = max(0.0, (self._end - progress.updates) / max(1, self._end - self._peak))
        self._optimizer.set_learning_rate(progress.lr * factor)
