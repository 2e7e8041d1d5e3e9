"""The loop: order, validation, stopping, logs and resuming."""

import json
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
import torch

import ortclip
from tests.support import infer, mlp, mlp_batch, normal, parse, same_bits

DATA = mlp_batch(50)


@pytest.fixture(scope="module")
def step():
    return ortclip.transform(mlp(), accumulate=3, optimizer=ortclip.AdamW(lr=0.05))


def fresh(step):
    return ortclip.Trainer(step, "cpu", threads=1)


class Crash(Exception):
    pass


def at_step(number, act):
    return lambda record: act() if record["step"] == number and "loss" in record else None


def crash():
    raise Crash


def test_each_epoch_sees_each_row_once_in_a_seeded_order(step):
    def seen(**options):
        trainer, rows = fresh(step), []
        real = trainer.step
        trainer.step = lambda batch: rows.append(batch["x"][:, 0].tolist()) or real(batch)
        ortclip.train(trainer, DATA, batch_size=16, **options)
        return rows

    batches = seen(epochs=2)
    assert [len(batch) for batch in batches] == [16, 16, 16, 2] * 2
    first, second = np.concatenate(batches[:4]), np.concatenate(batches[4:])
    assert sorted(first) == sorted(second) == sorted(DATA["x"][:, 0]) and list(first) != list(second)
    assert seen(steps=5) == batches[:5] != seen(steps=5, seed=1)
    held_out = np.concatenate(seen(epochs=3, validation=0.2))
    assert len(held_out) == 120 and len(set(held_out)) == 40


@pytest.mark.parametrize("on_disk", [False, True])
def test_early_stopping_keeps_the_best(step, on_disk, tmp_path):
    contrary = {"x": DATA["x"], "labels": (DATA["labels"] + 1) % 3}  # the better the training, the worse this gets
    trainer, records = fresh(step), []
    options = {"checkpoint": tmp_path / "run.safetensors"} if on_disk else {}
    options |= {"epochs": 50, "batch_size": 6, "keep_best": True, "patience": 3}
    run = ortclip.train(trainer, DATA, validation=contrary, on_record=records.append, **options)
    losses = [record["validation_loss"] for record in records if "validation_loss" in record]
    assert run.stopped_early and run.epochs == len(losses) == np.argmin(losses) + 4
    assert run.validation.loss == min(losses) == pytest.approx(trainer.evaluate(contrary).loss)


