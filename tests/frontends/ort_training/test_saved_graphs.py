"""The graphs that ORTModule saves: real ones against its results, and each rewritten operator against PyTorch."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy
import torch
from torch.nn import functional as F

import ortclip
from tests.frontends.ort_training.fixtures import GRAPHS, first_gradients, largest_difference, recorded
from tests.support import infer, normal

OPTIONS = {"loss": "cross_entropy", "max_norm": None, "optimizer": ortclip.AdamW(eps=1e-6, weight_decay=0)}
FOLDER, WEIGHTS = GRAPHS / "mlp/ortmodule", recorded("mlp", "init", "ortmodule")


@pytest.mark.parametrize("path", sorted(GRAPHS.glob("*/ortmodule/*.onnx")), ids=lambda path: path.stem)
def test_every_saved_graph_trains_as_it_did_under_ortmodule(path, tmp_path):
    batch, weights, gradients, losses, final = (
        recorded(path.parent.parent.name, name, "ortmodule") for name in ("input", "init", "grad", "losses", "step5")
    )
    step = ortclip.transform(path, weights=weights, **OPTIONS)
    assert "ORTModule" in step.notes[0] and set(step.parameters) == set(gradients)
    assert {node.domain for node in step.model.graph.all_nodes()} <= {"", "ortclip"}
    trainer = ortclip.Trainer(step, "cpu")
    ours = [trainer.step(batch).loss]
    assert largest_difference(first_gradients(trainer), gradients) < 1e-6
    ours += [trainer.step(batch).loss for _ in range(4)]
    np.testing.assert_allclose(ours, losses, rtol=0, atol=1e-5)
    # BatchNorm follows c1.bias, so its gradient is rounding noise, which Adam magnifies.
    assert largest_difference(trainer.weights(), {name: final[name] for name in gradients if name != "c1.bias"}) < 1e-5
    trainer.export(tmp_path / "tuned.onnx")
    exported = infer(tmp_path / "tuned.onnx", x=batch["x"])["output-0"]
    np.testing.assert_allclose(exported, trainer.predict(batch)["output-0"], atol=1e-5)


@pytest.mark.parametrize("prefix", ["", "_original_module."])
def test_the_command_line_takes_the_folder_and_a_loss(run, prefix):
    safetensors.numpy.save_file({prefix + name: array for name, array in WEIGHTS.items()}, "weights.safetensors")
    code, out, _ = run("transform", str(FOLDER), "--weights", "weights.safetensors", "--loss", "l1", "-o", "step.onnx")
    assert code == 0 and "ORTModule" in out
    batch = recorded("mlp", "input", "ortmodule") | {"labels": recorded("mlp", "output", "ortmodule") + 3}
    assert ortclip.Trainer("step.onnx").step(batch).loss == pytest.approx(3)


def test_missing_weights_are_named():
    with pytest.raises(ortclip.Error, match=r"without weights, such as 'fc1.weight'.*state_dict"):
        ortclip.transform(FOLDER)
    with pytest.raises(ortclip.Error, match=r"has no value for 'fc2.bias'\."):
        ortclip.transform(FOLDER, weights={name: array for name, array in WEIGHTS.items() if name != "fc2.bias"})


def saved(body, weight):
    """A graph as ORTModule would save it, that computes `y` from its one parameter `w`."""
    shape = ",".join(map(str, weight.shape))
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "org.pytorch.aten": 1]>
        saved (float[{shape}] "_original_module.w") => (float[] y)
        <bool no = {{0}}, bool yes = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}},
         int64[2] zeros = {{0, 0}}, int64[2] ones = {{1, 1}}, int64[2] twos = {{2, 2}}, int64[2] window = {{3, 2}},
         int64[2] size = {{9, 8}}, int64[5] ids = {{2, 0, 2, 1, 1}}, float[2] doubled = {{2, 2}}, float tiny = {{0.01}},
         float[4] gains = {{1, 2, 3, 4}}>
        {{ {re.sub(r"(?<=[(, ])w(?=[,)])", '"_original_module.w"', body)} }}"""
    )


def aten(operator, inputs, outputs="y"):
    return f'{outputs} = org.pytorch.aten.ATen<operator = "{operator}">({inputs})'


