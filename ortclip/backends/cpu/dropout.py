"""A kernel for dropout's masks. The runtime would draw them on one thread."""

from ortclip.fusion.patterns.nodes import dims_of, operands_of
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Region
from ortclip.graph.tensor import Call


class DropoutMask(Region):
    pass


def dropout_mask(plan: Plan, uniform: Call) -> DropoutMask | None:
    test = plan.only_reader(uniform.outputs[0])
    if test is None or not uniform.outputs[0].rank or dims_of(rate := operands_of(test.node)[1]) != ():
        return None
    nodes, inputs = [uniform.node, test.node], [*operands_of(uniform.node), rate]
    return DropoutMask(nodes=nodes, inputs=inputs, outputs=test.node.outputs, settings=[uniform.attributes["salt"]])
