"""generate_artifacts' output, against what onnxruntime-training itself computed from it."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import ortclip
from tests.frontends.ort_training.fixtures import (
    GRAPHS,
    MODELS,
    artifacts,
    copied,
    first_gradients,
    largest_difference,
    recorded,
)
from tests.support import infer, mlp, relative_error, same_bits

BATCH = recorded("mlp", "input")
# BatchNorm follows this bias, so its true gradient is 0. Adam divides each runtime's rounding noise by eps.
NOISE = "c1.bias"


def trained(model, steps, batch=BATCH, **options):
    trainer = ortclip.Trainer(ortclip.transform(model, **options), "cpu")
    return trainer, [trainer.step(batch) for _ in range(steps)]


def mlp_in_pytorch(batch, **settings):
    weights = {n: torch.tensor(w, dtype=torch.float64, requires_grad=True) for n, w in recorded("mlp", "init").items()}
    x = torch.tensor(batch["x"], dtype=torch.float64)
    for layer in ("fc1", "fc2", "fc3"):
        x = (x if layer == "fc1" else x.relu()) @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
    loss = torch.nn.functional.cross_entropy(x, torch.tensor(batch["labels"]), **settings)
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in weights.items()}


@pytest.mark.parametrize("model", MODELS)
def test_gradients_equal_the_runtimes(model):
    ours = infer(ortclip.gradients(artifacts(model)), **recorded(model, "input"))
    theirs = {f"{name}_grad": array for name, array in recorded(model, "grad").items()}
    assert ours.keys() == {"loss", *theirs}
    assert largest_difference(ours, theirs | {"loss": recorded(model, "loss")}) < 1e-6


@pytest.mark.parametrize("model", MODELS)
def test_five_steps_equal_the_runtimes_and_its_checkpoint_continues_them(model):
    batch, theirs = recorded(model, "input"), recorded(model, "step5")
    trainer, reports = trained(artifacts(model) / "training_model.onnx", 5, batch)
    np.testing.assert_allclose([report.loss for report in reports], recorded(model, "losses"), rtol=0, atol=1e-5)
    assert largest_difference(trainer.state(), {name: x for name, x in theirs.items() if name != NOISE}) < 1e-5

    resumed = trained(artifacts(model), 0, checkpoint=artifacts(model) / "checkpoint_step5")[0]
    assert largest_difference(resumed.state(), theirs) == 0
    for _ in range(2):
        assert resumed.step(batch).loss == pytest.approx(trainer.step(batch).loss, abs=1e-5)
    assert resumed.state()["ortclip/updates"] == 7
    compared = {*theirs, *(f"ortclip/{slot}/{name}" for slot in "mv" for name in trainer.weights())} - {NOISE}
    assert largest_difference(resumed.state(), {k: x for k, x in trainer.state().items() if k in compared}) < 1e-5


@pytest.mark.parametrize("model", MODELS)
def test_the_step_and_the_export_have_only_standard_operators(model, tmp_path):
    step = ortclip.transform(artifacts(model))
    assert {node.domain for node in step.model.graph.all_nodes()} <= {"", "ortclip"}
    assert "generate_artifacts" in step.notes[0]
    step.export(tmp_path / "tuned.onnx")
    exported = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert [(entry.domain, entry.version) for entry in exported.opset_import] == [("", 17)]
    assert ([x.name for x in exported.graph.input], [x.name for x in exported.graph.output]) == (["x"], ["logits"])


@pytest.mark.parametrize("keep_backward", [False, True])
def test_the_export_computes_what_the_users_model_did(keep_backward, tmp_path):
    ortclip.transform(artifacts(), keep_backward=keep_backward).export(tmp_path / "tuned.onnx")
    assert same_bits(infer(tmp_path / "tuned.onnx", x=BATCH["x"]), infer(GRAPHS / "mlp/forward.onnx", x=BATCH["x"]))


def test_dropout_is_on_in_training_and_off_in_evaluation():
    batch, options = recorded("bert", "input"), {"checkpoint": artifacts("bert") / "checkpoint", "optimizer": {"lr": 0}}
    trainer, reports = trained(GRAPHS / "bert/training_model_dropout.onnx", 3, batch, **options)
    assert len({report.loss for report in reports}) == 3
    assert trainer.evaluate(batch).loss == pytest.approx(recorded("bert", "loss"), abs=1e-6)


@pytest.mark.parametrize(("model", "precision"), [("mlp", "fp16"), ("mlp", "bf16"), ("cnn", "fp16"), ("bert", "fp16")])
def test_mixed_precision(model, precision):
    trainer, reports = trained(artifacts(model), 1, recorded(model, "input"), precision=precision, loss_scale=1024)
    ours, theirs = first_gradients(trainer), recorded(model, "grad")
    error = relative_error(*(np.concatenate([x[name].ravel() for name in theirs]) for x in (ours, theirs)))
    assert reports[0].updated and 1e-5 < error < 0.05


@pytest.mark.parametrize("ignored", [-1, -100])
def test_micro_batches_weigh_as_much_as_their_labels(ignored):
    whole = {"x": np.concatenate([BATCH["x"], -BATCH["x"]]), "labels": np.array([0, 1, 2, 3, 1, *[ignored] * 3])}
    trainer = trained(artifacts(), 0, accumulate=2)[0]
    for rows in (slice(4), slice(4, 8)):
        trainer.step({name: array[rows] for name, array in whole.items()})
    assert largest_difference(first_gradients(trainer), mlp_in_pytorch(whole, ignore_index=ignored)[1]) < 1e-6


def test_a_loss_that_is_not_built_in_also_counts_its_labels(tmp_path):
    folder, weights = copied(tmp_path), np.array([1, 5, 0.5, 2], np.float32)
    model = onnx.load(folder / "training_model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "onnx::celoss.weight::1"))
    next(node for node in model.graph.node if node.op_type == "SoftmaxCrossEntropyLoss").input.append(
        "onnx::celoss.weight::1"
    )
    onnx.save(model, folder / "training_model.onnx")
    whole, trainer = BATCH | {"labels": np.array([1, 3, -1, 2])}, trained(folder, 0, accumulate=2)[0]
    loss, gradients = mlp_in_pytorch(whole, weight=torch.tensor(weights).double(), ignore_index=-1)
    halves = [{name: array[rows] for name, array in whole.items()} for rows in (slice(2), slice(2, 4))]
    assert trainer.evaluate(halves).loss == pytest.approx(loss, abs=1e-6)
    assert list(trainer.predict({"x": whole["x"]})) == ["logits"]
    for half in halves:
        trainer.step(half)
    assert largest_difference(first_gradients(trainer), gradients) < 1e-6


def test_the_user_may_change_the_loss():
    trainer, reports = trained(artifacts(), 1, loss={"label_smoothing": 0.2})
    loss, gradients = mlp_in_pytorch(BATCH, label_smoothing=0.2)
    assert reports[0].loss == pytest.approx(loss, abs=1e-6)
    assert largest_difference(first_gradients(trainer), gradients) < 1e-6
    logits = infer(GRAPHS / "mlp/forward.onnx", x=BATCH["x"])["logits"]
    assert trained(artifacts(), 1, BATCH | {"labels": logits + 2}, loss="mse")[1][0].loss == pytest.approx(4)


def test_the_optimizer_model_gives_defaults_and_the_user_wins(tmp_path):
    folder = copied(tmp_path)
    shutil.copy(GRAPHS / "mlp/optimizer_model_clip.onnx", folder / "optimizer_model.onnx")

    def settings(**options):
        state = ortclip.transform(folder, **options).state
        return [state.get(f"ortclip/{name}") for name in ("max_norm", "lr", "eps", "weight_decay")]

    assert settings() == pytest.approx([0.1, 1e-3, 1e-6, 0])
    assert settings(optimizer={"lr": 0.5}, max_norm=2) == pytest.approx([2, 0.5, 1e-6, 0])
    assert settings(optimizer=ortclip.AdamW(), max_norm=None) == pytest.approx([None, 1e-3, 1e-8, 0.01])
    (folder / "optimizer_model.onnx").unlink()
    assert settings() == pytest.approx([1, 1e-3, 1e-8, 0.01])


def test_moments_move_to_lamb_but_not_to_momentum():
    def moment(optimizer):
        step = ortclip.transform(artifacts(), checkpoint=artifacts() / "checkpoint_step5", optimizer=optimizer)
        return step.state["ortclip/m/fc3.bias"]

    assert moment("lamb").all() and np.array_equal(moment("lamb"), moment(None))
    assert not moment(ortclip.SGD(momentum=0.9)).any()


def test_frozen_parameters_stay_frozen_until_the_user_says_otherwise(tmp_path):
    folder = copied(tmp_path)
    model = onnx.load(folder / "training_model.onnx")
    for entries, name in ((model.graph.input, "name"), (model.graph.output, "name"), (model.graph.node, "output")):
        for entry in [
            e for e in entries if "fc1." in str(getattr(e, name)) and "accumulation" in str(getattr(e, name))
        ]:
            entries.remove(entry)
    onnx.save(model, folder / "training_model.onnx")
    assert ortclip.transform(folder).frozen == dict.fromkeys(["fc1.weight", "fc1.bias"], "not in requires_grad")
    assert set(ortclip.transform(folder, freeze="fc2.*").parameters) == {"fc3.weight", "fc3.bias"}
    assert set(ortclip.transform(folder, train="fc1.*").parameters) == {"fc1.weight", "fc1.bias"}


def test_weights_replace_the_checkpoints_or_stand_in_for_it():
    state = ortclip.transform(artifacts(), weights={"fc3.bias": np.ones(4)}).state
    assert largest_difference(state, recorded("mlp", "init") | {"fc3.bias": np.ones(4)}) == 0
    model = onnx.load(artifacts() / "training_model.onnx")
    before = model.SerializeToString()
    state = ortclip.transform(model, weights=recorded("mlp", "step5")).state
    assert largest_difference(state, recorded("mlp", "step5")) == 0
    assert model.SerializeToString() == before


@pytest.mark.parametrize("model", MODELS)
def test_keep_backward_keeps_every_gradient_operator(model):
    def gradient_operators(nodes):
        return sorted(node.op_type for node in nodes if "Grad" in node.op_type)

    step = ortclip.transform(artifacts(model), keep_backward=True)
    original = onnx.load(artifacts(model) / "training_model.onnx").graph.node
    assert gradient_operators(step.model.graph) == gradient_operators(original)
    assert not {"InPlaceAccumulatorV2", "BatchNormInternal"} & {node.op_type for node in step.model.graph}
    assert step.state["ortclip/loss_scale"] == 65536
    with pytest.raises(ortclip.Error, match="keep_backward"):
        ortclip.Trainer(step, "cpu")


def test_the_command_line_takes_a_folder_with_a_prefix(run, tmp_path):
    folder = copied(tmp_path)
    for file in list(folder.iterdir()):
        file.rename(file.with_name(f"my_{file.name}"))
    code, out, _ = run("transform", "artifacts")
    assert code == 0 and "generate_artifacts" in out and "'my_checkpoint'" in out and "eps 1e-06" in out
    first = (tmp_path / "artifacts.train.onnx").read_bytes()
    assert run("transform", str(folder / "my_training_model.onnx"), "-o", "again.onnx")[0] == 0
    assert (tmp_path / "again.onnx").read_bytes() == first

    code, out, _ = run(
        "transform", "artifacts", "--checkpoint", "artifacts/my_checkpoint_step5", "--keep-backward", "--json"
    )
    assert code == 0 and json.loads(out)["settings"]["keep_backward"] and "after update 5" in out
    for name in ("my_training_model.onnx", "my_optimizer_model.onnx", "my_checkpoint"):
        before = (folder / name).read_bytes()
        assert run("transform", "artifacts", "-o", f"artifacts/{name}")[0] == 2
        assert (folder / name).read_bytes() == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (artifacts(), {"checkpoint": artifacts("cnn") / "checkpoint"}, r"cnn.*checkpoint: has no value.*'fc1.weight'"),
        (artifacts(), {"checkpoint": artifacts() / "training_model.onnx"}, "training_model.onnx: is not a checkpoint"),
        (artifacts(), {"checkpoint": artifacts()}, "artifacts: is a folder"),
        (artifacts(), {"checkpoint": "absent"}, "absent: no such file"),
        (artifacts(), {"checkpoint": 3}, "checkpoint must be"),
        (artifacts(), {"weights": {"other": np.ones(1)}}, "no parameter named 'other'"),
        (artifacts(), {"weights": {"fc3.bias": np.ones(5)}}, r"'fc3.bias' is float64\[5\]"),
        (artifacts(), {"seed": "x"}, "seed do not apply"),
        (artifacts(), {"keep_backward": True, "loss": "mse"}, "computes its own gradients"),
        (artifacts() / "eval_model.onnx", {}, "Transform 'training_model.onnx'"),
        (GRAPHS / "bert/training_model_dropout.onnx", {}, "checkpoint: no such file"),
        (onnx.load(artifacts() / "training_model.onnx"), {}, "holds no weights"),
        (GRAPHS, {}, "folder with no training_model.onnx"),
        (mlp(), {"keep_backward": True}, "keep_backward is for"),
        (mlp(), {"checkpoint": artifacts() / "checkpoint"}, "checkpoint is for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(model, **options)


def test_an_unknown_optimizer_is_named(tmp_path):
    folder = copied(tmp_path)
    onnx.save(mlp(), folder / "optimizer_model.onnx")
    with pytest.raises(ortclip.Error, match=r"optimizer_model.onnx: is not AdamW or SGD.*'Gemm'"):
        ortclip.transform(folder)
