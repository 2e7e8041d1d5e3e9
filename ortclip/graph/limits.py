"""Limits far above any real model, so that a damaged one is refused at once and not after an hour or all memory."""

import math
import re
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.dataflow import subgraphs
from ortclip.graph.functions import DOMAIN
from ortclip.graph.traits import constant_of

MOST_FILE_BYTES = 2**31
# With each call of a local function counted as its body. A step has a backward pass and an update besides.
MOST_NODES = 500_000
MOST_STEP_NODES = 20 * MOST_NODES
# Of subgraphs and calls.
MOST_NESTING = 24
MOST_RANK = 32
MOST_ELEMENTS = 2**36

# The input that gives the size of the result.
_SIZE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Resize": 3}
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"?|#[^\n]*|([{(])|([})])')


class Excess(Exception):
    """Its message goes after the name of the file."""


def check_file_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise Excess(f"has {size:,} bytes, but an ONNX file ends at 2 GiB. Save it with external data")


def check_text(text: str) -> None:
    """The text parser recurses without a limit of its own."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth = max(0, depth + bool(match[1]) - bool(match[2]))
        if depth > 2 * MOST_NESTING:
            raise _too_deep()


def check_proto(model: onnx.ModelProto) -> None:
    """What can be seen before the work of reading the graph."""
    _check_count(len(model.graph.node), any(entry.key == DOMAIN for entry in model.metadata_props))


def check_model(model: ir.Model) -> None:
    # For each function: its nodes, and how deep they nest.
    known: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(graph: ir.Graph, level: int) -> tuple[int, int]:
        if level > MOST_NESTING:
            raise _too_deep()
        _check_values([*graph.inputs, *graph.initializers.values()])
        count = depth = 0
        for node in graph:
            _check_result_size(node)
            inner = [measure(body, level + 1) for body in subgraphs(node)]
            if (key := node.op_identifier()) in model.functions:
                if key not in known:
                    known[key] = measure(model.functions[key].graph, level + 1)
                inner.append(known[key])
            count += 1 + sum(nodes for nodes, _ in inner)
            depth = max([depth, *(below + 1 for _, below in inner)])
        return count, depth

    count, depth = measure(model.graph, 0)
    if depth > MOST_NESTING:
        raise _too_deep()
    _check_count(count, DOMAIN in model.metadata_props)


def _check_count(nodes: int, is_step: bool) -> None:
    if nodes > (most := MOST_STEP_NODES if is_step else MOST_NODES):
        raise Excess(f"has {nodes:,} nodes, and the limit is {most:,}. Export long loops as Loop, not unrolled")


def _too_deep() -> Excess:
    return Excess(f"nests subgraphs or functions beyond the limit of {MOST_NESTING} levels, or a function calls itself")


def _check_values(values: Iterable[ir.Value]) -> None:
    for value in values:
        shape = value.shape if value.const_value is None else value.const_value.shape
        _check_sizes(value.name, [dim if isinstance(dim, int) else 1 for dim in shape or ()])


def _check_result_size(node: ir.Node) -> None:
    """The runtime would make a huge constant as soon as it loads the model."""
    if not node.outputs or (node.op_type != "Range" and node.op_type not in _SIZE_INPUT):
        return
    if node.op_type == "Range":
        bounds = [x.item() for value in node.inputs if (x := _small_constant(value)) is not None and x.size == 1]
        if len(bounds) == 3 and bounds[2] and (count := (bounds[1] - bounds[0]) / bounds[2]) > 0:
            _check_sizes(node.outputs[0].name, [math.ceil(min(count, 2**64))])
    elif (index := _SIZE_INPUT[node.op_type]) < len(node.inputs):
        sizes = _small_constant(node.inputs[index])
        if sizes is not None and sizes.dtype.kind == "i":
            _check_sizes(node.outputs[0].name, sizes.ravel()[: MOST_RANK + 1].tolist())


def _small_constant(value: ir.Value | None) -> Array | None:
    """Data files are not open yet, and no path in the model may be followed before they are checked."""
    stored = None if value is None else ir.convenience.get_const_tensor(value)
    return None if isinstance(stored, ir.ExternalTensor) else constant_of(value, defaults=True)


def _check_sizes(name: str | None, sizes: list[int]) -> None:
    if len(sizes) > MOST_RANK:
        raise Excess(f"declares {name!r} with more axes than the limit of {MOST_RANK}")
    if math.prod(max(size, 1) for size in sizes) > MOST_ELEMENTS:
        raise Excess(f"declares {name!r} with the shape {sizes}, beyond the limit of {MOST_ELEMENTS:,} elements")
