"""The average of the weights, Muon, an optimizer for each group, and schedules that take the run's length."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import transformers
from numpy.testing import assert_allclose

import ortclip
from tests.support import Stages, infer, mlp, mlp_batch, normal, parse, relative_error, same_bits

SHAPES = {"wide": (5, 12), "tall": (9, 4), "filters": (6, 2, 3, 3), "bias": (7,), "row": (1, 8)}


def weights():
    return {name: normal(*shape, seed=len(name)) for name, shape in SHAPES.items()}


def gradients(step):
    return {name: normal(*shape, seed=100 * step + len(name)) for name, shape in SHAPES.items()}


def follow(stages, optimizers, tensors, steps=6):
    """Steps both, and has ours skip one in between."""
    for step in range(steps):
        assert stages.step(**{name: g * np.inf for name, g in gradients(step).items()}).skipped
        stages.step(**gradients(step))
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients(step)[name], dtype=tensor.dtype).reshape(tensor.shape)
        for optimizer in optimizers:
            optimizer.step()
        yield


def test_the_average_is_the_normalised_sum_over_all_updates(fused):
    stages, plain = (Stages(weights(), fused, **options) for options in ({"ema": 0.9}, {}))
    history = []
    for step, _ in enumerate(follow(stages, [], {})):
        plain.step(**gradients(step))
        history.append(stages.trainer.weights())
    shares = 0.9 ** np.arange(len(history))[::-1]
    for name in SHAPES:
        assert_allclose(stages[name], plain[name], atol=1e-6)
        expected = np.average([then[name] for then in history], axis=0, weights=shares)
        assert_allclose(stages[f"ortclip/average/{name}"], expected, atol=1e-6)
        assert np.abs(expected - stages[name]).max() > 1e-4


def test_validation_and_export_use_the_average(fused, tmp_path):
    step = ortclip.transform(mlp(), loss="cross_entropy", optimizer=ortclip.Adam(0.05), ema=0.95, accumulate=2)
    trainer, batch = ortclip.Trainer(step, fused=fused), mlp_batch(40)
    assert_allclose(trainer.predict(batch)["logits"], infer(mlp(), x=batch["x"])["logits"], atol=1e-6)
    run = ortclip.train(trainer, mlp_batch(150, 1), epochs=3, validation=batch, output=tmp_path / "run.onnx")
    state = trainer.state()
    average = {name: state[f"ortclip/average/{name}"] for name in step.parameters}
    logits = np.tanh(batch["x"] @ average["w1"] + average["b1"]) @ average["w2"] + average["b2"]
    assert np.abs(average["w1"] - state["w1"]).max() > 0.01
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(batch["labels"]))
    assert run.validation.loss == pytest.approx(expected.item(), rel=1e-5)
    trainer.export(tmp_path / "trainer.onnx")
    step.save(tmp_path / "step.onnx")
    trainer.save(tmp_path / "state.safetensors")
    ortclip.Step.load(tmp_path / "step.onnx", tmp_path / "state.safetensors").export(tmp_path / "stored.onnx")
    for name in ("run", "trainer", "stored"):
        assert_allclose(infer(tmp_path / f"{name}.onnx", x=batch["x"])["logits"], logits, atol=1e-5)
    trainer.set_weights({"w2": np.zeros((8, 3)), "b2": np.zeros(3)})
    assert not trainer.predict(batch)["logits"].any()


@pytest.mark.parametrize(("adjust_lr", "nesterov"), [("match_rms_adamw", True), ("original", False)])
@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["float64", "bfloat16"])
def test_muon_follows_pytorch(fused, adjust_lr, nesterov, exact, monkeypatch):
    if exact:  # PyTorch iterates in bfloat16
        monkeypatch.setattr(torch.Tensor, "bfloat16", lambda self: self.clone())
    stages = Stages(
        weights(), fused, optimizer=ortclip.Muon(0.02, nesterov=nesterov, adjust_lr=adjust_lr), max_norm=None
    )
    tensors = {name: torch.tensor(w.reshape(len(w), -1), dtype=torch.float64) for name, w in weights().items()}
    matrices = [tensors[name] for name in ("wide", "tall", "filters")]
    optimizers = [
        torch.optim.Muon(matrices, 0.02, nesterov=nesterov, adjust_lr_fn=adjust_lr),
        torch.optim.AdamW([tensors["bias"], tensors["row"]], 0.02, weight_decay=0.1),
    ]
    list(follow(stages, optimizers, tensors))
    for name, start in weights().items():
        moved = tensors[name].numpy().reshape(start.shape) - start
        assert relative_error(stages[name] - start, moved) < (1e-4 if exact else 0.05)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_muon_leaves_embedding_tables_to_adamw(precision):
    graph = "m (int64[batch] ids) => (float[batch, 3] y) { x = Gather(table, ids) \n y = MatMul(x, w) }"
    step = ortclip.transform(parse(graph, table=normal(9, 4), w=normal(4, 3)), optimizer="muon", precision=precision)
    assert [name for name in step.parameters if f"ortclip/v/{name}" in step.state] == ["table"]


def test_each_group_may_have_an_optimizer_of_its_own(fused):
    groups = [
        ortclip.Group("wide", optimizer=ortclip.SGD(0.1, momentum=0.9)),
        {"params": ["tall", "row"], "optimizer": "adam", "lr": 0.03, "weight_decay": 0.2},
    ]
    stages = Stages(weights(), fused, optimizer=ortclip.AdamW(0.01, (0.8, 0.9)), groups=groups, max_norm=None, ema=0.5)
    tensors = {name: torch.tensor(w, dtype=torch.float64) for name, w in weights().items()}
    optimizers = [
        torch.optim.SGD([tensors["wide"]], 0.1, momentum=0.9),
        torch.optim.Adam([tensors["tall"], tensors["row"]], 0.03, weight_decay=0.2),
        torch.optim.AdamW([tensors["filters"], tensors["bias"]], 0.01, (0.8, 0.9)),
    ]
    list(follow(stages, optimizers, tensors))
    for name, tensor in tensors.items():
        assert_allclose(stages[name], tensor.numpy(), atol=2e-6)


def test_the_command_takes_the_flags_of_transform_and_resumes_with_them(run, tmp_path):
    np.savez("data.npz", **mlp_batch(64))
    common = ("train", "model.onnx", "--data", "data.npz", "--steps")
    flags = ("--optimizer", "muon", "--ns-steps", "3", "--group", "w2 optimizer=sgd lr=0.1", "--ema", "0.9")
    code, _, told = run(*common, "6", *flags, "--label-smoothing", "0.1", "-o", "whole.onnx")
    assert code == 0 and "muon" in told and "sgd for 'w2'" in told and "decay 0.9" in told
    assert run(*common, "3", *flags, "--label-smoothing", "0.1", "-o", "parts.onnx")[0] == 0
    assert run(*common, "6", "--resume", "-o", "parts.onnx")[0] == 0
    whole, parts = (onnx.load(f"{name}.onnx").graph.initializer for name in ("whole", "parts"))
    assert list(whole) == list(parts)


@pytest.mark.parametrize(("decay", "accumulate"), [("linear", 1), ("cosine", 2)])
def test_a_schedule_takes_the_length_of_the_run_and_the_log_has_its_rate(decay, accumulate, fused, tmp_path):
    def trained(schedule, **options):
        step = ortclip.transform(mlp(), optimizer=ortclip.SGD(0.1), schedule=schedule, accumulate=accumulate)
        ortclip.train(trainer := ortclip.Trainer(step, fused=fused), mlp_batch(70), epochs=7, **options)
        return trainer.weights()

    total, log = -(-21 // accumulate), tmp_path / "log.jsonl"
    warmup = -(-total // 5)
    assert same_bits(trained(ortclip.Schedule(decay, 0.2), log=log), trained(ortclip.Schedule(decay, warmup, total)))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    factor = transformers.get_scheduler(decay, optimizer, warmup, total).lr_lambdas[0]
    rates = [json.loads(line)["lr"] for line in log.read_text().splitlines()]
    assert rates == pytest.approx([0.1 * factor(step // accumulate) for step in range(21)], rel=1e-6)


def test_a_resumed_run_lengthens_its_schedule(tmp_path):
    trainer = ortclip.Trainer(ortclip.transform(mlp(), schedule=ortclip.Schedule("linear")))
    rates, options = [], {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    for steps in (2, 4):
        ortclip.train(trainer, mlp_batch(), steps=steps, on_record=lambda record: rates.append(record["lr"]), **options)
    assert rates == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])


def test_a_schedule_without_a_length_is_refused_where_none_is_known():
    trainer = ortclip.Trainer(ortclip.transform(mlp(), schedule=ortclip.Schedule("cosine")))
    with pytest.raises(ortclip.Error, match="schedule has no total"):
        trainer.step(mlp_batch())
    with pytest.raises(ortclip.Error, match="Give steps, or a total"):
        ortclip.train(trainer, iter([mlp_batch()]))
    trainer.set(schedule_total=10)
    assert trainer.step(mlp_batch()).updated


def test_on_another_host_a_schedule_without_a_length_leaves_the_rate_alone(tmp_path):
    results = []
    for schedule in (None, {"decay": "linear", "warmup": 0.1}):
        step = ortclip.transform(mlp(), loss="cross_entropy", schedule=schedule)
        step.save(tmp_path / "step.onnx")
        feeds = step.state | mlp_batch(8) | {"ortclip/updates": np.array(5)}
        results.append(infer(tmp_path / "step.onnx", **feeds)["w1.next"])
    assert_allclose(*results)


def test_running_statistics_are_averaged_like_the_weights(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 3] y) {
        h = MatMul(x, w)  y = BatchNormalization(h, gain, bias, mean, var) }"""
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    model = parse(graph, w=normal(4, 3), gain=ones, bias=zeros, mean=zeros, var=ones)
    trainer, means = ortclip.Trainer(ortclip.transform(model, ema=0.9, batch_norm="train")), []
    for seed in range(6):
        trainer.step({"x": normal(8, 4, seed=seed) + seed, "labels": np.arange(8) % 3})
        means.append(trainer.state()["mean"].astype(np.float64))
    trainer.export(tmp_path / "tuned.onnx")
    [exported] = (x for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer if x.name == "mean")
    expected = np.average(means, axis=0, weights=0.9 ** np.arange(6)[::-1])
    np.testing.assert_allclose(onnx.numpy_helper.to_array(exported), expected, rtol=1e-5)
    # A checkpoint from before statistics had averages.
    earlier = {key: x for key, x in trainer.state().items() if not key.endswith(("average/mean", "average/var"))}
    safetensors.numpy.save_file(earlier, tmp_path / "earlier.safetensors")
    trainer.load(tmp_path / "earlier.safetensors")
    np.testing.assert_array_equal(trainer.state()["ortclip/average/mean"], means[-1])
