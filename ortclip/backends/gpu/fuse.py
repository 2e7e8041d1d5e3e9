"""Puts generated kernels into a model: plan, generate, try, and stand in."""

import functools
import importlib.util
import warnings

import numpy as np
import onnx_ir as ir

from ortclip.backends.backend import Fused, Request
from ortclip.backends.gpu.arithmetic import ARITHMETIC
from ortclip.backends.rewrites.adapt import every_node
from ortclip.errors import Error, printable
from ortclip.fusion.intrinsics import spell_out
from ortclip.fusion.plan import plan
from ortclip.fusion.primitives import MASK_COUNTER, Primitives, as_primitives
from ortclip.fusion.regions import stand_in
from ortclip.fusion.schedule import LoopRegion, find_loops
from ortclip.fusion.tracing import typical
from ortclip.graph.builder import NAMESPACE
from ortclip.graph.editor import Editor
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import INT64

_NO_TRITON = "Triton is not installed. On Linux, `pip install triton` brings it"


def planned(model: ir.Model, *, carries_state: bool) -> tuple[Primitives, list[LoopRegion]]:
    """The model in the planner's forms, and its regions. This needs neither a GPU nor Triton."""
    primitives = as_primitives(model, carries_state=carries_state)
    return primitives, plan(primitives.model.graph, [lambda *_: find_loops(primitives.trace, ARITHMETIC)])


def fuse(model: ir.Model, provider: str, device_id: int, request: Request) -> Fused:
    """Comes before the target's rewrites. `provider` is the runtime's name for it."""
    if any(node.domain == DOMAIN and node.op_identifier() not in model.functions for node in every_node(model)):
        # The launcher's orders hold addresses, so it must never get them from a file.
        raise Error(f"The model calls an operator of the domain {DOMAIN!r} that it does not define.")
    try:
        if importlib.util.find_spec("triton") is None:
            raise Error(_NO_TRITON)
        from ortclip.backends.gpu import drivers, kernels, launcher, trials

        driver = drivers.driver_for(provider, device_id)
        library = launcher.library_for(driver)
        primitives, regions = planned(model, carries_state=request.carries_state)
        ready = kernels.Kernels(regions, driver, trials.Trials(primitives.trace, request.run, library))
    except (Error, OSError) as error:
        _do_without(f"The generated GPU kernels are not in use, so steps are slower: {error}.", request)
        return Fused()
    orders = {}
    for region in regions:
        try:
            orders[region] = launcher.Orders(region.read, region.written, ready.of(region))
        except (Error, OSError) as error:
            _do_without(
                f"The GPU kernel for {describe(region)} is not in use: {error}. Its body runs instead.", request
            )
    edit, current = Editor(primitives.model), dict[ir.Value, ir.Value]()
    for region, order in orders.items():
        with edit.before(region.nodes[-1]):
            measured = [primitives.trace.measured[atom].value for atom in order.atoms]
            sizes = edit.Concat(*measured, axis=0) if len(measured) > 1 else next(iter(measured), [0])
        scratch = [
            *((y.dtype, y.dims) for y in region.written[len(region.outputs) :]),
            *((INT64, [n]) for n in order.tables),
        ]
        operands = [order.words, sizes, *(current.get(value, value) for value in region.inputs)]
        node = stand_in(edit, region, "Launch", operands, len(scratch))
        current |= dict(zip(region.outputs, node.outputs, strict=False))
        for value, (dtype, dims) in zip(node.outputs[len(region.outputs) :], scratch, strict=True):
            value.type, value.shape = ir.TensorType(dtype), ir.Shape(list(map(typical, dims)))
    remove_dead_nodes(edit.graph)
    edit.graph.sort()
    spell_out(edit.model)
    model.graph = edit.graph
    model.functions.clear()
    counter = {MASK_COUNTER: np.asarray(np.random.default_rng().integers(2**32))} if primitives.draws_masks else {}
    return Fused(library, counter, primitives.mirrors)


def describe(region: LoopRegion) -> str:
    return printable(f"{region.kind.name.lower()} at {region.nodes[-1].metadata_props[NAMESPACE]!r}")


def _do_without(message: str, request: Request) -> None:
    if request.fused:
        raise Error(message)
    _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
