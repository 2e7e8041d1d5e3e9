"""Rewrites an ONNX model into one training step that runs on stock ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ortclip.errors import Error as Error

if TYPE_CHECKING:
    # isort: off
    from ortclip.autodiff.registry import gradient as gradient
    from ortclip.finetune.head import Head as Head
    from ortclip.finetune.lora import LoRA as LoRA
    from ortclip.fit.evaluation import Evaluation as Evaluation
    from ortclip.fit.loop import Run as Run
    from ortclip.fit.trainer import Trainer as Trainer
    from ortclip.graph.builder import Builder as Builder
    from ortclip.graph.tensor import Tensor as Tensor
    from ortclip.inspection.diff.compare import Diff as Diff, diff as diff
    from ortclip.inspection.overview.inspect import Inspection as Inspection, inspect as inspect
    from ortclip.losses import Loss as Loss
    from ortclip.optim.groups import Group as Group
    from ortclip.optim.loss_scaling import DynamicLossScale as DynamicLossScale
    from ortclip.optim.optimizers import SGD as SGD, Adam as Adam, AdamW as AdamW, Lamb as Lamb, Muon as Muon
    from ortclip.optim.optimizers import Optimizer as Optimizer
    from ortclip.optim.parameter import Parameter as Parameter
    from ortclip.optim.schedules import Schedule as Schedule
    from ortclip.run import train as train
    from ortclip.runtime.report import Report as Report
    from ortclip.transforms.pipeline import gradients as gradients, transform as transform
    from ortclip.transforms.step import Step as Step
    from ortclip.use import evaluate as evaluate, predict as predict
    # isort: on

__version__ = "0.1.0"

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
    "use": ["evaluate", "predict"],
    "fit.loop": ["Run"],
    "runtime.report": ["Report"],
    "fit.trainer": ["Trainer"],
    "finetune.head": ["Head"],
    "finetune.lora": ["LoRA"],
    "transforms.step": ["Step"],
}

if not TYPE_CHECKING:  # type checkers read the imports above, and cannot follow a computed list
    __all__ = sorted(["Error", *(name for names in _HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ortclip.{home}"), name)
    raise AttributeError(f"module 'ortclip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(globals()["__all__"])
