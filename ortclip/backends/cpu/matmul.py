"""One kernel for a matmul with its prologue and epilogue: transposes, scalar factors, roundings, a bias and Relu.

The runtime is only fast on weights that it packs, which takes one copy of a frozen weight for each pass. And it copies
an operand to move its heads.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ortclip.backends.cpu.library import MOST_AXES
from ortclip.backends.cpu.lowering import MOVES, exact_in, rounding_of
from ortclip.fusion.canonical.trace import operand
from ortclip.fusion.patterns.matmul import Link, links_after, links_before
from ortclip.fusion.patterns.nodes import is_float32
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, Region, stage_of
from ortclip.graph.tensor import BFLOAT16, Call, Tensor
from ortclip.graph.traits import ELEMENTWISE
from ortclip.iterables import reachable

# In a batch of narrower matrices, most of a tile would idle.
NARROWEST = 8


class FusedMatMul(Region):
    pass


@dataclass(frozen=True)
class View:
    """A matrix, or a batch of them, as `stored` times `factors`. Its axis i is axis places[i] of `stored`."""

    stored: Tensor
    places: tuple[int, ...]
    # The calls between the matmul and `stored`.
    links: tuple[Link, ...] = ()

    @classmethod
    def of(cls, x: Tensor, *, flipped: object = False) -> "View":
        view = cls(x, tuple(range(x.rank)))
        return view.transposed if flipped else view

    @classmethod
    def of_operand(cls, plan: Plan, x: Tensor, *, flipped: object = False, scales: bool = True) -> "View":
        view = best = cls.of(x, flipped=flipped)
        for link in links_before(plan.trace, x):
            is_scale = scales and link.factor is not None and not view.rounding
            is_rounding = rounding_of(link.result) and not view.rounding and rounds_as_it_reads(plan, link.result)
            if plan.maker(link.result) is None or not (_is_transpose(link) or is_scale or is_rounding):
                break
            order = link.call.attributes.get("perm", range(x.rank))
            view = cls(link.source, tuple(order[place] for place in view.places), (*view.links, link))
            best = view if view._has_dense_lines else best
        return best

    @classmethod
    def of_result(cls, plan: Plan, y: Tensor, *, scales_rounded: bool = False) -> "View":
        """The factors come before a rounding, or if the kernel `scales_rounded` results, after it."""
        view = best = cls.of(y)
        for link in links_after(plan.trace, y, plan.only_reader):
            is_scale = link.factor is not None and (scales_rounded or not view.rounding)
            is_rounding = rounding_of(link.result) and not view.rounding and not (scales_rounded and view.factors)
            if not (_is_transpose(link) or is_scale or is_rounding):
                break
            order = link.call.attributes.get("perm", range(y.rank))
            view = cls(link.result, tuple(map(order.index, view.places)), (*view.links, link))
            best = view if view._has_dense_lines else best
        return best

    @property
    def rounding(self) -> ir.DataType | None:
        return next(filter(None, (rounding_of(link.result) for link in self.links)), None)

    @property
    def read_as(self) -> int:
        """ONNX's number for the type that the kernel rounds an operand to, or 0. Bfloat16 has faster instructions."""
        return self.rounding or (BFLOAT16 if exact_in(self.stored) == BFLOAT16 else 0)

    @property
    def factors(self) -> list[ir.Value]:
        return [link.factor.value for link in self.links if link.factor is not None]

    @property
    def nodes(self) -> list[ir.Node]:
        return [link.call.node for link in self.links]

    @property
    def transposed(self) -> "View":
        return replace(self, places=(*self.places[:-2], self.places[-1], self.places[-2]))

    @property
    def axes(self) -> list[int]:
        rank = len(self.places)
        return [*(rank - 1 - place for place in reversed(self.places)), *range(rank, MOST_AXES)]

    @property
    def _has_dense_lines(self) -> bool:
        return len(self.places) - 1 in self.places[-2:]


def _is_transpose(link: Link) -> bool:
    return link.call.operator == "Transpose"


def rounds_as_it_reads(plan: Plan, rounded: Tensor) -> bool:
    """Whether a kernel should take in the rounding of its operand. If not, it reads a copy that may have 16 bits.

    A copy pays for an activation that the backward pass reads again, and where nothing else needs the float32 value.
    """
    source = operand(rounded)
    if source.producer is None:
        return True
    is_kept = len({stage_of(call.node) == "backward" for call in _readers_through_moves(plan, rounded)}) > 1
    return not is_kept and not (source.producer.operator in ELEMENTWISE and plan.only_reader(source))


def _readers_through_moves(plan: Plan, x: Tensor) -> list[Call]:
    return reachable(plan.readers[x], lambda call: plan.readers[call.outputs[0]] if call.operator in MOVES else ())


def is_unscaled(matmul: ir.Node) -> bool:
    return matmul.attributes.get_float("alpha", 1.0) == matmul.attributes.get_float("beta", 1.0) == 1


def is_bias(x: Tensor | None, of: Tensor) -> bool:
    return x is not None and x.static_dims == of.dims[-1:]


def rounded_result(plan: Plan, y: Tensor) -> View:
    """The result as it lies, with its rounding if nothing else reads it."""
    link = next(links_after(plan.trace, y, plan.only_reader), None)
    return View(link.result, tuple(range(y.rank)), (link,)) if link and rounding_of(link.result) else View.of(y)


def fused_matmul(plan: Plan, call: Call, threads: int) -> FusedMatMul:
    result = call.outputs[0]
    left, right, bias = operand(result), operand(result, 1), [x for x in call.inputs[2:] if x is not None]
    if not all(is_float32(x.value) and 2 <= x.rank <= MOST_AXES for x in (left, right, result)):
        raise Declined(f"its operands are not float32 matrices with at most {MOST_AXES} axes")
    if not is_unscaled(call.node) or not all(is_bias(x, result) for x in bias):
        raise Declined("it scales, or adds more than a bias")
    if right.rank > 2 and any(isinstance(size, int) and size < NARROWEST for size in result.dims[-2:]):
        raise Declined(f"its matrices have fewer than {NARROWEST} rows or columns")
    a = View.of_operand(plan, left, flipped=call.attributes.get("transA"))
    b = View.of_operand(plan, right, flipped=call.attributes.get("transB"))
    y, epilogue = rounded_result(plan, result) if bias else View.of_result(plan, result), list[Call]()
    if not bias and (add := plan.only_reader(result)) and add.operator == "Add":
        bias = [x for x in add.inputs if x is not None and x is not result and is_bias(x, result)]
        y, epilogue = (View.of(add.outputs[0]), [add]) if bias else (y, [])
    relu = (reader := plan.only_reader(y.stored)) is not None and reader.operator == "Relu"
    epilogue += [reader] if reader and relu else []
    nodes = dict.fromkeys((*a.nodes[::-1], *b.nodes[::-1], call.node, *y.nodes, *(x.node for x in epilogue)))
    factors = [*a.factors, *b.factors, *y.factors]
    return FusedMatMul(
        nodes=list(nodes),
        inputs=[a.stored.value, b.stored.value, *factors, *(x.value for x in bias)],
        outputs=list(nodes)[-1].outputs,
        settings=[threads, len(factors), relu, a.read_as, *a.axes, b.read_as, *b.axes, y.rounding or 0, *y.axes],
        narrowable=[a.stored.value, b.stored.value, *list(nodes)[-1].outputs],
    )
