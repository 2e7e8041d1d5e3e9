"""The export is the user's own file with new numbers: the repairs are taken out again."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic

import ortclip
from tests.support import infer, normal, parse

LAYERS = "a = MatMul(x, u) h = Add(a, {}) t = Tanh(h) b = MatMul(t, v) y = Add(b, {})"
BRANCH = "{0} () => (float[n, 2] {0}) <float[2, 2] {0}_w = {{{1}, 2, 3, 4}}> {{ {0} = MatMul(x, {0}_w) }}"
BATCH = {"x": normal(5, 2, seed=3), "labels": normal(5, 2, seed=4)}


def model_of(body, **weights):
    model = parse(f"g (float[n, 2] x) => (float[n, 2] y) {{ {body} }}", **weights)
    model.producer_name = "pytorch"
    return model


def merged(body):
    return model_of(body, u=normal(2, 2), v=normal(2, 2, seed=1), bias=np.zeros(2, np.float32))


MODELS = {
    "merged": lambda: merged(LAYERS.format("bias", "bias")),
    "alias": lambda: merged('[Identity_0] "b.bias" = Identity(bias) ' + LAYERS.format("bias", '"b.bias"')),
    "constants": lambda: model_of("w = Constant<value = float[2, 2] {1, 2, 3, 4}>() y = MatMul(x, w)"),
    "branches": lambda: model_of(
        "s = ReduceSum<keepdims = 0>(x) zero = Constant<value = float {0}>() c = Less(s, zero) "
        f"y = If<then_branch = {BRANCH.format('p', 1)}, else_branch = {BRANCH.format('q', 5)}>(c)"
    ),
}


def nodes(model):
    return [(node.name, node.op_type, list(node.output)) for node in model.graph.node]


@pytest.mark.parametrize("name", MODELS)
def test_before_any_step_nothing_differs(name, tmp_path):
    model = MODELS[name]()
    step = ortclip.transform(model, loss="mse")
    step.export(tmp_path / "export.onnx")
    assert any(note.startswith("Repaired") for note in step.notes)
    assert not ortclip.diff(model, tmp_path / "export.onnx")
    assert nodes(onnx.load(tmp_path / "export.onnx")) == nodes(model)


@pytest.mark.parametrize("name", MODELS)
def test_after_a_step_the_export_computes_what_was_trained(name, tmp_path):
    model = MODELS[name]()
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse", optimizer=ortclip.SGD(lr=0.1)), "cpu")
    trainer.step(BATCH)
    trainer.export(tmp_path / "export.onnx")
    onnx.checker.check_model(tmp_path / "export.onnx")
    found = infer(tmp_path / "export.onnx", x=BATCH["x"])["y"]
    np.testing.assert_allclose(found, trainer.predict(BATCH)["y"], atol=1e-6)
    assert np.abs(found - infer(model, x=BATCH["x"])["y"]).max() > 1e-3
    # An Identity goes once its tensor is no copy any more.
    assert nodes(onnx.load(tmp_path / "export.onnx")) == [node for node in nodes(model) if node[1] != "Identity"]


@pytest.mark.slow
def test_a_published_model_keeps_its_form_and_quantizes_as_before(tmp_path):
    def integer_products(path):
        quantize_dynamic(path, tmp_path / "quantized.onnx")
        return sum(node.op_type == "MatMulInteger" for node in onnx.load(tmp_path / "quantized.onnx").graph.node)

    original = tmp_path / "original.onnx"
    onnx.save(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), original)
    step = ortclip.transform(original, loss="mse", optimizer=ortclip.SGD(lr=0.01))
    step.export(tmp_path / "untrained.onnx")
    assert not ortclip.diff(original, tmp_path / "untrained.onnx")

    tokens = np.random.default_rng(0).integers(1000, 2000, (2, 6))
    masks = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    trainer = ortclip.Trainer(step, "cpu")
    trainer.step({"input_ids": tokens, **masks, "labels": normal(2, 6, 384)})
    trainer.export(tmp_path / "tuned.onnx")
    changes = ortclip.diff(original, tmp_path / "tuned.onnx").to_json()["changes"]
    assert {(change["subject"], change["action"]) for change in changes} == {("weight", "changed")}
    assert integer_products(tmp_path / "tuned.onnx") == integer_products(original) == 36
