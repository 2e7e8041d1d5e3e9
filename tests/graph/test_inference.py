"""What the builder claims about sizes must hold when the graph runs: gradients leave out sums on its word."""

import numpy as np
import pytest

from ortclip.graph.builder import Builder
from ortclip.graph.dims import Symbol, broadcast, product, quotient, symbol
from ortclip.graph.tensor import FLOAT
from tests.autodiff.harness import finished, run
from tests.graph.programs import Program

A, B = symbol("a"), symbol("b")


@pytest.mark.parametrize("seed", range(60))
def test_claimed_sizes_and_contents_hold(seed):
    program = Program(seed)
    tensors = [x for x, _ in program.inputs] + [x for call in program.op.calls for x in call.outputs]
    arrays = run(finished(program.op, tensors), program.feeds)
    semantics = {}
    for tensor, array in zip(tensors, arrays, strict=True):
        claims = list(zip(tensor.dims, array.shape, strict=True))
        claims += [] if tensor.contents is None else zip(tensor.contents.flat, array.flat, strict=True)
        for claim, actual in claims:
            if claim is not None:
                assert actual == (semantics.setdefault(claim, actual) if isinstance(claim, Symbol) else claim), tensor


def test_a_broadcast_of_two_symbols_is_neither():
    [joined] = broadcast((A,), (B,))
    assert joined not in (A, B)
    assert broadcast((joined,), (A,)) == (joined,) == broadcast((B,), (A,))
    assert broadcast((A, 1), (3, B)) == (3, B)


def test_only_exact_quotients_are_known():
    assert quotient(product([12, A, B]), product([4, B])) == product([3, A])
    assert quotient(product([6, A]), 4) is None
    assert quotient(A, B) is None
    assert quotient(A, 0) is None


def test_symbols_survive_the_reshapes_of_attention():
    op = Builder()
    x = op.input("x", FLOAT, [A, B, 12])
    heads = op.Reshape(x, op.Concat(op.Shape(x, end=2), [3, -1], axis=0))
    assert heads.dims == (A, B, 3, 4)
    assert op.Reshape(op.Reshape(heads, [-1, 12]), op.Shape(x)).dims == x.dims


def test_a_slice_up_to_another_size_may_be_shorter():
    op = Builder()
    table, x = op.input("table", FLOAT, [8]), op.input("x", FLOAT, [A])
    assert op.Slice(table, [0], op.Shape(x)).dims != x.dims


def test_resizing_keeps_the_batch():
    op = Builder()
    x = op.input("x", FLOAT, [A, 3, B, 5])
    assert op.Resize(x, None, np.float32([1, 1, 2, 2])).dims == (A, 3, product([2, B]), 10)
