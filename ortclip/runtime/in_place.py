"""Which state a run may overwrite where it lies.

The runtime lets one buffer be both an input and an output, and a reader that runs late then sees the new value.
So a tensor is updated in place only if the graph forces every read of it to come before the write.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ortclip.format.signature import NEXT
from ortclip.graph.flow import ancestors
from ortclip.graph.functions import DOMAIN
from ortclip.graph.traits import SHAPE_READERS

# The runtime may alias these, or fold them into the next node, which then does the reading.
_VIEWS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Expand", "Slice"})


def updatable_in_place(graph: ir.Graph) -> set[str]:
    inputs, outputs = ({value.name: value for value in values} for values in (graph.inputs, graph.outputs))
    # Nearly every write waits for one flag, so what lies behind a flag is found once.
    behind_flag: dict[ir.Value, set[ir.Node]] = {}
    behind_writer: dict[ir.Node, set[ir.Node]] = {}
    safe = set()
    for name, old in inputs.items():
        new = outputs.get(f"{name}{NEXT}")
        writer = None if new is None else new.producer()
        if name is None or writer is None or not (writer.op_type == "Where" or writer.domain == DOMAIN):
            continue
        if (flag := writer.inputs[0]) is None:
            continue
        if flag not in behind_flag:
            behind_flag[flag] = ancestors([flag], _reads_no_elements)
        early = behind_flag[flag]
        if writer not in behind_writer:
            behind_writer[writer] = _behind(writer, early)
        if all(reader in early or reader in behind_writer[writer] for reader in _readers(old)):
            safe.add(name)
    return safe


def _behind(writer: ir.Node, known: set[ir.Node]) -> set[ir.Node]:
    return ancestors(writer.outputs[:1], lambda node: node in known or _reads_no_elements(node))


def _reads_no_elements(node: ir.Node) -> bool:
    return node.op_type in SHAPE_READERS  # these may be folded away, and then they order nothing


def _readers(value: ir.Value) -> Iterator[ir.Node | None]:
    """None stands for the host, which reads after everything."""
    if value.is_graph_output():
        yield None
    for node in value.consumers():
        if not _reads_no_elements(node):
            yield node
            if node.op_type in _VIEWS:
                yield from _readers(node.outputs[0])
