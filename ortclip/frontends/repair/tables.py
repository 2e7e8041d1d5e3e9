"""Tensors that come of a formula, told by their values. No training leaves numbers so regular."""

import math

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.frontends.repair import evidence
from ortclip.graph.traits import ELEMENTWISE

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 12, 64
_LEAST_GRID = 6
_ACTIVATIONS = {"Erf", "Tanh", "Sigmoid", "HardSigmoid", "Clip", "Relu"}
# Of GELU in its three forms, and of the hard sigmoid and swish.
_ACTIVATION_NUMBERS = (0.5, 2**0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1.702, 3, 6, 1 / 6, 1)


def is_fourier_basis(value: ir.Value) -> bool:
    """Whether the filters are cosines or sines of evenly rising frequency, under any window, as in an STFT or a DCT."""
    return any(_are_harmonics(rows[::step]) for rows in _as_matrices(value) for step in (1, 2))


def _are_harmonics(filters: Array) -> bool:
    """f(k-1) + f(k+1) = 2 cos(w) f(k). The first filter may be scaled, and the second half may hold the sines."""
    rows = filters[1 : len(filters) // 2][:_SAMPLED_ROWS, :: max(1, filters.shape[1] // _SAMPLED_COLUMNS)]
    if len(rows) < 5 or not np.isfinite(rows := rows.astype(np.float64)).all():
        return False
    largest, tolerance = np.abs(rows).max(), 1e-4 if filters.itemsize >= 4 else 2e-2
    rows = rows[:, np.abs(rows[1:-1]).max(axis=0) > 0.05 * largest]
    around, middle = rows[:-2] + rows[2:], rows[1:-1]
    factors = (around * middle).sum(axis=0) / (middle**2).sum(axis=0)
    fits = np.allclose(around, factors * middle, rtol=0, atol=tolerance * largest)
    return bool(fits and len(np.unique(factors.round(1))) > 2)


def is_filter_bank(value: ir.Value) -> bool:
    """Whether each filter is one band of positive weights, above the one before it, as mel filters are."""
    return any(map(_are_bands, _as_matrices(value)))


def _are_bands(filters: Array) -> bool:
    if not 8 <= len(filters) < filters.shape[1] or (filters[0] < 0).any() or (filters < 0).any():
        return False
    inside = filters[(filters > 0).any(axis=1)] > 0
    widths, starts = inside.sum(axis=1), inside.argmax(axis=1)
    ends = inside.shape[1] - inside[:, ::-1].argmax(axis=1)
    are_bands = len(inside) >= 8 and (ends - starts == widths).all() and (np.diff(starts) >= 0).all()
    return bool(are_bands and inside.mean() < 0.25 and widths[-1] > widths[0])


def _as_matrices(value: ir.Value) -> list[Array]:
    """The tensor as a matrix, both ways round."""
    data = np.squeeze(evidence.elements(value))
    return [data, data.T] if data.ndim == 2 else []


def is_grid(value: ir.Value) -> bool:
    """Whether it repeats a few whole or half numbers, as a detector's cells and strides do, or evenly spaced ones."""
    data = evidence.elements(value).astype(np.float64)
    levels = np.unique(data)
    if data.size < _LEAST_GRID or not 2 <= len(levels) <= data.size // 2 or not np.isfinite(levels).all():
        return False
    if (levels * 2 % 1 == 0).all() and np.abs(levels).max() > 1:
        return True
    gaps = np.diff(levels)
    return evidence.long_axes(value) > 1 and len(gaps) > 2 and bool(np.ptp(gaps) < 1e-3 * gaps[0])


def is_number_of_activation(value: ir.Value) -> bool:
    """Whether it is a well-known number, within an activation that is spelt out. A factor of 1 may be learnt."""
    data, nodes = evidence.elements(value), {node for node, _ in evidence.readers(value)}
    if data.size != 1 or not any(math.isclose(data.item(), known, rel_tol=1e-3) for known in _ACTIVATION_NUMBERS):
        return False
    if data.item() == 1 and any(node.op_type != "Add" for node in nodes):
        return False
    for _ in range(5):
        nodes = {node for node in nodes if node.op_type in ELEMENTWISE}
        nodes |= {other for node in nodes for other in (*node.successors(), *node.predecessors())}
    # Such an activation multiplies its argument by a function of it.
    has_gate = any(node.op_type == "Mul" and all(map(_is_computed, node.inputs)) for node in nodes)
    return has_gate and any(node.op_type in _ACTIVATIONS for node in nodes) and not _is_bias(value)


def _is_computed(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is None


def _is_bias(value: ir.Value) -> bool:
    sums = (node for node, _ in evidence.readers(value) if node.op_type == "Add")
    layers = (before for node in sums for before in node.predecessors() if before.op_type in evidence.MULTIPLYING)
    return any(len(layer.outputs[0].uses()) == 1 for layer in layers)
