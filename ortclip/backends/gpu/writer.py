"""Writes one loop as the body of a Triton function."""

import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.gpu.arithmetic import TYPES, formula, literal
from ortclip.backends.gpu.tuning import SMALLEST_PRODUCT, Tuning, power_of_two
from ortclip.fusion.indexing import Variable
from ortclip.fusion.intrinsics import PART_ALIGNMENT
from ortclip.fusion.loops import INT32, REDUCING, Algebra, Expr, Lane, Loop, Shape, Store, counting_type, within
from ortclip.graph.dims import Dim, symbol
from ortclip.graph.tensor import BOOL, Tensor

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf, "contract": 0.0}
_COMBINED = {"sum": "{} + {}", "max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"}
_WALKING = (Lane.ALONG, Lane.ALONG_DOWN)


@dataclass(frozen=True)
class Pointer:
    tensor: Tensor
    start: int = 0


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: ir.DataType
    argument: Pointer | Dim
    is_aligned: bool = False


class Writer:
    """The body reads its number from `program`. With `any_size`, even fixed extents are parameters."""

    def __init__(self, loop: Loop, tuning: Tuning, *, any_size: bool = False) -> None:
        self.lines: list[str] = []
        self._parameters: dict[Hashable, Parameter] = {}
        self._loop, self._tuning, self._any_size = loop, tuning, any_size
        self._names: ChainMap[Hashable, str] = ChainMap()
        self._numbers, self._indent, self._sizes = itertools.count(), "", Algebra()
        self._is_single = (
            not any_size and loop.parts == 1 and isinstance(loop.length, int) and loop.length <= tuning.along
        )
        self._masks: dict[str, str] = {}
        self._stop = "end"
        self._locate()
        self._skip_hidden_tiles()
        self._passes()

    @property
    def parameters(self) -> list[Parameter]:
        return list(self._parameters.values())

    def _locate(self) -> None:
        loop, tile = self._loop, self._tuning.rows
        self._add(f"rows = {self._extent('rows', loop.rows)}")
        self._add(f"tiles = ((rows + {tile - 1}) // {tile}).to(tl.int32)")
        own = "program" if loop.batch == loop.parts == 1 else "(program % tiles)"
        column = "" if loop.shape is Shape.MAP else "[:, None]"
        self._add(f"row = {own}.to(rows.dtype) * {tile} + tl.arange(0, {tile}){column}")
        if tile > 1 and (self._any_size or not isinstance(loop.rows, int) or loop.rows % tile):
            self._masks["row"] = self._assign("row < rows", "has_row")
        if loop.shape is Shape.MAP:
            return
        self._add(f"end = {self._extent('length', loop.length)}", "start = 0 * end")
        if loop.parts > 1:
            self._add(f"parts = {self._extent('parts', loop.parts)}", "part = program // tiles % parts")
            self._add(f"stretch = ((end - 1) // (parts * {PART_ALIGNMENT}) + 1) * {PART_ALIGNMENT}")
            self._add("start = part * stretch", "end = tl.minimum(start + stretch, end)")
        if loop.batch != 1:
            number = f"program // tiles{' // parts' if loop.parts > 1 else ''}"
            self._add(f"batch = ({number}).to({TYPES[counting_type(loop.batch)][0]})")
        for width in sorted({x.detail for x in loop.expressions() if x.op in ("product", "contract")}):
            for name, shape in ((f"feature{width}", "None, :"), (f"feature_down{width}", ":, None")):
                self._add(f"{name} = tl.arange(0, {_padded(width)})[{shape}]")
                self._masks |= {name: f"({name} < {width})"} if width != _padded(width) else {}
        if not self._is_single or loop.length != self._tuning.along:
            self._masks |= {"along": "(along < end)", "along_down": "(along_down < end)"}

    def _skip_hidden_tiles(self) -> None:
        """Narrows the walk to the stretch in which the mask leaves anything visible."""
        if (live := self._loop.live) is None or self._is_single:
            return
        tile, step = self._shape(self._tuning.along), self._tuning.along
        self._add(f"first = tl.full({tile}, 0, end.dtype) + end", f"last = tl.full({tile}, 0, end.dtype)")
        with self._walk([live], pipelined=False):
            seen = self._assign(" & ".join([self._name(live), *self._masks_of(["row", "along"])]))
            self._add(
                f"first = tl.where({seen}, tl.minimum(first, along), first)",
                f"last = tl.where({seen}, along + 1, last)",
            )
        self._add("first = tl.min(first, 1)", "last = tl.max(last, 1)")
        if self._loop.rows_need_life:  # the softmax of a row that is all hidden is spread over all of it
            self._add("is_blind = (last == 0) & (tl.max(row, 1) < rows)")
            self._add("first = tl.where(is_blind, 0, first)", "last = tl.where(is_blind, end, last)")
        self._add(f"start = tl.min(first, 0) // {step} * {step}", "stop = tl.max(last, 0)")
        self._stop = "stop"

    def _passes(self) -> None:
        """A reduction runs in the first pass in which all that it reads is known. So does a store along the row."""
        stores, known_after = self._loop.stores, dict[Expr, int]()
        for x in within(x for store in stores for x in _parts_of(store)):
            operands = x.args[:-1] if _is_online(x) else x.args
            known_after[x] = max((known_after[arg] for arg in operands), default=0) + (x.op in REDUCING)
        along = [store for store in stores if _walks(store.offset)]
        due = {store: max(known_after[x] for x in _parts_of(store)) + 1 for store in along}
        for number in range(1, max([0, *due.values(), *known_after.values()]) + 1):
            reductions = [x for x, after in known_after.items() if x.op in REDUCING and after == number]
            self._pass(reductions, [store for store in along if due[store] == number])
        self._store([store for store in stores if store not in due])

    def _pass(self, reductions: Sequence[Expr], stores: Sequence[Store]) -> None:
        peaks = {x.args[-1] for x in reductions if _is_online(x)}
        # Otherwise each lane keeps a total of its own, and they meet only once, after the walk.
        at_once = {
            x for x in reductions if self._is_single or self._loop.shape is Shape.TILES or x in peaks or _is_online(x)
        }
        totals = {}
        for x in reductions:
            width = _padded(x.detail) if x.op == "contract" else 1 if x in at_once else self._tuning.along
            totals[x] = self._assign(
                f"tl.full({self._shape(width)}, {literal(_IDENTITIES[x.op])}, {TYPES[x.dtype][0]})", x.op
            )
        terms = [arg for x in reductions for arg in (x.args[:-1] if _is_online(x) else x.args)]
        with self._walk([*terms, *(x for store in stores for x in _parts_of(store))]):
            for x in sorted(reductions, key=lambda x: x not in peaks):
                total = totals[x]
                if _is_online(x):
                    self._add(f"{total} *= {self._names['rescale', x.args[-1]]}")
                if x.op == "contract":
                    tile = self._operand(x.args[0], "row", "along")
                    other = self._operand(x.args[1], "along_down", f"feature{x.detail}")
                    self._add(f"{total} = device.dot({tile}, {other}, {total})")
                    continue
                term = self._masked(x.args[0], ["along"], _IDENTITIES[x.op])
                term = (
                    f"tl.{x.op}(tl.broadcast_to({term}, {self._shape(self._tuning.along)}), 1, keep_dims=True)"
                    if x in at_once
                    else term
                )
                before = self._assign(total) if x in peaks else total
                self._add(f"{total} = {_COMBINED[x.op].format(total, term)}")
                if x in peaks:
                    self._names["running", x] = running = self._assign(
                        f'tl.where({total} == float("-inf"), 0, {total})'
                    )
                    self._names["rescale", x] = self._assign(f"tl.exp({before} - {running})")
            self._store(stores)
        for x, total in totals.items():
            self._names[x] = total if x in at_once else self._assign(f"tl.{x.op}({total}, 1, keep_dims=True)")

    @contextmanager
    def _walk(self, needed: Sequence[Expr], *, pipelined: bool = True) -> Iterator[None]:
        step, outer = self._tuning.along, self._indent
        if not self._is_single:
            for x in within(needed, self._is_new):
                if not _walks(x):
                    self._name(x)
            stages = "" if pipelined else ", num_stages=1"
            self._add(f"for first_along in tl.range(start, {self._stop}, {step}{stages}):")
            self._indent, self._names = outer + "    ", self._names.new_child()
        if "along" not in self._names:
            first = "start" if self._is_single else "first_along"
            self._names["along"] = self._assign(f"{first} + tl.arange(0, {step})[None, :]", "along", numbered=False)
            if self._loop.shape is Shape.TILES:
                self._add(f"along_down = {first} + tl.arange(0, {step})[:, None]")
        yield
        if not self._is_single:
            self._indent, self._names = outer, self._names.parents

    def _store(self, stores: Sequence[Store]) -> None:
        for x in (x for store in stores for x in _parts_of(store)):  # all is read first: an output may be an input
            self._name(x)
        for store in stores:
            lanes = ["row", *(_lane_name(v) for v in store.value.variables if v.source is Lane.FEATURE)]
            lanes += ["along"] if _walks(store.offset) else []
            masks = [*self._masks_of(lanes), *(self._names[x] for x in filter(None, [store.only_if]))]
            offset = self._names[store.offset]
            if not set(lanes) <= set(map(_lane_name, store.offset.variables)):
                offset = " + ".join([offset, *(f"0 * {name}" for name in lanes)])
            value = self._names[store.value] + (".to(tl.int8)" if store.tensor.dtype == BOOL else "")
            pointer = self._pointer(store.tensor, store.start, is_whole=store.offset.op != "constant")
            arguments = f"{pointer} + ({offset}), {value}" + (f", mask={' & '.join(masks)}" if masks else "")
            self._add(f'tl.atomic_add({arguments}, sem="relaxed")' if store.adds else f"tl.store({arguments})")

    def _name(self, root: Expr) -> str:
        for x in within([root], self._is_new):
            if self._is_new(x):
                text = self._text(x)
                self._names[x] = text if text.isidentifier() else self._assign(text)
        return self._names[root]

    def _is_new(self, x: Expr) -> bool:
        return x not in self._names

    def _text(self, x: Expr) -> str:
        if x.op == "variable":
            return _lane_name(x.detail)
        if x.op == "running":
            return self._names["running", x.detail]
        if x.op in ("size", "argument"):
            return self._parameter((x.op, x.detail), x.op, INT32, symbol(x.detail) if x.op == "size" else x.detail)
        if x.op == "load":
            return self._load(x)
        if x.op == "product":
            left = self._operand(x.args[0], "row", f"feature{x.detail}")
            right = self._operand(x.args[1], f"feature_down{x.detail}", "along")
            return f"device.dot({left}, {right}, tl.full({self._shape(self._tuning.along)}, 0, tl.float32))"
        return formula(x, [self._names[arg] for arg in x.args])

    def _load(self, x: Expr) -> str:
        tensor, (offset, *guard) = x.detail[0], (self._names[arg] for arg in x.args)
        masks = [*self._masks_of(sorted(map(_lane_name, x.variables))), *guard]
        if guard and x.args[0].is_one_number:
            offset = f"{offset} + 0 * {guard[0]}.to(tl.int32)"
        pointer = self._pointer(tensor, 0, is_whole=x.args[0].op != "constant")
        text = f"tl.load({pointer} + {offset}" + (f", mask={' & '.join(masks)}, other=0)" if masks else ")")
        return f"{text} != 0" if tensor.dtype == BOOL else text

    def _operand(self, x: Expr, down: str, across: str) -> str:
        """Of a product: a whole tile, with zeros past its edges."""
        if x.op == "load" and {down, across} <= set(map(_lane_name, x.variables)):
            return self._name(x)
        inner = [name for name in (down, across) if name != "row"]
        return self._assign(f"tl.broadcast_to({self._masked(x, inner, 0.0)}, ({down}.shape[0], {across}.shape[1]))")

    def _masked(self, x: Expr, lanes: Sequence[str], fill: float) -> str:
        name, masks = self._name(x), self._masks_of(lanes)
        if not masks:
            return name
        return f"tl.where({' & '.join(masks)}, {name}, {self._name(self._sizes.constant(fill, x.dtype))})"

    def _masks_of(self, lanes: Iterable[str]) -> list[str]:
        return [self._masks[name] for name in lanes if name in self._masks]

    def _extent(self, name: str, size: Dim) -> str:
        dtype = counting_type(size)
        if not self._any_size or not isinstance(size, int) or (size == 1 and name == "rows"):
            return self._name(self._sizes.size(size, dtype))
        factor = 16 if size % 16 == 0 and name != "parts" else 1  # which lets the compiler load whole vectors
        return f"{self._parameter(name, 'size', dtype, size // factor)} * {factor}"

    def _pointer(self, tensor: Tensor, start: int, *, is_whole: bool) -> str:
        return self._parameter((tensor, start), "tensor", tensor.dtype, Pointer(tensor, start), is_whole and not start)

    def _parameter(
        self, key: Hashable, stem: str, dtype: ir.DataType, argument: Pointer | Dim, aligned: bool = False
    ) -> str:
        return self._parameters.setdefault(
            key, Parameter(f"{stem}{len(self._parameters)}", dtype, argument, aligned)
        ).name

    def _shape(self, width: int) -> str:
        return f"({self._tuning.rows}, {width})"

    def _assign(self, text: str, stem: str = "t", *, numbered: bool = True) -> str:
        name = f"{stem}{next(self._numbers)}" if numbered else stem
        self._add(f"{name} = {text}")
        return name

    def _add(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]


def _parts_of(store: Store) -> list[Expr]:
    return [x for x in (store.offset, store.value, store.only_if) if x is not None]


def _is_online(x: Expr) -> bool:
    return x.op in REDUCING and len(x.args) == (3 if x.op == "contract" else 2)


def _walks(x: Expr) -> bool:
    return any(variable.source in _WALKING for variable in x.variables)


def _lane_name(variable: Variable) -> str:
    assert isinstance(variable.source, Lane)
    has_width = variable.source in (Lane.FEATURE, Lane.FEATURE_DOWN)
    return variable.source.name.lower() + (str(variable.bound) if has_width else "")


def _padded(width: int) -> int:
    return max(power_of_two(width), SMALLEST_PRODUCT)
