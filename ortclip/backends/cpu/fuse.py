"""Which kernels the CPU has, and in which order it offers them the canonical form."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.cpu.convolution import convolution
from ortclip.backends.cpu.cross_entropy import cross_entropy
from ortclip.backends.cpu.dropout import dropout_mask
from ortclip.backends.cpu.elementwise import elementwise_kernels
from ortclip.backends.cpu.flash_attention import add_attention
from ortclip.backends.cpu.linear_loss import linear_cross_entropy
from ortclip.backends.cpu.lowering import Lowering
from ortclip.backends.cpu.matmul import fused_matmul
from ortclip.backends.cpu.max_pool import max_pool
from ortclip.backends.cpu.multi_tensor.kernel import add_multi_tensor_kernels, bodies_in
from ortclip.backends.cpu.recurrent_cell import recurrent_cell
from ortclip.backends.cpu.replayed_layers import without_replayed_layers
from ortclip.backends.cpu.scalars import add_scalar_kernels
from ortclip.backends.cpu.scatter import scatter_add
from ortclip.backends.cpu.storage import store_in_bfloat16
from ortclip.files import Array
from ortclip.fusion.canonical.intrinsics import CONV_WEIGHT_GRAD, UNIFORM
from ortclip.fusion.emit import emitted
from ortclip.fusion.patterns.linear_loss import LINEAR_LOSS, find_linear_losses
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Decision, Region
from ortclip.graph.dataflow import subgraphs
from ortclip.graph.tensor import Call

# For each operator, the kernels that can stand in for a call and its neighbours.
_KERNELS: dict[str, Callable[[Plan, Call, int], Sequence[Region | None]]] = {
    **dict.fromkeys(("MatMul", "Gemm"), lambda plan, call, threads: [fused_matmul(plan, call, threads)]),
    **dict.fromkeys(("Conv", "ConvTranspose", CONV_WEIGHT_GRAD), lambda plan, call, _: [convolution(plan, call)]),
    "LogSoftmax": lambda plan, call, _: cross_entropy(plan, call),
    "MaxPool": lambda _, call, __: [max_pool(call)],
    "ScatterElements": lambda _, call, __: [scatter_add(call)],
    "Scan": lambda _, call, threads: [recurrent_cell(call, threads)],
    UNIFORM: lambda plan, call, _: [dropout_mask(plan, call)],
}


class Result(NamedTuple):
    # It has no functions, and calls the kernels as custom operators.
    model: ir.Model
    state: dict[str, Array]
    regions: list[Region]
    refusals: list[Decision]


def fuse(model: ir.Model, threads: int, *, carries_state: bool) -> Result:
    """The model is only read."""
    if any(function.attributes for function in model.functions.values()):
        passes.InlinePass(lambda function: bool(function.attributes))(model := model.clone())
    model = without_replayed_layers(model)
    bodies, refusals = bodies_in(model)
    lowered = Lowering.of(model, carries_state=carries_state, kept=bodies)
    plan = Plan(lowered.trace)
    add_attention(plan, threads)
    for loss in find_linear_losses(plan):
        with plan.attempt(LINEAR_LOSS, loss.layer):
            plan.add(linear_cross_entropy(plan, loss, threads))
    inner = _add_kernels(plan, threads)
    add_multi_tensor_kernels(plan, bodies)
    add_scalar_kernels(plan)
    store_in_bfloat16(plan)
    return Result(emitted(plan, model), lowered.state, [*plan.regions, *inner], [*lowered.trace.refusals, *refusals])


def _add_kernels(plan: Plan, threads: int) -> list[Region]:
    """Each round sees what the last has left. Returns the regions of the subgraphs."""
    if plan.regions:
        plan.drop_covered()
    for call in plan.calls:
        if kernels := _KERNELS.get(call.operator):
            with plan.attempt(call.node.op_type, call):
                for kernel in filter(None, kernels(plan, call, threads)):
                    plan.add(kernel)
    plan.drop_covered()
    for kernel in elementwise_kernels(plan):
        plan.add(kernel)
    inner = [plan.inner[body] for call in plan.calls for body in subgraphs(call.node)]
    return [region for own in inner for region in (*_add_kernels(own, threads), *own.regions)]
