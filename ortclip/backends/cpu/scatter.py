"""A kernel for a scatter into zeros. The runtime's copies the zeros, and indexes every element."""

from ortclip.fusion.canonical.trace import operand, operator_of
from ortclip.fusion.patterns.nodes import is_float32, sizes_of_zeros
from ortclip.fusion.regions import Region
from ortclip.graph.tensor import INT64, Call


class ScatterAdd(Region):
    pass


def scatter_add(call: Call) -> ScatterAdd | None:
    indices, updates = operand(call.outputs[0], 1), operand(call.outputs[0], 2)
    sizes = sizes_of_zeros(call.node)
    if sizes is None or not is_float32(updates.value) or not updates.rank or indices.dtype != INT64:
        return None
    axis = call.attributes.get("axis", 0) % updates.rank
    # An embedding's gradient moves whole slices, so the kernel reads one index for each.
    if operator_of(indices) == "Expand" and len(dims := operand(indices).known_dims or ()) == updates.rank:
        per_slice = all(size == 1 for other, size in enumerate(dims) if other != axis)
        indices = operand(indices) if per_slice else indices
    inputs = [sizes, indices.value, updates.value]
    return ScatterAdd(nodes=[call.node], inputs=inputs, outputs=call.node.outputs, settings=[axis])
