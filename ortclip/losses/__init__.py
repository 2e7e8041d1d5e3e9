"""Losses: the built-in ones, a scalar output of the model, or a user's onnxscript function."""

from ortclip.losses.attach import attach_losses
from ortclip.losses.attached import LossContext
from ortclip.losses.loss import Loss

__all__ = ["Loss", "LossContext", "attach_losses"]
