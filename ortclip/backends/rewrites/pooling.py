"""Pooling whose padding is a node of its own.

cuDNN and MIOpen are given only the leading pads of an AveragePool, and no dilation. The providers' own MaxPool moves a
dilated window that starts in the padding off its grid.
"""

import functools
import itertools
import math
import operator

import numpy as np
import onnx_ir as ir

from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.splice import rewrite
from ortclip.graph.tensor import Tensor

_END = 2**31 - 1


def _is_dilated(node: ir.Node) -> bool:
    return max(node.attributes.get_ints("dilations", [1])) > 1


def _pads_itself(node: ir.Node) -> bool:
    return node.attributes.get_string("auto_pad", "").startswith("SAME")


def is_dilated_and_padded(node: ir.Node) -> bool:
    return _is_dilated(node) and (_pads_itself(node) or any(node.attributes.get_ints("pads", ())))


def pads_unevenly(node: ir.Node) -> bool:
    pads = list(node.attributes.get_ints("pads", ()))
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def _is_irregular(node: ir.Node) -> bool:
    return pads_unevenly(node) or _is_dilated(node) or _pads_itself(node) or bool(node.attributes.get_int("ceil_mode"))


class PoolWindows:
    """The padding before and after each axis, and how far the last window of `ceil_mode` reaches `beyond` that."""

    def __init__(self, op: Builder, node: ir.Node, x: Tensor) -> None:
        self.op, self.kernel = op, np.array(node.attributes["kernel_shape"].value)
        count, sizes = len(self.kernel), shapes.shape(op, x, 2)
        self.strides = np.array(node.attributes.get_ints("strides", [1] * count))
        self.dilations = np.array(node.attributes.get_ints("dilations", [1] * count))
        self.spans = self.dilations * (self.kernel - 1) + 1
        self.taps = np.array(list(itertools.product(*map(range, self.kernel)))) * self.dilations
        strides, spans = self.strides, self.spans
        pads = np.array(node.attributes.get_ints("pads", [0] * 2 * count))
        self.before, self.after, self.beyond = map(op.constant, (pads[:count], pads[count:], pads[:count] * 0))
        if _pads_itself(node):
            total = op.Max((sizes - 1) / strides * strides + spans - sizes, 0)
            halves = total / 2, total - total / 2
            self.before, self.after = halves if node.attributes["auto_pad"].value == "SAME_UPPER" else halves[::-1]
        elif node.attributes.get_int("ceil_mode"):
            room = sizes + (pads[:count] + pads[count:] - spans)
            last = op.Min((room + (strides - 1)) / strides, (sizes + (pads[:count] - 1)) / strides)
            self.beyond = op.Max(last * strides - room, 0)

    def padded(self, x: Tensor, before: Tensor, after: Tensor, value: float) -> Tensor:
        return self.op.Pad(x, shapes.vector(self.op, 0, 0, before, 0, 0, after), value)

    def means(self, x: Tensor) -> Tensor:
        op, strides = self.op, self.strides
        if self.dilations.max() == 1:
            return op.AveragePool(x, kernel_shape=self.kernel.tolist(), strides=strides.tolist())
        taps, axes, share = self.taps, list(range(2, 2 + len(strides))), x / len(self.taps)
        slices = (op.Slice(share, tap, np.where(tap < taps[-1], tap - taps[-1], _END), axes, strides) for tap in taps)
        return functools.reduce(operator.add, slices)


@rewrite("AveragePool", when=_is_irregular)
def padded_average_pool(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    w = PoolWindows(op, node, x)
    ones = shapes.full(op, shapes.vector(op, 1, 1, shapes.shape(op, x, 2)), 1, x.dtype)
    counts_padding = node.attributes.get_int("count_include_pad", 0)
    ones = w.padded(op.assume(ones, (1, 1, *x.dims[2:])), w.before, w.after, counts_padding)
    counted = w.padded(ones, op.constant(w.kernel * 0), w.beyond, 0)
    return w.means(w.padded(x, w.before, w.after + w.beyond, 0)) / w.means(counted)


@rewrite("MaxPool", when=lambda node: len(node.outputs) == 1 and is_dilated_and_padded(node))
def padded_max_pool(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    w = PoolWindows(op, node, x)
    lowest = -math.inf if x.is_float else np.iinfo(x.dtype.numpy()).min
    window = {name: node.attributes.get(name) for name in ("kernel_shape", "strides", "dilations")}
    return op.MaxPool(w.padded(x, w.before, w.after + w.beyond, lowest), **window)
