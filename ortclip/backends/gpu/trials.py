"""Runs a region's kernels on the device, and its ONNX body beside them, with the same random inputs."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortclip.backends.backend import Run
from ortclip.backends.gpu.codegen import Launch, Work
from ortclip.backends.gpu.drivers import Loaded
from ortclip.backends.gpu.launcher import Orders
from ortclip.backends.gpu.schedule.inlining import REDUCTIONS
from ortclip.backends.gpu.schedule.loops import Shape
from ortclip.backends.gpu.schedule.scheduler import LoopRegion
from ortclip.backends.gpu.trial_inputs import MOST_ELEMENTS, Sizes, declared, shape_of, sizes_for, values_for
from ortclip.backends.rewrites.rounding import round_explicitly
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.fusion.canonical.intrinsics import formula_of
from ortclip.fusion.canonical.trace import Trace, operator_of, typical
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import ancestors
from ortclip.graph.functions import DOMAIN
from ortclip.graph.inference import Inferred
from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor

Launches = Sequence[tuple[Launch, Loaded]]

# As a share of a result's largest magnitude, by the narrowest type on the way to it.
_TOLERANCES = {ir.DataType.BFLOAT16: 4e-2, ir.DataType.FLOAT16: 5e-3, FLOAT: 3e-4}
# A sum in another order may put a value on the other side of a threshold, such as Relu's 0.
_ELEMENTS_PER_OUTLIER = 100_000


class _BodyFailed(Error):
    """The trial's inputs are at fault, and not the kernel."""


@dataclass(frozen=True)
class Trials:
    trace: Trace
    run: Run
    library: str

    @functools.cached_property
    def _order(self) -> dict[ir.Node, int]:
        return {call.node: index for index, call in enumerate(self.trace.calls)}

    def device_computes(self) -> bool:
        op = Builder("product", self.trace.opset)
        op.output("y", op.input("x", FLOAT, [3]) * 3.5)
        x = np.array([1, 2, 3], np.float32)
        with suppress(Error):
            return np.array_equal(self.run(_model(op), [{"x": x}], self.library)[0][0], x * 3.5)
        return False

    def objection(self, region: LoopRegion, launches: Launches) -> str | None:
        """Why the kernels cannot be used, or None if they agree with the body."""
        region, launches = _sample(region, launches)
        *larger, smallest = sizes_for([*region.read, *region.written])
        for sizes in larger:
            with suppress(_BodyFailed):  # a table of positions may be shorter than the length that is tried
                return self._compare(region, launches, sizes)
        return self._compare(region, launches, smallest)

    def _compare(self, region: LoopRegion, launches: Launches, sizes: Sizes) -> str | None:
        results = [y for y in region.written if y.producer is not None]
        body = self._body(region, results, sizes)
        types = {y.dtype for call in body.calls for y in call.outputs}
        tolerance = next((share for dtype, share in _TOLERANCES.items() if dtype in types), 1e-9)
        values = functools.partial(values_for, self.trace, body, _given(region), sizes, scale=_scale_for(region))
        feeds = [values(signed=True)]
        if region.hints:  # random masks leave no tile unmasked
            feeds.append(values(signed=True, blank=_mask_sources(region)))
        elif all(loop.shape is not Shape.TILES for loop in region.loops):  # long sums of products would overflow
            feeds.append(values(signed=False))
        # Fixed sizes cannot be made small, and one core would take minutes over them.
        is_large = any(math.prod(shape_of(x, sizes)) > MOST_ELEMENTS for x in (*region.read, *results))
        try:
            expected = self.run(_rounding(body), feeds, self.library if is_large else None)
        except Error as error:
            raise _BodyFailed(f"its body could not be run beside it ({error})") from error
        actual = self.run(_rounding(self._kernels(region, launches, sizes)), feeds, self.library)
        for ours, theirs in zip(actual, expected, strict=True):
            for y, a, b in zip(results, ours, theirs, strict=False):
                if not _agree(a, b, tolerance):
                    return f"its result {y.name!r} differs from that of its ONNX body"
        return None

    def _replay(self, region: LoopRegion, sizes: Sizes, wanted: Sequence[Tensor]) -> Replay:
        """A new graph that computes these from the region's inputs, other than its hints."""
        op, given = Builder("trial", self.trace.opset), _given(region)
        bound = {x.value: declared(op, index, x, sizes) for index, x in enumerate(given)}
        bound |= {x.value: op.constant([sizes.get(atom, 1)]) for atom, x in self.trace.measured.items()}
        needed = ancestors((y.value for y in wanted), lambda node: any(value in bound for value in node.outputs))
        replay = _SpellingOut(op, bound)
        replay.run(sorted(needed, key=self._order.__getitem__))
        return replay

    def _body(self, region: LoopRegion, results: Sequence[Tensor], sizes: Sizes) -> Builder:
        replay = self._replay(region, sizes, results)
        return _with_outputs(replay.op, [replay.op.assume(replay[y.value], shape_of(y, sizes)) for y in results])

    def _kernels(self, region: LoopRegion, launches: Launches, sizes: Sizes) -> Builder:
        replay, orders = self._replay(region, sizes, region.hints), Orders(region.read, region.written, launches)
        op = replay.op
        operands = [op.constant(orders.words), op.constant([*(sizes.get(atom, 1) for atom in orders.atoms), 0])]
        operands += [replay[x.value] for x in region.read]
        types = [Inferred(ir.TensorType(y.dtype), shape_of(y, sizes)) for y in region.written]
        op.graph.opset_imports[DOMAIN] = 1
        return _with_outputs(op, op.emit(f"{DOMAIN}::Launch", operands, outputs=types))


