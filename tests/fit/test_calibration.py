"""Features in any units are learnt as well as standardized ones, and the export takes them as they are."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.data.small import regressor
from tests.support import infer, normal, parse

MEANS, SPREADS = np.float32([2000, 50_000, 0.002]), np.float32([10, 20_000, 0.0005])


def table(rows, seed=0):
    z = normal(rows, 3, seed=seed)
    return z * SPREADS + MEANS, (z @ [1, -1, 1] > 0).astype(int)


def train(model, output, **options):
    x, labels = table(400)
    data = dict(zip("abc", x.T, strict=True)) | {"label": labels}
    return ortclip.train(model, data, label="label", output=output, threads=1, **options)


def accuracy(model):
    x, labels = table(500, seed=1)
    return np.mean(infer(model, x=x)["y"].argmax(1) == labels)


def test_unscaled_features_are_learnt_and_the_export_has_the_models_own_nodes(tmp_path):
    model, tuned = regressor(tmp_path / "m.onnx", outputs=2), tmp_path / "tuned.onnx"
    assert "standardizes" in " ".join(train(model, tuned, epochs=30).notes)
    assert accuracy(model) < 0.6 and accuracy(tuned) > 0.96
    assert [x.op_type for x in onnx.load(tuned).graph.node] == [x.op_type for x in onnx.load(model).graph.node]
    # A model that knows these units keeps its results, and can go on learning.
    train(tuned, tmp_path / "same.onnx", steps=2, lr=1e-12)
    x = table(20)[0]
    assert_allclose(infer(tmp_path / "same.onnx", x=x)["y"], infer(tuned, x=x)["y"], atol=2e-3)
    train(tuned, tmp_path / "again.onnx", epochs=3)
    assert accuracy(tmp_path / "again.onnx") > 0.96


@pytest.mark.parametrize(
    ("nodes", "rows"), [("y = MatMul(x, w)", 3), ("both = Concat<axis=1>(x, x)  y = MatMul(both, w)", 6)]
)
def test_a_first_layer_that_cannot_take_the_units_in(nodes, rows, tmp_path):
    graph = f"g (float[n, 3] x) => (float[n, 2] y) {{ {nodes} }}"
    onnx.save(parse(graph, w=normal(rows, 2) / 9), tmp_path / "m.onnx")
    train(tmp_path / "m.onnx", tmp_path / "tuned.onnx", epochs=40)
    assert accuracy(tmp_path / "tuned.onnx") > 0.95


@pytest.mark.parametrize("way", ["resume", "state"])
def test_a_checkpoint_brings_its_units(way, tmp_path):
    model, saved = regressor(tmp_path / "m.onnx", outputs=2), tmp_path / "run.safetensors"
    train(model, tmp_path / "first.onnx", steps=20, checkpoint=saved, schedule="none")
    if way == "resume":
        train(model, tmp_path / "second.onnx", steps=30, checkpoint=saved, resume=True)
        train(model, tmp_path / "first.onnx", steps=30, schedule="none")
    else:
        other = {"a": [1, 2], "b": [0, 1], "c": [1, 0], "label": [0, 1]}
        ortclip.train(model, other, label="label", state=saved, steps=2, lr=1e-12, output=tmp_path / "second.onnx")
    first, second = (infer(tmp_path / name, x=table(20)[0])["y"] for name in ("first.onnx", "second.onnx"))
    assert_allclose(second, first, atol=1e-4)


def test_a_best_state_brings_its_units_too(tmp_path):
    model, best = regressor(tmp_path / "m.onnx", outputs=2), tmp_path / "run.best.safetensors"
    train(
        model,
        tmp_path / "first.onnx",
        steps=20,
        validation=0.2,
        keep_best=True,
        checkpoint=tmp_path / "run.safetensors",
    )
    train(model, tmp_path / "second.onnx", state=best, steps=2, lr=1e-12)
    first, second = (infer(tmp_path / name, x=table(20)[0])["y"] for name in ("first.onnx", "second.onnx"))
    assert_allclose(second, first, atol=1e-4)


def test_a_frozen_bias_does_not_take_the_mean_in(tmp_path):
    model, tuned = regressor(tmp_path / "m.onnx", outputs=2), tmp_path / "tuned.onnx"
    train(model, tuned, epochs=30, freeze="b1")
    before, after = (ortclip.transform(path).state["b1"].tolist() for path in (model, tuned))
    assert after == before and accuracy(tuned) > 0.96


def test_a_model_that_has_its_own_loss(tmp_path):
    graph = """g (float[n, 3] x, int64[n] labels) => (float loss) {
        y = Gemm(x, w, b)
        loss = SoftmaxCrossEntropyLoss(y, labels)
    }"""
    onnx.save(parse(graph, w=normal(3, 2) / 9, b=normal(2) / 9), tmp_path / "m.onnx")
    train(tmp_path / "m.onnx", tmp_path / "tuned.onnx", epochs=10, lr=0.1)
    x, labels = table(500, seed=1)
    assert infer(tmp_path / "tuned.onnx", x=x, labels=labels)["loss"] < np.log(2) / 3
