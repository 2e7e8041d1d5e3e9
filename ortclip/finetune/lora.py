"""Low-rank adapters: `x·W` becomes `x·W + (alpha / rank)·x·Aᵀ·Bᵀ`, and export adds the second term to W.

The branch stays apart from W while it trains, so that no gradient or state has W's size.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.finetune.initial import linear_init
from ortclip.frontends.source import Source
from ortclip.globs import matching
from ortclip.graph.editor import Editor
from ortclip.graph.flow import remove_unread
from ortclip.graph.replay import label
from ortclip.graph.tensor import FLOAT, FLOAT_TYPES, qualified_name
from ortclip.graph.traits import COPIES, SHAPE_READERS

_ADAPTABLE = ("MatMul", "Gemm", "com.microsoft::FusedMatMul")
# What may lie between a weight and its product.
_KEEPING_A_MATRIX = COPIES | {"Transpose"}
_BRANCH = "/lora"
_TRANSPOSES = ("transA", "transB")
# On the node that adds a branch to its product: what `merge_adapters` needs to know.
_MARK = "ortclip.lora"


@dataclass(frozen=True)
class LoRA:
    """Adapts the matrix products whose weight, layer or node matches one of `targets`. `alpha` defaults to `rank`."""

    targets: str | Sequence[str] = ()
    _: KW_ONLY
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", validate.strings("lora targets", self.targets))
        if not self.targets:
            raise Error("lora needs targets: globs over the weights to adapt, such as '*.q_proj.weight', or '*'.")
        validate.integer("lora rank", self.rank, least=1)
        validate.number("lora alpha", self.rank if self.alpha is None else self.alpha, above=0)
        validate.number("lora dropout", self.dropout, least=0, below=1)
        validate.integer("lora seed", self.seed, least=0)

    @property
    def _scale(self) -> float:
        return 1.0 if self.alpha is None else float(self.alpha / self.rank)


@dataclass(frozen=True)
class Product:
    """A matrix product of an activation and a weight."""

    node: ir.Node
    # Which of the node's inputs the weight reaches, through which nodes, and in which type.
    side: int
    weight: ir.Value
    views: tuple[ir.Node, ...]
    dtype: ir.DataType
    # Whether the weight is stored as [outputs, inputs], as PyTorch's Linear stores it.
    outputs_first: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""
        rows, columns = self.weight.shape.numpy() if self.weight.shape else ()
        return (columns, rows) if self.outputs_first else (rows, columns)


def as_product(node: ir.Node) -> Product | None:
    if qualified_name(node) not in _ADAPTABLE or len(node.inputs) < 2:
        return None
    if node.domain and any(node.attributes.get_int(name) for name in ("transBatchA", "transBatchB")):
        return None
    for side in (1, 0):
        value = node.inputs[side]
        views: list[ir.Node] = []
        while (
            value is not None
            and (view := value.producer())
            and qualified_name(view) in _KEEPING_A_MATRIX
            and view.inputs
        ):
            value, views = view.inputs[0], [view, *views]
        if value is None or not value.is_initializer() or value.shape is None or len(value.shape) != 2:
            continue
        types = [value.dtype, *(view.attributes.get_int("to") for view in views if view.op_type == "Cast")]
        flips = sum(v.op_type == "Transpose" and list(v.attributes.get_ints("perm", [1, 0])) == [1, 0] for v in views)
        flips += bool(node.attributes.get_int(_TRANSPOSES[side])) + (side == 0)
        other_transposed = node.domain and node.attributes.get_int(_TRANSPOSES[1 - side])  # of unknown rank
        if all(dtype in FLOAT_TYPES for dtype in types) and not other_transposed:
            return Product(node, side, value, tuple(views), ir.DataType(types[-1] or FLOAT), flips % 2 == 1)
    return None


def add_adapters(source: Source, lora: LoRA | None) -> None:
    if lora is None:
        return
    if source.gradients:
        raise Error("lora: the graph has its own backward pass, which knows no adapters. Give the forward model.")
    if source.model.functions:
        passes.InlinePass()(source.model)  # a weight and its product may lie on either side of a call
    op, chosen = Editor(source.model), _chosen(source, lora.targets)
    if lora.dropout and op.opset < 12:
        raise Error(f"lora: dropout needs opset 12, and the model has {op.opset}. Export it newer, or use no dropout.")
    for weight, products in chosen.items():
        layer, (inputs, outputs) = _layer(weight), products[0].sizes
        if lora.rank > max(inputs, outputs, 1024):
            raise Error(f"lora: the rank {lora.rank} is far above the size of {weight.name!r}. Choose a lower one.")
        a = op.initializer(f"{layer}.lora_A.weight", linear_init(layer, lora.seed, (lora.rank, inputs), inputs))
        b = op.initializer(f"{layer}.lora_B.weight", np.zeros((outputs, lora.rank), np.float32))
        source.added += [a.name or "", b.name or ""]
        mark = {"a": a.name, "b": b.name, "scale": lora._scale, "outputs_first": products[0].outputs_first}
        for product in products:
            with op.after(product.node, f"{label(product.node)}{_BRANCH}"):
                backwards = product.outputs_first != products[0].outputs_first
                total = op.Add(base := product.node.outputs[0], _branch(op, product, a, b, lora, backwards=backwards))
            op.interpose(base, total)
            total.producer().metadata_props[_MARK] = json.dumps(mark)  # type: ignore[union-attr]
    source.frozen_by_default = "only the adapters train"
    names = listing((weight.name for weight in chosen), most=4)
    source.notes.append(f"LoRA of rank {lora.rank} and scale {lora._scale:g} adapts {names}. Export merges it.")
    if shared := [weight.name for weight, products in chosen.items() if _read_elsewhere(weight, products)]:
        source.notes.append(f"Other nodes read {listing(shared)} unadapted, so export writes a merged copy beside it.")


def _layer(weight: ir.Value) -> str:
    return (weight.name or "").removesuffix(".weight")


def _chosen(source: Source, targets: Sequence[str]) -> dict[ir.Value, list[Product]]:
    found = [as_product(node) for node in source.model.graph.all_nodes()]
    fixed = {*source.added, *(name for name in source.constants if name not in targets)}
    products = [p for p in found if p is not None and p.weight.name not in fixed]
    if not products:
        raise Error("lora: the model has no MatMul or Gemm with a float matrix as its weight. Use train or freeze.")
    names = [{p.weight.name or "", _layer(p.weight), label(p.node)} for p in products]
    known = dict.fromkeys([*(p.weight.name or "" for p in products), *sorted(set().union(*names))])
    matched = matching("lora", targets, known, "weight or node of a MatMul or Gemm")
    chosen = defaultdict(list)
    for product, aliases in zip(products, names, strict=True):
        if aliases & matched:
            chosen[product.weight].append(product)
    return chosen


def _branch(op: Editor, product: Product, a: ir.Value, b: ir.Value, lora: LoRA, *, backwards: bool) -> ir.Value:
    """`backwards` is for a shared weight that this product reads the other way round than the first one does."""
    node, x = product.node, product.node.inputs[1 - product.side]
    if x is None:
        raise Error(f"lora: {label(node)!r} lacks an input.")
    if node.attributes.get_int(_TRANSPOSES[1 - product.side]):
        x = op.Transpose(x, perm=[1, 0])
    if lora.dropout:
        x = op.Dropout(x, np.float32(lora.dropout), np.bool_(True))
    if (scale := lora._scale * node.attributes.get_float("alpha", 1.0)) != 1:
        b = op.Mul(b, np.float32(scale))
    for factor in (b, a) if backwards else (a, b):
        if (product.side == 1) != backwards:
            factor = op.Transpose(factor, perm=[1, 0])
        if product.dtype != FLOAT:
            factor = op.Cast(factor, to=int(product.dtype))
        x = op.MatMul(x, factor) if product.side == 1 else op.MatMul(factor, x)
    return x


def _read_elsewhere(weight: ir.Value, products: Sequence[Product]) -> bool:
    adapted = {(product.node, product.side) for product in products}
    return any(use not in adapted for use in _final_uses(weight))


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int] | None]:
    """None stands for an output of the graph."""
    if value.is_graph_output():
        yield None
    for node, index in value.uses():
        if qualified_name(node) in _KEEPING_A_MATRIX:
            yield from _final_uses(node.outputs[0])
        elif qualified_name(node) not in SHAPE_READERS:
            yield node, index


def merge_adapters(model: ir.Model) -> ir.Model:
    """Folds each adapter into its weight, in place, which restores the graph as it was before it was adapted."""
    adapters = defaultdict(list)
    for add in [node for node in model.graph.all_nodes() if _MARK in node.metadata_props]:
        base = add.inputs[0]
        product = as_product(node) if base is not None and (node := base.producer()) else None
        if product is None:
            raise Error(f"The step's copy of the original model is damaged at the adapter {label(add)!r}.")
        adapters[product.weight, add.metadata_props[_MARK]].append((product, add))
    if not adapters:
        return model
    op = Editor(model)
    for (weight, mark), pairs in adapters.items():
        merged, products = _merged(weight, model.graph, **json.loads(mark)), [product for product, _ in pairs]
        if _read_elsewhere(weight, products):
            copy = op.initializer(f"{weight.name}.merged", merged)
            for product in products:
                _redirect(op, replace(product, weight=copy))
        else:
            weight.const_value = merged
        for product, add in pairs:
            op.substitute(total := add.outputs[0], product.node.outputs[0])
            remove_unread(total)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Constant" and f"{_BRANCH}/" in (node.name or ""):
            remove_unread(node.outputs[0])  # the switch of a Dropout, which inference mode has already cut off
    return model


def _merged(
    weight: ir.Value, graph: ir.Graph, *, a: str, b: str, scale: float, outputs_first: bool
) -> ir.TensorProtocol:
    """Computed when it is written, so that only one merged weight is in memory at a time."""
    base, down, up = weight.const_value, graph.initializers[a].const_value, graph.initializers[b].const_value
    assert base is not None and down is not None and up is not None

    def compute() -> ir.TensorProtocol:
        left, right = scale * up.numpy().astype(np.float64), down.numpy().astype(np.float64)
        exact = left @ right if outputs_first else right.T @ left.T
        exact += base.numpy()
        with np.errstate(over="ignore"):
            rounded = exact.astype(base.dtype.numpy(), order="C")
        if (np.isfinite(rounded) != np.isfinite(exact)).any():
            raise Error(f"{weight.name!r} with its adapter has outgrown the model's type, {base.dtype.name.lower()}.")
        return ir.Tensor(rounded, base.dtype)

    return ir.LazyTensor(compute, base.dtype, ir.Shape(base.shape.numpy()), name=weight.name)


def _redirect(op: Editor, product: Product) -> None:
    """Makes the product read its weight through views of its own."""
    old, value = product.node.inputs[product.side], product.weight
    with op.before(product.node, label(product.node)):
        for view in product.views:
            (value,) = op.emit(view.op_type, [value], view.attributes)
    product.node.replace_input_with(product.side, value)
    if old is not None:
        remove_unread(old)
