"""Shares a step's update out among ranks, by cutting up the step's own graph.

Each rank gets the nodes of the parameters that it owns. A number that is taken over a parameter, such as a sum of
squares, is then partial. The graph is cut into phases there, and the ranks combine those numbers between two phases.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.format.signature import NEXT, REPORTS, Signature
from ortclip.graph.dataflow import ancestors
from ortclip.graph.extract import part
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import qualified_name
from ortclip.graph.traits import ELEMENTWISE
from ortclip.optim.accumulate import GRADIENT_SUMS

# In elements. A share starts where a tensor in memory of its own could.
ALIGNMENT = 64
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")


@dataclass(frozen=True)
class Share:
    """The elements of a flattened parameter that one rank owns."""

    rank: int
    start: int
    stop: int

    def shape_in(self, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(whole) if self.stop - self.start == math.prod(whole) else (self.stop - self.start,)


@dataclass(frozen=True)
class Partial:
    """A number to which each rank contributes. One that holds nothing of its parameter contributes 0."""

    name: str
    dtype: ir.DataType
    is_maximum: bool


@dataclass(frozen=True)
class Phase:
    # It has the rank's own contributions as outputs. None if there are none.
    model: ir.Model | None
    partials: list[Partial]


def update_of(step: ir.Model, signature: Signature) -> ir.Model:
    """The update alone. What it reads from the passes becomes its inputs."""
    cut = signature.cut
    update = part(step, inputs=[*(name for _, name in cut.every_gradient()), *cut.statistics.values(), *cut.scalars()])
    update.graph.inputs[:] = [x for x in update.graph.inputs if x.name not in signature.batch or x.uses()]
    return update


def share_out(sizes: Mapping[str, int], divisible: Container[str], ranks: int) -> dict[str, list[Share]]:
    """Each rank gets one stretch of all the elements in a row. It ends inside a tensor only if that is divisible."""
    total, shares = sum(sizes.values()), {}
    for (name, size), before in zip(sizes.items(), itertools.accumulate(sizes.values(), initial=0), strict=False):
        if name in divisible:
            even = ((total * rank // ranks - before) // ALIGNMENT * ALIGNMENT for rank in range(ranks))
            edges = itertools.pairwise([*(min(max(edge, 0), size) for edge in even), size])
            shares[name] = [Share(rank, start, stop) for rank, (start, stop) in enumerate(edges) if start < stop]
        else:
            shares[name] = [Share((before + size // 2) * ranks // total, 0, size)]
    return shares


class Sharding:
    """Who owns what. It is the same on all ranks. Parameters of one element stay with every rank, like statistics."""

    def __init__(self, step: ir.Model, signature: Signature, ranks: int) -> None:
        self.update = update_of(step, signature)
        inputs = {x.name: x for x in self.update.graph.inputs}
        gradients = {inputs[name]: key for key, name in signature.cut.every_gradient()}
        sizes = {key: math.prod(_shape(x)) for x, key in gradients.items()}
        # For each value that has an element for each of a parameter's, that parameter.
        self.parameter_of = {x: key for x, key in gradients.items() if sizes[key] > 1}
        self.gradients = set(self.parameter_of)
        # The nodes that read such values.
        self.nodes = {node: key for node in self.update.graph if (key := self._follow(node)) is not None}
        whole = {key for node, key in self.nodes.items() if not self._is_divisible(node)}
        shares = share_out({key: size for key, size in sizes.items() if size > 1}, sizes.keys() - whole, ranks)
        self.shares = {x.name or "": shares[key] for x, key in self.parameter_of.items() if x.is_graph_input()}
        for node, key in list(self.nodes.items()):
            if len(shares[key]) > 1 and not self._is_measure(node) and (sums := self._sums_in(node)):
                self._take_out(sums, node)

    def partials(self) -> list[dict[ir.Value, str]]:
        """With their parameters, by phase. Each phase needs the results of the one before."""
        needed: dict[ir.Value | None, int] = defaultdict(int)
        phases: dict[int, dict[ir.Value, str]] = defaultdict(dict)
        for node in self.update.graph:
            earlier, is_partial = max((needed[x] for x in node.inputs), default=0), self._is_measure(node)
            needed |= dict.fromkeys(node.outputs, earlier + is_partial)
            if is_partial:
                phases[earlier] |= dict.fromkeys(node.outputs, self.nodes[node])
        return [phases[number] for number in sorted(phases)]

    def _follow(self, node: ir.Node) -> str | None:
        keys = {self.parameter_of[x] for x in node.inputs if x in self.parameter_of}
        if len(keys) > 1:
            raise Error(f"This step cannot be sharded: its update mixes {listing(sorted(keys))}. Use --no-shard.")
        for key in keys:
            states = [x for x in node.inputs if x is not None and x.is_graph_input()]
            self.parameter_of |= {x: key for x in (*states, *node.outputs) if x.shape != ()}
        return next(iter(keys), None)

    def _is_measure(self, node: ir.Node) -> bool:
        """Whether it makes only single numbers of a parameter's elements."""
        return node in self.nodes and not any(y in self.parameter_of for y in node.outputs)

    def _is_divisible(self, node: ir.Node) -> bool:
        if node.op_identifier() not in self.update.functions:
            has_scalars = all(x is None or x in self.parameter_of or x.shape == () for x in node.inputs)
            return has_scalars and (qualified_name(node) in ELEMENTWISE or _is_total(node, (*_SUMS, "ReduceMax")))
        sums, results = self._sums_in(node), self.update.functions[node.op_identifier()].outputs
        return sums is not None and (not self._is_measure(node) or set(results) <= set(sums))

    def _sums_in(self, call: ir.Node) -> list[ir.Value] | None:
        """None unless the function treats each element alone, but for sums over all that need no other such sum."""
        if (function := self.update.functions.get(call.op_identifier())) is None:
            return None
        elements = {own for own, x in zip(function.inputs, call.inputs, strict=False) if x in self.parameter_of}
        sums: list[ir.Value] = []
        for node in function:
            has_elements = not elements.isdisjoint(node.inputs)
            if qualified_name(node) in ELEMENTWISE:
                elements.update(node.outputs if has_elements else ())
            elif has_elements and _is_total(node, _SUMS) and node.outputs[0].dtype is not None:
                if not ancestors(x for x in node.inputs if x).isdisjoint(x.producer() for x in sums):
                    return None
                sums += node.outputs
            elif (constant := ir.convenience.get_const_tensor(node.outputs[0])) is None or constant.shape != ():
                return None
        return sums

    def _take_out(self, sums: Sequence[ir.Value], call: ir.Node) -> None:
        """One call becomes two: the first takes the sums, and the second is given them."""
        function, names = self.update.functions[call.op_identifier()], [x.name or "" for x in sums]
        body = ir.Model(function.graph.clone(), ir_version=self.update.ir_version)
        halves = {"Sums": part(body, outputs=names), "GivenSums": part(body, inputs=names)}
        summing, rest = (
            ir.Function(DOMAIN, function.name + n, graph=x.graph, attributes=[]) for n, x in halves.items()
        )
        self.update.functions.update({half.identifier(): half for half in (summing, rest)})
        arguments = dict(zip((x.name for x in function.inputs), call.inputs, strict=True))
        totals = [ir.val(f"{call.outputs[0].name}/{x.name}", x.dtype, []) for x in sums]
        first = ir.Node(DOMAIN, summing.name, [arguments[x.name] for x in summing.inputs], outputs=totals)
        self.update.graph.insert_before(call, first)
        self.nodes[first], call.op_type = self.nodes[call], rest.name
        call.resize_inputs(len(rest.inputs))
        for place, total in enumerate(totals, len(arguments)):
            call.replace_input_with(place, total)


