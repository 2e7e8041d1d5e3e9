"""Differentiates an exported graph, and cuts it into a forward and a backward model."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from ortclip.autodiff import Lower, backward, differentiable_ancestors
from ortclip.autodiff.stop_gradient import remove_stops
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.extract import part
from ortclip.graph.opset import modernized
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor, qualified_name
from ortclip.graph.traits import RESHAPES, SHAPE_READERS, STOP
from ortclip.torch.operators.conversion import FX_NODE
from ortclip.transforms.assembly import IR_VERSION
from ortclip.transforms.autocast import PRECISIONS, replay_lowered

# Free inside a graph, but a copy as its output. So the backward pass repeats them.
_REPEATED = RESHAPES | {"Constant", STOP}


class Passes:
    """Inputs and outputs go by their positions in `model`; `sources` and `seeded` say which have gradients.

    The forward model's outputs are the model's, followed by the values that the backward pass reads.
    """

    def __init__(
        self, model: ir.Model, names: Sequence[str], sources: Collection[int], seeded: Collection[int]
    ) -> None:
        self._op = op = Builder("module")
        self._opsets = dict(model.opset_imports)
        self.inputs, results = _replayed(op, modernized(model).graph, names)
        self.outputs = [op.output(op.unused_name(f"output{i}"), op.Identity(y)) for i, y in enumerate(results)]
        self._calls = list(op.calls)
        self._forward = set(op.graph)
        self._sizes: dict[tuple[object, ...], ir.Value] = {}
        self.seeds = {i: op.input(f"{y.name}_grad", y.dtype, y.known_dims) for i in seeded for y in [self.outputs[i]]}
        self._sources = sources
        self._reached = {i: differentiable_ancestors([self.outputs[i]]) for i in seeded}
        self.sources = self.reached(seeded)
        self._gradients: dict[tuple[int, ...], list[ir.Value]] = {}
        everything = self._differentiate(tuple(seeded))
        self._forward |= {size.producer() for size in self._sizes.values()} - {None}  # type: ignore[arg-type]
        self.saved = [value for value in self._boundary(everything) if not value.is_graph_input()]

    def reached(self, seeded: Iterable[int]) -> list[int]:
        """The inputs that get a gradient from these outputs."""
        found = set().union(*(self._reached[index] for index in seeded))
        return [index for index in self._sources if self.inputs[index] in found]

    def forward_model(self) -> ir.Model:
        outputs = [*(y.value for y in self.outputs), *self.saved]
        read = {value for node in ancestors(outputs) for value in reads(node)}
        return self._extracted([x.value for x in self.inputs if x.value in read], outputs)

    def backward_model(self, seeded: tuple[int, ...]) -> ir.Model:
        """For the outputs that the loss turned out to use. Its outputs are the gradients of `reached(seeded)`."""
        gradients = self._differentiate(seeded)
        return self._extracted(self._boundary(gradients), gradients)

    def _differentiate(self, seeded: tuple[int, ...]) -> list[ir.Value]:
        if seeded not in self._gradients:
            op, first = self._op, len(self._op.calls)
            sources = [self.inputs[index] for index in self.reached(seeded)]
            found = backward(op, {self.outputs[i]: self.seeds[i] for i in seeded}, sources, self._calls)
            named = zip((op.unused_name(f"{x.name}_grad") for x in sources), found, strict=True)
            self._gradients[seeded] = [op.output(name, op.Identity(dx)).value for name, dx in named]
            for node in (call.node for call in op.calls[first:] if call.operator in SHAPE_READERS):
                # Keeping a tensor's size is cheaper than keeping the tensor.
                if node.inputs[0] is not None and node.inputs[0].producer() in self._forward:
                    key = (node.op_type, node.inputs[0], *((a.name, a.value) for a in node.attributes.values()))
                    if (size := self._sizes.setdefault(key, node.outputs[0])) is not node.outputs[0]:
                        node.outputs[0].replace_all_uses_with(size)
        return self._gradients[seeded]

    def _boundary(self, gradients: Sequence[ir.Value]) -> list[ir.Value]:
        """The inputs, seeds and forward values that computing these gradients reads."""
        nodes = ancestors(gradients, lambda node: node in self._forward and not _is_repeated(node))
        read = (value for node in self._op.graph if node in nodes for value in reads(node))
        outer = (value for value in read if value.graph is self._op.graph and not value.is_initializer())
        return list(dict.fromkeys(value for value in outer if value.producer() not in nodes))

    def _extracted(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        op, functions = self._op, list(self._op.functions.values())
        whole = ir.Model(op.graph, ir_version=IR_VERSION, producer_name="ortclip", functions=functions)
        for domain in {node.domain for node in op.graph.all_nodes()} - {""}:
            whole.opset_imports[domain] = self._opsets.get(domain, 1)
        model = part(whole, inputs=[x.name or "" for x in inputs], outputs=[y.name or "" for y in outputs])
        remove_stops(model.graph)
        return model


def _is_repeated(node: ir.Node) -> bool:
    return qualified_name(node) in _REPEATED or isinstance(node.outputs[0].type, ir.SequenceType)


def _replayed(op: Builder, graph: ir.Graph, names: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    """Lowers the graph to float32 primitives, then narrows the products that PyTorch had in 16 bits."""
    wide = Builder("wide")
    inputs, lowered, bound = [], {}, {}
    for value, name in zip(graph.inputs, names, strict=True):
        dtype, dims = value.dtype or FLOAT, declared_dims(value)
        inputs.append(op.input(op.unused_name(name), dtype, dims))
        lowered[value] = wide.input(value.name or name, FLOAT if dtype in HALF_TYPES else dtype, dims)
        bound[lowered[value].value] = op.cast(inputs[-1], lowered[value].dtype)
    lower = Lower(wide, lowered, trusts_sizes=True)  # PyTorch worked them out, and `Sizes` checks every call
    results = lower.inline(graph)
    replay = replay_lowered(op, wide, bound, results, *_precision(graph, lower), trusts_sizes=True)
    outputs = zip(results, graph.outputs, strict=True)
    return inputs, [op.cast(replay[y.value], declared.dtype or y.dtype) for y, declared in outputs]


def _precision(graph: ir.Graph, lower: Lower) -> tuple[str, set[str]]:
    """The 16-bit type in use, and the namespaces outside it. One PyTorch operator is several nodes, not all typed."""
    narrow = {
        node.metadata_props.get(FX_NODE): value.dtype
        for node in graph.all_nodes()
        for value in node.outputs
        if value.dtype in HALF_TYPES
    }
    keep = {lower.namespace(node) for node in graph.all_nodes() if node.metadata_props.get(FX_NODE) not in narrow}
    return next((name for name, dtype in PRECISIONS.items() if dtype in narrow.values()), "fp32"), keep
