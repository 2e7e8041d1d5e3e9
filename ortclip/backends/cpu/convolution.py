"""One kernel for the convolutions whose weights change: forward, input gradient and weight gradient.

The runtime is only fast on weights that it can repack once, and it works through a batch one image at a time.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import (
    integers_of,
    is_a,
    is_float32,
    only_reader,
    operands_of,
    rank_of,
    swaps_first_axis,
)
from ortclip.graph.editor import Editor

_AXES = 3
_UNLIMITED = 2**62


@dataclass(eq=False, kw_only=True)
class Convolution(Kernel):
    node: ir.Node
    # For the image, the weight and the result: whether it is stored with its first two axes exchanged.
    swapped: Sequence[bool]
    # Where a Slice cuts the result off, on each spatial axis.
    ends: Sequence[int] | None

    def operands(self, edit: Editor) -> Sequence[object]:
        given, rank = self.node.attributes, _spatial_rank(self.node)
        transposed = self.node.op_type == "ConvTranspose"
        strides, dilations = (given.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
        pads = given.get_ints("pads", [0] * 2 * rank)
        extra = self.ends or given.get_ints("output_padding", [0 if transposed else _UNLIMITED] * rank)
        axes = [(1, 1, 0, 0, int(not transposed))] * (_AXES - rank)
        axes += zip(strides, dilations, pads[:rank], pads[rank:], extra, strict=True)
        geometry = [transposed, given.get_int("group", 1), *self.swapped, *(n for axis in axes for n in axis)]
        return [geometry, *self.inputs]


def find_convolutions(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[Convolution]:
    taken = {value for region in found for value in region.outputs}
    for node in graph:
        if is_a(node, "Conv", "ConvTranspose") and _suits(node):
            yield (region := _around(node, taken))
            taken.update(region.outputs)


def _spatial_rank(node: ir.Node) -> int:
    return rank_of(node.inputs[1]) - 2


def _suits(node: ir.Node) -> bool:
    x, w, *_ = node.inputs
    explicit = (
        not node.attributes.get_string("auto_pad", "").startswith("SAME") and "output_shape" not in node.attributes
    )
    if not (explicit and is_float32(x) and is_float32(w)) or w is None or w.is_initializer():
        return False
    return 0 < _spatial_rank(node) <= _AXES


def _around(node: ir.Node, taken: Container[ir.Value]) -> Convolution:
    nodes, inputs, swapped, ends = [node], operands_of(node), [False] * 3, None
    for index, value in enumerate(inputs[:2]):
        if value not in taken and (source := value.producer()) and swaps_first_axis(source):
            nodes.insert(-1, source)
            inputs[index], swapped[index] = operands_of(source)[0], True
    if is_a(node, "Conv") and (crop := only_reader(node)) and (ends := _cropped_to(crop, _spatial_rank(node))):
        nodes.append(crop)
    if (reader := only_reader(nodes[-1])) and swaps_first_axis(reader):
        nodes.append(reader)
        swapped[2] = True
    return Convolution(nodes=nodes, inputs=inputs, outputs=nodes[-1].outputs, node=node, swapped=swapped, ends=ends)


def _cropped_to(node: ir.Node, rank: int) -> list[int] | None:
    """The ends of a Slice that keeps the start of each spatial axis."""
    match [integers_of(value) for value in node.inputs[1:]] if is_a(node, "Slice") else []:
        case [starts, list(ends), axes] if starts == [0] * rank and axes == list(range(2, 2 + rank)) and min(ends) > 0:
            return ends
    return None
