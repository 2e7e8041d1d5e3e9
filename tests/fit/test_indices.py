"""Indices are checked on the host, because providers differ in what they make of a wrong one."""

import numpy as np
import pytest

import ortclip
from tests.support import normal, parse, same_bits

# How the ids reach a table of 9 rows, ids that are right, and ids that are wrong.
LOOKUPS = {
    "direct": ("rows = Gather(table, ids)", [0, 8], [-1, 9]),
    "frozen": ("wide = Cast<to=1>(half)  found = Gather(wide, ids)  rows = Mul(found, gain)", [0, 8], [-1, 9]),
    "cast": ("narrow = Cast<to=6>(ids)  rows = Gather(table, narrow)", [0, 8], [-1, 2**32]),
    "columns": ("t = Transpose(table)  c = Gather<axis=1>(t, ids)  rows = Transpose<perm=[1,2,0]>(c)", [8], [-1, 9]),
    "nd": ("i = Unsqueeze(ids, last)  rows = GatherND(table, i)", [0, 8], [-1, 9]),
    "shifted": ("i = Add(ids, one)  rows = Gather(table, i)", [-1, 7], [-2, 8]),
    "hashed": ("i = Mod(ids, nine)  rows = Gather(table, i)", [-100, 10**9], []),
    "padded": ("pad = Less(ids, zero)  i = Where(pad, zero, ids)  rows = Gather(table, i)", [-1, 8], [9]),
    "flag": ("flag = Cast<to=9>(ids)  i = Cast<to=7>(flag)  rows = Gather(table, i)", [-5, 50], []),
    "renumbered": ("i = Gather(numbers, ids)  rows = Gather(table, i)", [0, 18], [-1, 19, 20]),
}
CONSTANTS = {"zero": 0, "one": 1, "nine": 9, "last": [-1], "first": [0], "second": [1], "third": [2]}


def trainer_of(body, tmp_path, inputs="int64[n, s] ids", frozen=False):
    weights = {"table": normal(9, 3), "half": normal(9, 3).astype(np.float16), "gain": normal(3)}
    constants = CONSTANTS | {"numbers": [*range(9), *range(9), 0, 9]}
    used = {name: x for name, x in (weights | constants).items() if f"{name}," in body or f"{name})" in body}
    graph = f"g ({inputs}) => (float[n, 3] y) {{ {body}  y = ReduceMean<keepdims=0>(rows, middle) }}"
    step = ortclip.transform(parse(graph, middle=[1], **used), loss="cross_entropy", freeze="half" if frozen else None)
    step.save(tmp_path / "step.onnx")
    return ortclip.Trainer(tmp_path / "step.onnx", "cpu", threads=1)


def batch_with(index):
    return {"ids": np.array([[1, 2], [3, index]]), "labels": np.array([0, -100])}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_must_be_in_its_table(name, tmp_path):
    body, right, wrong = LOOKUPS[name]
    trainer = trainer_of(body, tmp_path, frozen=name == "frozen")
    for index in right:
        assert trainer.step(batch_with(index)).updated and trainer.evaluate(batch_with(index)).rows == 2
    before = trainer.state()
    for index in wrong:
        for use in (trainer.step, trainer.evaluate, trainer.predict):
            with pytest.raises(ortclip.Error, match=r"'ids' (holds|the model gets the index)"):
                use(batch_with(index))
    assert same_bits(trainer.state(), before)


def test_all_rows_are_checked_before_the_first_step(tmp_path):
    trainer, ids = trainer_of(LOOKUPS["direct"][0], tmp_path), np.ones((100, 2), np.int8)
    ids[77, 1] = -1
    with pytest.raises(ortclip.Error, match=r"'ids' holds -1 in row 77.* 0 to 8"):
        ortclip.train(trainer, {"ids": ids, "labels": np.zeros(100)})
    assert trainer.state()["ortclip/updates"] == 0


