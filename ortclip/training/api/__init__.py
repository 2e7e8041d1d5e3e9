"""`onnxruntime.training.api`: trains the files of `generate_artifacts`."""

from ortclip.training.api.checkpoint_state import CheckpointState
from ortclip.training.api.lr_scheduler import LinearLRScheduler
from ortclip.training.api.module import Module
from ortclip.training.api.optimizer import Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]
