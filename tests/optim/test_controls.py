"""The loss scale and the schedules."""

import numpy as np
import pytest
import torch
import transformers

import ortclip
from tests.support import Stages, same_bits


@pytest.mark.parametrize(("growth", "backoff", "interval"), [(2.0, 0.5, 3), (4.0, 0.25, 1), (1.5, 0.75, 5)])
def test_the_scale_follows_grad_scaler(fused, growth, backoff, interval):
    policy = ortclip.DynamicLossScale(1024, interval, growth, backoff, floor=1e-30, ceiling=1e30)
    stages = Stages({"w": [1.0]}, fused, loss_scale=policy)
    w = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.AdamW([w]), torch.amp.GradScaler("cpu", 1024, growth, backoff, interval)
    for overflows in np.random.default_rng(0).random(60) < 0.3:
        gradient, before, scale = np.inf if overflows else 0.5, w.item(), scaler.get_scale()
        optimizer.zero_grad()
        scaler.scale(w.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        report = stages.step(w=[gradient])
        assert (report.loss_scale, report.skipped) == (scale, w.item() == before)
    assert stages["w"].item() == pytest.approx(w.item(), abs=1e-6)


def scales(pattern, **policy):
    stages = Stages({"w": [1.0]}, loss_scale=ortclip.DynamicLossScale(**policy))
    return [stages.step(w=[np.inf if event == "x" else 1e-3]).loss_scale for event in pattern + "."][1:]


def test_hysteresis_delays_the_back_off_until_the_next_growth():
    assert scales("x.xx..xx", init=64, hysteresis=2, growth_interval=2) == [64, 64, 32, 16, 16, 32, 32, 16]


def test_the_scale_stays_within_its_bounds():
    assert scales("..xxx", init=8, growth_interval=1, floor=3, ceiling=12) == [12, 12, 6, 3, 3]
    assert scales("..", init=2**23, growth_interval=1) == [2**24, 2**24]
    assert scales("x..", init=2**30, growth_interval=1) == [2**29, 2**30, 2**30]


@pytest.mark.parametrize("loss_scale", ["dynamic", 128, None])
def test_a_run_that_keeps_overflowing_stops_with_its_weights_intact(loss_scale):
    stages = Stages({"w": [1.0, 2.0]}, loss_scale=loss_scale)
    before = stages.trainer.weights()
    with pytest.raises(ortclip.Error, match=r"overflow.*try a lower learning rate"):
        for _ in range(200):
            stages.step(w=[np.nan, 0])
    assert same_bits(before, stages.trainer.weights())


def test_a_loss_that_is_not_finite_skips_even_with_finite_gradients():
    assert Stages({"w": [1.0]}).step(loss=np.nan, w=[1]).skipped


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        (ortclip.Schedule(warmup=4), "constant_with_warmup", {}),
        (ortclip.Schedule("linear", 4, 15), "linear", {}),
        (ortclip.Schedule("linear", 0, 15), "linear", {}),
        (ortclip.Schedule("cosine", 4, 15), "cosine", {}),
        (ortclip.Schedule("cosine", 4, 15, end=0.1), "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (ortclip.Schedule("polynomial", 4, 15, end=0.2, power=2), "polynomial", {"lr_end": 0.1, "power": 2}),
    ],
)
def test_schedules_equal_those_of_transformers_and_ignore_skips(schedule, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler = transformers.get_scheduler(name, optimizer, schedule.warmup, 15, options)
    stages = Stages({"w": [0.0]}, optimizer=ortclip.SGD(lr=0.5), schedule=schedule, max_norm=None)
    for update in range(20):
        before = stages["w"].item()
        if update % 3 == 0:
            assert stages.step(w=[np.inf]).skipped
        stages.step(w=[1])
        assert before - stages["w"].item() == pytest.approx(scheduler.get_last_lr()[0], abs=1e-6)
        if update < 15:  # past its end, their cosine rises again; ours stays
            optimizer.step()
            scheduler.step()
