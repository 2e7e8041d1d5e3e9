"""The CPU provider."""

import os
from collections.abc import Mapping

import onnx_ir as ir

from ortclip.backends.backend import Backend, Fused, Request, or_without, warn_once
from ortclip.backends.cpu.fuse import Result, fuse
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
        if library is not None:
            with or_without("The fused kernels", request):
                fused = self._fused(model, request.threads or os.cpu_count() or 1, request.carries_state)
                return Fused(
                    fused.model,
                    library._name if fused.regions else None,
                    fused.state,
                    read_in_place=_read_as_they_are(fused.model.graph),
                    # The canonical form has none left, and the search is quadratic in a node's inputs.
                    disabled_optimizers=["CommonSubexpressionElimination"],
                )
        self.adapt_to_run(model := model.clone())
        widen_long_sums(model)
        return Fused(model)

    def decisions(self, model: ir.Model) -> list[Decision]:
        fused = self._fused(model, 1, True)
        return [*(region.decision() for region in fused.regions), *fused.refusals]

    def has_fast_bfloat16(self, fused: bool | None) -> bool:
        return fused is not False and (library := cpu_library()) is not None and bool(library.multiplies_bfloat16())

    def _fused(self, model: ir.Model, threads: int, carries_state: bool) -> Result:
        values = (x for node in model.graph.all_nodes() for x in (*node.inputs, *node.outputs) if x is not None)
        if any(domain != DOMAIN for domain, *_ in model.functions) or any(x.dtype in HALF_TYPES for x in values):
            self.adapt(model := model.clone())
        return fuse(model, threads, carries_state=carries_state)

    def session_options(self, fused: Fused) -> Mapping[str, object]:
        return AS_WRITTEN


def _read_as_they_are(graph: ir.Graph) -> set[ir.Value]:
    """For most operators, the runtime may give an initializer other elements under the same name."""
    return {
        value
        for value in graph.initializers.values()
        if all(node.domain == DOMAIN or qualified_name(node) in _READERS for node in value.consumers())
    }
