"""The CUDA and ROCm providers, which share their generated kernels."""

import os
from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from ortclip.backends.backend import Backend, Fused, Request
from ortclip.backends.cpu.backend import AS_WRITTEN, Cpu
from ortclip.backends.gpu.fuse import fuse, planned
from ortclip.backends.rewrites import capture, forms, operators, pooling
from ortclip.backends.rewrites.adapt import apply_rewrites
from ortclip.backends.rewrites.rounding import round_explicitly
from ortclip.backends.stream import Stream, compute_capability, cuda_stream, hip_stream
from ortclip.files import Array
from ortclip.format.signature import decode_metadata
from ortclip.fusion.regions import Decision
from ortclip.graph.dataflow import every_node
from ortclip.graph.tensor import HALF_TYPES

_REWRITES = (
    *(forms.even_pads, forms.clip_on_device, forms.size_by_shape),
    *(pooling.padded_average_pool, pooling.padded_max_pool, forms.dilated_max_pool_by_taps),
)
# The first runtime whose kernels were watched under capture. In older ones, Concat copies from the host.
_CAPTURES_SAFELY = (1, 32)
_AMPERE = 8


class _Gpu(Backend):
    device, several_devices = "cuda", True
    queues = True
    most_elements: ClassVar[int | None] = 2**31 - 1

    def prepare(self, model: ir.Model, request: Request) -> Fused:
        fused = None if request.fused is False else fuse(model, self.runtime_name, self.device_id, request)
        fused = fused or Fused(model.clone())
        fused.state |= self.adapt_to_run(fused.model)
        return fused

    def decisions(self, model: ir.Model) -> list[Decision]:
        return planned(model, carries_state=True).decisions

    def session_options(self, fused: Fused) -> Mapping[str, object]:
        """Without kernels, the runtime's own order holds about a quarter less memory than the written one."""
        return AS_WRITTEN if fused.library else AS_WRITTEN | {"execution_order": "DEFAULT"}

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        # By default the arena doubles, and so takes up to twice what the tensors need.
        return super().provider_options(model) | {"arena_extend_strategy": "kSameAsRequested"}

    @property
    def arena(self) -> str | None:
        return f"gpu:{self.device_id}"


class Cuda(_Gpu):
    name, runtime_name = "cuda", "CUDAExecutionProvider"
    vendor_package: ClassVar[str | None] = "nvidia"
    remedy = 'nvidia-smi && {pip} install "onnxruntime-gpu[cuda,cudnn]"'
    can_capture = True
    disabled_optimizers = ("GatherSliceToSplitFusion",)  # an uneven Split cannot be replayed
    operators = operators.CUDA
    rewrites = (*_REWRITES, capture.concat_in_groups, capture.split_by_slices)

    def by_name(self) -> Backend:
        return InterpretedCuda() if os.environ.get("TRITON_INTERPRET") == "1" else self

    def stream(self, toolkit: str) -> Stream | None:
        return cuda_stream(self.device_id, toolkit)

    def has_fast_bfloat16(self, fused: bool | None) -> bool:
        return compute_capability(self.device_id) >= _AMPERE

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        # TF32 is on by default, and rounds the operands of every float32 matmul to 10 bits. But without it,
        # a convolution may use no tensor cores, whatever its type.
        tf32 = _convolves_in_mixed_precision(model)
        # With enable_cuda_graph it refuses a model with work on the host, which a graph would leave out.
        own = {"use_tf32": str(int(tf32)), "enable_cuda_graph": str(int(bool(self.capture)))}
        # The default runs every algorithm for each new shape, with all the workspace that any of them wants.
        return super().provider_options(model) | own | {"cudnn_conv_algo_search": "HEURISTIC"}

    def captures_unasked(self, model: ir.Model, runtime_version: tuple[int, ...]) -> bool:
        fixed = all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs)
        return fixed and runtime_version >= _CAPTURES_SAFELY and all(map(capture.can_be_replayed, model.graph))

    def adapt(self, model: ir.Model, *, replayed: bool = False) -> dict[str, Array]:
        if replayed:
            apply_rewrites(model, self.name, [capture.matmul_of_even_batches], None, None)
        return super().adapt(model, replayed=replayed)

    def newest_opset(self, model: ir.Model) -> int | None:
        return 21 if any(node.op_type in operators.CUDA_UNTIL_21 for node in every_node(model)) else None


class InterpretedCuda(Cuda):
    """CUDA's plan without a GPU: the generated kernels run in Triton's interpreter, and all other nodes on the CPU."""

    runtime_name, vendor_package = Cpu.runtime_name, None
    remark = "TRITON_INTERPRET=1 is set, so cuda is Triton's interpreter on the CPU. No GPU is used or checked."
    device, several_devices = Cpu.device, False
    queues, arena = False, None

    def captures_unasked(self, model: ir.Model, runtime_version: tuple[int, ...]) -> bool:
        return False

    def has_fast_bfloat16(self, fused: bool | None) -> bool:
        return False

    def stream(self, toolkit: str) -> None:
        return None

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        return {}

    def rewrite(self, model: ir.Model) -> None:
        super().rewrite(model)
        round_explicitly(model, HALF_TYPES)


class Rocm(_Gpu):
    name, runtime_name = "rocm", "ROCMExecutionProvider"
    remedy = "rocminfo"
    operators = operators.ROCM
    rewrites = (*_REWRITES, forms.double_sum_by_matmul, *forms.TESTS_BY_COMPARISON)

    def stream(self, toolkit: str) -> Stream:
        return hip_stream(self.device_id)

    def newest_opset(self, model: ir.Model) -> int:
        return 18


def _convolves_in_mixed_precision(model: ir.Model) -> bool:
    """Before opset 22 a bfloat16 step convolves in float32, for which TF32 is precise enough."""
    convolutions = [node for node in every_node(model) if node.op_type in ("Conv", "ConvTranspose")]
    if any(node.outputs[0].dtype in HALF_TYPES for node in convolutions):
        return True
    settings = decode_metadata(model.metadata_props, "The step").get("settings", {})
    return bool(convolutions) and settings.get("precision") in ("fp16", "bf16")
