"""Joins a model and its loss into one float32 graph of primitives, ready to be differentiated."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ortclip.autodiff import Lower, differentiable_ancestors
from ortclip.autodiff.gradient_types import widened
from ortclip.backends.registry import BACKENDS
from ortclip.errors import Error, listing
from ortclip.format.signature import LOSS_SCALE, PREFIX
from ortclip.frontends.caches import empty_caches
from ortclip.frontends.given_gradients import find_seed
from ortclip.frontends.repair.classifiers import expose_probabilities
from ortclip.frontends.source import Source
from ortclip.globs import matching
from ortclip.graph import shapes
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.dims import Dim, symbol
from ortclip.graph.modes import batch_norm_notes, for_training, normalizes_by_batch
from ortclip.graph.replay import Inputs, label
from ortclip.graph.tensor import DOUBLE, FLOAT, FLOAT_TYPES, Tensor, Unsupported, qualified_name
from ortclip.graph.traits import MATMULS, SHAPE_READERS
from ortclip.losses import Loss, LossContext, attach_losses
from ortclip.losses.base import BUILT_IN
from ortclip.losses.terms import LossTerm, joined, total
from ortclip.transforms.dynamic_batch import with_any_batch
from ortclip.transforms.forward import Forward, in_groups
from ortclip.transforms.inputs import BATCH, note_decoder, note_rows, row_axes, rows_of_one
from ortclip.transforms.settings import Settings


@dataclass
class Objective:
    """Weights are float32 inputs of this graph, so that nothing built from it can assume their values."""

    op: Builder
    loss: Tensor
    # The means that the loss is the sum of. There are several only if their counts can be out of proportion.
    terms: list[LossTerm]
    batch: dict[str, Tensor]
    # By the name of the model's initializer.
    weights: dict[str, Tensor]
    new_statistics: dict[str, Tensor]
    # The namespaces whose nodes must stay in float32.
    wide: set[str]
    classes: dict[str, int | None]
    notes: list[str]
    losses: Sequence[Loss]
    attached: LossContext
    # For a graph with its own backward pass: its gradients, and the input that scales them, if there can be one.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    scale: Tensor | None = None

    def reached(self) -> list[str]:
        """The weights that get a gradient."""
        reachable = differentiable_ancestors([self.loss])
        weights = [name for name, x in self.weights.items() if x in reachable and name not in self.new_statistics]
        return list(self.gradients) or weights


class _Model(Lower):
    """Lowers the model, threading the running statistics and scaling the seed of its own backward pass."""

    def __init__(self, model: ir.Model, trainable: Sequence[str]) -> None:
        super().__init__(Builder("objective", model.opset_imports[""]), {})
        self.op.graph.opset_imports.update(model.opset_imports)
        self.graph = graph = model.graph
        # Until the rows are there, batch statistics cannot be spelt out.
        self.keeps_batch_norm = False
        self.backward_nodes: set[ir.Node] = set()
        self.seed: ir.Value | None = None
        self.scale: Tensor | None = None
        running = (value for node in graph if normalizes_by_batch(node) for value in node.inputs[3:])
        self.statistics = {value.name or "": value for value in running if value is not None and value.is_initializer()}
        self.weights = {name: self._weight(graph.initializers[name]) for name in (*trainable, *self.statistics)}

    def traced(self, *, for_any_batch: bool = False) -> Forward:
        batch, graph = self._bind_batch(), self.graph
        axes = row_axes(batch, graph)
        if for_any_batch and (ones := rows_of_one(batch, axes)):
            axes, self.keeps_batch_norm = ones, True
        outputs = dict(zip((value.name or "" for value in graph.outputs), self.inline(graph), strict=True))
        inner = {v.name: self[v] for node in graph for v in node.outputs if v.name and v in self.bound}
        statistics = {name: self.op.cast(self[value], FLOAT) for name, value in self.statistics.items()}
        return Forward(self.op, batch, axes, self.weights, statistics, outputs, inner)

    def _bind_batch(self) -> dict[str, Tensor]:
        batch = {}
        for value in self.graph.inputs:
            name, dims = value.name or "", declared_dims(value)
            if value is self.seed and dims is not None and set(dims) <= {1}:
                one = self.op.constant(1, DOUBLE if value.dtype == DOUBLE else FLOAT)
                self.bound[value] = self.op.Expand(one, dims)
            elif not value.is_initializer():
                if not isinstance(value.type, ir.TensorType) or name.startswith(PREFIX):
                    raise Error(f"The input {name!r} must be a tensor whose name does not start with {PREFIX!r}.")
                # NumPy hosts cannot pass bfloat16.
                dtype = FLOAT if value.type.dtype == ir.DataType.BFLOAT16 else value.type.dtype
                batch[name] = self.op.input(name, dtype, dims)
                self.bound[value] = widened(self.op, batch[name])
        if self.seed is not None and self.seed.producer() is None:
            self.bound[self.seed] = self._scaled(self[self.seed])
        return batch

    def namespace(self, node: ir.Node) -> str:
        namespace = super().namespace(node)
        return namespace.replace("forward", "backward", 1) if node in self.backward_nodes else namespace

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        by_batch = normalizes_by_batch(node) and node.graph is self.graph
        results = self.copy(node, inputs) if by_batch and self.keeps_batch_norm else super().apply(node, inputs)
        if by_batch:
            if len(results) < 3 or inputs[0] is None or inputs[0].known_dims is None:
                raise Error(f"BatchNormalization {label(node)!r} needs an input of known rank. Declare input shapes.")
            for running, updated in zip(node.inputs[3:], results[1:], strict=True):
                if running is not None and running.name in self.statistics:
                    self.bound[running] = updated  # a layer that runs twice updates them twice
        return [self._scaled(x) if value is self.seed else x for value, x in zip(node.outputs, results, strict=False)]

    def _weight(self, value: ir.Value) -> Tensor:
        master = self.op.input(self.op.unused_name(f"{PREFIX}weight"), FLOAT, declared_dims(value))
        self.bound[value] = self.op.cast(master, DOUBLE) if value.dtype == DOUBLE else master
        return master

    def _scaled(self, seed: Tensor) -> Tensor:
        self.scale = self.op.input(LOSS_SCALE, FLOAT, ())
        with self.op.scope("loss_scale"):
            return seed * self.op.cast(self.scale, seed.dtype)


class _LossFunction(Lower):
    def namespace(self, node: ir.Node) -> str:
        return "loss"


def trace_objective(
    source: Source, trainable: Sequence[str], settings: Settings, fed: Collection[str] = ()
) -> Objective:
    """Inputs that are to be `fed` stay inputs, even if they hold a cache."""
    if source.gradients and settings.batch_norm is not None:
        raise Error("batch_norm cannot change a graph that has its own backward pass. Leave it out.")
    modern = for_training(source.model, settings.batch_norm)
    caches = [] if source.gradients else empty_caches(modern, fed)
    class_notes = expose_probabilities(modern)
    graph, notes = modern.graph, list[str]()
    for node in filter(normalizes_by_batch, graph) if source.biased_variance else ():
        node.attributes["biased"] = ir.AttrInt64("biased", 1)
    model = _Model(modern, trainable)
    gradients = {name: source.gradients[name] for name in trainable if name in source.gradients}
    if source.gradients and len(gradients) < len(trainable):
        raise Error(f"train: the graph has no gradient for {listing(n for n in trainable if n not in gradients)}.")
    losses = settings.loss
    if gradients:
        if settings.recompute is not None:
            raise Error("recompute needs ortclip's own backward pass, and this graph brings its own.")
        loss_output = _own_loss(source, settings.loss)
        losses = [] if loss_output is None else [Loss(loss_output)]
        known_seed = graph.initializers.get(source.seed or "")
        model.seed = known_seed or find_seed(graph, list(gradients.values()), loss_output, settings.seed)
        model.backward_nodes = set(graph) - ancestors(v for v in graph.outputs if v.name == loss_output)
    size = None if source.gradients else _size_of_freed_batch(settings)
    forward = model.traced(for_any_batch=size is not None)
    if size is not None and model.keeps_batch_norm:
        try:
            forward = _freed(forward, size, losses, notes)
        except Unsupported as reason:
            notes.append(f"Warning: every batch must have one row, as the model does: {reason}. Use accumulate.")
            forward = (model := _Model(modern, trainable)).traced()
    if any(loss.name in ("contrastive", "cosent") and loss.labels not in forward.outputs for loss in losses):
        forward = in_groups(forward)
    op, batch, axes, outputs = forward.op, forward.batch, forward.axes, forward.outputs
    note_rows(batch, axes)
    attached = LossContext(
        op, batch, outputs, _LossFunction, forward.inner, forward.rows, forward.members, forward.parts, notes=notes
    )
    means = attach_losses(attached, losses) if losses else [LossTerm(op.constant(0.0), op.constant(1.0))]
    if caches:
        attached.notes.append(f"The step reads whole sequences, so it needs no {listing(caches, most=2)}.")
    note_decoder(attached, bool(caches))
    with op.scope("loss"):
        terms = joined(means, rows := _rows(op, batch, axes))
        loss = total(term.mean for term in terms)
    if len(terms) > 1 and gradients:  # its own backward pass cannot be taken apart
        terms = [LossTerm(loss, op.constant(1.0))]
    if settings.accumulate > 1 and len(terms) > 1:
        attached.notes.append(f"Accumulating takes a backward pass for each of the {len(terms)} counts in the loss.")
    elif settings.accumulate > 1 and not terms[0].is_counted:
        terms = [LossTerm(loss, rows)]
    attached.notes += class_notes + ([] if gradients else batch_norm_notes(modern, settings.batch_norm))
    if not losses:
        attached.notes.append("The graph has no scalar output, so the step reports a loss of 0.")
    if model.seed is not None:
        attached.notes.append(f"The loss scale enters the backward pass at {model.seed.name!r}.")
    return Objective(
        op,
        loss,
        terms,
        batch,
        forward.weights,
        forward.new_statistics,
        {"loss"} | _kept_wide(model, settings.keep_fp32) | _without_parameters(model, source),
        attached.classes,
        attached.notes,
        losses,
        attached,
        {name: _checked_gradient(op, name, outputs[output], model.weights[name]) for name, output in gradients.items()},
        model.scale,
    )


def _size_of_freed_batch(settings: Settings) -> Dim | None:
    """For a model that is fixed at one row. None if it is to stay so."""
    if settings.shapes:
        return size if isinstance(size := settings.shapes.get(BATCH), int) and size > 1 else None
    return None if settings.target and BACKENDS[settings.target].compiles else symbol(BATCH)


def _freed(one: Forward, size: Dim, losses: Sequence[Loss], notes: list[str]) -> Forward:
    named = {name for loss in losses for name in (loss.output, *map(loss.settings.get, ("lengths", "label_lengths")))}
    inner = {name: x for name, x in one.inner.items() if name in named - one.outputs.keys()}
    single = {name: x for name, x in one.outputs.items() if x.is_float and x.known_dims is not None}
    single = {name: x for name, x in single.items() if set(x.dims) <= {1}}
    # A scalar that a built-in loss compares with labels is a prediction. Any other is taken for a loss.
    may_read_any = any(loss.title not in BUILT_IN for loss in losses)
    averaged = [
        name
        for name, x in single.items()
        if any(loss.name == name for loss in losses) or (may_read_any and not x.rank and name not in named)
    ]
    return with_any_batch(replace(one, inner=inner), size, averaged, notes)


def _rows(op: Builder, batch: Mapping[str, Tensor], axes: Mapping[str, int]) -> Tensor:
    """The weight of a micro-batch whose loss has no count."""
    for name, axis in axes.items():
        return shapes.element_count(op, batch[name], [axis], FLOAT)
    return op.constant(1.0)


def _own_loss(source: Source, losses: Sequence[Loss]) -> str | None:
    """The output that a graph's own backward pass differentiates."""
    others = {v.name or "": v for v in source.model.graph.outputs if v.name not in source.gradients.values()}
    if list(losses) == [Loss()]:
        floats = {name: value.shape for name, value in others.items() if value.dtype in FLOAT_TYPES}
        scalars = [name for name, shape in floats.items() if shape is not None and all(dim == 1 for dim in shape)]
        return "loss" if "loss" in floats else next(iter(scalars), None)
    if len(losses) > 1 or losses[0] != Loss(losses[0].title) or losses[0].title not in others:
        raise Error(
            f"This graph computes its own gradients, so loss can only name one of its outputs: {listing(others)}."
        )
    return losses[0].title


