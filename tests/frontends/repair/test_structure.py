"""Repairs of graphs that carry no exporter's records."""

import numpy as np
import onnx
import pytest

import ortclip
from tests.support import cli, infer, normal, parse

X = normal(5, 4, seed=9)
ZEROS, ONES = np.zeros(4, np.float32), np.ones(4, np.float32)
W1, W2 = normal(4, 4, seed=1), normal(4, 4, seed=2)


def graph(body, inputs="float[batch, 4] x", output="float[batch, 4] y", opset=20, **initializers):
    return parse(f"g ({inputs}) => ({output}) {{ {body} }}", opset, **initializers)


def repaired(model, folder, feed=None, **options):
    """The step. Its export must be valid, and compute what the model did."""
    before = model.SerializeToString()
    step = ortclip.transform(model, loss="mse", **options)
    step.export(path := folder / "repaired.onnx")
    onnx.checker.check_model(path, full_check=True)
    feed = feed or {"x": X}
    np.testing.assert_allclose(infer(path, **feed)["y"], infer(model, **feed)["y"], rtol=1e-5, atol=1e-6)
    assert onnx.load(path).opset_import == model.opset_import and model.SerializeToString() == before
    return step


def two_layers(opset=20):
    body = "a = MatMul(x, w1) b = Add(a, zeros) c = Tanh(b) d = MatMul(c, w2) y = Add(d, zeros)"
    return graph(body, opset=opset, w1=W1, w2=W2, zeros=ZEROS)


@pytest.mark.parametrize("opset", [9, 13, 20])
def test_each_layer_gets_its_own_bias_and_its_own_gradient(opset, tmp_path):
    step = repaired(two_layers(opset), tmp_path, optimizer=ortclip.SGD(lr=1.0), max_norm=None)
    trainer = ortclip.Trainer(step, "cpu")
    trainer.step({"x": X, "labels": np.zeros_like(X)})
    hidden = np.tanh(X.astype(np.float64) @ W1)
    dy = 2 * hidden @ W2 / X.size
    np.testing.assert_allclose(trainer.weights()["y.bias"], -dy.sum(0), rtol=1e-4)
    np.testing.assert_allclose(trainer.weights()["zeros"], -(dy @ W2.T * (1 - hidden**2)).sum(0), rtol=1e-4)
    assert "by a guess" in step.notes[0]


def test_repair_can_be_switched_off(tmp_path):
    step = repaired(two_layers(), tmp_path, repair=False)
    assert step.parameters == ["w1", "w2", "zeros"] and not any("Repaired" in note for note in step.notes)
    with pytest.raises(ortclip.Error, match="repair"):
        ortclip.transform(two_layers(), repair="no")


def test_the_command_line_reports_and_switches_off(tmp_path):
    onnx.save(two_layers(), path := tmp_path / "model.onnx")
    assert "Repaired" in cli("transform", path).stdout
    result = cli("transform", path, "--no-repair")
    assert result.returncode == 0 and "Repaired" not in result.stdout


def test_a_block_that_runs_twice_keeps_its_bias_and_its_norm(tmp_path):
    block = "{0}n = LayerNormalization({1}, scale, zeros) {0}p = MatMul({0}n, w1) {0} = Add({0}p, zeros)"
    post = "{0}p = MatMul({1}, w1) {0}a = Add({0}p, zeros) {0} = LayerNormalization({0}a, scale, zeros)"
    for text in (block, post):
        model = graph(text.format("h", "x") + " " + text.format("y", "h"), w1=W1, zeros=ZEROS, scale=ONES)
        assert len(repaired(model, tmp_path).parameters) == 4


def test_trained_values_that_are_shared_stay_shared(tmp_path):
    body = "v = Identity(b) h = Gemm(x, w1, b) y = Gemm(h, w2, v)"
    assert repaired(graph(body, w1=W1, w2=W2, b=normal(4)), tmp_path).parameters == ["w1", "w2", "b"]


