"""The WebGPU provider."""

import onnx_ir as ir

from ortclip.backends.backend import Backend
from ortclip.backends.rewrites import forms
from ortclip.graph.splice import inline_where, splice


class Web(Backend):
    name, runtime_name, plugin = "web", "WebGpuExecutionProvider", "onnxruntime_ep_webgpu"
    device = "webgpu"
    in_place = False
    rewrites = (forms.max_pool_by_taps,)
    emulated = (ir.DataType.BFLOAT16,)

    def rewrite(self, model: ir.Model) -> None:
        """WebGPU has no float64."""
        inline_where(model, lambda node: forms.squared_float(node) is not None)
        for node in list(model.graph.all_nodes()):
            if (x := forms.squared_float(node)) is not None:
                splice(node, forms.scaled_sum_of_squares, model.opset_imports[""], x)
        super().rewrite(model)
