"""One kernel for all calls of a local function: the norm's sums of squares, and any optimizer's update.

It runs the function's own body, so a name means nothing, and an edited body or a user's own is as good as ours.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu import scalars
from ortclip.backends.cpu.multi_tensor.sweeps import compiled
from ortclip.backends.cpu.multi_tensor.terms import Scope, Store, Term, in_order, read_body
from ortclip.fusion.canonical.trace import operand
from ortclip.fusion.patterns.nodes import operands_of
from ortclip.fusion.plan import Plan, Unit, inputs_of
from ortclip.fusion.regions import Decision, Declined, Region, place_of
from ortclip.graph.builder import Builder
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import Call
from ortclip.iterables import grouped


class Body:
    """An output that is a tensor must be Where(flag, new, an input), and may take that input's memory.

    There is a program for each value of the flag, so a step that only accumulates or is skipped costs next to nothing.
    """

    def __init__(self, function: ir.Function, calls: Sequence[ir.Node]) -> None:
        self.inputs, self.outputs = read_body(function, calls)
        self.tensors = [term for term in self.inputs if term.scope == Scope.ELEMENT]
        # The places of the inputs that all calls share.
        self.numbers = [place for place, term in enumerate(self.inputs) if term.scope == Scope.SHARED]
        self.stored = [term for term in self.outputs if term.scope == Scope.ELEMENT]
        self.results = [term for term in self.outputs if term.scope != Scope.ELEMENT]
        self.flag = self.stored[0].operands[0] if self.stored and self.stored[0].operands else None
        self.replaced = [self._chosen(term, False) for term in self.stored]
        guarded = all(map(self._is_guarded, self.stored)) and len(set(self.replaced)) == len(self.stored)
        if not (self.tensors and guarded and set(self.replaced) <= set(self.tensors)):
            raise Declined("a result is not a choice between a new tensor and an argument")
        if len(set(self.outputs)) < len(self.outputs):
            raise Declined("it has the same result twice")
        needed = in_order(self.outputs, lambda term: term.scope == Scope.SHARED)
        self.shared = [term for term in needed if term.scope == Scope.SHARED]
        if not all(term.dtype in scalars.TYPES for term in self.shared):
            raise Declined("it computes with numbers of a type that the kernel lacks")
        self.programs = [self._program(False), self._program(True)]

    def _is_guarded(self, term: Term) -> bool:
        return term.operation == "Where" and term.operands[0] is self.flag and self.flag.scope == Scope.SHARED

    def _chosen(self, term: Term, flag: bool) -> Term:
        return term.operands[1 if flag else 2] if self._is_guarded(term) and term.scope != Scope.SHARED else term

    def _program(self, flag: bool) -> list[int]:
        stores = [Store(self._chosen(term, flag), old) for term, old in zip(self.stored, self.replaced, strict=True)]
        return compiled(self.shared, self.tensors, stores, [self._chosen(term, flag) for term in self.results])


@dataclass(eq=False, kw_only=True)
class MultiTensor(Region):
    """Its nodes are calls of one function, with the same scalars."""

    programs: Sequence[list[int]]

    def operands(self) -> Sequence[ir.Value | list[int]]:
        return [self.inputs[0], *self.programs, *self.inputs[1:]]


def bodies_in(model: ir.Model) -> tuple[dict[ir.OperatorIdentifier, Body], list[Decision]]:
    """The functions that the kernel can run, and why it cannot run the others."""
    ours = (node for node in model.graph if node.domain == DOMAIN)  # a model's own functions may broadcast
    calls, bodies, refusals = grouped(ours, ir.Node.op_identifier), {}, []
    for key in (key for key in calls if key in model.functions):
        try:
            bodies[key] = Body(model.functions[key], calls[key])
        except Declined as reason:
            refusals.append(Decision(MultiTensor.__name__, place_of(calls[key][0]), refusal=str(reason)))
    return bodies, refusals


def add_multi_tensor_kernels(plan: Plan, bodies: Mapping[ir.OperatorIdentifier, Body]) -> None:
    """Calls go together only if equally many lie before each, so that none waits for another of its region."""
    depths: dict[Unit | None, int] = {}
    groups, calls = defaultdict(list), {call.node: call for call in plan.calls if call.node.op_identifier() in bodies}
    for unit in plan.units() if calls else ():
        before = (depths.get(plan.unit_making(x), 0) for x in inputs_of(unit))
        depths[unit] = max(before, default=0) + (unit in calls)
        if isinstance(unit, ir.Node) and unit in calls:
            body = bodies[unit.op_identifier()]
            groups[body, depths[unit], *(unit.inputs[place] for place in body.numbers)].append(calls[unit])
    for group in groups.values():
        plan.add(_kernel(plan.op, bodies[group[0].node.op_identifier()], group))


def _kernel(op: Builder, body: Body, calls: Sequence[Call]) -> MultiTensor:
    values = {body.inputs[place]: operand(calls[0].outputs[0], place) for place in body.numbers}
    with op.scope(place_of(calls[-1].node)):
        for term in in_order(body.shared):  # what is the same for all calls is computed once, outside the kernel
            if term.constant is not None:
                values[term] = op.constant(term.constant)
            elif term not in values:
                attributes = {"to": int(term.dtype)} if term.operation == "Cast" else {}
                (values[term],) = op.emit(term.operation, [values[x] for x in term.operands], attributes)
        numbers = [op.constant(True) if body.flag is None else values[body.flag], *map(values.__getitem__, body.shared)]
    nodes = [call.node for call in calls]

    def each(
        terms: Sequence[Term], among: Sequence[Term], side: Callable[[ir.Node], Sequence[ir.Value]]
    ) -> list[ir.Value]:
        places = list(map(among.index, terms))
        return [given[place] for given in map(side, nodes) for place in places]

    written = functools.partial(each, among=body.outputs, side=lambda node: node.outputs)
    read = functools.partial(each, among=body.inputs, side=operands_of)
    gradient = [term for term in body.tensors if term not in body.replaced][:1]
    return MultiTensor(
        nodes=nodes,
        inputs=[*(x.value for x in numbers), *read(body.tensors)],
        outputs=written(body.stored + body.results),
        overwrites=dict(zip(written(body.stored), read(body.replaced), strict=True)),
        narrowable=set(read(gradient)) - set(read([term for term in body.tensors if term not in gradient])),
        programs=body.programs,
    )
