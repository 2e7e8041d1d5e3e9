"""The four standard losses. Each adds an input for its labels, unless the model has a value of that name."""

from typing import Any

import numpy as np
import onnx

from ortclip import validate
from ortclip.training.onnxblock.blocks import Block, InputLike, Pow, append, constant, described, exists

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "MSELoss"]

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "none": None}


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        validate.choice("reduction", reduction, tuple(_REDUCTIONS))
        self._reduction = reduction

    def _reduced(self, losses: str) -> str:
        operator = _REDUCTIONS[self._reduction]
        return losses if operator is None else append(operator, losses, keepdims=0)


def _target(name: str, like: str) -> str:
    return name if exists(name) else str(InputLike(like)(name))


class MSELoss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        return self._reduced(Pow(2.0)(append("Sub", loss_input_name, _target(target_name, loss_input_name))))


class L1Loss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        return self._reduced(append("Abs", append("Sub", loss_input_name, _target(target_name, loss_input_name))))


class BCEWithLogitsLoss(_Loss):
    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        """Differentiating it puts the logarithms of the sigmoid into their stable form."""
        target, one = _target(target_name, loss_input_name), constant(np.float32(1))
        p = append("Sigmoid", loss_input_name)
        hits = _weighted(append("Mul", append("Log", p), target), self._pos_weight)
        misses = append("Mul", append("Log", append("Sub", one, p)), append("Sub", one, target))
        return self._reduced(_weighted(append("Neg", append("Add", hits, misses)), self._weight))


def _weighted(x: str, weight: Any) -> str:
    return x if weight is None else append("Mul", x, constant(np.float32(weight)))


class CrossEntropyLoss(_Loss):
    """The classes lie along axis 1."""

    def __init__(self, weight: Any = None, reduction: str = "mean", ignore_index: int | None = None) -> None:
        super().__init__(reduction)
        self._weight, self._ignore_index = weight, ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        if not exists(labels_name):
            labels = described(scores_input_name)
            labels.name, labels.type.tensor_type.elem_type = labels_name, onnx.TensorProto.INT64
            del labels.type.tensor_type.shape.dim[1:2]
            self.base.graph.input.append(labels)
        weight = [] if self._weight is None else [constant(np.float32(self._weight), "celoss.weight")]
        settings: dict[str, Any] = {"reduction": self._reduction, "ignore_index": self._ignore_index}
        return append("SoftmaxCrossEntropyLoss", scores_input_name, labels_name, *weight, stem="loss", **settings)
