"""A rewritten step is standard ONNX that the provider has kernels for, and gives the portable step's numbers."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortclip
from ortclip.backends.registry import BACKENDS
from ortclip.graph import functions
from ortclip.graph.builder import Builder
from ortclip.graph.inference import Inferred
from ortclip.graph.io import to_proto
from ortclip.graph.tensor import FLOAT
from ortclip.transforms.pipeline import update_step
from tests.backends.models import NAMES, example, sizes
from tests.support import infer, mlp, mlp_batch, normal, parse, relative_error

GPU_TARGETS = [name for name in BACKENDS if name != "cpu"]
EVERY_STAGE = {
    "optimizer": ortclip.Lamb(ratio_bounds=(0.1, 10)),
    "clip_value": 0.05,
    "norm_type": 3,
    "schedule": ortclip.Schedule("cosine", total=10),
}


def outcome(step, batch):
    trainer = ortclip.Trainer(step, "cpu", fused=False)
    report, state = trainer.step(batch), trainer.state()
    assert report.updated
    return report.loss, report.grad_norm, np.hstack([state[f"ortclip/m/{name}"].ravel() for name in step.parameters])


def transformed(name, **options):
    model, _, own = example(name)
    return ortclip.transform(model, loss_scale=128, **own, **(EVERY_STAGE if name == "mlp" else {}), **options)


@functools.cache
def portable(name, precision):
    return outcome(transformed(name, precision=precision), example(name)[1])


def operators(model):
    return {node.op_type for graph in (model.graph, *model.functions.values()) for node in graph.all_nodes()}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name, precision, marks=[pytest.mark.slow] * (name in NAMES[2:] and (name, precision) != ("bert", "fp32"))
        )
        for name in NAMES
        for precision in ("fp32", "fp16", "bf16")
    ],
)
def test_a_target_keeps_the_numbers_and_to_its_operators(name, precision, target):
    step = transformed(name, precision=precision, target=target, shapes=sizes(name) if target == "migraphx" else None)
    onnx.checker.check_model(to_proto(step.model), full_check=True)
    assert BACKENDS[target].left_to_host(step.model) == []
    # A last bit in float32 can tip a 16-bit rounding.
    tolerance = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}[precision]
    for actual, expected in zip(outcome(step, example(name)[1]), portable(name, precision), strict=True):
        assert relative_error(actual, expected) < tolerance
    if target == "rocm":
        assert {holder.opset_imports[""] for holder in (step.model, *step.model.functions.values())} == {18}
    if target == "migraphx":
        assert operators(step.model) - {f.name for f in step.model.functions.values()} <= {
            "Constant",
            *BACKENDS[target].operators,
        }
        assert all(len(node.outputs) == 1 for node in step.model.graph if node.op_type == "MaxPool")


@pytest.mark.parametrize("target", BACKENDS)
def test_a_saved_step_can_meet_any_target_again(target, tmp_path):
    model, batch, _ = example("cnn", dropout=True)
    ortclip.transform(model, precision="bf16", target=target, shapes=sizes("cnn")).save(tmp_path / "step.onnx")
    step = ortclip.Step.load(tmp_path / "step.onnx")
    before = to_proto(step.model).SerializeToString()
    assert BACKENDS[target].adapt(step.model, replayed=target == "cuda") == {}
    assert to_proto(step.model).SerializeToString() == before
    values = ir.convenience.create_value_mapping(step.model.graph)
    assert set(step.signature.cut.gradients.values()) <= values.keys()
    for other in BACKENDS:
        step.state |= BACKENDS[other].adapt(step.model)
    onnx.checker.check_model(to_proto(step.model), full_check=True)
    trainer = ortclip.Trainer(step, "cpu")
    assert trainer.step(batch).updated
    trainer.export(tmp_path / "tuned.onnx")
    assert infer(tmp_path / "tuned.onnx", x=batch["x"][:1])["logits"].shape == (1, 3)


def test_nodes_inside_functions_are_rewritten_and_other_functions_stay():
    op = Builder()
    x, like = op.input("x", FLOAT, (5,)), [Inferred(ir.TensorType(FLOAT), (5,))]
    smooth = functions.traced("Smooth", lambda op, x: op.Gelu(x), op.opset, x=FLOAT)
    twice = functions.traced("Twice", lambda op, x: x + x, op.opset, x=FLOAT)
    op.output("y", functions.call(op, twice, functions.call(op, smooth, [x], like), like)[0])
    op.graph.opset_imports["ortclip"] = 1
    model = ir.Model(op.graph, ir_version=10, functions=[smooth, twice])
    expected = infer(to_proto(model), x=normal(5))["y"]
    BACKENDS["rocm"].adapt(model)
    assert "Gelu" not in operators(model) and [f.name for f in model.functions.values()] == ["Twice"]
    np.testing.assert_allclose(infer(to_proto(model), x=normal(5))["y"], expected, rtol=1e-5)


def test_sixteen_bit_functions_round_on_the_cpu():
    half = ir.DataType.FLOAT16
    op = Builder()
    body = functions.traced("Body", lambda op, x: x * x / 100, op.opset, x=half)
    op.output("y", functions.call(op, body, [op.input("x", half, (1,))], [Inferred(ir.TensorType(half), (1,))])[0])
    op.graph.opset_imports["ortclip"] = 1
    BACKENDS["cpu"].adapt(model := ir.Model(op.graph, ir_version=10, functions=[body]))
    assert infer(to_proto(model), x=np.float16([300]))["y"] == np.inf


def test_cuda_returns_to_an_opset_that_has_max_pool():
    graph = """g (float[n, 1, 4, 4] x) => (float[n, 2, 2, 2] y) {
        c = Conv(x, w)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    }"""
    step = ortclip.transform(parse(graph, 23, w=normal(2, 1, 1, 1)), loss="mse", precision="bf16", target="cuda")
    onnx.checker.check_model(to_proto(step.model), full_check=True)
    assert step.model.opset_imports[""] == 21 and BACKENDS["cuda"].left_to_host(step.model) == []


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('y = Pad <mode = "wrap"> (h, pads)', "opset above 18"),
        ('y = Resize <coordinate_transformation_mode = "half_pixel_symmetric"> (h, , , sizes)', "opset above 18"),
    ],
)
def test_what_has_no_older_form_is_refused(node, reason):
    model = parse(
        f"g (float[2, 1, 6] x) => (float[2, 1, n] y) {{ h = Mul(x, w) {node} }}",
        w=normal(6),
        pads=[0, 0, 1] * 2,
        sizes=[2, 1, 9],
    )
    with pytest.raises(ortclip.Error, match=f"no form for the target rocm.*{reason}"):
        ortclip.transform(model, loss="mse", target="rocm")


def test_what_stays_on_the_cpu_is_announced():
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { h = Mul(x, w) y = Atan(h) }", w=normal(3))
    assert any("'Atan' may run on the CPU" in note for note in ortclip.transform(model, target="cuda").notes)


@pytest.mark.parametrize("target", ["rocm", "web"])
@pytest.mark.parametrize(("size", "finite"), [(1e19, True), (1e-30, True), (0, True), (np.inf, False), (np.nan, False)])
def test_the_norm_keeps_its_range_without_double_sums(target, size, finite):
    step = update_step({"w": np.ones((1, 2), np.float32)}, loss_scale=None, target=target)
    batch = {"w.grad": np.float32([[3 * size, 4 * size]]), "batch_loss": np.float32(0)}
    report = ortclip.Trainer(step, "cpu", fused=False).step(batch)
    assert report.updated == finite
    np.testing.assert_allclose(report.grad_norm, 5 * size, rtol=1e-6)


def test_fixed_sizes_leave_no_shape_arithmetic():
    step = transformed("bert", shapes=sizes("bert"))
    assert not operators(step.model) & {"Shape", "Size", "Compress"}
    for actual, expected in zip(outcome(step, example("bert")[1]), portable("bert", "fp32"), strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("flag", ["batch=16", "x=16,6", "x=16x6"])
def test_the_shape_flag(run, flag):
    assert run("transform", "model.onnx", "--target", "migraphx", "--shape", flag)[0] == 0
    trainer = ortclip.Trainer("model.train.onnx", "cpu")
    assert trainer.step(mlp_batch(16)).updated
    with pytest.raises(ortclip.Error, match=r"\[16, 6\]"):
        trainer.step(mlp_batch(8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "migraphx"}, "--shape batch=N"),
        ({"shapes": {"bach": 4}}, "Did you mean 'batch'"),
        ({"shapes": {"batch": 0}}, "at least 1"),
        ({"shapes": {"batch": [4, 4]}}, "one size"),
        ({"shapes": {"x": [4, 5]}}, "does not fit"),
        ({"shapes": {"x": [4, 6], "batch": 5}}, "both 4 and 5"),
        ({"shapes": [4]}, "shapes must be"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(mlp(), **options)
