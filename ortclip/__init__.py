"""Rewrites an ONNX model into one training step that runs on stock ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ortclip.errors import Error

if TYPE_CHECKING:
    from ortclip.autodiff.registry import gradient
    from ortclip.finetune.head import Head
    from ortclip.finetune.lora import LoRA
    from ortclip.fit.evaluation import Evaluation
    from ortclip.fit.loop import Run
    from ortclip.fit.trainer import Trainer
    from ortclip.graph.builder import Builder
    from ortclip.graph.tensor import Tensor
    from ortclip.inspection.diff.compare import Diff, diff
    from ortclip.inspection.overview.inspect import Inspection, inspect
    from ortclip.losses import Loss
    from ortclip.optim.groups import Group
    from ortclip.optim.loss_scaling import DynamicLossScale
    from ortclip.optim.optimizers import SGD, Adam, AdamW, Lamb, Muon, Optimizer
    from ortclip.optim.parameter import Parameter
    from ortclip.optim.schedules import Schedule
    from ortclip.run import train
    from ortclip.runtime.report import Report
    from ortclip.transforms.pipeline import gradients, transform
    from ortclip.transforms.step import Step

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
    "Muon",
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
    "inspection.diff.compare": ["Diff", "diff"],
    "inspection.overview.inspect": ["Inspection", "inspect"],
    "losses": ["Loss"],
    "optim.groups": ["Group"],
    "optim.parameter": ["Parameter"],
    "optim.optimizers": ["SGD", "Adam", "AdamW", "Lamb", "Muon", "Optimizer"],
    "optim.loss_scaling": ["DynamicLossScale"],
    "optim.schedules": ["Schedule"],
    "transforms.pipeline": ["gradients", "transform"],
    "fit.evaluation": ["Evaluation"],
    "run": ["train"],
    "fit.loop": ["Run"],
    "runtime.report": ["Report"],
    "fit.trainer": ["Trainer"],
    "finetune.head": ["Head"],
    "finetune.lora": ["LoRA"],
    "transforms.step": ["Step"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ortclip.{home}"), name)
    raise AttributeError(f"module 'ortclip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
