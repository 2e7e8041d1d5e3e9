"""One kernel for a Scan whose body is a recurrent cell, forward or backward. The body becomes a program for it."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.backends.cpu.elementwise import OPERATIONS, operation_of
from ortclip.backends.cpu.matmul import is_unscaled
from ortclip.files import Array
from ortclip.fusion.canonical.equalities import declared_as
from ortclip.fusion.patterns.nodes import dims_of, is_a, is_float32, operands_of
from ortclip.fusion.regions import Declined, Region, stage_of
from ortclip.graph.replay import describe
from ortclip.graph.tensor import BOOL, FLOAT, Call, Tensor, qualified_name
from ortclip.graph.traits import ROUNDED, constant_of

# As in recurrent_cell.c.
_MOST_STEPS, _MOST_STATES = 160, 8
_OWN_STEPS = ("State", "Row", "Fixed", "MatMul", "Weights", "Part", "Blank", "Place", "Keep", "Stack")
_CODES = {name: code for first, names in ((0, OPERATIONS), (64, _OWN_STEPS)) for code, name in enumerate(names, first)}


class RecurrentCell(Region):
    def operands(self) -> Sequence[ir.Value | Array | list[int]]:
        body = self.nodes[0].attributes["body"].as_graph()
        return [self.settings or [], *(np.array(constant_of(x)) if x.graph is body else x for x in self.inputs)]


def recurrent_cell(call: Call, threads: int) -> RecurrentCell:
    if not _is_over_rows(scan := call.node, call.inputs):
        raise Declined("its states are not float32 matrices with the rows of a batch")
    cell = _Cell(scan)
    table = [threads, cell.states, *itertools.chain(*cell.steps)]
    return RecurrentCell(nodes=[scan], inputs=cell.inputs, outputs=scan.outputs, settings=table)


def _is_over_rows(scan: ir.Node, given: Sequence[Tensor | None]) -> bool:
    """Whether time is the first axis, and all that it is given has the same rows. The gradient rules see to that."""
    inputs, states = operands_of(scan), len(scan.inputs) - scan.attributes.get_int("num_scan_inputs", 0)
    if any(any(scan.attributes.get_ints(f"scan_{side}_axes", ())) for side in ("input", "output")):
        return False
    ranks = [len(dims_of(x) or ()) for x in inputs]
    if ranks != [2] * states + [3] * (len(scan.inputs) - states) or states > _MOST_STATES:
        return False
    is_same = len({declared_as(x.dims[-2]) for x in given if x is not None}) == 1
    return (is_same or stage_of(scan) == "backward") and all(map(is_float32, (*inputs[:states], *scan.outputs)))


def _width(value: ir.Value) -> int:
    dims = dims_of(value)
    if dims is None or value.dtype not in (FLOAT, BOOL) or not (width := dims[-1] if dims else 1):
        raise Declined("a value in its body has no fixed width")
    return width


class _Cell:
    """Every value in the body is a matrix with the batch's rows, or one row that they share."""

    def __init__(self, scan: ir.Node) -> None:
        self._body = body = scan.attributes["body"].as_graph()
        self.inputs = operands_of(scan)
        self.states = len(self.inputs) - scan.attributes.get_int("num_scan_inputs", 0)
        self.steps: list[list[int]] = []
        self._known: dict[ir.Value, int] = {}
        self._has_rows = set(body.inputs)
        self._directions = [
            scan.attributes.get_ints(f"scan_{side}_directions", [0] * _MOST_STEPS) for side in ("input", "output")
        ]
        for node in body:
            if not (is_a(node, "Constant") or self._rounds_a_weight(node)):
                self._add(node)
                for index, y in enumerate(body.outputs):  # at once, while it is in the cache
                    if y in node.outputs:
                        self._store(index, y)
        for index, y in enumerate(body.outputs):
            if y.producer() not in body or is_a(y.producer(), "Constant"):
                self._store(index, y)
        if len(self.steps) > _MOST_STEPS:
            raise Declined(f"its body has more than {_MOST_STEPS} operations")

    def _rounds_a_weight(self, node: ir.Node) -> bool:
        """That is done once, as the weight is packed."""
        is_weight = all(is_a(reader, "Gemm", "MatMul") and index == 1 for reader, index in node.outputs[0].uses())
        return qualified_name(node) == ROUNDED and is_weight and operands_of(node)[0].graph is not self._body

    def _emit(self, operation: str, width: int, a: int, *others: int) -> int:
        self.steps.append([_CODES[operation], *(a, *others, a, a)[:3], width])
        return len(self.steps) - 1

    def _width_of(self, step: int) -> int:
        return self.steps[step][-1]

    def _outer(self, value: ir.Value) -> int:
        """Its place among the kernel's inputs, of which the table is the first."""
        if value.graph is self._body and constant_of(value) is None:
            raise Declined("its body computes a weight")
        self.inputs.append(value)
        return len(self.inputs)

    def _step_of(self, value: ir.Value) -> int:
        if value not in self._known:
            self._known[value] = self._loaded(value)
        return self._known[value]

    def _loaded(self, value: ir.Value) -> int:
        if value not in self._body.inputs:
            data = constant_of(value) if value.graph is self._body else None
            given = value if data is None else ir.val("fixed", ir.DataType.from_numpy(data.dtype), data.shape)
            if (dims_of(given) or ())[:-1] not in ((), (1,)):
                raise Declined("it reads an outer value that has rows")
            return self._emit("Fixed", _width(given), self._outer(value))
        index = self._body.inputs.index(value)
        if index >= self.states:
            return self._emit("Row", _width(self.inputs[index]), 1 + index, self._directions[0][index - self.states])
        return self._emit("State", _wide(_width(self.inputs[index])), index)

    def _with_rows(self, value: ir.Value) -> int:
        if value not in self._has_rows:
            raise Declined("a result does not depend on the rows")
        return self._step_of(value)

    def _store(self, index: int, y: ir.Value) -> None:
        step = self._with_rows(y)
        if index < self.states:
            self._emit("Keep", self._width_of(step), step, index)
        else:
            self._emit("Stack", self._width_of(step), step, index, self._directions[1][index - self.states])

    def _add(self, node: ir.Node) -> None:
        operands, is_across = operands_of(node), node.attributes.get_int("axis", 0) in (1, -1)
        if is_a(node, "Gemm", "MatMul"):
            results = [self._matmul(node, *operands)]
        elif is_a(node, "Split") and is_across:
            whole, widths = self._with_rows(operands[0]), [_wide(_width(y)) for y in node.outputs]
            starts = itertools.accumulate(widths, initial=0)
            results = [self._emit("Part", width, whole, start) for width, start in zip(widths, starts, strict=False)]
        elif is_a(node, "Concat") and is_across:
            results = [self._joined([self._with_rows(x) for x in operands])]
        elif (operation := operation_of(node)) is not None:
            steps = [self._step_of(x) for x in operands]
            width = max(map(self._width_of, steps))
            results = [steps[0] if operation == "Identity" else self._emit(operation, width, *steps)]
        else:
            raise Declined(f"its body has the {describe(node)}")
        self._known.update(zip(node.outputs, results, strict=True))
        self._has_rows.update(() if self._has_rows.isdisjoint(operands) else node.outputs)

    def _matmul(self, node: ir.Node, x: ir.Value, weights: ir.Value, addend: ir.Value | None = None) -> int:
        is_turned, dims = node.attributes.get_int("transB", 0), dims_of(weights) or ()
        if not is_unscaled(node) or node.attributes.get_int("transA") or len(dims) != 2 or not is_float32(weights):
            raise Declined("a matmul in its body is no plain linear layer")
        width, rows = _wide(dims[1 - is_turned]), self._with_rows(x)
        rounding = 0
        if (maker := weights.producer()) is not None and maker.graph is self._body and self._rounds_a_weight(maker):
            weights, rounding = operands_of(maker)[0], maker.attributes.get_int("to", 0)
        packed = self._emit("Weights", width, self._outer(weights), is_turned, rounding)
        start = rows if addend is None else self._step_of(addend)
        if addend is None or (start != rows and self._width_of(start) == width):
            return self._emit("MatMul", width, rows, packed, start)
        return self._emit("Add", width, self._emit("MatMul", width, rows, packed), start)

    def _joined(self, parts: Sequence[int]) -> int:
        widths = [self._width_of(part) for part in parts]
        whole = self._emit("Blank", _wide(sum(widths)), 0)
        for part, width, start in zip(parts, widths, itertools.accumulate(widths, initial=0), strict=False):
            self._emit("Place", width, part, whole, start)
        return whole


def _wide(width: int | None) -> int:
    """The kernel takes a width of 1 for a number that is broadcast."""
    if width is None or width < 2:
        raise Declined("a state or a gate has only one column")
    return width