@pytest.mark.parametrize("moment", [3, 7, 8, 14, 20])
@pytest.mark.parametrize("loader", [False, True])
def test_a_resumed_run_is_the_unbroken_one(step, moment, loader, tmp_path):
    def run(name, **more):
        data, options = DATA, {"batch_size": 8}
        if loader:
            dataset = torch.utils.data.TensorDataset(*map(torch.tensor, DATA.values()))
            data, options = torch.utils.data.DataLoader(dataset, 8, shuffle=True, generator=torch.Generator()), {}
        options |= {"checkpoint": tmp_path / f"{name}.safetensors", "log": tmp_path / f"{name}.jsonl"}
        options |= {"epochs": 3, "validation": mlp_batch(9, seed=1), "keep_best": True, "checkpoint_every": 7}
        trainer = fresh(step)
        return ortclip.train(trainer, data, **options, **more), trainer.state()

    unbroken = run("unbroken")
    with pytest.raises(Crash):
        run("broken", on_record=at_step(moment, crash))
    with pytest.raises(KeyboardInterrupt):
        run("broken", resume=True, on_record=at_step(moment, lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(ortclip.Error, match="unfinished run"):
        run("broken")
    steps = []
    resumed = run("broken", resume=True, on_record=lambda record: "loss" in record and steps.append(record["step"]))
    assert steps == list(range(moment + 1, 22))
    assert resumed[0] == unbroken[0] and same_bits(resumed[1], unbroken[1])
    for suffix in ("jsonl", "safetensors"):
        assert (tmp_path / f"broken.{suffix}").read_bytes() == (tmp_path / f"unbroken.{suffix}").read_bytes()


def test_resuming_needs_the_same_batches(step, tmp_path):
    options = {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    ortclip.train(fresh(step), DATA, **options)
    for data, change, message in (
        (DATA, {"batch_size": 8}, "batch size was 32, and is now 8"),
        (DATA, {"seed": 1}, "seed"),
        (mlp_batch(50, seed=1), {}, "checksum"),
    ):
        with pytest.raises(ortclip.Error, match=message):
            ortclip.train(fresh(step), data, **options, **change)
    assert ortclip.train(fresh(step), DATA, epochs=3, **options).steps == 6


def test_another_runs_best_is_not_taken_for_this_ones(step, tmp_path):
    contrary = {"x": DATA["x"], "labels": (DATA["labels"] + 1) % 3}
    options = {"checkpoint": tmp_path / "run.safetensors", "validation": contrary, "batch_size": 6}
    ortclip.train(fresh(step), mlp_batch(50, seed=5), keep_best=True, **options)
    ortclip.train(fresh(step), DATA, epochs=3, **options)
    records, options = [], options | {"epochs": 4, "keep_best": True, "resume": True}
    run = ortclip.train(fresh(step), DATA, on_record=records.append, **options)
    assert run.validation.loss == records[-1]["validation_loss"]


def test_dropout_draws_new_masks_after_a_resume(tmp_path):
    model = parse(
        """g (float[batch, 6] x) => (float[batch, 3] y) <float ratio = {0.5}, bool on = {1}> {
            kept = Dropout<seed=7>(x, ratio, on)
            y = MatMul(kept, w)
        }""",
        w=normal(6, 3),
    )
    step, losses = ortclip.transform(model, optimizer=ortclip.SGD(lr=0.0)), []
    for steps in (3, 6):  # the same batch and weights each time, so only the mask moves the loss
        options = {"checkpoint": tmp_path / "run.safetensors", "resume": True, "steps": steps}
        ortclip.train(fresh(step), [DATA], on_record=lambda record: losses.append(record["loss"]), **options)
    assert len(set(losses)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"steps": 0}, "at least 1"),
        ({"patience": 2}, "needs validation"),
        ({"resume": True}, "needs checkpoint"),
        ({"validation": 1.5}, "less than 1"),
        ({"plot": "plot.txt"}, "ends in"),
        ({"log": "data.npz"}, "also an input"),
        ({"checkpoint": "step.safetensors"}, "also an input"),
        ({"log": "same", "checkpoint": "./same"}, "two outputs"),
        ({"checkpoint": "absent/run.safetensors"}, "does not exist"),
    ],
)
def test_nonsense_is_refused_before_any_step(step, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step.save("step.onnx")
    np.savez("data.npz", **DATA)
    trainer, files = fresh("step.onnx"), {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ortclip.Error, match=message):
        ortclip.train(trainer, "data.npz", **options)
    assert same_bits(trainer.state(), step.state) and files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_the_command_on_a_plain_model(run, tmp_path):
    def command(line):
        return json.loads(run(*line.split(), "--json")[1])

    data, held = mlp_batch(400), mlp_batch(100, seed=1)
    np.savez("data.npz", x=data["x"], y=data["labels"])
    np.savez("held.npz", x=held["x"], y=held["labels"])
    common = "--data data.npz --array labels=y --epochs 8 --lr 0.05 --threads 1"
    result = command(f"train model.onnx {common} --validation held.npz --log log.jsonl --plot plot.png")
    accuracy = (infer("model.tuned.onnx", x=held["x"])["logits"].argmax(1) == held["labels"]).mean()
    assert result["validation"]["accuracy"] == accuracy > 0.9
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert len(records) == 8 * 14 and result["steps"] == 8 * 13
    assert result["loss"] == pytest.approx(np.mean([record["loss"] for record in records[-14:-1]]))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    command("transform model.onnx")
    command(f"train model.train.onnx {common} -o again.onnx")
    states = [safetensors.numpy.load_file(f"{name}.checkpoint.safetensors") for name in ("model.tuned", "again")]
    assert same_bits(*states) and not [name for name in os.listdir() if name.startswith(".")]
    for line, message in (
        (f"train model.train.onnx {common} --precision fp16", "a step already"),
        (f"train model.onnx {common} -o model.onnx", "also an input"),
    ):
        code, _, told = run(*line.split())
        assert code == 2 and message in told
