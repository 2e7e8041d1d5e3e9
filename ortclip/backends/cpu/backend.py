"""The CPU provider."""

import os
from collections.abc import Mapping

import onnx_ir as ir

from ortclip.backends.backend import Backend, Fused, Request, inline, or_without, warn_once
from ortclip.backends.cpu.fuse import fuse
from ortclip.backends.cpu.library import MISSING, cpu_library
from ortclip.backends.cpu.long_sums import widen_long_sums
from ortclip.errors import Error
from ortclip.fusion.regions import Decision
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import HALF_TYPES, qualified_name
from ortclip.graph.traits import QUANTIZED_MATMULS, SHAPE_READERS

# Nodes run in the order written, and each buffer is freed after its last reader. The runtime's own plans put off the
# weight gradients and hold buffers for reuse, which takes half as much memory again.
AS_WRITTEN = {"execution_order": "PRIORITY_BASED", "enable_mem_pattern": False, "enable_mem_reuse": False}
_READERS = SHAPE_READERS | QUANTIZED_MATMULS | {"Gather", "BitwiseAnd"}


class Cpu(Backend):
    name, runtime_name = "cpu", "CPUExecutionProvider"
    defers_reports, borrows_weights = False, True
    emulated = HALF_TYPES

    def prepare(self, model: ir.Model, request: Request) -> Fused:
        library = None if request.fused is False else cpu_library()
        if library is None and request.fused:
            raise Error(MISSING)
        if library is None and request.fused is None:
            warn_once(MISSING)
        self.adapt(model)
        if library is not None:
            with or_without("The fused kernels", request):
                fused = fuse(model, request.threads or os.cpu_count() or 1, carries_state=request.carries_state)
                model.graph = fused.model.graph
                model.functions.clear()
                has_kernels = any(decision.refusal is None for decision in fused.decisions)
                return Fused(library._name if has_kernels else None, fused.state, {}, _read_as_they_are(model.graph))
        inline(model)
        widen_long_sums(model)
        return Fused()

    def decisions(self, model: ir.Model) -> list[Decision]:
        self.adapt(model := model.clone())
        return fuse(model, 1, carries_state=True).decisions

    def session_options(self, fused: Fused) -> Mapping[str, object]:
        return AS_WRITTEN


def _read_as_they_are(graph: ir.Graph) -> set[ir.Value]:
    """For most operators, the runtime may give an initializer other elements under the same name."""
    return {
        value
        for value in graph.initializers.values()
        if all(node.domain == DOMAIN or qualified_name(node) in _READERS for node in value.consumers())
    }
