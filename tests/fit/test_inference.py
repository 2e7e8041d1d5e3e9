"""Predicting, evaluating, and reading and setting what a trainer holds."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
from onnxscript import FLOAT, script
from onnxscript import opset20 as op

import ortclip
from tests.support import export_torch, infer, mlp, mlp_batch, normal, parse, same_bits


def reloaded(model, folder, **options):
    ortclip.transform(model, **options).save(folder / "step.onnx")
    return ortclip.Trainer(folder / "step.onnx", "cpu", threads=1)


def test_evaluation_is_pytorchs_eval_mode(tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
    trainer = reloaded(export_torch(module, {"x": torch.randn(4, 6)}), tmp_path, optimizer=ortclip.AdamW(lr=0.05))
    batch = mlp_batch(37)
    batch["labels"][:9] = -100
    trainer.evaluate(batch)  # later calls must see later weights
    for seed in range(5):
        trainer.step(mlp_batch(seed=seed))
    state = trainer.state()
    module.load_state_dict({key: torch.tensor(array) for key, array in state.items()}, strict=False)
    logits, labels = module.eval()(torch.tensor(batch["x"])).detach(), torch.tensor(batch["labels"])

    result = trainer.evaluate({name: a[start : start + 8] for name, a in batch.items()} for start in range(0, 37, 8))
    assert result.loss == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert result.accuracy == pytest.approx((logits.argmax(1) == labels)[9:].double().mean().item())
    assert result.rows == 37
    for given in (batch, {"x": batch["x"]}):
        np.testing.assert_allclose(trainer.predict(given)["logits"], logits, atol=1e-5)
    assert same_bits(trainer.state(), state)


@script()
def quartic(logits, target: FLOAT["batch", 3]):  # noqa: F821
    square = (logits - target) * (logits - target)
    return op.ReduceMean(square * square, keepdims=0)


def test_a_custom_loss_is_evaluated_from_the_files_alone(tmp_path):
    x, target = normal(10, 6), normal(10, 3, seed=1)
    batches = [{"x": x[rows], "target": target[rows]} for rows in (slice(8), slice(8, 10))]
    result = reloaded(mlp(), tmp_path, loss=quartic).evaluate(batches)
    assert result.loss == pytest.approx(((infer(mlp(), x=x)["logits"] - target) ** 4).mean(), rel=1e-5)
    assert result.accuracy is None


def test_a_graph_with_its_own_gradients(tmp_path):
    trainer = reloaded(ortclip.gradients(mlp(), loss="cross_entropy"), tmp_path)
    batch = mlp_batch()
    expected = F.cross_entropy(torch.tensor(infer(mlp(), x=batch["x"])["logits"]), torch.tensor(batch["labels"]))
    assert trainer.evaluate(batch).loss == pytest.approx(expected.item(), rel=1e-5)
    assert list(trainer.predict(batch)) == ["loss"]


def test_outputs_that_need_labels_are_left_out_without_them(tmp_path):
    model = parse(
        """g (float[n, 6] x, float[n, 1] y) => (float loss, float[n, 1] guess) {
            guess = MatMul(x, w)
            error = Sub(guess, y)
            loss = ReduceSumSquare<keepdims=0>(error)
        }""",
        w=normal(6, 1),
    )
    trainer = reloaded(model, tmp_path)
    assert list(trainer.predict({"x": normal(2, 6)})) == ["guess"]
    assert list(trainer.predict({"x": normal(2, 6), "y": normal(2, 1)})) == ["loss", "guess"]
    with pytest.raises(ortclip.Error, match="lacks 'x'"):
        trainer.predict({"y": normal(2, 1)})
    with pytest.raises(ortclip.Error, match="no batches"):
        trainer.evaluate([])


@pytest.mark.parametrize("loss", ["causal_lm", "bce_with_logits"])
def test_accuracy_of_other_losses(loss, tmp_path):
    w, x = normal(4, 5), normal(6, 7, 4, seed=1)
    model = parse("g (float[n, 7, 4] x) => (float[n, 7, 5] y) { y = MatMul(x, w) }", w=w)
    if loss == "causal_lm":
        labels = np.random.default_rng(0).integers(5, size=(6, 7))
        expected = ((x @ w).argmax(-1)[:, :-1] == labels[:, 1:]).mean()
    else:
        labels = normal(6, 7, 5, seed=2) > 0
        expected = ((x @ w > 0) == labels).mean()
    assert reloaded(model, tmp_path, loss=loss).evaluate({"x": x, "labels": labels}).accuracy == pytest.approx(expected)


def test_ignored_labels_are_neither_right_nor_wrong(tmp_path):
    batch = mlp_batch(60)
    right = infer(mlp(), x=batch["x"])["logits"].argmax(1) == batch["labels"]
    trainer = reloaded(mlp(), tmp_path, loss=ortclip.Loss("cross_entropy", ignore_index=1))
    assert trainer.evaluate(batch).accuracy == pytest.approx(right[batch["labels"] != 1].mean())


def test_adapters_and_a_new_head_predict_like_their_export(tmp_path):
    trainer, batch = reloaded(mlp(), tmp_path, lora="w1", head=5), mlp_batch()
    trainer.predict(batch)
    for _ in range(3):
        trainer.step(batch)
    trainer.export(tmp_path / "tuned.onnx")
    expected = infer(tmp_path / "tuned.onnx", x=batch["x"])["logits"]
    np.testing.assert_allclose(trainer.predict(batch)["logits"], expected, atol=1e-5)


def test_weights_are_set_by_name_or_not_at_all():
    trainer = ortclip.Trainer(ortclip.transform(mlp(), freeze="b1"), "cpu")
    trainer.step(mlp_batch())
    trainer.set_weights({"w2": np.zeros((3, 8)).T, "b2": torch.zeros(3, requires_grad=True)})
    before = trainer.state()
    for wrong, message in (
        ({"w3": 0}, "no weight"),
        ({"b1": np.zeros(8)}, "is frozen"),
        ({"w1": np.zeros((8, 6))}, "shape"),
        ({"w1": np.full((6, 8), np.nan)}, "holds nan"),
    ):
        with pytest.raises(ortclip.Error, match=message):
            trainer.set_weights({"b2": np.ones(3)} | wrong)
    assert same_bits(trainer.state(), before)
    assert trainer.step(mlp_batch()).loss == pytest.approx(np.log(3))


def test_properties_come_back(tmp_path):
    trainer, path = ortclip.Trainer(ortclip.transform(mlp()), "cpu"), tmp_path / "run.safetensors"
    trainer.save(path)
    assert trainer.load(path) == {}
    trainer.save(path, properties={"epoch": np.int64(3), "best": 0.25, "format": "ü"})
    with pytest.raises(ortclip.Error, match="properties"):
        trainer.save(path, properties={"epoch": object()})
    assert trainer.load(path) == {"epoch": 3, "best": 0.25, "format": "ü"}


def test_wrong_checkpoints_are_refused_by_name(tmp_path):
    def trainer_of(model, **options):
        return ortclip.Trainer(ortclip.transform(model, **options), "cpu")

    trainer, relu = trainer_of(mlp()), mlp()
    relu.graph.node[1].op_type = "Relu"
    trainer.step(mlp_batch())
    before, path = trainer.state(), tmp_path / "run.safetensors"

    def refused(message):
        with pytest.raises(ortclip.Error, match=f"run.safetensors: .*{message}"):
            trainer.load(path)
        assert same_bits(trainer.state(), before)

    trainer_of(mlp(hidden=9)).save(path)
    refused("another step")
    trainer_of(relu).save(path)
    refused("another model")
    safetensors.numpy.save_file(before, path, {"ortclip": '{"format": 99}'})
    refused("newer")
    trainer.save(path)
    trainer_of(mlp(), precision="fp16", optimizer=ortclip.AdamW(lr=0.1)).load(path)
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    refused("damaged")
    path.write_bytes(data[:-1])
    refused("not a whole")
