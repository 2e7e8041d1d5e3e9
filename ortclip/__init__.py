"""Rewrites an ONNX model into one training step that runs on stock ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ortclip.errors import Error

if TYPE_CHECKING:
    from ortclip.autodiff.registry import gradient
    from ortclip.graph.builder import Builder
    from ortclip.graph.tensor import Tensor
    from ortclip.inspection.compare import Diff, diff
    from ortclip.inspection.overview import Inspection, inspect
    from ortclip.losses import Loss
    from ortclip.optim.groups import Group
    from ortclip.optim.parameter import Parameter
    from ortclip.optim.recipes import SGD, Adam, AdamW, Lamb, Optimizer
    from ortclip.optim.scaling import DynamicLossScale
    from ortclip.optim.schedules import Schedule
    from ortclip.pipeline import gradients, transform
    from ortclip.runtime.inference import Evaluation
    from ortclip.runtime.loop import Run, train
    from ortclip.runtime.report import Report
    from ortclip.runtime.trainer import Trainer
    from ortclip.sources.head import Head
    from ortclip.sources.lora import LoRA
    from ortclip.step import Step

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Builder",
    "Diff",
    "DynamicLossScale",
    "Error",
    "Evaluation",
    "Group",
    "Head",
    "Inspection",
    "Lamb",
    "LoRA",
    "Loss",
    "Optimizer",
    "Parameter",
    "Report",
    "Run",
    "Schedule",
    "Step",
    "Tensor",
    "Trainer",
    "diff",
    "gradient",
    "gradients",
    "inspect",
    "train",
    "transform",
]

# Imported on first use, so that `ortclip --help` is quick and transforming needs no runtime.
_HOMES = {
    "autodiff.registry": ["gradient"],
    "graph.builder": ["Builder"],
    "graph.tensor": ["Tensor"],
    "inspection.compare": ["Diff", "diff"],
    "inspection.overview": ["Inspection", "inspect"],
    "losses": ["Loss"],
    "optim.groups": ["Group"],
    "optim.parameter": ["Parameter"],
    "optim.recipes": ["SGD", "Adam", "AdamW", "Lamb", "Optimizer"],
    "optim.scaling": ["DynamicLossScale"],
    "optim.schedules": ["Schedule"],
    "pipeline": ["gradients", "transform"],
    "runtime.inference": ["Evaluation"],
    "runtime.loop": ["Run", "train"],
    "runtime.report": ["Report"],
    "runtime.trainer": ["Trainer"],
    "sources.head": ["Head"],
    "sources.lora": ["LoRA"],
    "step": ["Step"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ortclip.{home}"), name)
    raise AttributeError(f"module 'ortclip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
