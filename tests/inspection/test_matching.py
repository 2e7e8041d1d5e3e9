"""Properties of the structural diff, on seeded random graphs."""

import copy
from random import Random

import numpy as np
import pytest
from onnx import helper

import ortclip
from tests.inspection.random_graphs import EDITS, disguised, random_model
from tests.support import parse

SEEDS = [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_renaming_and_reordering_make_no_difference(seeds):
    for seed in seeds:
        model = random_model(random := Random(seed))
        assert not ortclip.diff(model, disguised(model, random)), seed


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("edit", EDITS)
def test_one_edit_is_reported_as_that_edit(edit, seeds):
    for seed in seeds:
        model = random_model(random := Random(seed))
        edited = copy.deepcopy(model)
        try:
            expected = edit(edited.graph, random)
        except IndexError:  # this graph has no node that the edit applies to
            continue
        changes = ortclip.diff(model, disguised(edited, random)).changes
        assert [(change.action, change.subject, change.operator) for change in changes] == [expected], seed


def chain(layers, weight):
    lines = "\n".join(f"h{i} = Mul(a{i}, w{i})  a{i + 1} = Relu(h{i})" for i in range(layers))
    weights = {f"w{i}": np.full(4, weight(i), np.float32) for i in range(layers)}
    return parse(f"chain (float[4] a0) => (float[4] a{layers}) {{ {lines} }}", **weights)


def test_trained_weights_are_paired_by_place_even_if_they_take_each_others_values():
    result = ortclip.diff(chain(20, lambda i: i), disguised(chain(20, lambda i: i + 1), Random(0)))
    assert [(change.subject, change.largest) for change in result.changes] == [("weight", 1.0)] * 20


def test_a_node_inserted_at_every_edge_is_one_change_each():
    model = chain(20, lambda i: 1)
    edited = copy.deepcopy(model)
    del edited.graph.node[:]
    for node in model.graph.node:
        edited.graph.node.append(helper.make_node("Neg", node.input[:1], [f"before_{node.output[0]}"]))
        edited.graph.node.append(
            helper.make_node(node.op_type, [f"before_{node.output[0]}", *node.input[1:]], node.output)
        )
    changes = ortclip.diff(model, disguised(edited, Random(0))).changes
    assert [(change.action, change.operator) for change in changes] == [("added", "Neg")] * 40
