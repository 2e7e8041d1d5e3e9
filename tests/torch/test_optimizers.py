import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import ortclip
from ortclip.runtime.session import Session
from ortclip.torch import Adam, AdamW, Lamb, memory
from tests.torch.twins import rows

GLOBAL_HOOKS = (register_optimizer_step_pre_hook, register_optimizer_step_post_hook)


def parameters(dtype=torch.float32):
    return [nn.Parameter(x.to(dtype)) for x in (rows(3, 4), rows(5), rows(6, 2).T, torch.tensor(0.5), rows(0, 3))]


def loss_at(step, found):
    """The second parameter has a gradient only now and then."""
    used = [p for index, p in enumerate(found) if index != 1 or step % 3 == 1]
    return sum((p.float() * (step + 1)).sin().sum() for p in used)


def groups(found):
    return [{"params": found[:2]}, {"params": found[2:], "lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.2}]


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "fused"),
    [
        (AdamW, torch.optim.AdamW, {}, True),
        (AdamW, torch.optim.AdamW, {"amsgrad": True, "maximize": True}, False),
        (Adam, torch.optim.Adam, {"weight_decay": 0.1}, True),
    ],
)
def test_follows_pytorch_with_groups_a_schedule_and_missing_gradients(ours, theirs, options, fused):
    first, second = parameters(), parameters()
    optimizer = ours(groups(first), lr=0.01, max_norm=2.0, loss_scale=1024, **options)
    reference = theirs(groups(second), lr=0.01, **options)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, [0.02, 0.05], total_steps=9) for o in (optimizer, reference)]
    address = first[0].data_ptr()
    for step in range(6):
        optimizer.backward(loss := loss_at(step, first))
        optimizer.step()
        loss_at(step, second).backward()
        norm = nn.utils.clip_grad_norm_(second, 2.0)
        reference.step()
        report = optimizer.report
        assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for each, schedule in zip((optimizer, reference), schedules, strict=True):
            each.zero_grad()
            schedule.step()
        torch.testing.assert_close(first, second, atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(
            optimizer.state_dict()["state"], reference.state_dict()["state"], atol=1e-6, rtol=1e-4
        )
    assert first[0].data_ptr() == address
    if fused:
        assert all(update._session.fused for update in optimizer._updates.values())


def move_weights(optimizer, found):
    for parameter in found:
        parameter.data = parameter.data.clone()


def replace_moments(optimizer, found):
    optimizer.state[found[0]]["exp_avg"] = torch.ones(4, 3).T


def rewind_one_count(optimizer, found):
    optimizer.state[found[0]]["step"] = torch.tensor(1.0, dtype=torch.float64)


def set_the_rate_in_place(optimizer, found):
    optimizer.param_groups[0].update(lr=torch.tensor(0.03), betas=[0.5, 0.6])


def forget_one_state(optimizer, found):
    del optimizer.state[found[2]]


@pytest.mark.parametrize(
    "change", [move_weights, replace_moments, rewind_one_count, set_the_rate_in_place, forget_one_state]
)
def test_a_program_may_change_anything_between_two_steps(change):
    runs = []
    for kind in (AdamW, torch.optim.AdamW):
        optimizer = kind(found := parameters(), lr=0.01)
        for step in range(7):
            if step == 4:
                change(optimizer, found)
            optimizer.zero_grad(set_to_none=False)  # so that nothing else moves
            loss_at(3 * step + 1, found).backward()
            optimizer.step()
        runs.append((found, [float(optimizer.state[parameter]["step"]) for parameter in found]))
    torch.testing.assert_close(*runs, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_lamb_follows_its_paper(monkeypatch, fused):
    monkeypatch.setattr(memory, "Session", lambda *args, **options: Session(*args, **options | {"fused": fused}))
    weight = nn.Parameter(rows(3, 4))
    optimizer, w, m, v = Lamb([weight], lr=0.1), weight.detach().double(), 0, 0
    for t in (1, 2, 3):
        weight.grad = rows(3, 4).roll(t)
        optimizer.step()
        m, v = 0.9 * m + 0.1 * weight.grad.double(), 0.999 * v + 0.001 * weight.grad.double() ** 2
        u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.01 * w
        w = w - 0.1 * w.norm() / u.norm() * u
    torch.testing.assert_close(weight.detach(), w.float())


def test_an_overflow_moves_only_the_scale():
    found = parameters()
    optimizer = AdamW(found, loss_scale=ortclip.DynamicLossScale(init=8, growth_interval=2))
    scales = []
    for factor in (1, math.inf, 1, 1, 1):
        before = copy.deepcopy((found, optimizer.state_dict()["state"]))
        optimizer.zero_grad()
        optimizer.backward(loss_at(1, found) * factor)
        optimizer.step()
        scales.append(optimizer.loss_scale)
        assert optimizer.report.skipped == (factor != 1)
        if factor != 1:
            torch.testing.assert_close((found, optimizer.state_dict()["state"]), before, atol=0, rtol=0)
    assert scales == [8, 4, 4, 8, 8]


def test_a_skip_that_no_smaller_scale_will_mend_is_announced():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([1, math.nan])
    with pytest.warns(UserWarning, match="skipped"):
        AdamW([weight]).step()
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_master_keeps_updates_too_small_for_16_bits(dtype):
    weight = nn.Parameter(torch.ones(2, dtype=dtype))
    optimizer = Adam([weight], lr=1e-4)
    weight.grad = torch.full_like(weight, 1e-3)
    for _ in range(200):
        optimizer.step()
    assert optimizer.state[weight]["master"].tolist() == pytest.approx([0.98, 0.98], abs=1e-4)
    assert torch.equal(weight, optimizer.state[weight]["master"].to(dtype))
    weight.data[0] = 4
    optimizer.step()
    assert optimizer.state[weight]["master"].tolist() == pytest.approx([3.9999, 0.9799], abs=1e-4)


def train(optimizer, found, steps):
    for step in steps:
        optimizer.zero_grad()
        getattr(optimizer, "backward", torch.Tensor.backward)(loss_at(step, found))
        optimizer.step()


def test_a_saved_run_resumes_to_the_bit():
    options = {"lr": 0.01, "loss_scale": ortclip.DynamicLossScale(init=4, growth_interval=3)}
    first = parameters(torch.bfloat16)
    optimizer = AdamW(first, **options)
    train(optimizer, first, range(4))
    second = copy.deepcopy(first)
    resumed = AdamW(second, **options)
    resumed.load_state_dict(optimizer.state_dict())
    torch.save(optimizer.state_dict(), io.BytesIO())
    for each, found in ((optimizer, first), (resumed, second)):
        train(each, found, range(4, 7))
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)
    assert resumed.loss_scale == optimizer.loss_scale == copy.deepcopy(optimizer).loss_scale == 16


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_passes_to_and_from_pytorch(kinds):
    found, expected = parameters(), parameters()
    train(torch.optim.AdamW(expected, lr=0.01), expected, range(4))
    before, after = kinds[0](found, lr=0.01), kinds[1](found)
    train(before, found, range(2))
    after.load_state_dict(before.state_dict())
    train(after, found, range(2, 4))
    torch.testing.assert_close(found, expected)


def test_a_closure_and_a_graph_that_outlives_the_step():
    weight = nn.Parameter(torch.ones(2))
    optimizer, stale = AdamW([weight]), (weight * weight).sum()
    assert optimizer.step(lambda: optimizer.backward(weight.sum()) or "loss") == "loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_hooks_and_the_profiler_see_a_step():
    optimizer, seen = AdamW(found := parameters()), []
    loss_at(1, found).backward()
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook, *GLOBAL_HOOKS):
        with register(lambda *_: seen.append(float(optimizer.state[found[0]].get("step", 0)))):
            optimizer.step()
    assert seen == [0, 2, 2, 4]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}


def test_refusals_change_nothing():
    found = parameters()
    for options, message in (({"lr": -1}, "lr"), ({"max_norm": 0}, "max_norm"), ({"loss_scale": "auto"}, "loss_scale")):
        with pytest.raises(ortclip.Error, match=message):
            AdamW(found, **options)
    loss_at(1, found).backward()
    with pytest.raises(ortclip.Error, match=r"optimizer.backward\(loss\)"):
        AdamW(found, loss_scale="dynamic").step()
    optimizer = AdamW(found)
    optimizer.state[found[1]].update(step=torch.tensor(0.0), exp_avg=torch.zeros(2))
    with pytest.raises(ortclip.Error, match="exp_avg has the shape"):
        optimizer.step()
    torch.testing.assert_close(found, parameters(), atol=0, rtol=0)
    double = parameters(torch.float64)
    loss_at(1, double).backward()
    with pytest.raises(ortclip.Error, match="float64"):
        AdamW(double).step()