def test_only_the_column_that_is_looked_up_is_checked(tmp_path):
    body = "column = Slice(x, second, third, second)  i = Cast<to=7>(column)  rows = Gather(table, i)"
    trainer, labels = trainer_of(body, tmp_path, "float[n, 2] x"), np.array([0])
    assert trainer.step({"x": np.array([[-50.0, 8.0]]), "labels": labels}).updated
    with pytest.raises(ortclip.Error, match=r"From 'x' the model gets the index -1, .* the entries 0 to 8"):
        trainer.step({"x": np.array([[0.0, -1.0]]), "labels": labels})


def test_a_position_may_count_from_the_end(tmp_path):
    body = "all = Gather(table, ids)  rows = Gather<axis=1>(all, places)"
    trainer = trainer_of(body, tmp_path, "int64[n, s] ids, int64[k] places")
    assert trainer.step(batch_with(0) | {"places": np.array([-2, 1])}).updated
    with pytest.raises(ortclip.Error, match="'places' the model gets the index 2"):
        trainer.step(batch_with(0) | {"places": np.array([0, 2])})


@pytest.mark.parametrize("measured", ["x", "hidden"])
def test_a_sequence_may_not_outgrow_its_table_of_positions(measured, tmp_path):
    body = f"""hidden = Mul(x, gain)  sizes = Shape({measured})
        length = Gather(sizes, one)  places = Range(zero, length, one)
        found = Gather(table, places)  rows = Add(hidden, found)"""
    trainer, labels = trainer_of(body, tmp_path, "float[n, s, 3] x"), np.array([0])
    assert trainer.step({"x": normal(1, 9, 3), "labels": labels}).updated
    with pytest.raises(ortclip.Error, match="From the sizes of this batch the model gets the index 9"):
        trainer.step({"x": normal(1, 10, 3), "labels": labels})


INNER = {
    "one row at a time": """least = ReduceMin<keepdims=0>(ids)  zero = Sub(least, least)  i = Add(ids, zero)
        e = Gather(t, i)  mean = ReduceMean<keepdims=0>(e)  h = Sub(e, mean)  s = ReduceSum<keepdims=0>(h, one)""",
    "Scan": """start = Gather(t, first)
        s = Scan<num_scan_inputs=1, scan_input_axes=[1], body=b (float[1, 8] h, int64[1] i) => (float[1, 8] next) {
            j = Mul(i, one)  e = Gather(t, j)  m = Add(h, e)  next = Tanh(m)
        }>(start, ids)""",
    "Loop": """start = Gather(t, first)
        s = Loop<body=b (int64 n, bool go, float[1, 8] h) => (bool on, float[1, 8] next) {
            i = Gather<axis=1>(ids, n)  e = Gather(t, i)  m = Add(h, e)  next = Tanh(m)  on = Identity(go)
        }>(four, , start)""",
    "If": """top = ReduceMax<keepdims=0>(ids)  is_high = Greater(top, four)
        s = If<then_branch=a () => (float[1, 8] p) { e = Gather(t, ids)  p = ReduceSum<keepdims=0>(e, one) },
               else_branch=b () => (float[1, 8] q) { q = Gather(t, first) }>(is_high)""",
}


@pytest.mark.parametrize("name", INNER)
def test_lookups_inside_loops_and_branches_are_checked(name):
    constants = {"one": np.array([1]), "first": np.array([0]), "four": np.array(4)}
    graph = f"g (int64[1, 4] ids) => (float[1, 3] y) {{ {INNER[name]}  y = MatMul(s, w) }}"
    trainer = ortclip.Trainer(ortclip.transform(parse(graph, t=normal(10, 8), w=normal(8, 3), **constants)), threads=1)
    assert np.isfinite(trainer.step({"ids": np.array([[0, 2, 9, 4]]), "labels": np.array([0])}).loss)
    for wrong in (-1, 10):
        with pytest.raises(ortclip.Error, match=f"holds {wrong} |the index {wrong},"):
            trainer.step({"ids": np.array([[0, 9, wrong, 4]]), "labels": np.array([0])})
