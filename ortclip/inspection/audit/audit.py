"""Audits a step by its data flow, with functions inlined. The names and namespaces of nodes decide nothing.

It takes from the file only the roles of the inputs and outputs, the settings, and where the gradients end. That last
claim is checked too: the batch must have no other way into the update.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.rewrites.randomness import COUNTER
from ortclip.errors import Error, first_line, listing
from ortclip.format.signature import LOSS_SCALE, NEXT, PREFIX, slot_key
from ortclip.graph.dataflow import ancestors, reads, subgraphs
from ortclip.graph.homogeneity import UNKNOWN, Degrees
from ortclip.graph.replay import label
from ortclip.graph.tensor import DOUBLE, FLOAT
from ortclip.graph.traits import COMPARISONS, COPIES, SHAPE_READERS, behind, scalar_of
from ortclip.inspection.audit.fates import Fate, fates, kept
from ortclip.inspection.audit.norms import Terms, clamped_maximum, norm_terms
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import type_name
from ortclip.optim.accumulate import GRADIENT_SUMS

Faults = Iterator[str]
_MAX_NORM = PREFIX + "max_norm"
# These move on a skipped step by design: the scale backs off, the window starts again, and new numbers are drawn.
_BOOKKEEPING = (LOSS_SCALE, PREFIX + "window/", GRADIENT_SUMS, slot_key("pending", ""), COUNTER)


@dataclass(frozen=True)
class Finding:
    check: str
    claim: str
    # "passed", "failed", or "not applicable" under the step's settings.
    status: str
    faults: list[str]


def audit(step: Subject) -> list[Finding]:
    flow = _Flow(step)
    clips, scales = flow.settings.get("max_norm") is not None, LOSS_SCALE in flow.inputs
    checks: list[tuple[str, str, Callable[[], Faults], bool]] = [
        ("gradients", "each update reads its own gradient, and nothing else of the batch", flow.gradients, True),
        ("unscale", "the norm and every update are taken after unscaling", flow.unscale, scales or flow.wants_scale),
        ("norm", "the norm covers every gradient once", flow.norm, True),
        ("clip", "the clip is min(1, max_norm / (norm + eps)), with no branch", flow.clip, clips),
        ("clip_reach", "the clip reaches every update once", flow.clip_reach, clips),
        ("float32", "masters, moments and their arithmetic are float32", flow.float32, True),
        ("update_norms", "LAMB's norms, and any others in an update, are float32", flow.update_norms, bool(flow.norms)),
        ("skip", "every state write is guarded by the skip", flow.skip, True),
    ]
    findings = []
    for name, claim, check, applies in checks:
        faults = list(dict.fromkeys(check())) if applies else []
        findings.append(Finding(name, claim, "failed" if faults else "passed" if applies else "not applicable", faults))
    return findings


class _Flow:
    def __init__(self, step: Subject) -> None:
        signature, model = step.step, step.model.clone()
        try:
            graph = passes.InlinePass()(model).model.graph
        except Exception as error:  # the inliner has no one kind
            raise Error(f"{step.title}: its functions cannot be inlined ({first_line(error)}).") from error
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)

        def value(name: object) -> ir.Value:
            if not isinstance(name, str) or name not in values:
                raise Error(f"{step.title}: cannot be audited: its metadata names {name!r}, which its graph lacks.")
            return values[name]

        cut, self.settings = signature.cut, signature.settings
        self.wants_scale = self.settings.get("loss_scale") is not None
        self.batch = {value(name) for name in signature.batch}
        self.inputs = {x.name or "": x for x in graph.inputs if x not in self.batch}
        outputs = {x.name: x for x in graph.outputs}
        self.writes = {key: outputs[key + NEXT] for key in self.inputs if key + NEXT in outputs}
        self.parameters, self.grad_norm, self.loss = signature.parameters, value("grad_norm"), value(cut.loss)
        first = {value(cut.gradients.get(name)): name for name in self.parameters}
        terms = signature.cut.terms
        self.gradients_at_cut = first | {value(x): name for term in terms for name, x in term.gradients.items()}
        sums = {key: key.split("/", 2)[-1] for key in self.inputs if key.startswith(GRADIENT_SUMS)}
        # All that is multiplied by the loss scale when the update begins, with its parameter.
        self.scaled = self.gradients_at_cut | {self.inputs[key]: name for key, name in sums.items()}
        self.owned = {name: [name] for name in self.parameters}
        for key in self.writes:
            owner = key.split("/", 2)[-1]
            if key.startswith(PREFIX) and not key.startswith(_BOOKKEEPING) and owner in self.owned:
                self.owned[owner].append(key)
        self.cut = {*self.gradients_at_cut, self.loss, value(cut.count), *(value(term.count) for term in terms)}
        self.cut |= set(map(value, cut.statistics.values()))
        self.nodes = list(graph)
        self.update = self._behind([self.grad_norm, *self.writes.values()])
        self.norm_nodes = self._behind([self.grad_norm])
        self.coefficients: dict[ir.Value, ir.Node] = {}
        own_state = {self.inputs[key] for keys in self.owned.values() for key in keys}
        for node in self.update:
            if (quotient := _quotient(node)) and self._is_raw(quotient[1], own_state):
                self.coefficients[node.outputs[0]] = node
        shared = set(self.norm_nodes)
        weighing = self._behind(self.writes[name] for name in self.parameters if name in self.writes)
        own = self._descendants(weighing, (self.inputs[name] for name in self.parameters))
        reductions = (node for node in weighing if node.op_type.startswith(("Reduce", "MatMul")))
        self.norms = [node for node in reductions if node not in shared and node.outputs[0] in own]

    def gradients(self) -> Faults:
        for node in self.update:
            if node.op_type not in SHAPE_READERS and (leaks := set(reads(node)) & self.batch - self.cut):
                yield f"{listing(x.name for x in leaks)} reaches the update around the gradients, at {label(node)!r}"
        # What all updates share is left out: the clip coefficient, and conditions.
        origins = {x: {name} for x, name in self.scaled.items()}
        for node in self.update:
            is_global = node.outputs[0] in self.coefficients or node.outputs[0] is self.grad_norm
            shared = is_global or node.op_type in COMPARISONS | {"IsNaN", "IsInf"}
            if not shared and (names := set[str]().union(*(origins.get(x, ()) for x in reads(node)))):
                origins.update(dict.fromkeys(node.outputs, names))
        for name in self.parameters:
            if name not in self.writes:
                yield f"{name!r} is never written"
            elif (names := origins.get(self.writes[name], set())) != {name}:
                yield f"the update of {name!r} reads the gradients of {listing(sorted(names), most=3)}"

    def unscale(self) -> Faults:
        if LOSS_SCALE not in self.inputs:
            yield f"the settings ask for a loss scale, but there is no input {LOSS_SCALE!r}"
            return
        given = {self.inputs[LOSS_SCALE]: 1.0} | dict.fromkeys(self.scaled.keys() - self.gradients_at_cut, 1.0)
        backward = Degrees(self.nodes, given, clamped_maximum)
        for x, name in self.gradients_at_cut.items():
            # Loops and custom operators are taken to be linear in the gradients that they pass on.
            if x not in self.batch and backward[x] is not UNKNOWN and not backward.fits(x, 1):
                yield f"the gradient of {name!r} is not proportional to the loss scale{_where(backward, x)}"
        degrees = Degrees(self.update, given | dict.fromkeys(self.scaled, 1.0), clamped_maximum)
        if not degrees.fits(self.grad_norm, 0):
            yield f"grad_norm depends on the loss scale{_where(degrees, self.grad_norm)}"
        for name, x in self._updates():
            if not degrees.fits(x, 0):
                yield f"the update of {name!r} depends on the loss scale{_where(degrees, x)}"

    def norm(self) -> Faults:
        return self._covers(self.grad_norm, "grad_norm")

    def clip(self) -> Faults:
        for node in self.update:
            if any(subgraphs(node)):
                yield f"the update branches at the {node.op_type} node {label(node)!r}"
        if not self.coefficients:
            yield "no value is the least of 1 and a quotient by the norm"
        for node in self.coefficients.values():
            top, bottom = (behind(x, COPIES) for x in _quotient(node) or ())
            if top is not self.inputs.get(_MAX_NORM):
                yield f"{label(node)!r} does not read the input {_MAX_NORM!r}, so max_norm has no effect"
            added = list(adder.inputs) if (adder := bottom.producer()) and adder.op_type == "Add" else [bottom]
            epsilon = sum(scalar_of(x) or 0 for x in added)
            if epsilon <= 0 and self.settings.get("clip_eps"):
                yield f"{label(node)!r} divides by the norm without an epsilon"
            for x in (x for x in added if x is not None and scalar_of(x) is None):
                yield from self._covers(x, f"the norm that {label(node)!r} reads")

    def clip_reach(self) -> Faults:
        # Were the gradients k times larger and the coefficient k times smaller, no update would change.
        given = dict.fromkeys(self.scaled, 1.0) | dict.fromkeys(self.coefficients, -1.0)
        degrees = Degrees(self.update, given, clamped_maximum)
        for name, x in self._updates():
            if not degrees.fits(x, 0):
                yield f"the update of {name!r} does not take its gradient clipped once{_where(degrees, x)}"

    def float32(self) -> Faults:
        for key in (key for keys in self.owned.values() for key in keys):
            if self.inputs[key].dtype not in (FLOAT, DOUBLE):
                yield f"{key!r} is stored in {type_name(self.inputs[key].dtype)}"
        yield from _narrowings(self._behind([self.grad_norm, *(x for _, x in self._updates())], self.norms))

    def update_norms(self) -> Faults:
        return _narrowings(self._behind(node.outputs[0] for node in self.norms))

    def skip(self) -> Faults:
        sources = [*self.gradients_at_cut, self.loss]
        for nan in (True, False):
            known = fates(self.update, sources, nan=nan)
            decided = self._descendants(self.update, (x for x, fate in known.items() if x and fate.true | fate.false))
            for key, written in self.writes.items():
                if key.startswith(_BOOKKEEPING):
                    if written not in decided:
                        yield f"the write of {key!r} does not wait for the test of finiteness"
                elif missed := _missed(sources, written, self.inputs[key], known):
                    yield f"{key!r} is written even if {listing(missed, most=2)} is not finite"

    def _behind(self, values: Iterable[ir.Value], stops: Iterable[ir.Node] = ()) -> list[ir.Node]:
        """The nodes between the gradients and `values`, in order."""
        ends = {*stops, *(value.producer() for value in self.cut)}
        found = ancestors(values, lambda node: node in ends or node.op_type in SHAPE_READERS)
        return [node for node in self.nodes if node in found]

    def _descendants(self, nodes: Iterable[ir.Node], values: Iterable[ir.Value]) -> set[ir.Value]:
        found = set(values)
        for node in nodes:
            if not found.isdisjoint(reads(node)):
                found.update(node.outputs)
        return found

    def _updates(self) -> Iterator[tuple[str, ir.Value]]:
        return ((name, self.writes[key]) for name, keys in self.owned.items() for key in keys if key in self.writes)

    def _is_raw(self, value: ir.Value, state: set[ir.Value]) -> bool:
        """Whether the value comes from the gradients before any clip or optimizer has touched them."""
        seen, pending = set(), [value]
        while pending and not any(x in state or x in self.coefficients for x in pending):
            seen.update(pending)
            producers = filter(None, (x.producer() for x in pending if x not in self.cut))
            pending = list({x for producer in producers for x in reads(producer)} - seen)
        return not pending and not seen.isdisjoint(self.scaled)

    def _covers(self, norm: ir.Value, title: str) -> Faults:
        counts, squared = norm_terms(self._behind([norm]), self.scaled).get(norm) or Terms({}, None)  # type: ignore[arg-type]
        if missing := [name for x, name in self.scaled.items() if x not in counts]:
            yield f"{title} leaves out the gradient of {listing(dict.fromkeys(missing), most=4)}"
        if self.settings.get("norm_type", 2) == 2:  # other norms read each gradient for several purposes
            if repeated := [name for x, name in self.scaled.items() if counts.get(x, 0) > 1]:
                yield f"{title} counts the gradient of {listing(dict.fromkeys(repeated), most=4)} more than once"
            elif squared is not False:
                yield f"{title} is not the root of a sum of squares"


def _quotient(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The x and y of min(1, x / y)."""
    if node.op_type == "Min" and len(node.inputs) == 2:
        capped = [x for x in node.inputs if scalar_of(x) != 1]
    else:
        is_capped = node.op_type == "Clip" and list(map(scalar_of, node.inputs[2:])) == [1]
        capped = list(node.inputs[:1]) if is_capped else []
    divider = behind(capped[0], COPIES).producer() if len(capped) == 1 and capped[0] is not None else None
    if divider is None or divider.op_type != "Div":
        return None
    top, bottom = divider.inputs
    return None if top is None or bottom is None else (top, bottom)


def _where(degrees: Degrees, value: ir.Value) -> str:
    node = degrees.blame(value)
    return "" if node is None else f", from the {node.op_type} node {label(node)!r} on"


def _narrowings(nodes: Iterable[ir.Node]) -> Faults:
    for node in nodes:
        types = [value.dtype for value in node.inputs if value is not None and value.producer() is None]
        types += [ir.DataType(node.attributes["to"].as_int())] if node.op_type == "Cast" else []
        types += [value.dtype for value in node.inputs[1:] if value is not None and node.op_type == "CastLike"]
        for dtype in types:
            if dtype is not None and dtype.is_floating_point() and dtype not in (FLOAT, DOUBLE):
                yield f"the {node.op_type} node {label(node)!r} works in {type_name(dtype)}"


def _missed(sources: list[ir.Value], written: ir.Value, old: ir.Value, known: dict[ir.Value | None, Fate]) -> list[str]:
    unguarded = ~kept(written, old, known) & ((1 << len(sources)) - 1)
    return [x.name or "" for bit, x in enumerate(sources) if unguarded >> bit & 1] if unguarded else []
