"""One kernel for all calls of a local function: the norm's sums of squares, and any optimizer's update.

It runs the function's own body, so a name means nothing, and an edited body or a user's own is as good as ours.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.backends.cpu import scalars
from ortclip.backends.cpu.kernel import Kernel
from ortclip.backends.cpu.multi_tensor.sweeps import compiled
from ortclip.backends.cpu.multi_tensor.terms import Scope, Store, Term, in_order, read_body
from ortclip.fusion.patterns.nodes import operands_of
from ortclip.fusion.regions import Decision, Declined, place_of
from ortclip.graph.dataflow import reads
from ortclip.graph.editor import Editor
from ortclip.graph.functions import DOMAIN


class Body:
    """An output that is a tensor must be Where(flag, new, an input), and may take that input's memory.

    There is a program for each value of the flag, so a step that only accumulates or is skipped costs next to nothing.
    """

    def __init__(self, function: ir.Function, calls: Sequence[ir.Node]) -> None:
        self.inputs, self.outputs = read_body(function, calls)
        self.tensors = [term for term in self.inputs if term.scope == Scope.ELEMENT]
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

    def values(self, call: ir.Node, terms: Sequence[Term]) -> list[ir.Value]:
        """What these inputs and outputs are in one call."""
        actual = dict(zip((*self.inputs, *self.outputs), (*operands_of(call), *call.outputs), strict=True))
        return [actual[term] for term in terms]

    def scalars_of(self, call: ir.Node) -> dict[Term, ir.Value]:
        given = zip(self.inputs, operands_of(call), strict=True)
        return {term: value for term, value in given if term.scope == Scope.SHARED}


@dataclass(eq=False, kw_only=True)
class MultiTensor(Kernel):
    """Its nodes are calls of one function, with the same scalars."""

    body: Body

    def operands(self, edit: Editor) -> Sequence[object]:
        body = self.body
        values = body.scalars_of(self.nodes[0])
        for term in in_order(body.shared):  # what is the same for all calls is computed once, outside the kernel
            if term.constant is not None:
                values[term] = edit.constant(term.constant)
            elif term not in values:
                attributes = {"to": int(term.dtype)} if term.operation == "Cast" else {}
                (y,) = edit.emit(term.operation, [values[x] for x in term.operands], attributes)
                values[term], y.dtype, y.shape = y, term.dtype, ir.Shape([])
        flag = np.True_ if body.flag is None else values[body.flag]
        tensors = (value for call in self.nodes for value in body.values(call, body.tensors))
        return [flag, *body.programs, *(values[term] for term in body.shared), *tensors]


def bodies_in(model: ir.Model) -> tuple[dict[ir.OperatorIdentifier, Body], list[Decision]]:
    """The functions that the kernel can run, and why it cannot run the others."""
    calls, bodies, refusals = defaultdict(list), {}, []
    for node in (node for node in model.graph if node.domain == DOMAIN):  # a model's own functions may broadcast
        calls[node.op_identifier()].append(node)
    for key in (key for key in calls if key in model.functions):
        try:
            bodies[key] = Body(model.functions[key], calls[key])
        except Declined as reason:
            refusals.append(Decision(MultiTensor.__name__, place_of(calls[key][0]), refusal=str(reason)))
    return bodies, refusals


def multi_tensor_kernels(graph: ir.Graph, bodies: Mapping[ir.OperatorIdentifier, Body]) -> Iterator[MultiTensor]:
    """Calls go together only if equally many lie before each, so that none waits for another of its region."""
    depths: dict[ir.Node | None, int] = {}
    groups = defaultdict(list)
    for node in graph:
        body = bodies.get(node.op_identifier())
        depths[node] = max((depths.get(x.producer(), 0) for x in reads(node)), default=0) + (body is not None)
        if body:
            groups[body, depths[node], tuple(body.scalars_of(node).values())].append(node)
    for (body, _, _), calls in groups.items():
        pairs = ((body.values(call, body.stored), body.values(call, body.replaced)) for call in calls)
        yield MultiTensor(
            nodes=calls,
            inputs=list(dict.fromkeys(value for call in calls for value in operands_of(call))),
            outputs=[value for call in calls for value in body.values(call, body.stored + body.results)],
            overwrites={new: old for news, olds in pairs for new, old in zip(news, olds, strict=True)},
            body=body,
        )
