"""Lets ONNX Runtime read and write PyTorch's tensors where they lie."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ortclip.errors import Error, first_line
from ortclip.runtime.providers import candidates
from ortclip.runtime.session import Session

# NumPy's types where it has them, since older runtimes take nothing else.
_ELEMENT_TYPES: dict[torch.dtype, Any] = {
    torch.bfloat16: int(ir.DataType.BFLOAT16),
    torch.bool: np.bool_,
    **{
        getattr(torch, name): getattr(np, name)
        for name in ("float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64")
    },
}
# An empty tensor has no address, and the runtime wants one.
_NOWHERE = np.zeros(1)


def open_session(model: ir.Model, device: torch.device) -> Session:
    if device.type != "cpu" and (device.type, device.index or 0) != ("cuda", 0):
        raise Error(
            f"The tensors are on {device}; ortclip runs on cpu and cuda:0. Choose a GPU with CUDA_VISIBLE_DEVICES."
        )
    providers = [provider for provider in candidates("auto") if provider.device == device.type]
    if not providers:
        raise Error("The tensors are on a GPU, but this ONNX Runtime has only the CPU. Install onnxruntime-gpu.")
    return Session(model, providers[0], threads=torch.get_num_threads(), fused=None)


def place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `bind_input` and `bind_output` take after the name. The tensor must be contiguous, and outlive the run."""
    address = tensor.data_ptr() or _NOWHERE.ctypes.data
    return "cpu" if tensor.is_cpu else "cuda", 0, _ELEMENT_TYPES[tensor.dtype], tensor.shape, address


def as_tensor(value: Any) -> torch.Tensor:
    """Takes over an OrtValue's memory."""
    tensor = torch.from_dlpack(value.__dlpack__())  # type: ignore[attr-defined]
    return tensor.view(torch.bool) if tensor.dtype == torch.uint8 and value.data_type() == "tensor(bool)" else tensor


def run(session: Session, binding: Any, what: str) -> None:
    if session.provider.device != "cpu":
        torch.cuda.current_stream().synchronize()  # the runtime has a stream of its own, and waits for it at the end
    try:
        session.runtime.run_with_iobinding(binding, session.run_options)
    except Exception as error:  # the runtime's exceptions share no base
        raise Error(f"{what} failed in ONNX Runtime: {first_line(error)}") from error
