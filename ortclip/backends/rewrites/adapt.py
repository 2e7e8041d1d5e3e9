"""What each target needs. The result is still standard ONNX with the same numbers, so adapting it again is harmless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.backends.rewrites import forms, operators, opset, randomness
from ortclip.backends.rewrites.rounding import round_explicitly
from ortclip.backends.rewrites.sizes import require_fixed_sizes
from ortclip.backends.rewrites.widening import has_kernel, is_shape_arithmetic, widening
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.format.signature import METADATA_KEY
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.replay import describe
from ortclip.graph.splice import Rewrite, inline_where, splice
from ortclip.graph.tensor import HALF_TYPES, Unsupported


@dataclass(frozen=True)
class Target:
    kernels: operators.Operators | None = None
    rewrites: Sequence[Rewrite] = ()
    # The 16-bit types that it would not round, or not load.
    emulated: Sequence[ir.DataType] = ()
    newest_opset: Callable[[ir.Model], int | None] = lambda _: None
    has_doubles: bool = True
    # It compiles a step once, with the sizes and the random numbers that it finds then.
    compiles: bool = False


def _every_node(model: ir.Model) -> list[ir.Node]:
    return [node for graph in (model.graph, *(f.graph for f in model.functions.values())) for node in graph.all_nodes()]


def _cuda_opset(model: ir.Model) -> int | None:
    return 21 if any(node.op_type in operators.CUDA_UNTIL_21 for node in _every_node(model)) else None


_COMPARISONS = (forms.nan_by_comparison, forms.inf_by_comparison)

TARGETS = {
    "cpu": Target(emulated=HALF_TYPES),
    "cuda": Target(operators.CUDA, (forms.even_pads, forms.clip_on_device), newest_opset=_cuda_opset),
    "rocm": Target(
        operators.ROCM,
        (forms.even_pads, forms.clip_on_device, forms.double_sum_by_product, *_COMPARISONS),
        newest_opset=lambda _: 18,
    ),
    "migraphx": Target(
        operators.MIGRAPHX,
        (forms.even_pads, forms.max_pool_by_taps, forms.pad_every_axis, *_COMPARISONS),
        compiles=True,
    ),
    "web": Target(None, (forms.max_pool_by_taps,), emulated=[ir.DataType.BFLOAT16], has_doubles=False),
}


def adapt(model: ir.Model, name: str, *, replayed: bool = False) -> dict[str, Array]:
    """Rewrites the model in place, and returns the state that it now needs besides its own.

    `replayed` says that the host may record one run and play it again, as CUDA graph capture does.
    """
    target, state = TARGETS[name], {}
    if target.compiles and METADATA_KEY in model.metadata_props:
        require_fixed_sizes(model, f"The target {name}")
    if (target.compiles or replayed) and randomness.draw_from_state(model):
        state[randomness.COUNTER] = np.zeros((), np.int64)
    if target.emulated:
        round_explicitly(model, target.emulated)
    if not target.has_doubles:
        _sum_squares_in_float(model)
    if target.rewrites:
        own = model.opset_imports[""]
        _rewrite(model, name, own, min(own, target.newest_opset(model) or own))
    return state


def adapt_step(model: ir.Model, name: str, notes: list[str], *, fixed: bool) -> dict[str, Array]:
    """For `transform`, which says what was done. A CUDA step whose sizes were `fixed` is fit for graph capture."""
    if TARGETS[name].compiles:
        require_fixed_sizes(model, f"The target {name}")
    if state := adapt(model, name, replayed=fixed and name == "cuda"):
        notes.append(f"Random numbers come from the counter {randomness.COUNTER!r} in the state, which is their seed.")
    if slow := left_to_host(model, name):
        notes.append(f"On {name}, {listing(slow)} may run on the CPU, which is right but slow.")
    return state


def _rewrite(model: ir.Model, name: str, newer: int, older: int) -> None:
    target = TARGETS[name]
    rewrites = [*(opset.lowering(newer, older) if older < newer else ()), *target.rewrites]
    rewrites += [widening(target.kernels, older)] if target.kernels else []
    inline_where(model, lambda node: any(rewrite.applies(node) for rewrite in rewrites))
    pending = _every_node(model)
    while pending:
        node = pending.pop()
        try:
            if rewrite := next((rewrite for rewrite in rewrites if rewrite.applies(node)), None):
                pending += splice(node, rewrite.formula, older)
            elif older < newer:
                opset.check_exists(node, newer, older)
        except Unsupported as error:
            raise Error(
                f"{describe(node)} has no form for the target {name}: {error}. "
                "Export the model without it, or use another target or provider."
            ) from error
    if older < newer:
        opset.relabel(model, older)
    _remove_dead_nodes(model.graph)


def _sum_squares_in_float(model: ir.Model) -> None:
    inline_where(model, lambda node: forms.squared_float(node) is not None)
    for node in list(model.graph.all_nodes()):
        if (x := forms.squared_float(node)) is not None:
            splice(node, forms.scaled_sum_of_squares, model.opset_imports[""], x)


def _remove_dead_nodes(graph: ir.Graph) -> None:
    """Initializers stay: export needs even those that the step does not read."""
    initializers = list(graph.initializers.values())
    remove_dead_nodes(graph)
    for value in initializers:
        graph.register_initializer(value)


def left_to_host(model: ir.Model, name: str) -> list[str]:
    """The operators of an adapted model that the provider's table lacks, shape arithmetic aside."""
    table, known = TARGETS[name].kernels, dict[ir.Node, bool]()
    lacking = [node for node in _every_node(model) if table and not node.domain and not has_kernel(table, node)]
    if model.opset_imports[""] >= 22:  # from here on it has bfloat16
        lacking = [node for node in lacking if node.op_type != "Conv"]
    return sorted({node.op_type for node in lacking if not is_shape_arithmetic(node, known)})
