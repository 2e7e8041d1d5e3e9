"""Lets ONNX Runtime read and write PyTorch's tensors where they lie."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.runtime.memory import ALIGNMENT, Buffer, GpuMemory
from ortclip.runtime.providers import candidates
from ortclip.runtime.session import Binding, Session

_VIEWS_KEPT = 4096
_NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    **{
        getattr(torch, name): np.dtype(name)
        for name in ("bool", "float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64")
    },
}


def open_session(model: ir.Model, device: torch.device, what: str) -> Session:
    if device.type not in ("cpu", "cuda"):
        raise Error(f"The tensors are on {device}; ortclip runs on cpu and cuda.")
    if not any(backend.device == device.type for backend in candidates("auto")):
        raise Error("The tensors are on a GPU, but this ONNX Runtime has only the CPU. Install onnxruntime-gpu.")
    number = 0 if device.type == "cpu" else device.index or 0
    backend = next(b for b in candidates("auto", number, capture=False) if b.device == device.type)
    failing = f"{what} failed in ONNX Runtime"
    return Session(model, backend, threads=torch.get_num_threads(), fused=None, failing=failing)


def laid_out(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is contiguous and aligned as kernels need it, or else a copy that is."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_buffer(tensor: torch.Tensor) -> Buffer:
    """The tensor is laid out, and must outlive the run."""
    return Buffer(tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype], tensor.data_ptr(), tensor.is_cpu)


def as_array(tensor: torch.Tensor) -> Array:
    """As `as_buffer`, on the CPU. `Tensor.numpy` would forbid resizing the user's tensor ever after."""
    return _array_at(tensor.data_ptr(), tensor.shape, tensor.dtype)


@functools.lru_cache(_VIEWS_KEPT)
def _array_at(address: int, shape: torch.Size, dtype: torch.dtype) -> Array:
    """It owns no memory, so it is right for any tensor that lies there later."""
    raw: Any = (ctypes.c_byte * (shape.numel() * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, _NUMPY_TYPES[dtype], raw)


def as_tensor(value: Any, device: torch.device) -> torch.Tensor:
    """Takes over the memory of an array or an OrtValue."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if hasattr(value, "__dlpack__"):
        tensor = torch.from_dlpack(value.__dlpack__())  # type: ignore[attr-defined]
        is_bool = tensor.dtype == torch.uint8 and value.data_type() == "tensor(bool)"
        return tensor.view(torch.bool) if is_bool else tensor
    buffer = Buffer.of_value(value)  # ROCm's last runtime has no DLPack
    dtype = next(own for own, numpys in _NUMPY_TYPES.items() if numpys == buffer.dtype)
    if not buffer.size:
        return torch.empty(buffer.shape, dtype=dtype, device=device)
    on_device = SimpleNamespace(__cuda_array_interface__=buffer.bytes_interface(), owner=value)
    raw = torch.as_tensor(np.asarray(buffer) if buffer.on_host else on_device, device=device)
    return raw.view(dtype).view(buffer.shape).detach()


@contextmanager
def in_stream_order(session: Session, device: torch.device) -> Iterator[None]:
    """A run that is queued inside comes after PyTorch's work so far, and before all that follows. The host goes on."""
    assert isinstance(session.memory, GpuMemory)
    ours = torch.cuda.ExternalStream(session.memory.stream.address, device)  # type: ignore[no-untyped-call]
    theirs = torch.cuda.current_stream(device)
    ours.wait_stream(theirs)
    try:
        yield
    finally:
        theirs.wait_stream(ours)


def run(binding: Binding, inputs: dict[str, Any], device: torch.device) -> None:
    if device.type != "cpu":
        # The runtime works on another stream, and waits for that at the end.
        torch.cuda.current_stream(device).synchronize()
    if inputs:
        binding.take(inputs)
    binding.run()
