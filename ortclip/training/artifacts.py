"""`onnxruntime.training.artifacts`: writes the files that the training API loads."""

import enum
import os
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.files import PathLike, as_path, staged
from ortclip.graph.io import ModelLike, load_model, to_proto, write_model
from ortclip.training import onnxblock

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(enum.Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    AdamW = 1
    SGD = 2


class _WithLoss(onnxblock.TrainingBlock):
    def __init__(self, loss: onnxblock.Block, others: Sequence[str]) -> None:
        super().__init__()
        self._loss, self._others = loss, others

    def build(self, *inputs: str) -> tuple[str, ...]:
        results = self._loss(*inputs)
        return *([results] if isinstance(results, str) else results), *self._others


def generate_artifacts(
    model: ModelLike,
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: PathLike | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: PathLike | bytes | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes training_model.onnx, eval_model.onnx, checkpoint and, if there is an optimizer, optimizer_model.onnx.

    Without a `loss`, the model's first output is its loss.
    """
    if ort_format or custom_op_library is not None:
        raise Error("ortclip writes .onnx files of standard operators. Leave out ort_format and custom_op_library.")
    trainable = validate.strings("requires_grad", requires_grad)
    frozen = validate.strings("frozen_params", frozen_params)
    if both := [name for name in trainable if name in frozen]:
        raise Error(f"{listing(both)} cannot be in both requires_grad and frozen_params.")
    loss_block = _block("loss", loss, LossType, onnxblock.loss) or onnxblock.blocks.PassThrough()
    optimizer_block = _block("optimizer", optimizer, OptimType, onnxblock.optim)
    block = _WithLoss(loss_block, validate.strings("additional_output_names", additional_output_names))
    for name in (*trainable, *frozen):
        block.requires_grad(name, name in trainable)

    proto = to_proto(load_model(model))
    with onnxblock.base(proto):
        block(*(validate.strings("loss_input_names", loss_input_names) or (x.name for x in proto.graph.output)))
    models = dict(zip(("training_model", "eval_model"), block.to_model_proto(), strict=True))
    if optimizer_block is not None:
        with onnxblock.empty_base():
            optimizer_block(block.parameters())
        models["optimizer_model"] = optimizer_block.to_model_proto()

    folder = as_path(os.fsdecode(artifact_directory or "."))
    for name, result in models.items():
        _save(result, folder / f"{prefix}{name}.onnx")
    onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}checkpoint")
    if nominal_checkpoint:
        onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}nominal_checkpoint", nominal_checkpoint=True)


def _block(name: str, given: Any, kinds: type[enum.Enum], home: Any) -> Any:
    if given is not None:
        validate.instance(name, given, kinds, onnxblock.Block)
    return getattr(home, given.name)() if isinstance(given, kinds) else given


def _save(model: onnx.ModelProto, path: PathLike) -> None:
    with staged(path) as stand_in:
        write_model(ir.from_proto(model), stand_in)
