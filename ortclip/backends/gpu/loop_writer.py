"""Codegen for one loop: writes it as the body of a Triton function."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ortclip.backends.gpu.arithmetic import TYPES, literal
from ortclip.backends.gpu.schedule.intrinsics import PART_ALIGNMENT
from ortclip.backends.gpu.schedule.loops import REDUCING, Expr, Lane, Loop, LoopStore, Shape, counting_type, within
from ortclip.backends.gpu.source_lines import Lines, lane_name, padded
from ortclip.backends.gpu.tuning import Tuning
from ortclip.graph.dims import Dim
from ortclip.graph.tensor import BOOL

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf, "contract": 0.0}
_COMBINED = {"sum": "{} + {}", "max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"}
# Heads whose programs start together. Their keys and values should fit the cache.
_HEADS_AT_ONCE = 32


class LoopWriter:
    """The body reads its number from `program`. With `any_size`, even fixed extents are parameters."""

    def __init__(self, loop: Loop, tuning: Tuning, *, any_size: bool = False) -> None:
        self._loop, self._tuning, self._any_size, self._out = loop, tuning, any_size, Lines(tuning)
        is_short = isinstance(loop.length, int) and loop.length <= tuning.along
        # One tile holds the whole row, so every pass can use what the earlier ones have computed.
        self._is_single = is_short and loop.parts == 1 and not any_size
        self._locate()
        if loop.unmasked and not self._is_single:
            self._find_spans()
        self._passes()
        self.lines, self.parameters = self._out.text, list(self._out.parameters.values())

    def _locate(self) -> None:
        out = self._out
        loop, tile = self._loop, self._tuning.rows
        out.add(f"rows = {self._extent('rows', loop.rows)}")
        out.add(f"tiles = ((rows + {tile - 1}) // {tile}).to(tl.int32)")
        own = "program" if loop.batch == loop.parts == 1 else "(program % tiles)"
        number = f"program // tiles{' // parts' if loop.parts > 1 else ''}"
        if loop.spans and loop.batch != 1:
            own, number = self._longest_first()
        column = "" if loop.shape is Shape.MAP else "[:, None]"
        out.add(f"row = {own}.to(rows.dtype) * {tile} + tl.arange(0, {tile}){column}")
        if tile > 1 and (self._any_size or not isinstance(loop.rows, int) or loop.rows % tile):
            out.masks["row"] = out.assign("row < rows", "has_row")
        if loop.shape is Shape.MAP:
            return
        out.add(f"end = {self._extent('length', loop.length)}", "start = 0 * end")
        if loop.parts > 1:
            out.add(f"parts = {self._extent('parts', loop.parts)}", "part = program // tiles % parts")
            out.add(f"stretch = ((end - 1) // (parts * {PART_ALIGNMENT}) + 1) * {PART_ALIGNMENT}")
            out.add("start = part * stretch", "end = tl.minimum(start + stretch, end)")
        if loop.batch != 1:
            out.add(f"batch = ({number}).to({TYPES[counting_type(loop.batch)][0]})")
        for width in sorted({x.detail for x in loop.expressions() if x.op in ("matmul", "contract")}):
            out.add(f"feature{width} = tl.arange(0, {padded(width)})[None, :]")
            out.masks |= {f"feature{width}": f"(feature{width} < {width})"} if width != padded(width) else {}
        step = self._tuning.along
        is_even = isinstance(loop.length, int) and not loop.length % step and not self._any_size
        if not is_even or (loop.parts > 1 and PART_ALIGNMENT % step):
            out.masks |= {"along": "(along < end)", "along_down": "(along_down < end)"}

    def _longest_first(self) -> tuple[str, str]:
        """A program's tile and head. Under a causal mask, the short tiles then fill the long ones' gaps."""
        self._out.add(
            f"first_head = program // tiles // {_HEADS_AT_ONCE} * {_HEADS_AT_ONCE}",
            f"heads = tl.minimum(tl.num_programs(0) // tiles - first_head, {_HEADS_AT_ONCE})",
            "turn = program - first_head * tiles",
        )
        tile = "(tiles - 1 - turn // heads)" if self._loop.last_rows_first else "(turn // heads)"
        return tile, "first_head + turn % heads"

    def _find_spans(self) -> None:
        """Finds the tiles that matter to any of the program's rows, and among them those unmasked for all."""
        out, step = self._out, self._tuning.along
        bounds = ["0 * end", "end"] * 2
        for index, (x, combine) in enumerate(zip(self._loop.spans, ("min", "max", "max", "min"), strict=False)):
            by_row = f"tl.broadcast_to({out.masked(x, ['row'], _IDENTITIES[combine])}, {out.shape(1)})"
            bounds[index] = f"tl.minimum(tl.maximum(tl.{combine}({by_row}), 0).to(end.dtype), end)"
        out.add(
            f"first_tile = {bounds[0]} // {step}",
            f"tile_count = ({bounds[1]} + {step - 1}) // {step} - first_tile",
            f"first_unmasked = ({bounds[2]} + {step - 1}) // {step}",
            f"unmasked_count = tl.maximum({bounds[3]} // {step} - first_unmasked, 0)",
        )

    def _passes(self) -> None:
        """A reduction runs in the first pass in which all that it reads is known. So does a store along the row."""
        stores, known_after = self._loop.stores, dict[Expr, int]()
        for x in within(x for store in stores for x in store.parts):
            known_after[x] = max((known_after[arg] for arg in _terms_of(x)), default=0) + (x.op in REDUCING)
        along = [store for store in stores if store.offset.walks]
        due = {store: max(known_after[x] for x in store.parts) + 1 for store in along}
        for number in range(1, max([0, *due.values(), *known_after.values()]) + 1):
            reductions = [x for x, after in known_after.items() if x.op in REDUCING and after == number]
            self._pass(reductions, [store for store in along if due[store] == number])
        self._store([store for store in stores if store not in due])

    def _pass(self, reductions: Sequence[Expr], stores: Sequence[LoopStore]) -> None:
        out = self._out
        peaks = {x.args[-1] for x in reductions if _is_online(x)}
        # Otherwise each lane keeps a total of its own, and they meet only once, after the walk.
        all_at_once = self._is_single or self._loop.shape is Shape.TILES
        at_once = {x for x in reductions if all_at_once or x in peaks or _is_online(x)}
        totals = {}
        for x in reductions:
            shape = out.shape(padded(x.detail) if x.op == "contract" else 1 if x in at_once else self._tuning.along)
            totals[x] = out.assign(f"tl.full({shape}, {literal(_IDENTITIES[x.op])}, {TYPES[x.dtype][0]})", x.op)
        terms = [arg for x in reductions for arg in _terms_of(x)]
        for forms in self._walks([*terms, *(x for store in stores for x in store.parts)]):
            for x in sorted(reductions, key=lambda x: x not in peaks):
                term = forms.get(x.args[0], x.args[0])
                self._accumulate(x, term, totals[x], at_once=x in at_once, is_peak=x in peaks)
            self._store(stores)
        for x, total in totals.items():
            out.names[x] = total if x in at_once else out.assign(f"tl.{x.op}({total}, 1, keep_dims=True)")

    def _accumulate(self, x: Expr, terms: Expr, total: str, *, at_once: bool, is_peak: bool) -> None:
        out = self._out
        if _is_online(x):
            out.add(f"{total} *= {out.names['rescale', x.args[-1]]}")
        if x.op == "contract":
            tile = out.operand(terms, "row", "along")
            other = out.operand(x.args[1], "along_down", f"feature{x.detail}")
            out.add(f"{total} = device.dot({tile}, {other}, {total})")
            return
        term = out.masked(terms, ["along"], _IDENTITIES[x.op])
        if at_once:
            term = f"tl.{x.op}(tl.broadcast_to({term}, {out.shape(self._tuning.along)}), 1, keep_dims=True)"
        before = out.assign(total) if is_peak else total
        out.add(f"{total} = {_COMBINED[x.op].format(total, term)}")
        if is_peak:
            out.names["running", x] = running = out.assign(f'tl.where({total} == float("-inf"), 0, {total})')
            out.names["rescale", x] = out.assign(f"tl.exp({before} - {running})")

    def _walks(self, needed: Sequence[Expr]) -> Iterator[Mapping[Expr, Expr]]:
        """Opens each loop over the tiles of the row in turn, and yields the cheaper forms that hold in it."""
        out, loop, step, stages = self._out, self._loop, self._tuning.along, self._tuning.stages
        if self._is_single:
            if "along" not in out.names:
                self._enter_tile("start")
            yield {}
            return
        for x in within([*needed, *(loop.unmasked.get(x, x) for x in needed)], out.is_new):
            if not x.walks:
                out.name(x)
        if not loop.unmasked:
            yield from self._walk(f"(end - start + {step - 1}) // {step}", f"start + tile * {step}", {}, stages)
            return
        masks, out.masks = out.masks, {lane: test for lane, test in out.masks.items() if not lane.startswith("along")}
        yield from self._walk("unmasked_count", f"(first_unmasked + tile) * {step}", loop.unmasked, stages)
        out.masks = masks
        if loop.spans or "along" in masks:
            past_unmasked = "tl.where(first_tile + tile < first_unmasked, 0, unmasked_count)"
            first = f"(first_tile + tile + {past_unmasked}) * {step}"
            yield from self._walk("tile_count - unmasked_count", first, {}, stages if loop.spans else 1)

    def _walk(self, count: str, first: str, forms: Mapping[Expr, Expr], stages: int) -> Iterator[Mapping[Expr, Expr]]:
        """Opens a loop over tiles. It counts from 0, since Triton does not pipeline one whose start is computed."""
        out, outer = self._out, self._out.indent
        # Left to itself, Triton prefetches only what a matmul reads.
        by_default = stages == self._tuning.stages and (stages == 1 or self._loop.shape is Shape.TILES)
        out.add(f"for tile in tl.range(0, {count}{'' if by_default else f', num_stages={stages}'}):")
        out.indent, out.names = outer + "    ", out.names.new_child()
        self._enter_tile(out.assign(first))
        yield forms
        out.indent, out.names = outer, out.names.parents

    def _enter_tile(self, first: str) -> None:
        out, step = self._out, self._tuning.along
        out.names["along"] = out.assign(f"{first} + tl.arange(0, {step})[None, :]", "along", numbered=False)
        if self._loop.shape is Shape.TILES:
            out.add(f"along_down = {first} + tl.arange(0, {step})[:, None]")

    def _store(self, stores: Sequence[LoopStore]) -> None:
        out = self._out
        for x in (x for store in stores for x in store.parts):  # all is read first: an output may be an input
            out.name(x)
        for store in stores:
            lanes = ["row", *(lane_name(v) for v in store.value.variables if v.source is Lane.FEATURE)]
            lanes += ["along"] if store.offset.walks else []
            masks = [*out.masks_of(lanes), *(out.names[x] for x in filter(None, [store.only_if]))]
            offset = out.names[store.offset]
            if not set(lanes) <= set(map(lane_name, store.offset.variables)):
                offset = " + ".join([offset, *(f"0 * {name}" for name in lanes)])
            value = out.names[store.value] + (".to(tl.int8)" if store.tensor.dtype == BOOL else "")
            pointer = out.pointer(store.tensor, store.start, is_whole=store.offset.op != "constant")
            arguments = f"{pointer} + ({offset}), {value}" + (f", mask={' & '.join(masks)}" if masks else "")
            out.add(f'tl.atomic_add({arguments}, sem="relaxed")' if store.adds else f"tl.store({arguments})")

    def _extent(self, name: str, size: Dim) -> str:
        out = self._out
        dtype = counting_type(size)
        if not self._any_size or not isinstance(size, int) or (size == 1 and name == "rows"):
            return out.name(out.sizes.size(size, dtype))
        factor = 16 if size % 16 == 0 and name != "parts" else 1  # which lets the compiler load whole vectors
        return f"{out.parameter(name, 'size', dtype, size // factor)} * {factor}"


def _is_online(x: Expr) -> bool:
    return x.op in REDUCING and len(x.args) == (3 if x.op == "contract" else 2)


def _terms_of(x: Expr) -> Sequence[Expr]:
    """An online sum does not wait for its maximum."""
    return x.args[:-1] if _is_online(x) else x.args