@pytest.mark.parametrize(
    ("body", "shared"),
    [
        ("h = Mul(x, shared) y = Mul(h, shared)", ONES),
        ("h = MatMul(x, shared) g = MatMul(h, w1) y = MatMul(g, shared)", np.ones((4, 4), np.float32)),
        ("a = MatMul(x, w1) b = Mul(a, shared) c = MatMul(b, w2) y = Mul(c, shared)", ONES / 2),
    ],
)
def test_a_written_graph_means_what_it_shares(body, shared, tmp_path):
    step = repaired(graph(body, w1=W1, w2=W2, shared=shared), tmp_path)
    assert "shared" in step.parameters and set(step.parameters) <= {"shared", "w1", "w2"}


def test_nothing_is_split_where_equal_tensors_survived(tmp_path):
    body = "h = Gemm(x, w1, shared) g = Gemm(h, w2, shared) y = Add(g, own)"
    assert len(repaired(graph(body, w1=W1, w2=W2, shared=ZEROS, own=ZEROS), tmp_path).parameters) == 4


def test_merged_running_statistics_are_separated_and_frozen(tmp_path):
    body = """a = MatMul(x, w1) b = BatchNormalization(a, ones, zeros, zeros, ones)
              c = MatMul(b, w2) y = BatchNormalization(c, ones, zeros, zeros, ones)"""
    model = graph(body, w1=W1, w2=W2, ones=ONES, zeros=ZEROS)
    step = repaired(model, tmp_path)
    assert len(step.parameters) == 6 and list(step.frozen.values()) == ["a running statistic"] * 4
    with pytest.raises(ortclip.Error, match="initializers of their own"):
        ortclip.transform(model, batch_norm="train", repair=False)


def tied_head(table, copy):
    body = "h = Gather(table, x) y = MatMul(h, copy)"
    return graph(body, "int64[batch] x", "float[batch, 6] y", table=table, copy=np.ascontiguousarray(copy))


def test_an_embedding_is_tied_to_its_transpose_but_not_to_a_near_one(tmp_path):
    table, feed = normal(6, 4), {"x": np.array([0, 5, 2])}
    assert repaired(tied_head(table, table.T), tmp_path, feed).parameters == ["table"]
    near = table.T.copy()
    near[-1, -1] += 1e-6
    assert repaired(tied_head(table, near), tmp_path, feed).parameters == ["table", "copy"]


def test_named_layers_that_merely_start_as_transposes_stay_apart(tmp_path):
    model = graph("h = MatMul(x, encoder) y = MatMul(h, decoder)", encoder=W1, decoder=W1.T.copy())
    assert repaired(model, tmp_path).parameters == ["encoder", "decoder"]


def test_an_old_export_is_named_after_its_biases(tmp_path):
    model = graph('h = MatMul(x, "1634") y = Add("fc.bias", h)', opset=11, **{"1634": W1, "fc.bias": normal(4)})
    step = repaired(model, tmp_path, train="fc.w*")
    np.testing.assert_array_equal(step.state["fc.weight"], W1.T)


def test_initializers_that_are_inputs_stay_inputs(tmp_path):
    inputs = 'float[batch, 4] x, float[4, 4] "1634", float[4] "fc.bias"'
    model = graph('h = MatMul(x, "1634") y = Add("fc.bias", h)', inputs, **{"1634": W1, "fc.bias": normal(4)})
    step = repaired(model, tmp_path)
    assert onnx.load(tmp_path / "repaired.onnx").graph.input == model.graph.input
    assert not any("names" in note for note in step.notes)


def constant(name, array):
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))


def with_constants(model, **arrays):
    for name, array in arrays.items():
        model.graph.node.insert(0, constant(name, array))
    return model


def test_weights_in_constant_nodes_train(tmp_path):
    body = "h = Gemm(x, w, b) n = BatchNormalization(h, scale, shift, m, v) y = Mul(n, half)"
    vectors = {name: 1 + normal(4, seed=seed) ** 2 for seed, name in enumerate(("b", "scale", "shift", "m", "v"))}
    model = with_constants(graph(body), w=W1, half=np.array(0.5, np.float32), **vectors)
    assert set(repaired(model, tmp_path).parameters) == {"w", "b", "scale", "shift"}


