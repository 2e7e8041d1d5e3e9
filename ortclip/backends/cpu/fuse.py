"""Which kernels the CPU has, and in which order it offers them the canonical form."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.cpu.convolution import convolution
from ortclip.backends.cpu.cross_entropy import cross_entropy
from ortclip.backends.cpu.dropout import dropout_mask
from ortclip.backends.cpu.elementwise import elementwise_kernels
from ortclip.backends.cpu.flash_attention import add_attention
from ortclip.backends.cpu.kernel import Kernel, install
from ortclip.backends.cpu.linear_loss import linear_cross_entropy
from ortclip.backends.cpu.lowering import Lowering
from ortclip.backends.cpu.matmul import fused_matmul
from ortclip.backends.cpu.max_pool import max_pool
from ortclip.backends.cpu.multi_tensor.kernel import bodies_in, multi_tensor_kernels
from ortclip.backends.cpu.recurrent_cell import recurrent_cell
from ortclip.backends.cpu.replayed_layers import drop_replayed_layers
from ortclip.backends.cpu.scalars import scalar_kernels
from ortclip.backends.cpu.scatter import scatter_add
from ortclip.files import Array
from ortclip.fusion.canonical.intrinsics import CONV_WEIGHT_GRAD, UNIFORM, spell_out
from ortclip.fusion.patterns.linear_loss import LINEAR_LOSS, find_linear_losses
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Decision, Region
from ortclip.graph.builder import Builder
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import Call


class Result(NamedTuple):
    # It has no functions, and calls the kernels as custom operators.
    model: ir.Model
    state: dict[str, Array]
    decisions: list[Decision]


def fuse(model: ir.Model, threads: int, *, carries_state: bool) -> Result:
    """The model keeps its meaning, but may be edited."""
    if any(function.attributes for function in model.functions.values()):
        passes.InlinePass(lambda function: bool(function.attributes))(model)
    drop_replayed_layers(model)
    bodies, refusals = bodies_in(model)
    lowered = Lowering.of(model, carries_state=carries_state, kept=bodies)
    regions = list(_regions(Plan(lowered.trace), threads))
    edit = Editor(lowered.model)
    install(edit, regions)
    # These two group nodes that do not wait for one another, so each looks at the graph as it now is.
    for find in (lambda graph: multi_tensor_kernels(graph, bodies), scalar_kernels):
        install(edit, found := list(find(edit.graph)))
        regions += found
    spell_out(edit.model)
    edit.model.functions.clear()
    return Result(edit.model, lowered.state, [*(x.decision() for x in regions), *lowered.trace.refusals, *refusals])


def _regions(plan: Plan, threads: int) -> Iterator[Region]:
    """The largest patterns come first, and each round sees what the last has left."""
    if plan.op is plan.trace:
        add_attention(plan, threads)
        for loss in find_linear_losses(plan):
            with plan.attempt(LINEAR_LOSS, loss.layer):
                plan.add(linear_cross_entropy(plan, loss, threads))
        plan.drop_covered()
    for call in plan.calls:
        with plan.attempt(call.node.op_type, call):
            for kernel in filter(None, _kernels_at(plan, call, threads)):
                plan.add(kernel)
    plan.drop_covered()
    yield from (*plan.regions, *elementwise_kernels(plan))
    for body in (body for call in plan.calls for body in call.attributes.values() if isinstance(body, Builder)):
        yield from _regions(Plan(plan.trace, body), threads)


def _kernels_at(plan: Plan, call: Call, threads: int) -> Sequence[Kernel | None]:
    match call.operator:
        case "MatMul" | "Gemm":
            return [fused_matmul(plan, call, threads)]
        case operator if operator in ("Conv", "ConvTranspose", CONV_WEIGHT_GRAD):
            return [convolution(call)]
        case "LogSoftmax":
            return cross_entropy(plan, call)
        case "MaxPool":
            return [max_pool(call)]
        case "ScatterElements":
            return [scatter_add(call)]
        case "Scan":
            return [recurrent_cell(call, threads)]
        case operator if operator == UNIFORM:
            return [dropout_mask(plan, call)]
    return []
