"""Runs a region's kernels on the device, and its ONNX body on the CPU, with the same random inputs."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortclip.backends.backend import Run
from ortclip.backends.gpu.drivers import Loaded
from ortclip.backends.gpu.generate import Launch, Work
from ortclip.backends.gpu.launcher import Orders
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.fusion.inlining import REDUCTIONS, is_known
from ortclip.fusion.intrinsics import KERNEL_GRADIENT, formula_of
from ortclip.fusion.loops import Shape
from ortclip.fusion.schedule import LoopRegion
from ortclip.fusion.tracing import Trace, atoms_of, operand, operator_of, typical, value_of, volume
from ortclip.graph.builder import Builder
from ortclip.graph.flow import ancestors
from ortclip.graph.functions import DOMAIN
from ortclip.graph.inference import Inferred
from ortclip.graph.replay import Inputs, Replay
from ortclip.graph.tensor import BOOL, FLOAT, Call, Tensor
from ortclip.graph.traits import GATHERS

Launches = Sequence[tuple[Launch, Loaded]]
Sizes = Mapping[Hashable, int]

_MOST_ELEMENTS = 2**20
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

    def device_computes(self) -> bool:
        """It does not if the vendor's libraries are stand-ins, as they are where a step's launches are counted."""
        op = Builder("sum", self.trace.opset)
        op.output("y", op.input("x", FLOAT, [3]) * 3.5)
        x = np.array([1, 2, 3], np.float32)
        return np.array_equal(self.run(_model(op), {"x": x}, self.library)[0], x * 3.5)

    def objection(self, region: LoopRegion, launches: Launches) -> str | None:
        """None if the kernels agree with the body."""
        read, written, launches = _sample(region, launches)
        *larger, smallest = _sizes_for([*read, *written])
        for sizes in larger:
            with suppress(_BodyFailed):  # a table of positions may be shorter than the length that is tried
                return self._compare(region, read, written, launches, sizes)
        return self._compare(region, read, written, launches, smallest)

    def _compare(
        self, region: LoopRegion, read: Sequence[Tensor], written: Sequence[Tensor], launches: Launches, sizes: Sizes
    ) -> str | None:
        results = [y for y in written if y.producer is not None]
        is_tiled = any(loop.shape is Shape.TILES for loop in region.loops)
        body, kernels = self._body(region, read, results, sizes), self._kernels(read, written, launches, sizes)
        types = {y.dtype for call in body.calls for y in call.outputs}
        tolerance = next((share for dtype, share in _TOLERANCES.items() if dtype in types), 1e-9)
        for signed in (True,) if is_tiled else (True, False):  # long sums of positive products overflow 16 bits
            feed = _inputs(self.trace, body, read, sizes, signed)
            try:
                expected = self.run(_model(body), feed, None)
            except Error as error:
                raise _BodyFailed(f"its body could not be run beside it ({error})") from error
            actual = self.run(kernels, feed, self.library)
            for y, a, b in zip(results, actual, expected, strict=False):
                if not _agree(a, b, tolerance):
                    return f"its result {y.name!r} differs from that of its ONNX body"
        return None

    def _body(self, region: LoopRegion, read: Sequence[Tensor], results: Sequence[Tensor], sizes: Sizes) -> Builder:
        op, inside = Builder("body", self.trace.opset), set(region.nodes)
        bound = {x.value: _input(op, index, x, sizes) for index, x in enumerate(read)}
        bound |= {x.value: op.constant([sizes.get(atom, 1)]) for atom, x in self.trace.measured.items()}
        replay, needed = _SpellingOut(op, bound), ancestors((y.value for y in results), lambda node: node not in inside)
        replay.run(node for node in region.nodes if node in needed)
        for index, y in enumerate(results):
            op.output(f"result{index}", replay[y.value])
        return op

    def _kernels(self, read: Sequence[Tensor], written: Sequence[Tensor], launches: Launches, sizes: Sizes) -> ir.Model:
        op, orders = Builder("kernels", self.trace.opset), Orders(read, written, launches)
        operands = [op.constant(orders.words), op.constant([*(sizes.get(atom, 1) for atom in orders.atoms), 0])]
        operands += [_input(op, index, x, sizes) for index, x in enumerate(read)]
        types = [Inferred(ir.TensorType(y.dtype), _shape(y, sizes)) for y in written]
        for index, y in enumerate(op.emit(f"{DOMAIN}::Launch", operands, outputs=types)):
            op.output(f"result{index}", y)
        op.graph.opset_imports[DOMAIN] = 1
        return _model(op)


class _SpellingOut(Replay):
    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        formula = formula_of(node)
        return self.copy(node, inputs) if formula is None else [formula(self.op, node, *inputs)]


def _sample(region: LoopRegion, launches: Launches) -> tuple[Sequence[Tensor], Sequence[Tensor], Launches]:
    """Of many tensors, a few small ones do: for each variant one that takes one program, and one that takes more."""
    (launch, loaded), *_ = launches
    if launch.room is None or any(store.start for loop in region.loops for store in loop.stores):
        return region.read, region.written, launches
    chosen: dict[tuple[int, bool], Work] = {}
    for work in sorted(launch.work, key=lambda work: typical(work.loop.rows) * typical(work.loop.length)):
        chosen.setdefault((work.variant, typical(work.loop.rows) * typical(work.loop.length) > 2048), work)
    loops = [work.loop for work in chosen.values()]
    read = list(dict.fromkeys(x for loop in loops for x in loop.loaded()))
    written = [store.tensor for loop in loops for store in loop.stores]
    return read, written, [(replace(launch, work=list(chosen.values())), loaded)]


def _sizes_for(tensors: Sequence[Tensor]) -> list[Sizes]:
    """Odd and different, largest first. The innermost spans several tiles, if the tensors stay small with that."""
    axes = [(axis, atom) for x in tensors for axis, dim in enumerate(x.dims) for atom in atoms_of([dim])]
    atoms = list(dict.fromkeys(atom for _, atom in sorted(axes, key=lambda pair: -pair[0])))
    fixed = {atom: (3, 5, 7)[index % 3] for index, atom in enumerate(atoms) if index}
    for y in (y for y in tensors if operator_of(y) == KERNEL_GRADIENT):
        fixed |= _sizes_under_window(y)
    options: list[Sizes] = [dict.fromkeys(atoms, longest) | fixed for longest in (131, 37, 9, 3)]
    small = [sizes for sizes in options if max(value_of(volume(x), sizes) for x in tensors) <= _MOST_ELEMENTS]
    return small if small and atoms else options[-1:]


def _sizes_under_window(y: Tensor) -> Sizes:
    """A convolution's sizes depend on one another: the image must hold every place of the window."""
    assert y.producer is not None
    window, places = y.producer.attributes, 7
    reach = max(
        places * s + d * k for s, d, k in zip(window["strides"], window["dilations"], window["kernel"], strict=True)
    )
    return dict.fromkeys(atoms_of(operand(y).dims[2:]), reach) | dict.fromkeys(atoms_of(operand(y, 1).dims[2:]), places)


