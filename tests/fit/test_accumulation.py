"""A run applies its last accumulation window, however it ends."""

import numpy as np
import pytest
import torch

import ortclip
from ortclip.runtime.device import bind_on_device
from tests.support import mlp, mlp_batch, normal, parse, relative_error, same_bits

BATCHES = [mlp_batch(rows, seed=rows) for rows in (8, 7, 6, 5, 4)]


@pytest.fixture(scope="module")
def step():
    return ortclip.transform(mlp(), accumulate=3, optimizer=ortclip.AdamW(lr=0.05))


def in_pytorch(step, windows):
    weights = {name: torch.tensor(step.state[name], dtype=torch.float64).requires_grad_() for name in step.parameters}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.05)
    for window in windows:
        x, labels = (torch.tensor(np.concatenate([batch[name] for batch in window])) for name in ("x", "labels"))
        logits = (x.double() @ weights["w1"] + weights["b1"]).tanh() @ weights["w2"] + weights["b2"]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def worst(weights, expected):
    return max(relative_error(weights[name], expected[name]) for name in expected)


@pytest.mark.parametrize("ending", ["epochs", "steps", "generator", "stored", "device"])
def test_the_last_window_is_a_shorter_one(step, ending, fused, tmp_path, monkeypatch):
    if ending == "device":
        monkeypatch.setattr("ortclip.fit.trainer.bind", bind_on_device)
    step.save(tmp_path / "step.onnx")
    trainer, records = ortclip.Trainer(tmp_path / "step.onnx" if ending == "stored" else step, "cpu", fused=fused), []
    data = {"steps": iter(BATCHES * 2), "generator": iter(BATCHES)}.get(ending, BATCHES)
    ortclip.train(trainer, data, on_record=records.append, steps=5 if ending == "steps" else None)
    assert [record["updated"] for record in records] == [False, False, True, False, True]
    assert records[-1]["grad_norm"] > 0 and records[-1]["loss"] > 0
    assert worst(trainer.weights(), in_pytorch(step, [BATCHES[:3], BATCHES[3:]])) < 1e-5
    assert trainer.flush() is None and (ending != "steps" or len(list(data)) == 5)


def test_an_early_stop_applies_it_too(step):
    trainer, blank = ortclip.Trainer(step, "cpu"), mlp_batch(4, seed=9)
    run = ortclip.train(trainer, BATCHES, validation=[blank], validate_every=1, patience=1)
    assert run.stopped_early and run.steps == 2 and run.validation == trainer.evaluate(blank)
    assert worst(trainer.weights(), in_pytorch(step, [BATCHES[:2]])) < 1e-5


@pytest.mark.parametrize("target", [None, "cuda", "migraphx"])
def test_running_statistics_move_with_it(target):
    model = parse(
        """g (float[batch, 6] x) => (float[batch, 3] y) <float ratio = {0.0}, bool on = {1}> {
            h, new_mean, new_variance = BatchNormalization<training_mode=1>(x, g, b, mean, variance)
            kept = Dropout(h, ratio, on)
            y = MatMul(kept, w)
        }""",
        w=normal(6, 3),
        **{name: np.ones(6, np.float32) for name in ("g", "b", "mean", "variance")},
    )
    options = {"target": target, "shapes": {"batch": 8}} if target else {}
    short, full = (ortclip.Trainer(ortclip.transform(model, accumulate=n, **options), "cpu") for n in (5, 2))
    for trainer in (short, full):
        ortclip.train(trainer, [mlp_batch(8), mlp_batch(8, seed=1)])
    short, full = ({key: x for key, x in t.state().items() if key != "ortclip/random"} for t in (short, full))
    assert worst(short, full) < 1e-6 and (short["mean"] != 1).all()


def test_an_overflow_in_it_is_skipped(step):
    trainer = ortclip.Trainer(step, "cpu")
    before = trainer.weights()
    trainer.step(BATCHES[0] | {"x": BATCHES[0]["x"] * np.float32(np.nan)})
    assert trainer.flush().skipped and same_bits(trainer.weights(), before)
    assert trainer.step(BATCHES[0]).loss_scale == 32768
