"""Swaps calls of local functions for the custom operators that do the same, and inlines all other calls.

A function is recognised by its body, not by its name, so that a kernel never stands in for other arithmetic.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.cpu.convolution import find_convolutions
from ortclip.backends.cpu.elementwise import find_chains
from ortclip.backends.cpu.kernel import Kernel, install
from ortclip.backends.cpu.likelihood import find_likelihoods
from ortclip.backends.cpu.products import find_products
from ortclip.backends.cpu.scalars import find_scalars
from ortclip.backends.cpu.scatter import find_scatters
from ortclip.backends.cpu.sizes import settle_sizes
from ortclip.fusion.plan import Finder, plan
from ortclip.graph.builder import NAMESPACE, OPSET
from ortclip.graph.editor import Editor
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.functions import DOMAIN, fingerprint
from ortclip.optim.norm import sum_of_squares_function
from ortclip.optim.recipes import Adam, AdamW, Lamb
from ortclip.optim.update import update_rule

# The inputs that the tensors of one Adam or Lamb node share, in the order of update_math.h. One that a body lacks is 0.
_SHARED = (
    *("apply", "gradient_factor", "l2", "beta1", "m_gain", "beta2", "v_gain"),
    *("m_correction", "root_correction", "eps", "weight_decay", "lr"),
)
_PER_PARAMETER = ("weight", "gradient", "m", "v")
_RESULTS = ("weight.next", "m.next", "v.next", "trust_ratio")


@functools.cache
def _kernels_by_body() -> dict[Hashable, str]:
    kernels = {fingerprint(sum_of_squares_function(OPSET)): "SumOfSquares"}
    for l2 in (0.0, 1.0):
        for kernel, optimizer in (("Adam", Adam()), ("Adam", AdamW(l2=l2)), ("Lamb", Lamb(l2=l2))):
            kernels[fingerprint(update_rule(optimizer, OPSET).function)] = kernel
    return kernels


def fuse(model: ir.Model, *, kernels: bool) -> bool:
    """Leaves the model without functions. Returns whether it now needs the kernels."""
    found = {key: _kernels_by_body().get(fingerprint(f)) for key, f in model.functions.items()} if kernels else {}
    batches: dict[tuple[str, tuple[ir.Value | None, ...]], list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if kernel := found.get(node.op_identifier()):
            arguments = _by_name(model.functions[node.op_identifier()].inputs, node.inputs)
            shared = () if kernel == "SumOfSquares" else tuple(map(arguments.get, _SHARED))
            batches[kernel, shared].append(node)
    merged = [_merge(model, *key, nodes, f"fused/{key[0]}_{i}") for i, (key, nodes) in enumerate(batches.items())]
    passes.InlinePass()(model)
    model.functions.clear()
    for node in merged:
        node.domain = DOMAIN  # only now, or the inliner would take it for a call
    model.graph.sort()
    return bool(merged)


def fuse_passes(model: ir.Model, threads: int) -> bool:
    """Puts CPU kernels into the forward and backward passes of a model without functions. Returns whether it did."""
    edit = Editor(model)
    settle_sizes(edit)
    remove_dead_nodes(model.graph)
    products = functools.partial(find_products, threads=threads)
    # Each round is planned on what the last has left: a reader that is gone no longer keeps a value stored.
    rounds: list[list[Finder[Kernel]]] = [
        [find_convolutions, products, find_likelihoods, find_scatters],
        [find_chains],
        [find_scalars],
    ]
    for finders in rounds:
        install(edit, plan(model.graph, finders))
    model.graph.sort()
    if used := any(node.domain == DOMAIN for node in model.graph):
        model.opset_imports[DOMAIN] = 1
    return used


def _by_name(formal: Sequence[ir.Value], actual: Sequence[ir.Value | None]) -> dict[str | None, ir.Value]:
    return {name.name: value for name, value in zip(formal, actual, strict=False) if value is not None}


def _merge(
    model: ir.Model, kernel: str, shared: Sequence[ir.Value | None], calls: Sequence[ir.Node], name: str
) -> ir.Node:
    zero = ir.Value(name=f"{name}/zero", const_value=ir.tensor(0.0, ir.DataType.FLOAT))
    if None in shared:
        model.graph.register_initializer(zero)
    inputs, replaced = [zero if value is None else value for value in shared], []
    for call in calls:
        function = model.functions[call.op_identifier()]
        arguments, results = _by_name(function.inputs, call.inputs), _by_name(function.outputs, call.outputs)
        inputs += [arguments[role] for role in _PER_PARAMETER] if shared else list(arguments.values())
        replaced += [results[role] for role in _RESULTS if role in results] if shared else list(results.values())
    node = ir.Node("fused", kernel, inputs, num_outputs=len(replaced), name=name, metadata_props={NAMESPACE: "fused"})
    ir.convenience.replace_nodes_and_values(model.graph, calls[-1], calls, [node], replaced, node.outputs)
    return node
