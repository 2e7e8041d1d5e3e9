"""Puts generated kernels into a model: plan, generate, try, and stand in."""

import importlib.util
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from ortclip.backends.backend import Fused, Request, or_without
from ortclip.backends.gpu.arithmetic import ARITHMETIC
from ortclip.backends.gpu.loop_bodies import Detached, loops_in
from ortclip.backends.gpu.lowering.chunked_loss import chunk_losses
from ortclip.backends.gpu.lowering.primitives import Primitives
from ortclip.backends.gpu.schedule.scheduler import LoopRegion, find_loops
from ortclip.errors import Error, printable
from ortclip.fusion.canonical.trace import typical
from ortclip.fusion.emit import emitted
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Decision, Region, place_of
from ortclip.graph.dataflow import every_node
from ortclip.graph.editor import Editor, redirect
from ortclip.graph.functions import DOMAIN
from ortclip.graph.loops import Layout

_NO_TRITON = "Triton is not installed. On Linux, `pip install triton` brings it"


class Launch(Region):
    """The one custom operator, whose settings are its orders."""


class Planned(NamedTuple):
    primitives: Primitives
    regions: list[LoopRegion]
    decisions: list[Decision]


def planned(model: ir.Model, *, carries_state: bool) -> Planned:
    """The model as primitives, and its regions. This needs neither a GPU nor Triton."""
    primitives = Primitives.of(model, carries_state=carries_state)
    chunked, regions = chunk_losses(primitives.trace), find_loops(primitives.trace, ARITHMETIC)
    return Planned(primitives, regions, [*chunked, *(x.decision() for x in regions), *primitives.trace.refusals])


def fuse(model: ir.Model, provider: str, device_id: int, request: Request) -> Fused | None:
    """Comes before the target's rewrites. `provider` is the runtime's name for it."""
    if any(node.domain == DOMAIN and node.op_identifier() not in model.functions for node in every_node(model)):
        # The launcher's orders hold addresses, so it must never get them from a file.
        raise Error(f"The model calls an operator of the domain {DOMAIN!r} that it does not define.")
    with or_without("The generated GPU kernels", request):
        if importlib.util.find_spec("triton") is None:
            raise Error(_NO_TRITON)
        return _fuse(model, provider, device_id, request)
    return None


def _fuse(model: ir.Model, provider: str, device_id: int, request: Request) -> Fused:
    from ortclip.backends.gpu import build, drivers, launcher, trials

    driver = drivers.driver_for(provider, device_id)
    library = launcher.library_for(driver)
    primitives, regions, _ = planned(model, carries_state=request.carries_state)
    trace, plan = primitives.trace, Plan(primitives.trace)
    ready = build.Kernels(regions, driver, trials.Trials(trace, request.run, library))
    for region in regions:
        name = printable(f"{region.kind.name.lower()} at {place_of(region.nodes[-1])!r}")
        with or_without(f"The GPU kernel for the {name}", request):
            orders = launcher.Orders(region.read, region.written, ready.of(region))
            with trace.scope(place_of(region.nodes[-1])):
                measured = [trace.measured[atom] for atom in orders.atoms] or [trace.constant([0])]
                sizes = trace.Concat(*measured, axis=0) if len(measured) > 1 else measured[0]
            temporaries = region.written[len(region.outputs) :]
            scratch = [ir.val("scratch", y.dtype, list(map(typical, y.dims))) for y in temporaries]
            launch = Launch(nodes=region.nodes, inputs=[sizes.value, *region.inputs], outputs=region.outputs)
            plan.add(replace(launch, settings=orders.words, extras=scratch, overwrites=region.overwrites))
    fused = emitted(plan, model)
    for loop in list(loops_in(fused.graph)):
        body = Detached(loop, fused)
        body.model = _fuse(body.model, provider, device_id, replace(request, carries_state=False)).model
        _copy_rows(body.model, Layout(loop))
        body.put_back()
    return Fused(fused, library, primitives.state, primitives.mirrors)


def _copy_rows(body: ir.Model, layout: Layout) -> None:
    """A Scan reads and writes its rows where they lie in the whole tensors, and a kernel's tensors must be aligned."""
    edit, graph, states = Editor(body), body.graph, len(layout.node.inputs) - layout.scanned

    def copied(x: ir.Value) -> ir.Value:
        y = edit.Gather(edit.Unsqueeze(x, [0]), 0)  # the runtime would drop an Identity
        y.type, y.shape = x.type, x.shape
        return y

    for row in graph.inputs[states : states + layout.scanned]:
        with edit.before(graph[0], row.name):
            redirect(list(row.uses()), copied(row))
    for index in range(states, len(graph.outputs) if layout.scanned else 0):
        with edit.before(None, graph.outputs[index].name, "output"):
            graph.outputs[index] = copied(graph.outputs[index])