def test_a_constant_beside_real_weights_trains_only_by_name(tmp_path):
    model = with_constants(graph("h = MatMul(x, fixed) y = MatMul(h, w)", w=W2), fixed=W1)
    assert repaired(model, tmp_path).frozen == {"fixed": "a Constant node"}
    assert repaired(model, tmp_path, train="fixed").parameters == ["fixed"]
    model = with_constants(graph("h = Mul(x, w) y = Add(h, fixed)", w=normal(4)), fixed=ONES)
    assert repaired(model, tmp_path).parameters == ["w"]


def test_one_number_in_a_constant_node_trains_or_is_listed(tmp_path):
    """Paddle writes every weight so."""
    model = graph('h = MatMul(x, "fc_0.w_0") s = Mul(h, "affine_0.w_0") y = Div(s, six)')
    numbers = {"fc_0.w_0": W1, "affine_0.w_0": np.float32([0.94]), "six": np.float32([6])}
    step = repaired(with_constants(model, **numbers), tmp_path)
    assert set(step.parameters) == {"fc_0.w_0", "affine_0.w_0"}
    assert step.frozen == {"six": "a literal in a Constant node"}


def test_weights_inside_branches_train_and_one_in_both_stays_one(tmp_path):
    body = """y = If(flag) <
        then_branch = a () => (float[batch, 4] p) { p = MatMul(x, w) },
        else_branch = b () => (float[batch, 4] q) { h = MatMul(x, w) q = MatMul(h, other) }>"""
    model = graph(body, "float[batch, 4] x, bool flag")
    for branch, weights in zip(model.graph.node[0].attribute, ({"w": W1}, {"w": W1, "other": W2}), strict=True):
        branch.g.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    step = repaired(model, tmp_path, {"x": X, "flag": np.array(False)})
    assert step.parameters == ["w", "other"]


def with_function(model, inputs, nodes):
    opsets = [onnx.helper.make_opsetid("", 20)]
    model.functions.append(onnx.helper.make_function("local", "Layer", inputs, ["out"], nodes, opsets))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    return model


def test_a_weight_inside_a_function_trains():
    nodes = [constant("w", W1), onnx.helper.make_node("MatMul", ["a", "w"], ["out"])]
    step = ortclip.transform(with_function(graph("y = local.Layer(x)"), ["a"], nodes), loss="mse")
    np.testing.assert_array_equal(step.state[step.parameters[0]], W1)


def test_statistics_that_a_function_reads_do_not_train(tmp_path):
    vectors = {name: 1 + normal(4, seed=seed) ** 2 for seed, name in enumerate("sbmv")}
    nodes = [onnx.helper.make_node("BatchNormalization", ["a", *vectors], ["out"])]
    model = with_function(graph("y = local.Layer(x, s, b, m, v)", **vectors), ["a", *vectors], nodes)
    assert repaired(model, tmp_path).parameters == ["s", "b"]


def test_a_folded_lookup_has_one_entry_for_each_distance(tmp_path):
    table = normal(7, 2)
    bias = table[np.arange(4)[:, None] - np.arange(4) + 3].transpose(2, 0, 1)[None].copy()
    model = graph("y = Add(x, val_7)", "float[batch, 2, 4, 4] x", "float[batch, 2, 4, 4] y", val_7=bias)
    step = repaired(model, tmp_path, {"x": normal(3, 2, 4, 4)})
    assert sorted(step.state["val_7"].tolist()) == sorted(table.tolist())


def test_external_weights_are_repaired_too(tmp_path):
    table = normal(6, 4)
    model = graph(
        'h = Gather(table, x) g = MatMul(h, "7") f = Add(g, "fc.bias") y = MatMul(f, "8")',
        "int64[batch] x",
        "float[batch, 6] y",
        table=table,
        **{"7": W1, "8": table.T.copy(), "fc.bias": normal(4)},
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    step = ortclip.transform(tmp_path / "model.onnx")
    assert set(step.parameters) == {"table", "fc.weight", "fc.bias"}
    np.testing.assert_array_equal(step.state["fc.weight"], W1.T)
