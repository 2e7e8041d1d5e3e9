"""One layer of a recurrent network, with time along the first axis, as one ONNX node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset20

op: Any = opset20
aten = torch.ops.aten


def _layer(
    operator: Any,
    gates: Sequence[int],
    settings: Callable[[int], dict[str, Any]],
    x: Any,
    start: Any,
    weights: Sequence[Any],
    has_biases: bool,
    *_: Any,
) -> tuple[Any, ...]:
    """`gates` says where PyTorch keeps each of ONNX's gates."""
    state = list(start) if isinstance(start, Sequence) else [start]
    directions, size, count = state[0].shape[0], weights[0].shape[0] // len(gates), 4 if has_biases else 2
    if len(weights) != directions * count:
        raise NotImplementedError("ONNX has no LSTM with a projection")

    def stacked(index: int) -> Any:
        own = op.Concat(*(op.Unsqueeze(w, [0]) for w in weights[index::count]), axis=0)
        return op.Concat(*(op.Slice(own, [gate * size], [(gate + 1) * size], [1]) for gate in gates), axis=1)

    biases = op.Concat(stacked(2), stacked(3), axis=1) if has_biases else None
    direction = "bidirectional" if directions == 2 else "forward"
    y, *end = operator(
        x, stacked(0), stacked(1), biases, None, *state, hidden_size=size, direction=direction, **settings(directions)
    )
    return op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, directions * size]), *end


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: functools.partial(_layer, op.LSTM, (0, 3, 1, 2), lambda n: {}),
    aten.gru.input: functools.partial(_layer, op.GRU, (1, 0, 2), lambda n: {"linear_before_reset": 1}),
    aten.rnn_tanh.input: functools.partial(_layer, op.RNN, (0,), lambda n: {"activations": ["Tanh"] * n}),
    aten.rnn_relu.input: functools.partial(_layer, op.RNN, (0,), lambda n: {"activations": ["Relu"] * n}),
}