def _checked_gradient(op: Builder, name: str, gradient: Tensor, weight: Tensor) -> Tensor:
    """Reshaping fails on a wrong size, where the update would broadcast in silence."""
    sizes = gradient.static_dims
    if not gradient.is_float or (
        sizes is not None and [n for n in sizes if n != 1] != [n for n in weight.dims if n != 1]
    ):
        raise Error(f"The gradient {gradient} does not fit the parameter {name!r} of shape {list(weight.dims)}.")
    with op.scope(f"backward/{name}"):
        return op.cast(gradient if sizes == weight.dims else op.Reshape(gradient, weight.static_dims), FLOAT)


def _without_parameters(model: _Model, source: Source) -> set[str]:
    """The products that no parameter feeds, trained or frozen. Rotary angles and spectra need all their digits."""
    constants = {} if source.gradients else source.constants
    fed = {
        value
        for name, value in model.graph.initializers.items()
        if name in model.weights or (name not in constants and _may_be_weight(value))
    }
    products = set()
    for node in model.graph:
        operands = node.inputs[:1] if node.op_type == "CastLike" else reads(node)
        if node.op_type not in SHAPE_READERS and any(x in fed for x in operands):
            fed.update(node.outputs)
        elif node.op_type in MATMULS:
            products.add(model.namespace(node))
    return products


def _may_be_weight(value: ir.Value) -> bool:
    is_quantized = value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth <= 8
    return is_quantized or value.dtype in FLOAT_TYPES


def _kept_wide(model: _Model, patterns: Sequence[str]) -> set[str]:
    nodes = [(node, {label(node), qualified_name(node)}) for node in model.graph.all_nodes()]
    known = dict.fromkeys(name for _, names in nodes for name in sorted(names))
    chosen = matching("keep_fp32", patterns, known, "node or operator type")
    return {model.namespace(node) for node, names in nodes if names & chosen}
