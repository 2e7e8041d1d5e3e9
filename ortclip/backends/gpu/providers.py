"""The CUDA and ROCm providers, which share their generated kernels."""

import os
from collections.abc import Mapping
from typing import ClassVar, Literal

import onnx_ir as ir

from ortclip.backends.backend import Backend, Fused, Request
from ortclip.backends.gpu.fuse import fuse
from ortclip.backends.host import AS_WRITTEN, Cpu
from ortclip.backends.rewrites import forms, operators
from ortclip.backends.rewrites.adapt import every_node
from ortclip.backends.rewrites.rounding import round_explicitly
from ortclip.backends.stream import Stream, cuda_stream, hip_stream
from ortclip.graph.tensor import HALF_TYPES


class _Gpu(Backend):
    name: ClassVar[Literal["cuda", "rocm"]]
    device, several_devices = "cuda", True
    queues = True
    most_elements: ClassVar[int | None] = 2**31 - 1
    session_options: ClassVar[Mapping[str, object]] = AS_WRITTEN

    def prepare(self, model: ir.Model, request: Request) -> Fused:
        fused = Fused()
        if request.fused is not False:
            insist, carries_state = bool(request.fused), request.carries_state
            fused = fuse(model, self.name, self.device_id, carries_state=carries_state, insist=insist, run=request.run)
        fused.state |= self.adapt_to_run(model)
        return fused


class Cuda(_Gpu):
    name, runtime_name = "cuda", "CUDAExecutionProvider"
    vendor_package: ClassVar[str | None] = "nvidia"
    driver_check = "nvidia-smi"
    can_capture = True
    operators = operators.CUDA
    rewrites = (forms.even_pads, forms.clip_on_device)

    def by_name(self) -> Backend:
        return InterpretedCuda() if os.environ.get("TRITON_INTERPRET") == "1" else self

    def stream(self, toolkit: str) -> Stream | None:
        return cuda_stream(self.device_id, toolkit)

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        # TF32 is on by default, and rounds the operands of every float32 product to 10 bits. But without it,
        # a convolution may use no tensor cores, whatever its type.
        tf32 = any(map(_convolves_in_16_bits, every_node(model)))
        own = {"use_tf32": str(int(tf32)), "enable_cuda_graph": str(int(bool(self.capture)))}
        return super().provider_options(model) | own

    def newest_opset(self, model: ir.Model) -> int | None:
        return 21 if any(node.op_type in operators.CUDA_UNTIL_21 for node in every_node(model)) else None


class InterpretedCuda(Cuda):
    """CUDA's plan without a GPU: the generated kernels run in Triton's interpreter, and all other nodes on the CPU."""

    runtime_name, vendor_package = Cpu.runtime_name, None
    remark = "TRITON_INTERPRET=1 is set, so cuda is Triton's interpreter on the CPU. No GPU is used or checked."
    device, several_devices = Cpu.device, False
    queues = False

    def stream(self, toolkit: str) -> None:
        return None

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        return {}

    def rewrite(self, model: ir.Model) -> None:
        super().rewrite(model)
        round_explicitly(model, HALF_TYPES)


class Rocm(_Gpu):
    name, runtime_name = "rocm", "ROCMExecutionProvider"
    driver_check = "rocminfo"
    operators = operators.ROCM
    rewrites = (forms.even_pads, forms.clip_on_device, forms.double_sum_by_product, *forms.TESTS_BY_COMPARISON)

    def stream(self, toolkit: str) -> Stream:
        return hip_stream(self.device_id)

    def newest_opset(self, model: ir.Model) -> int:
        return 18


def _convolves_in_16_bits(node: ir.Node) -> bool:
    """One that was widened for want of a kernel counts too: TF32 holds its operands exactly."""
    if node.op_type not in ("Conv", "ConvTranspose") or (x := node.inputs[0]) is None:
        return False
    maker = x.producer()
    source = maker.inputs[0] if maker is not None and maker.op_type == "Cast" else None
    return any(value is not None and value.dtype in HALF_TYPES for value in (x, source))