class _SpellingOut(Replay):
    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        formula = formula_of(node)
        return self.copy(node, inputs) if formula is None else [formula(self.op, node, *inputs)]


def _sample(region: LoopRegion, launches: Launches) -> tuple[LoopRegion, Launches]:
    """Of many tensors, a few small ones do: for each variant one that takes one program, and one that takes more."""
    (launch, loaded), *_ = launches
    if launch.room is None or any(store.start for loop in region.loops for store in loop.stores):
        return region, launches
    chosen: dict[tuple[int, bool], Work] = {}
    for work in sorted(launch.work, key=lambda work: typical(work.loop.rows) * typical(work.loop.length)):
        chosen.setdefault((work.variant, typical(work.loop.rows) * typical(work.loop.length) > 2048), work)
    loops = [work.loop for work in chosen.values()]
    read = list(dict.fromkeys(x for loop in loops for x in loop.loaded()))
    written = [store.tensor for loop in loops for store in loop.stores]
    return replace(region, read=read, written=written), [(replace(launch, work=list(chosen.values())), loaded)]


def _scale_for(region: LoopRegion) -> float:
    """Keeps attention's scores near 1, whatever the width of a head.

    The backward pass gets random maxima, so large scores would overflow, and rounding would decide which of them do.
    """
    widths = [x.detail for loop in region.loops for x in loop.expressions() if x.op == "matmul"]
    return min(1.0, 1.5 / math.pow(max(widths, default=1), 0.25))


def _given(region: LoopRegion) -> list[Tensor]:
    """What a trial feeds. The hints follow from it."""
    return [x for x in region.read if x not in region.hints]


def _mask_sources(region: LoopRegion) -> set[Tensor]:
    given = {x.value: x for x in _given(region) if operator_of(x) not in REDUCTIONS}
    spans = (x.value for x in region.hints if operator_of(x) in REDUCTIONS)
    nodes = ancestors(spans, lambda node: node.outputs[0] in given)
    return {given[value] for node in nodes for value in node.inputs if value in given}


def _with_outputs(op: Builder, results: Sequence[Tensor]) -> Builder:
    """Of a large result, only every so-manyth element reaches the host: some from each tile, and from each column."""
    for index, y in enumerate(results):
        if (count := math.prod(y.static_dims or ())) > MOST_ELEMENTS:
            step = next(step for step in range(count // MOST_ELEMENTS + 1, count) if math.gcd(step, count) == 1)
            y = op.Slice(op.Reshape(y, [-1]), [(count - 1) % step], [count], [0], [step])
        op.output(f"result{index}", y)
    return op


def _agree(actual: Array, expected: Array, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "biu":
        return int((actual != expected).sum()) <= expected.size // _ELEMENTS_PER_OUTLIER
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    close = np.isclose(a, b, rtol=0, atol=tolerance * (largest + 1e-2), equal_nan=True)
    return int((~close).sum()) <= expected.size // _ELEMENTS_PER_OUTLIER


def _rounding(op: Builder) -> ir.Model:
    """A provider may lack an operator in 16 bits, or skip the rounding."""
    round_explicitly(model := _model(op), HALF_TYPES)
    return model


def _model(op: Builder) -> ir.Model:
    return ir.Model(op.graph, ir_version=10)
