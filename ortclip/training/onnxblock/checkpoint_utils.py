"""Between a model's initializers and a checkpoint."""

import onnx

from ortclip.errors import Error
from ortclip.files import PathLike, as_path
from ortclip.frontends.ort_training.checkpoint import Checkpoint, read_checkpoint
from ortclip.frontends.ort_training.checkpoint_writer import write_checkpoint
from ortclip.training.onnxblock.onnxblock import Parameters


def save_checkpoint(parameters: Parameters, path_to_checkpoint: PathLike, nominal_checkpoint: bool = False) -> None:
    """A nominal checkpoint has the parameters' names, and no values."""
    trainable, frozen = parameters
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in (*trainable, *frozen)}
    names = {tensor.name for tensor in frozen}
    write_checkpoint(Checkpoint(as_path(path_to_checkpoint), arrays, frozen=names), nominal=nominal_checkpoint)


def load_checkpoint_to_model(path_to_checkpoint: PathLike, model: onnx.ModelProto) -> None:
    """Overwrites the initializers that the checkpoint names."""
    saved = read_checkpoint(path_to_checkpoint).parameters
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in saved]
    if not tensors or any(tuple(tensor.dims) != saved[tensor.name].shape for tensor in tensors):
        raise Error(f"{path_to_checkpoint}: does not hold this model's parameters. The model is unchanged.")
    for tensor in tensors:
        tensor.CopyFrom(onnx.numpy_helper.from_array(saved[tensor.name], tensor.name))
