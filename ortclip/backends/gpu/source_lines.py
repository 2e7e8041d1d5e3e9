"""The lines of a Triton function. An expression is written once, and then goes by its name."""

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.gpu.arithmetic import formula
from ortclip.backends.gpu.schedule.indexing import Variable
from ortclip.backends.gpu.schedule.loops import INT32, Algebra, Expr, Lane, within
from ortclip.backends.gpu.tuning import SMALLEST_MATMUL, Tuning, power_of_two
from ortclip.graph.dims import Dim, symbol
from ortclip.graph.tensor import BOOL, Tensor


@dataclass(frozen=True)
class Pointer:
    tensor: Tensor
    start: int = 0


@dataclass(frozen=True)
class KernelParameter:
    name: str
    dtype: ir.DataType
    argument: Pointer | Dim
    is_aligned: bool = False


class Lines:
    def __init__(self, tuning: Tuning) -> None:
        self.text: list[str] = []
        self.parameters: dict[Hashable, KernelParameter] = {}
        # One scope for each open loop.
        self.names: ChainMap[Hashable, str] = ChainMap()
        # For each lane that may run past its end, the test that it has not.
        self.masks: dict[str, str] = {}
        self.indent, self.sizes = "", Algebra()
        self._tuning, self._numbers = tuning, itertools.count()

    def name(self, root: Expr) -> str:
        for x in within([root], self.is_new):
            if self.is_new(x):
                text = self._text(x)
                if x.dtype == BOOL and x.is_one_number and x.op not in ("constant", "And", "Or"):
                    text = f"tl.where({text}, True, False)"  # the interpreter would broadcast it in its operands' type
                self.names[x] = text if text.isidentifier() else self.assign(text)
        return self.names[root]

    def is_new(self, x: Expr) -> bool:
        return x not in self.names

    def _text(self, x: Expr) -> str:
        if x.op == "variable":
            return lane_name(x.detail)
        if x.op == "running":
            return self.names["running", x.detail]
        if x.op in ("size", "argument"):
            return self.parameter((x.op, x.detail), x.op, INT32, symbol(x.detail) if x.op == "size" else x.detail)
        if x.op == "load":
            return self._load(x)
        if x.op == "matmul":
            left = self.operand(x.args[0], "row", f"feature{x.detail}")
            right = self.operand(x.args[1], "along_down", f"feature{x.detail}")
            return f"device.dot({left}, tl.trans({right}), tl.full({self.shape(self._tuning.along)}, 0, tl.float32))"
        return formula(x, [self.names[arg] for arg in x.args])

    def _load(self, x: Expr) -> str:
        tensor, (offset, *guard) = x.detail[0], (self.names[arg] for arg in x.args)
        masks = [*self.masks_of(sorted(map(lane_name, x.variables))), *guard]
        if guard and x.args[0].is_one_number:
            offset = f"{offset} + 0 * {guard[0]}.to(tl.int32)"
        pointer = self.pointer(tensor, 0, is_whole=x.args[0].op != "constant")
        text = f"tl.load({pointer} + {offset}" + (f", mask={' & '.join(masks)}, other=0)" if masks else ")")
        return f"{text} != 0" if tensor.dtype == BOOL else text

    def operand(self, x: Expr, down: str, across: str) -> str:
        """An operand of a matmul: a whole tile, with zeros past its edges."""
        if x.op == "load" and {down, across} <= set(map(lane_name, x.variables)):
            return self.name(x)
        inner = [name for name in (down, across) if name != "row"]
        return self.assign(f"tl.broadcast_to({self.masked(x, inner, 0.0)}, ({down}.shape[0], {across}.shape[1]))")

    def masked(self, x: Expr, lanes: Sequence[str], fill: float) -> str:
        name, masks = self.name(x), self.masks_of(lanes)
        if not masks:
            return name
        return f"tl.where({' & '.join(masks)}, {name}, {self.name(self.sizes.constant(fill, x.dtype))})"

    def masks_of(self, lanes: Iterable[str]) -> list[str]:
        return [self.masks[name] for name in lanes if name in self.masks]

    def pointer(self, tensor: Tensor, start: int, *, is_whole: bool) -> str:
        return self.parameter((tensor, start), "tensor", tensor.dtype, Pointer(tensor, start), is_whole and not start)

    def parameter(
        self, key: Hashable, stem: str, dtype: ir.DataType, argument: Pointer | Dim, aligned: bool = False
    ) -> str:
        new = KernelParameter(f"{stem}{len(self.parameters)}", dtype, argument, aligned)
        return self.parameters.setdefault(key, new).name

    def shape(self, width: int) -> str:
        return f"({self._tuning.rows}, {width})"

    def assign(self, text: str, stem: str = "t", *, numbered: bool = True) -> str:
        name = f"{stem}{next(self._numbers)}" if numbered else stem
        self.add(f"{name} = {text}")
        return name

    def add(self, *lines: str) -> None:
        self.text += [self.indent + line for line in lines]


def lane_name(variable: Variable) -> str:
    assert isinstance(variable.source, Lane)
    return variable.source.name.lower() + (str(variable.bound) if variable.source is Lane.FEATURE else "")


def padded(width: int) -> int:
    return max(power_of_two(width), SMALLEST_MATMUL)
