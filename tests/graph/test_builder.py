import numpy as np
import onnx_ir as ir
import pytest

from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, INT64, Unsupported
from tests.autodiff.harness import finished, run


@pytest.fixture
def op():
    return Builder()


def test_operators_compute_what_they_read_as(op):
    x = op.input("x", FLOAT, [2])
    [y] = run(finished(op, [op.Where(x > 0, 1 / x, -x * 3 - 1)]), {"x": np.float32([4, -2])})
    assert y.tolist() == [0.25, 5]


def test_a_literal_takes_the_type_of_its_partner(op):
    y = op.input("x", DOUBLE, [2]) * 0.1
    assert y.dtype == DOUBLE
    assert y.producer.inputs[1].constant.item() == 0.1


@pytest.mark.parametrize(("dtype", "literal"), [(ir.DataType.FLOAT16, 1e-8), (ir.DataType.FLOAT16, 1e5), (INT64, 0.5)])
def test_a_literal_that_would_be_lost_is_refused(op, dtype, literal):
    with pytest.raises(Unsupported, match="does not fit"):
        op.input("x", dtype, [2]) + literal


def test_mistakes_are_refused_where_they_are_made(op):
    x = op.input("x", FLOAT, [2, 3])
    with pytest.raises(AttributeError, match="Rellu"):
        op.Rellu(x)
    with pytest.raises(Unsupported, match="MatMul"):
        op.MatMul(x, x)
    with pytest.raises(Unsupported, match="Add"):
        x + op.input("wide", DOUBLE, [2, 3])
    with pytest.raises(Unsupported, match="axes"):
        op.Softmax(x, axes=1)
    with pytest.raises(TypeError, match="truth value"):
        bool(x > 0)


def test_a_refused_node_leaves_nothing_behind(op):
    x = op.input("x", FLOAT, [2, 3])
    with pytest.raises(Unsupported):
        op.MatMul(x, x)
    assert not x.value.uses()
    assert not op.calls


def test_nodes_are_named_after_their_scope_and_never_alike(op):
    x = op.input("x", FLOAT, [2])
    with op.scope("clip"):
        first, second = op.Neg(x), op.Neg(x)
    assert (first.name, second.name) == ("clip/Neg", "clip/Neg_1")
    assert second.producer.node.metadata_props["namespace"] == "clip"


def test_an_output_takes_its_name_from_an_inner_value(op):
    x = op.input("x", FLOAT, [2])
    inner = op.Neg(x)
    op.rename(inner, "loss")
    assert op.output("loss", op.Abs(inner)).name == "loss" != inner.name
    with pytest.raises(Unsupported, match="two inputs or outputs"):
        op.output("x", op.Neg(x))


def test_assuming_cannot_contradict_what_is_known(op):
    x = op.input("x", FLOAT, [symbol(), 3])
    for wrong in ([2, 4], [3]):
        with pytest.raises(Unsupported, match="should have the shape"):
            op.assume(x, wrong)
    assert op.assume(x, [2, symbol()]).dims == (2, 3)


def test_a_subgraph_captures_only_what_its_outputs_need(op):
    x, unread, condition = op.input("x", FLOAT, [2]), op.input("unread", FLOAT, [2]), op.input("c", BOOL, [])
    with op.subgraph("branch") as body:
        body.Exp(unread + 1)
        body.output("result", x * 2)
    body.prune()
    assert [node.op_type for node in body.graph] == ["Constant", "Mul"]
    assert list(body.captures) == [x]
    assert not unread.value.uses()
    assert (~condition).owner is op