IMAGE, TABLE, IDS, GAINS = normal(2, 4, 5, 7), normal(5, 4), torch.tensor([2, 0, 2, 1, 1]), torch.arange(1.0, 5.0)
OPERATORS = {
    "padded embedding": (TABLE, aten("embedding", "w, ids, two, no, no"), lambda w: F.embedding(IDS, w, 2)),
    "max_pool2d": (
        IMAGE,
        aten("max_pool2d_with_indices", "w, window, twos, ones, ones, no", "y, indices"),
        lambda w: F.max_pool2d(w, (3, 2), 2, 1),
    ),
    "avg_pool2d": (
        IMAGE,
        aten("avg_pool2d", "w, window, twos, ones, no, no"),
        lambda w: F.avg_pool2d(w, (3, 2), 2, 1, count_include_pad=False),
    ),
    "global pool": (IMAGE, aten("_adaptive_avg_pool2d", "w, ones"), lambda w: F.adaptive_avg_pool2d(w, 1)),
    "adaptive pool": (IMAGE, aten("_adaptive_avg_pool2d", "w, window"), lambda w: F.adaptive_avg_pool2d(w, (3, 2))),
    "max": (TABLE, aten("max", "w"), torch.max),
    "min of ties": (TABLE.round(), aten("min", "w, zero, no", "y, indices"), lambda w: w.min(0)[0]),
    "argmax": (TABLE, aten("argmax", "w, one, no", "i") + " y = Gather(w, i)", lambda w: w[w.argmax(1)]),
    "numpy_T": (TABLE, aten("numpy_T", "w"), lambda w: w.T),
    "group_norm": (
        IMAGE,
        "eps = Cast<to = 1>(tiny) " + aten("native_group_norm", "w, gains, gains, two, two, two, two, eps", "y, a, b"),
        lambda w: F.group_norm(w, 2, GAINS, GAINS, 0.01),
    ),
    "nearest by size": (IMAGE, aten("upsample_nearest2d", "w, size"), lambda w: F.interpolate(w, (9, 8))),
    "nearest by factor": (IMAGE, aten("upsample_nearest2d", 'w, "", doubled'), lambda w: F.interpolate(w, None, 2)),
    "bicubic": (
        IMAGE,
        aten("upsample_bicubic2d", "w, size, no"),
        lambda w: F.interpolate(w, (9, 8), mode="bicubic"),
    ),
    "Scale": (TABLE, "y = com.microsoft.Scale<scale_down = 1>(w, two)", lambda w: w / 2),
    "BiasGelu": (TABLE, "y = com.microsoft.BiasGelu(w, gains)", lambda w: F.gelu(w + GAINS)),
    "BiasDropout": (TABLE, "y, mask = com.microsoft.BiasDropout(w, gains, w, tiny, no)", lambda w: 2 * w + GAINS),
    "SplitTraining": (TABLE, "a, y = com.microsoft.SplitTraining<axis = 0>(w, window)", lambda w: w[3:]),
    "FakeQuant": (
        TABLE,
        "z = Cast<to = 1>(two) y, mask = com.microsoft.FakeQuant<quant_min = -128, quant_max = 127>(w, tiny, z)",
        lambda w: torch.fake_quantize_per_tensor_affine(w, 0.01, 2, -128, 127),
    ),
    "cross_entropy": (
        TABLE,
        "y, log_p = com.microsoft.SoftmaxCrossEntropyLossInternal<output_type = 1>(w, ids, gains, zero)",
        lambda w: F.cross_entropy(w, IDS, GAINS, ignore_index=0),
    ),
    "nll_loss": (
        TABLE,
        'y = com.microsoft.NegativeLogLikelihoodLossInternal<reduction = "sum">(w, ids, "", one)',
        lambda w: F.nll_loss(w, IDS, ignore_index=1, reduction="sum"),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_rewritten_operators_match_pytorch(name):
    weight, body, formula = OPERATORS[name]
    w = torch.tensor(weight, requires_grad=True)
    y = formula(w)
    target = normal(*y.shape, seed=1)
    F.mse_loss(y, torch.tensor(target)).backward()
    model = saved(body, weight)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, y.shape))
    trainer = ortclip.Trainer(ortclip.transform(model, weights={"w": weight}, loss="mse", max_norm=None), "cpu")
    np.testing.assert_allclose(trainer.predict({})["y"], y.detach(), atol=1e-5)
    trainer.step({"labels": target})
    np.testing.assert_allclose(first_gradients(trainer)["w"], w.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('[mine] context, y = com.microsoft.PythonOp<func_name = "my.Clamp">(w)', "PythonOp 'mine' runs 'my.Clamp'"),
        ("[mine] " + aten("unfold", "w, one, two, one"), "ATen node 'mine' .* PyTorch's 'unfold'"),
        (aten("embedding", "w, ids, two, yes, no"), "scale_grad_by_freq"),
        (aten("embedding", "w"), "cannot be written in standard operators"),
        ("n = Size(w) " + aten("max", "w, n, no", "y, i"), "'n' is computed"),
    ],
)
def test_what_only_pytorch_can_run_is_named(body, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(saved(body, TABLE), weights={"w": TABLE})
