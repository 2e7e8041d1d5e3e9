"""Blocks that write optimizer_model.onnx, in the training runtime's operators. ortclip reads its settings back."""

from typing import Any

import onnx
from onnx.helper import make_tensor_sequence_value_info, make_tensor_value_info

from ortclip import validate
from ortclip.frontends.ort_training.operators import MICROSOFT
from ortclip.optim import optimizers
from ortclip.training.onnxblock.blocks import Block, append
from ortclip.training.onnxblock.onnxblock import ForwardBlock

__all__ = ["SGD", "AdamW", "ClipGradNorm"]

_FLOAT = onnx.TensorProto.FLOAT


class ClipGradNorm(Block):
    def __init__(self, max_norm: float) -> None:
        super().__init__()
        self._max_norm = validate.number("max_norm", max_norm, above=0)

    def build(self, gradients_name: str) -> str:
        clipped = append(f"{MICROSOFT}::InplaceClipGradNorm", gradients_name, max_norm=float(self._max_norm))
        self.base.graph.value_info.append(make_tensor_sequence_value_info(clipped, _FLOAT, None))
        return clipped


class _Optimizer(ForwardBlock):
    def __init__(self, clip_grad: Block | None = None) -> None:
        super().__init__()
        self._clip = clip_grad

    def _gradients(self, *moments: str) -> str:
        """Declares the inputs that the runtime feeds, in its order."""
        scalars = {"learning_rate": _FLOAT, "step": onnx.TensorProto.INT64}
        self.base.graph.input.extend(make_tensor_value_info(name, kind, [1]) for name, kind in scalars.items())
        sequences = ("params", "gradients", *moments)
        self.base.graph.input.extend(make_tensor_sequence_value_info(name, _FLOAT, None) for name in sequences)
        return "gradients" if self._clip is None else str(self._clip("gradients"))

    def _update(self, operator: str, *inputs: str, **attributes: Any) -> str:
        done = append(f"{MICROSOFT}::{operator}", *inputs, **attributes)
        self.base.graph.output.append(make_tensor_value_info(done, onnx.TensorProto.BOOL, [1]))
        return done


class SGD(_Optimizer):
    def build(self, parameters: Any) -> str:
        return self._update("SGDOptimizerV2", "learning_rate", "params", self._gradients("first_order_moments"))


class AdamW(_Optimizer):
    """The AdamW of early transformers, which corrects the step's size, and decays after the update."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: Block | None = None,
    ) -> None:
        super().__init__(clip_grad)
        optimizers.AdamW(betas=betas, eps=eps, weight_decay=weight_decay)  # refuses nonsense
        numbers = {"alpha": betas[0], "beta": betas[1], "epsilon": eps, "weight_decay": weight_decay}
        self._settings: dict[str, Any] = {name: float(value) for name, value in numbers.items()}
        self._settings |= {"correct_bias": int(bias_correction), "adam_mode": 1}

    def build(self, parameters: Any) -> str:
        moments = ("first_order_moments", "second_order_moments")
        inputs = ("learning_rate", "step", "params", self._gradients(*moments), *moments)
        return self._update("AdamWOptimizer", *inputs, **self._settings)
