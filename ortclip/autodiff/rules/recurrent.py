"""LSTM, GRU and RNN.

The forward node stays, for the runtime's fast kernel. Its gradient comes from differentiating one step of the cell:
a Scan recovers the states, a second carries their gradients back in time, and then the weights get theirs from
all steps at once, in large products.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ortclip.autodiff.registry import gradient, lowering
from ortclip.autodiff.walk import backward
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.tensor import INT64, Call, Tensor, Unsupported

_Activation = Callable[[Builder, Tensor], Tensor]
_Tensors = Sequence[Tensor]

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
class _Cell:
    """One direction of a layer. `projected` is the input times its weights, plus the input's bias."""

    operator: str
    recurrence: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[_Activation]
    attributes: dict[str, Any]

    def step(self, op: Builder, states: _Tensors, projected: Tensor, running: Tensor | None = None) -> list[Tensor]:
        """The next states. A row whose sequence has ended keeps its own."""
        cells: dict[str, Callable[..., list[Tensor]]] = {"RNN": self._plain, "GRU": self._gru, "LSTM": self._lstm}
        new = cells[self.operator](op, projected, *states)
        return new if running is None else [op.Where(running, a, b) for a, b in zip(new, states, strict=True)]

    def _gate(self, op: Builder, which: int, x: Tensor) -> Tensor:
        limit = self.attributes["clip"]
        return self.activations[which](op, x if limit is None else op.Clip(x, -limit, limit))

    def _plain(self, op: Builder, projected: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(op, 0, projected + op.Gemm(h, self.recurrence, self.bias, transB=1))]

    def _gru(self, op: Builder, projected: Tensor, h: Tensor) -> list[Tensor]:
        inputs, weights = shapes.split(op, projected, 3, 1), shapes.split(op, self.recurrence, 3, 0)
        biases = [None] * 3 if self.bias is None else shapes.split(op, self.bias, 3, 0)

        def recurrent(part: int, state: Tensor) -> Tensor:
            return op.Gemm(state, weights[part], biases[part], transB=1)

        update, reset = (self._gate(op, 0, inputs[part] + recurrent(part, h)) for part in (0, 1))
        memory = reset * recurrent(2, h) if self.attributes["linear_before_reset"] else recurrent(2, reset * h)
        return [(1 - update) * self._gate(op, 1, inputs[2] + memory) + update * h]

    def _lstm(self, op: Builder, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, candidate = shapes.split(op, projected + op.Gemm(h, self.recurrence, self.bias, transB=1), 4, 1)
        peepholes = None if self.peepholes is None else shapes.split(op, self.peepholes, 3, 0)

        def gate(part: int, cell: Tensor) -> Tensor:
            return self._gate(op, 0, gates[part] if peepholes is None else gates[part] + peepholes[part] * cell)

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
    """Runs `step(op, states, row)`, which returns the next states and a row of results shaped like them."""
    with op.subgraph("step") as body:
        carried = [body.input(body.unused_name("state"), x.dtype, x.dims) for x in states]
        row = [body.input(body.unused_name("row"), x.dtype, x.dims[1:]) for x in rows]
        following, results = step(body, carried, row)
        for tensor in (*following, *results):
            body.output(body.unused_name("result"), tensor)
    body.prune()
    attributes = {
        "body": body,
        "num_scan_inputs": len(rows),
        "scan_input_directions": [int(reverse)] * len(rows),
        "scan_output_directions": [int(reverse)] * len(states),
    }
    types = [Inferred(x.value.type, (*time, *x.dims)) for time in ((), rows[0].dims[:1]) for x in states]
    outputs = op.emit("Scan", [*states, *rows], attributes, types)
    return outputs[: len(states)], outputs[len(states) :]


def _through_time(
    op: Builder, cell: _Cell, initial: _Tensors, rows: _Tensors, dy: Tensor, d_final: _Tensors, reverse: bool
) -> tuple[_Tensors, _Tensors, _Tensors]:
    """The states before each step, the gradients of those after it, and the gradients of the initial ones."""

    def advance(body: Builder, states: _Tensors, row: _Tensors) -> tuple[_Tensors, _Tensors]:
        return cell.step(body, states, *row), states

    def retreat(body: Builder, later: _Tensors, row: _Tensors) -> tuple[_Tensors, _Tensors]:
        d_output, states, inputs = row[0], row[1 : 1 + len(later)], row[1 + len(later) :]
        d_new = [later[0] + d_output, *later[1:]]
        return backward(body, dict(zip(cell.step(body, states, *inputs), d_new, strict=True)), states), d_new

    _, history = _scan(op, advance, initial, rows, reverse)
    d_initial, d_history = _scan(op, retreat, d_final, [dy, *history, *rows], not reverse)
    return history, d_history, d_initial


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

    flat_x, per_direction = shapes.as_matrix(op, x), []
    for index, reverse in enumerate(directions):
        weights = [None if t is None else op.Gather(t, index) for t in (w, r, b, peepholes)]
        own_w, own_r, own_b, own_peepholes = weights
        assert own_w is not None and own_r is not None
        first = len(op.calls)
        biases = (None, None) if own_b is None else shapes.split(op, own_b, 2, 0)
        projected = op.Gemm(flat_x, own_w, biases[0], transB=1)
        setup = op.calls[first:]
        cell = _Cell(call.operator, own_r, biases[1], own_peepholes, activations[index * len(defaults) :], attributes)

        rows = [shapes.reshape(op, projected, shapes.shape(op, x, 0, 2), shapes.size(op, w, 1)), *running]
        initial, d_final = (
            [zeros if t is None else op.Gather(t, index) for t in ts] for ts in (given_states, d_finals)
        )
        steps = shapes.vector(op, shapes.size(op, x, 0), 1, 1)
        d_outputs = op.Expand(zeros, steps) if dy is None else op.Gather(dy, index, axis=1)
        history, d_history, d_initial = _through_time(op, cell, initial, rows, d_outputs, d_final, reverse)

        states, d_after, mask = ([shapes.as_matrix(op, t) for t in ts] for ts in (history, d_history, running))
        first = len(op.calls)
        seeds = dict(zip(cell.step(op, states, projected, *mask), d_after, strict=True))
        sources = [flat_x, *(t for t in weights if t is not None)]
        found = iter(backward(op, seeds, sources, setup + op.calls[first:]))
        dx, dw, dr, db, dp = (None if t is None else next(found) for t in (flat_x, *weights))
        per_direction.append((dx, dw, dr, db, None, *(*d_initial, None)[:2], dp))

    dxs, *others = zip(*per_direction, strict=True)
    stacked = (None if ts[0] is None else op.Concat(*(op.Unsqueeze(t, [0]) for t in ts), axis=0) for ts in others)
    return [shapes.reshape_like(op, reduce(op.Add, dxs), x), *stacked]