def _inputs(trace: Trace, body: Builder, read: Sequence[Tensor], sizes: Sizes, signed: bool) -> dict[str, Array]:
    """Sums and single numbers stay positive, since roots and logarithms are often taken of them."""
    rows = min([100, *(size for call in body.calls for size in _sizes_indexed(call))])
    divides = any(
        call.operator in ("Div", "Mod")
        and not call.outputs[0].is_float
        and operand(call.outputs[0], 1).constant is None
        for call in body.calls
    )
    random, feeds = np.random.default_rng(signed), {}
    for index, x in enumerate(read):
        shape = _shape(x, sizes)
        if x.contents is not None and is_known(trace, x):
            data = np.reshape(
                [size if x.constant is not None else value_of(size, sizes) for size in x.contents.flat], shape
            )
        elif not x.is_float:
            is_set = random.random(shape) < 0.75 if math.prod(shape) > 1 else np.full(shape, not signed)
            data = is_set if x.dtype == BOOL else (is_set | divides) * random.integers(rows > 1, rows, shape)
        else:
            data = 0.25 + 0.5 * random.random(shape, np.float32)
            data = (
                data * random.choice(np.array([-1, 1], np.int8), shape)
                if signed and math.prod(shape) > 1 and operator_of(x) not in REDUCTIONS
                else data
            )
        feeds[f"input{index}"] = np.asarray(data).astype(x.dtype.numpy())
    return feeds


def _sizes_indexed(call: Call) -> list[int]:
    y = call.outputs[0]
    if call.operator not in (*GATHERS, "ScatterElements") or y.contents is not None:
        return []
    dims = operand(y).static_dims or ()
    is_nd = call.operator == "GatherND"
    return list(dims[: typical(operand(y, 1).dims[-1])] if is_nd else dims[call.attributes.get("axis", 0) :][:1])


def _agree(actual: Array, expected: Array, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "biu":
        return int((actual != expected).sum()) <= expected.size // _ELEMENTS_PER_OUTLIER
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    close = np.isclose(a, b, rtol=0, atol=tolerance * (largest + 1e-2), equal_nan=True)
    return int((~close).sum()) <= expected.size // _ELEMENTS_PER_OUTLIER


def _input(op: Builder, index: int, x: Tensor, sizes: Sizes) -> Tensor:
    tensor = op.input(f"input{index}", x.dtype, _shape(x, sizes))
    tensor.contents = x.constant  # the body may take it for a setting too
    return tensor


def _shape(x: Tensor, sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_of(dim, sizes) for dim in x.dims)


def _model(op: Builder) -> ir.Model:
    return ir.Model(op.graph, ir_version=10)
