"""LSTM, GRU and RNN.

The forward node stays, for the runtime's fast kernel. Its gradient comes from differentiating one step of the cell:
a Scan replays the layer and keeps its gates, a second carries their gradients back in time, and then the weights get
theirs from all steps at once, in large matmuls. So each Scan has one matmul for each of the cell's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.reverse_mode import backward
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import INT64, Call, Tensor, Unsupported

# On a layer's node: the names of the Scans that replay it, one a line. A backend may take its outputs from those.
REPLAYED_BY = "ortclip.replayed_by"

_Activation = Callable[[Builder, Tensor], Tensor]
_Tensors = Sequence[Tensor]
# affine(state, weights, addend) is state · weightsᵀ + addend.
_Affine = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# The parameters that each activation takes from the node's lists, with their defaults.
# None is where the runtime's default is not the standard's.
_ACTIVATIONS: dict[str, dict[str, float | None]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": None, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": None, "beta": None},
    "ThresholdedRelu": {"alpha": None},
}


def _activation(given: str, parameters: dict[str, Iterator[float]]) -> _Activation:
    name = next((name for name in _ACTIVATIONS if name.lower() == given.lower()), None)
    if name is None:
        raise Unsupported(f"its activation {given!r} is unknown")
    own: dict[str, float] = {}
    for key, default in _ACTIVATIONS[name].items():
        if (value := next(parameters[key], default)) is None:
            raise Unsupported(f"its activation {name} needs a value in activation_{key}")
        own[key] = value
    if name == "Affine":
        return lambda _, x: own["alpha"] * x + own["beta"]
    if name == "ScaledTanh":
        return lambda op, x: own["alpha"] * op.Tanh(own["beta"] * x)
    return lambda op, x: op.emit(name, [x], own)[0]


@dataclass(frozen=True)
class _RnnCell:
    """One direction of a layer. A GRU has two matmuls, the second for its candidate, and the others have one."""

    operator: str
    weights: _Tensors
    # What a GRU adds before it resets.
    inner_bias: Tensor | None
    peepholes: _Tensors
    activations: Sequence[_Activation]
    attributes: dict[str, Any]

    def step(self, op: Builder, affine: _Affine, states: _Tensors, row: _Tensors) -> list[Tensor]:
        """The next states. `row` has the input's share of each matmul, and then perhaps which sequences still run."""
        cells: dict[str, Callable[..., list[Tensor]]] = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}
        new = cells[self.operator](op, affine, *row[: len(self.weights)], *states)
        for running in row[len(self.weights) :]:
            new = [op.Where(running, a, b) for a, b in zip(new, states, strict=True)]
        return new

    def _gate(self, op: Builder, which: int, x: Tensor) -> Tensor:
        limit = self.attributes["clip"]
        return self.activations[which](op, x if limit is None else op.Clip(x, -limit, limit))

    def _plain(self, op: Builder, affine: _Affine, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(op, 0, affine(h, self.weights[0], x))]

    def _gru(self, op: Builder, affine: _Affine, x_gates: Tensor, x: Tensor, h: Tensor) -> list[Tensor]:
        update, reset = shapes.split(op, self._gate(op, 0, affine(h, self.weights[0], x_gates)), 2, 1)
        if self.attributes["linear_before_reset"]:
            candidate = x + reset * affine(h, self.weights[1], self.inner_bias)
        else:
            candidate = affine(reset * h, self.weights[1], x)
        return [(1 - update) * self._gate(op, 1, candidate) + update * h]

    def _lstm(self, op: Builder, affine: _Affine, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, candidate = shapes.split(op, affine(h, self.weights[0], x), 4, 1)

        def gate(part: int, cell: Tensor) -> Tensor:
            return self._gate(op, 0, gates[part] + self.peepholes[part] * cell if self.peepholes else gates[part])

        admit = gate(0, c)
        c = (1 - admit if self.attributes["input_forget"] else gate(2, c)) * c + admit * self._gate(op, 1, candidate)
        return [gate(1, c) * self.activations[2](op, c), c]


def _scan(
    op: Builder,
    step: Callable[[Builder, _Tensors, _Tensors], tuple[_Tensors, _Tensors]],
    states: _Tensors,
    rows: _Tensors,
    reverse: bool,
) -> tuple[_Tensors, _Tensors]:
    """Runs `step(op, states, row)`, which returns the next states and a row of results, to be stacked."""
    with op.subgraph("step") as body:
        carried = [body.input(body.unused_name("state"), x.dtype, x.dims) for x in states]
        inner = {x: body.input(body.unused_name("row"), x.dtype, x.dims[1:]) for x in dict.fromkeys(rows)}
        following, results = step(body, carried, [inner[x] for x in rows])
        distinct = list(dict.fromkeys(results))
        for tensor in (*following, *distinct):
            body.output(body.unused_name("result"), tensor)
    body.prune()
    for x in [x for x in list(inner)[1:] if not inner[x].value.uses()]:  # it would only be kept in memory
        body.graph.inputs.remove(inner.pop(x).value)
    attributes = {
        "body": body,
        "num_scan_inputs": len(inner),
        "scan_input_directions": [int(reverse)] * len(inner),
        "scan_output_directions": [int(reverse)] * len(distinct),
    }
    types = [Inferred(x.value.type, x.dims) for x in states]
    types += [Inferred(y.value.type, (rows[0].dims[0], *y.dims)) for y in distinct]
    outputs = op.emit("Scan", [*states, *inner], attributes, types)
    return outputs[: len(states)], [outputs[len(states) + distinct.index(y)] for y in results]


def _replay(op: Builder, cell: _RnnCell, initial: _Tensors, rows: _Tensors, reverse: bool) -> list[_Tensors]:
    """For all steps: the states before them, their matmuls' operands, and their matmuls' results."""

    def advance(body: Builder, states: _Tensors, row: _Tensors) -> tuple[_Tensors, _Tensors]:
        operands, matmuls = [], []

        def affine(state: Tensor, weights: Tensor, addend: Tensor | None) -> Tensor:
            operands.append(state)
            matmuls.append(body.Gemm(state, weights, addend, transB=1))
            return matmuls[-1]

        return cell.step(body, affine, states, row), [*states, *operands, *matmuls]

    _, kept = _scan(op, advance, initial, rows, reverse)
    return _in_parts(kept, initial, cell.weights, cell.weights)


def _back_in_time(
    op: Builder, cell: _RnnCell, history: _Tensors, matmuls: _Tensors, rows: _Tensors, seeds: _Tensors, reverse: bool
) -> list[_Tensors]:
    """`seeds` are the gradients of the outputs and of the last states.

    Returns those of the first states, and for all steps those of the matmuls, the input's shares and the peepholes.
    """

    def retreat(body: Builder, later: _Tensors, row: _Tensors) -> tuple[_Tensors, _Tensors]:
        (d_output,), states, kept, inputs = _in_parts(row, [None], history, matmuls, rows)
        stand_ins: dict[Call | None, Call] = {}

        def affine(state: Tensor, weights: Tensor, addend: Tensor | None) -> Tensor:
            """The matmul is differentiated, but its result is there already."""
            call, result = body.Gemm(state, weights, addend, transB=1).producer, kept[len(stand_ins)]
            assert call is not None
            stand_ins[call] = replace(call, outputs=(result,))
            return result

        new = cell.step(body, affine, states, inputs)
        d_new = dict(zip(new, [later[0] + d_output, *later[1:]], strict=True))
        sources = [*states, *kept, *inputs[: len(kept)], *cell.peepholes]
        found = backward(body, d_new, sources, [stand_ins.get(call, call) for call in body.calls])
        return found[: len(states)], found[len(states) :]

    d_initial, stacked = _scan(op, retreat, seeds[1:], [seeds[0], *history, *matmuls, *rows], not reverse)
    return [d_initial, *_in_parts(stacked, matmuls, matmuls, cell.peepholes)]


def _in_parts(tensors: _Tensors, *like: Sequence[object]) -> list[_Tensors]:
    rest = iter(tensors)
    return [[next(rest) for _ in part] for part in like]


def _by_matmul(op: Builder, operator: str, x: Tensor) -> _Tensors:
    """The rows of a weight or a bias that belong to each of the cell's matmuls."""
    if operator != "GRU":
        return [x]
    *gates, candidate = shapes.split(op, x, 3, 0)
    return [op.Concat(*gates, axis=0), candidate]


def _biases(
    op: Builder, operator: str, b: Tensor | None, is_inside: bool
) -> tuple[Sequence[Tensor | None], Tensor | None]:
    """What is added to the input's share of each matmul, and what a GRU adds before it resets."""
    if b is None:
        return [None, None], None
    outer, inner = (_by_matmul(op, operator, half) for half in shapes.split(op, b, 2, 0))
    if is_inside:
        return [outer[0] + inner[0], outer[1]], inner[1]
    return [first + second for first, second in zip(outer, inner, strict=True)], None


@lowering("LSTM", "GRU", "RNN")
def time_first(op: Builder, *inputs: Tensor | None, layout: int, operator: str, **attributes: Any) -> _Tensors | None:
    """The runtime has no kernel for the layout with the batch first."""
    if not layout:
        return None
    swapped = [shapes.swap_axes(op, x, 0, 1) if x is not None and i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    y, *final = op.emit(operator, swapped, attributes, 3 if operator == "LSTM" else 2)
    return op.Transpose(y, perm=[2, 0, 1, 3]), *(shapes.swap_axes(op, state, 0, 1) for state in final)


@gradient("LSTM", "GRU", "RNN", several_outputs=True)
def recurrent(
    op: Builder,
    dys: tuple[Tensor | None, ...],
    ys: tuple[Tensor, ...],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    call: Call,
    direction: str,
    **attributes: Any,
) -> list[Tensor | None]:
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    defaults = _DEFAULT_ACTIVATIONS[call.operator]
    parameters = {key: iter(attributes[f"activation_{key}"] or ()) for key in ("alpha", "beta")}
    activations = [_activation(name, parameters) for name in attributes["activations"] or defaults * 2]
    given_states = [h, c] if call.operator == "LSTM" else [h]
    dy, *d_finals = (*dys, None, None)[: 1 + len(given_states)]
    zeros = shapes.full(op, shapes.vector(op, shapes.size(op, x, 1), shapes.size(op, r, 2)), 0, x.dtype)
    running = []
    if lengths is not None:
        lengths = op.Unsqueeze(op.cast(lengths, INT64), [1])
        running = [op.Unsqueeze(shapes.positions(op, shapes.size(op, x, 0)), [1, 2]) < lengths]
        d_finals = [None if d is None else op.Where(lengths > 0, d, 0) for d in d_finals]
        dy = None if dy is None else op.Where(op.Unsqueeze(running[0], [1]), dy, 0)

    flat_x, per_direction, replays = shapes.as_matrix(op, x), [], []
    for index, reverse in enumerate(directions):
        weights = [None if t is None else op.Gather(t, index) for t in (w, r, b, peepholes)]
        own_w, own_r, own_b, own_peepholes = weights
        assert own_w is not None and own_r is not None
        first = len(op.calls)
        biases, inner_bias = _biases(op, call.operator, own_b, bool(attributes.get("linear_before_reset")))
        parts = _by_matmul(op, call.operator, own_w)
        shares = [op.Gemm(flat_x, part, bias, transB=1) for part, bias in zip(parts, biases, strict=False)]
        cell = _RnnCell(
            call.operator,
            _by_matmul(op, call.operator, own_r),
            inner_bias,
            () if own_peepholes is None else shapes.split(op, own_peepholes, 3, 0),
            activations[index * len(defaults) :],
            attributes,
        )
        setup = op.calls[first:]

        rows = [*(shapes.reshape(op, t, shapes.shape(op, x, 0, 2), shapes.size(op, t, 1)) for t in shares), *running]
        initial, d_final = (
            [zeros if t is None else op.Gather(t, index) for t in ts] for ts in (given_states, d_finals)
        )
        steps = shapes.vector(op, shapes.size(op, x, 0), 1, 1)
        d_outputs = op.Expand(zeros, steps) if dy is None else op.Gather(dy, index, axis=1)
        history, operands, matmuls = _replay(op, cell, initial, rows, reverse)
        replays += [scan.node.name or "" for scan in [history[0].producer] if scan is not None]
        d_initial, d_matmuls, d_shares, d_peepholes = _back_in_time(
            op, cell, history, matmuls, rows, [d_outputs, *d_final], reverse
        )

        operands, d_matmuls, d_shares = (
            [shapes.as_matrix(op, t) for t in ts] for ts in (operands, d_matmuls, d_shares)
        )
        seeds = dict(zip(shares, d_shares, strict=True))
        seeds |= {t: op.Gemm(d, h, transA=1) for t, d, h in zip(cell.weights, d_matmuls, operands, strict=True)}
        seeds |= {t: op.ReduceSum(d, [0], keepdims=0) for t, d in zip(cell.peepholes, d_peepholes, strict=True)}
        if inner_bias is not None:
            seeds[inner_bias] = op.ReduceSum(d_matmuls[1], [0], keepdims=0)
        found = iter(backward(op, seeds, [flat_x, *(t for t in weights if t is not None)], setup))
        dx, dw, dr, db, dp = (None if t is None else next(found) for t in (flat_x, *weights))
        per_direction.append((dx, dw, dr, db, None, *(*d_initial, None)[:2], dp))

    call.node.metadata_props[REPLAYED_BY] = "\n".join(replays)
    dxs, *others = zip(*per_direction, strict=True)
    stacked = (None if ts[0] is None else op.Concat(*(op.Unsqueeze(t, [0]) for t in ts), axis=0) for ts in others)
    return [shapes.reshape_like(op, reduce(op.Add, dxs), x), *stacked]