class LocalUpdate:
    """What one rank runs, in this order: `accumulation`, `phases` and `last`. It uses the sharding up."""

    def __init__(self, sharding: Sharding, rank: int) -> None:
        self.shares = {name: x for name, shares in sharding.shares.items() for x in shares if x.rank == rank}
        update, parameter_of = sharding.update, sharding.parameter_of
        own = {x: self.shares[key] for x, key in parameter_of.items() if key in self.shares}
        for x, share in own.items():
            x.shape = ir.Shape(share.shape_in(_shape(x)))
        # A window's running sums are read in every phase. So each is taken once, and put where its gradient was.
        self.running_sums = {
            running.name or "": gradient.name or ""
            for y in update.graph.outputs
            if y in own and (y.name or "").startswith(GRADIENT_SUMS)
            for running in _operands(y.producer(), own)
            for gradient in {x for node in ancestors([running]) for x in _operands(node, sharding.gradients)}
        }
        given = list(self.running_sums)
        self.accumulation, self.phases = part(update, outputs=given) if given else None, []
        for values in sharding.partials():
            outputs = [x.name or "" for x, key in values.items() if key in self.shares]
            partials = [_partial(x, is_split=len(sharding.shares[key]) > 1) for x, key in values.items()]
            self.phases.append(Phase(part(update, inputs=given, outputs=outputs) if outputs else None, partials))
            given += [partial.name for partial in partials]
        # What is reported for a parameter comes from the rank that has its first element.
        names = [y.name or "" for y in update.graph.outputs]
        self.extras = [name for name in names if name not in REPORTS and not name.endswith(NEXT)]
        firsts = {x: sharding.shares.get(x.partition("/")[2], [Share(0, 0, 1)])[0].rank for x in self.extras}
        kept = [y.name or "" for y in update.graph.outputs if y in own or y not in parameter_of]
        self.last = part(update, inputs=given, outputs=[name for name in kept if firsts.get(name, rank) == rank])
        read = {x.name or "" for x in self.last.graph.inputs}
        if foreign := read & (sharding.shares.keys() - self.shares.keys()):
            raise Error(f"This step cannot be sharded: every rank needs {listing(sorted(foreign))}. Use --no-shard.")
        unread = (x for x in update.graph.inputs if x.name not in read and (x in own or x not in parameter_of))
        self.last.graph.inputs.extend(ir.val(x.name, x.dtype, x.shape) for x in unread if x not in sharding.gradients)


def _shape(value: ir.Value) -> tuple[int, ...]:
    if value.shape is None or not value.shape.is_static():
        raise Error(f"This step cannot be sharded: it does not record the shape of {value.name!r}. Use --no-shard.")
    return value.shape.numpy()


def _is_total(node: ir.Node, operators: Container[str]) -> bool:
    over_all = len(node.inputs) == 1 and node.attributes.keys() == {"keepdims"}
    return qualified_name(node) in operators and over_all and not node.attributes.get_int("keepdims")


def _operands(node: ir.Node | None, among: Container[ir.Value]) -> list[ir.Value]:
    return [x for x in (node.inputs if node else ()) if x is not None and x in among]


def _partial(value: ir.Value, *, is_split: bool) -> Partial:
    node = value.producer()
    assert node is not None and value.dtype is not None
    return Partial(value.name or "", value.dtype, is_split and node.op_type == "ReduceMax")
