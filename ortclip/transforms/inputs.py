"""Works out how each input of a step is fed: where its rows lie, and what stands for it if the data lacks it."""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from ortclip.backends.rewrites.fixed_sizes import Shapes
from ortclip.frontends.caches import TOKENS, mask_of
from ortclip.frontends.feeding import note_feeding
from ortclip.graph.dims import Dim, Symbol
from ortclip.graph.replay import origin
from ortclip.graph.tensor import Tensor
from ortclip.graph.traits import RECURRENT
from ortclip.losses import LossContext

# The name of the axis that a model of one row gets.
BATCH = "batch"
_POSITIONS = "position_ids"


def usual_row_axis(x: Tensor) -> int:
    """The first, unless another is named like a batch."""
    return next((axis for axis, dim in enumerate(x.dims) if "batch" in str(dim).lower()), 0)


def row_axes(inputs: Mapping[str, Tensor], graph: ir.Graph) -> dict[str, int]:
    """For each of a model's inputs that has rows, their axis. One that leads gives the size of the batch."""
    shaped = {name: x for name, x in inputs.items() if x.known_dims}
    if not shaped:
        return {}
    free = [x for x in shaped.values() if isinstance(x.dims[usual_row_axis(x)], Symbol)]
    named = [x for x in free if "batch" in str(x.dims).lower()]
    leader = next(iter(named or free or [x for x in shaped.values() if x.rank > 1] or shaped.values()))
    rows = leader.dims[usual_row_axis(leader)]
    lengths = {dim for x in free for dim in x.dims} - {rows}
    axes = {name: axis for name, x in shaped.items() if (axis := _row_axis(x, rows, lengths)) is not None}
    return axes | {name: 1 for name in _read_with_rows_second(graph) if name in shaped and shaped[name].rank == 3}


def _read_with_rows_second(graph: ir.Graph) -> Iterator[str]:
    """The sequences and first states that go straight into a recurrent layer."""
    for node in graph:
        if node.op_type in RECURRENT and not node.attributes.get_int("layout"):
            yield from (value.name or "" for value in (node.inputs[0], *node.inputs[5:7]) if value is not None)


def rows_of_one(inputs: Mapping[str, Tensor], axes: Mapping[str, int]) -> dict[str, int]:
    """If the model is fixed at one row, the axes that hold it. Inputs of other fixed sizes are shared by all rows."""
    sizes = {name: inputs[name].dims[axis] for name, axis in axes.items()}
    is_fixed = all(isinstance(size, int) for size in sizes.values()) and next(iter(sizes.values()), None) == 1
    return {name: axis for name, axis in axes.items() if is_fixed and sizes[name] == 1}


def sizes_of_the_model(model: ir.Model, shapes: Shapes | None) -> Shapes | None:
    """The shapes without the size of the batch, if that is for the step to give to a model of one row."""
    inputs = [value.shape for value in model.graph.inputs if value.shape and not value.is_initializer()]
    is_named = any(dim == BATCH for shape in inputs for dim in shape if not isinstance(dim, int))
    if not shapes or is_named or not inputs or inputs[0][0] != 1:
        return shapes
    return {name: size for name, size in shapes.items() if name != BATCH}


def shapes_as_in(step: ir.Model, model: ir.Model) -> Shapes | None:
    """The option that keeps a model at one row, if its step was."""
    sizes = {value.name: value.shape for value in step.graph.inputs}
    ones = ((sizes.get(value.name), value.shape) for value in model.graph.inputs)
    is_freed = any(b == 1 != a for new, old in ones for a, b in zip(new or (), old or (), strict=False))
    return None if is_freed else {BATCH: 1}


def _row_axis(x: Tensor, rows: Dim, lengths: Collection[Dim]) -> int | None:
    usual = usual_row_axis(x)
    if isinstance(x.dims[usual], Symbol):  # exporters often give each input's batch a name of its own
        return usual
    if x.dims[usual] == rows or (isinstance(rows, Symbol) and rows in x.dims):
        return x.dims.index(rows)
    # A recurrent state: [layers, batch, features].
    may_be_rows = x.rank == 3 and (x.dims[1] == rows or (isinstance(x.dims[1], Symbol) and x.dims[1] not in lengths))
    if may_be_rows and isinstance(x.dims[1], Symbol) == isinstance(rows, Symbol):
        return 1
    # Where all sizes are fixed, only a vector is sure not to be a batch of some other size.
    return usual if isinstance(rows, int) and x.rank > 1 else None


def note_rows(inputs: Mapping[str, Tensor], axes: Mapping[str, int]) -> None:
    for name, x in inputs.items():
        if x.known_dims and name not in axes:
            note_feeding(x.value, has_rows=False)
        elif x.known_dims and axes[name] != usual_row_axis(x):
            note_feeding(x.value, row_axis=axes[name])


def note_decoder(model: LossContext, has_cache: bool) -> None:
    """A decoder needs only tokens. Its mask, its positions and the labels of `causal_lm` follow from them."""
    shifted = [loss.labels for loss, *_ in model.compared if loss.name == "causal_lm"]
    sequences = {n: x for n, x in model.inputs.items() if len(x.known_dims or ()) == 2 + (model.members is not None)}
    others = [n for n, x in sequences.items() if not x.is_float and n not in (*shifted, _POSITIONS, mask_of(n))]
    tokens = next((name for name in TOKENS if name in sequences), others[0] if len(others) == 1 else None)
    if tokens is None or not (shifted or has_cache):
        return
    mask = mask_of(tokens) if mask_of(tokens) in sequences else None
    defaults = {mask_of(tokens): "ones", _POSITIONS: "positions", **dict.fromkeys(shifted, "tokens")}
    for name in (optional := [name for name in sequences if name in defaults and name != tokens]):
        note_feeding(sequences[name].value, default=defaults[name], tokens=tokens, mask=mask)
    if mask and any(origin(call.node)[0] == "com.microsoft::GroupQueryAttention" for call in model.op.calls):
        note_feeding(sequences[mask].value, padding=0)  # it only counts the ones
    if optional:
        model.notes.append(f"What a batch lacks of {', '.join(optional)} is derived from {tokens}.")
