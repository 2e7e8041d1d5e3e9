"""`onnxruntime.training.onnxblock`: blocks that append a loss to a model, or describe an optimizer."""

from ortclip.training.onnxblock import blocks, loss, optim
from ortclip.training.onnxblock.blocks import Block
from ortclip.training.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from ortclip.training.onnxblock.model_accessor import base, empty_base
from ortclip.training.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
