"""The editor, the operator traits, and cutting a model down."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from ortclip.graph.editor import Editor, replace
from ortclip.graph.extract import keep_only, part
from ortclip.graph.traits import behind, constant_of, linear_inputs

X = np.array([[1, -2], [3, 4]], np.float32)


def parsed(text, opset=20):
    return ir.from_onnx_text(f'<ir_version: 9, opset_import: ["": {opset}]> graph {text}')


def run(model, **feed):
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    return ReferenceEvaluator(proto).run(None, feed)


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_replacement_has_the_models_opset_and_the_old_name(opset):
    model = parsed("(float[2, 2] x) => (float[2, 1] y) { y = Relu(x) }", opset)
    edit, node = Editor(model), model.graph[0]
    with edit.before(node):
        total = edit.along("Unsqueeze", edit.along("ReduceSum", node.inputs[0], [1], keepdims=0), [1])
        replace(node, [edit.Add(total, edit.along("ReduceMean", node.inputs[0], [1]))])
    assert names(model.graph.outputs) == ["y"]
    assert run(model, x=X)[0].tolist() == [[-1.5], [10.5]]


def test_nodes_can_follow_the_last_one_of_a_branch():
    model = parsed("""(float[2, 2] x, bool c) => (float[2, 2] y) {
        y = If <then_branch = a () => (float[2, 2] p) { p = Relu(x) },
                else_branch = b () => (float[2, 2] q) { q = Neg(x) }> (c) }""")
    edit, relu = Editor(model), next(node for node in model.graph.all_nodes() if node.op_type == "Relu")
    with edit.after(relu):
        edit.substitute(relu.outputs[0], edit.Mul(edit.Abs(relu.inputs[0]), np.float32(2)))
    assert run(model, x=X, c=np.array(True))[0].tolist() == [[2, 4], [6, 8]]


BRANCHING = """(float[2, 2] x, float[2, 2] z, float w, float unread) => (float[2, 2] y) <float w = {2}, float[2, 2] a> {
    a = Relu(x)  b = Mul(z, w)  y = Add(a, b) }"""


def test_a_cut_loses_only_what_the_rest_needed():
    model = parsed(BRANCHING)
    keep_only(model, model.graph[0].outputs)
    assert (names(model.graph.inputs), list(model.graph.initializers)) == (["x", "unread"], [])
    assert run(model, x=X, unread=np.float32(0))[0].tolist() == [[1, 0], [3, 4]]


def test_a_part_takes_an_inner_value_from_outside():
    model = parsed(BRANCHING)
    rest = part(model, inputs=["a"], outputs=["y"])
    assert names(rest.graph.inputs) == ["z", "w", "a"]
    assert run(rest, a=X, z=X)[0].tolist() == (3 * X).tolist()
    assert names(part(model, inputs=["a"]).graph.inputs) == ["x", "z", "w", "unread", "a"]
    assert len(model.graph) == 3


def test_traits_read_a_nodes_attributes_and_its_constants():
    graph = parsed("""(float[2] x, float w) => (float[2] y) <float w = {2}, int64[2] i = {0, 1}> {
        whole = Cast <to = 7> (x)  half = Cast <to = 10> (x)  flat = Flatten(half)
        largest = ScatterElements <reduction = "max"> (x, i, x)  y = ScatterElements <reduction = "add"> (x, i, x)
    }""").graph
    assert [list(linear_inputs(node)) for node in graph] == [[], [0], [0], [], [0, 2]]
    assert behind(graph[2].outputs[0]).name == "x"
    w, i = graph.initializers.values()
    assert (constant_of(w), constant_of(w, defaults=True)) == (None, 2)
    assert (constant_of(i, 1), constant_of(i, 2).tolist()) == (None, [0, 1])
