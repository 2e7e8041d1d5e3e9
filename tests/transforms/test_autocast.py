"""On CPU a 16-bit test proves nothing unless the rounding is real, so these look for the rounding itself."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from tests.support import infer, mlp, mlp_batch, normal, parse, relative_error

PRODUCT = "g (float[1, 1] x) => (float[1, 1] y) { [product] y = MatMul(x, w) }"


def product(x, w, **options):
    trainer = ortclip.Trainer(ortclip.transform(parse(PRODUCT, w=np.float32([[w]])), loss="y", **options), "cpu")
    return trainer.step({"x": np.float32([[x]])})


def test_float16_overflows_and_bfloat16_does_not():
    assert product(300, 300, precision="fp16").loss == np.inf
    assert product(300, 300, precision="bf16").loss == float(ml_dtypes.bfloat16(90000)) != 90000


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_equals_numpy_bit_for_bit(precision, dtype):
    model = parse(
        "g (float[1, 1] x) => (float[1, 1] y) { h = MatMul(x, a) y = MatMul(h, b) }",
        a=normal(1, 1),
        b=normal(1, 1, seed=1),
    )
    trainer = ortclip.Trainer(
        ortclip.transform(model, loss="y", precision=precision, optimizer=ortclip.SGD(lr=0)), "cpu"
    )
    for x in normal(20, 1, 1, seed=2):
        expected = x.astype(dtype) * normal(1, 1).astype(dtype) * normal(1, 1, seed=1).astype(dtype)
        assert trainer.step({"x": x}).loss == float(expected.item())


@pytest.mark.parametrize("keep", ["product", "MatMul", "prod*"])
def test_chosen_nodes_stay_float32(keep):
    assert product(300, 300, precision="fp16", keep_fp32=keep).loss == 90000


def test_loss_scaling_rescues_gradients_that_underflow():
    model = parse(
        "g (float[1, 1] x) => (float[1, 1] y) { h = MatMul(x, w) y = Mul(h, tiny) }",
        w=np.float32([[1]]),
        tiny=np.float32(1e-8),
    )
    norms = [
        ortclip.Trainer(ortclip.transform(model, loss="y", precision="fp16", loss_scale=scale), "cpu")
        .step({"x": [[1.0]]})
        .grad_norm
        for scale in (None, 65536)
    ]
    assert norms == [0, pytest.approx(1e-8, rel=1e-3)]


def test_the_dynamic_scale_backs_off_until_the_gradients_fit():
    trainer = ortclip.Trainer(ortclip.transform(parse(PRODUCT, w=np.float32([[1]])), loss="y", precision="fp16"), "cpu")
    reports = [trainer.step({"x": [[5.0]]}) for _ in range(4)]
    assert [(r.loss_scale, r.skipped) for r in reports] == [(65536, True), (32768, True), (16384, True), (8192, False)]
    assert reports[-1].grad_norm == 5


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_only_products_are_narrow_and_masks_stay_finite(precision):
    model = parse(
        """g (float[n, 6] x, bool[n, 3] hidden) => (float[n, 3] y) {
            scores = MatMul(x, w)
            lowest = CastLike(mask, scores)
            masked = Where(hidden, lowest, scores)
            attention = Softmax(masked)
            mixed = MatMul(attention, v)
            y = LayerNormalization(mixed, gain)
        }""",
        w=normal(6, 3), v=normal(3, 3, seed=1), gain=np.ones(3, np.float32), mask=np.finfo(np.float32).min,
    )  # fmt: skip
    step = ortclip.transform(model, precision=precision, loss_scale=16)
    onnx.checker.check_model(ir.to_proto(step.model), full_check=True)
    narrow = {
        n.op_type
        for n in step.model.graph
        if n.outputs[0].dtype.is_floating_point() and n.outputs[0].dtype.bitwidth == 16
    }
    assert narrow == {"Cast", "MatMul", "Gemm"}
    assert all(value.dtype != ir.DataType.BFLOAT16 for value in (*step.model.graph.inputs, *step.model.graph.outputs))
    batch = mlp_batch() | {"hidden": np.arange(48).reshape(16, 3) < 4}  # the first row is hidden altogether
    narrow, wide = (ortclip.Trainer(s, "cpu").step(batch) for s in (step, ortclip.transform(model)))
    assert narrow.updated
    assert narrow.grad_norm == pytest.approx(wide.grad_norm, rel=0.1)


def test_a_float16_model_gets_masters_and_is_exported_as_float16(tmp_path):
    w, frozen = normal(6, 6).astype(np.float16), normal(6, 300, seed=1).astype(np.float16)
    model = parse(
        "g (float16[n, 6] x) => (float16[n, 300] y) { h = MatMul(x, w) y = MatMul(h, frozen) }", w=w, frozen=frozen
    )
    step = ortclip.transform(model, freeze="frozen", loss_scale=8)
    assert step.signature.settings["precision"] == "fp16"
    trainer = ortclip.Trainer(step, "cpu")
    assert trainer.step(mlp_batch()).updated
    trainer.export(tmp_path / "tuned.onnx")
    exported = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(tmp_path / "tuned.onnx").graph.initializer}
    assert trainer.weights()["w"].dtype == np.float32
    assert_array_equal(exported["w"], trainer.weights()["w"].astype(np.float16), strict=True)
    assert_array_equal(exported["frozen"], frozen, strict=True)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_cpu_target_rounds_for_a_bare_host(precision):
    step, batch = ortclip.transform(mlp(), precision=precision, target="cpu", loss_scale=128), mlp_batch()
    bare = infer(ir.to_proto(step.model), **step.state, **batch)
    adapted = ortclip.Trainer(ortclip.transform(mlp(), precision=precision, loss_scale=128), "cpu").step(batch)
    wide = ortclip.Trainer(ortclip.transform(mlp()), "cpu").step(batch)
    assert_allclose([bare["loss"], bare["grad_norm"]], [adapted.loss, adapted.grad_norm], rtol=1e-6)
    assert 1e-6 < relative_error(adapted.grad_norm, wide.grad_norm) < 2e-2


@pytest.mark.parametrize("fused", [False, True])
def test_a_product_with_a_cast_of_moved_batch_axes_loads(fused):
    """The runtime's own fusion of the two ends in a segmentation fault."""
    weights = {"u": normal(2, 2), "w": normal(2, 2, 2, seed=1), "v": normal(2, 2, seed=2)}
    model = parse(
        """g (float[?, 2] x) => (float[?, 2] y) { h = MatMul(x, u)  t = Transpose<perm=[1, 0, 2]>(w)  p = MatMul(h, t)
            s = Softmax<axis=-2>(p)  q = MatMul(s, v)  y = Gather(q, first) }""",
        first=np.int64(0),
        **weights,
    )
    batch = {"x": normal(5, 2, seed=3), "labels": normal(5, 2, seed=4)}
    scores = np.exp(np.float64(batch["x"]) @ weights["u"] @ weights["w"][:, 0])
    expected = np.mean((scores / scores.sum(0) @ weights["v"] - batch["labels"]) ** 2)
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse", precision="fp16"), "cpu", fused=fused)
    assert trainer.step(batch).loss == pytest.approx(expected, rel=2e-3)
    bare = ortclip.transform(model, loss="mse", precision="fp16", target="cpu")
    assert infer(ir.to_proto(bare.model), **bare.state, **batch)["loss"] == pytest.approx(expected, rel=2e-3)
