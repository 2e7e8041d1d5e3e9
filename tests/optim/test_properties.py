"""What must hold for any gradients and any settings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ortclip
from tests.support import Stages, mlp, mlp_batch, normal, parse, same_bits

seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**16)
optimizers = st.sampled_from(["adam", "adamw", "lamb", ortclip.SGD(momentum=0.9), ortclip.AdamW(amsgrad=True)])


def trainer_of(model, fused=None, **options):
    return ortclip.Trainer(ortclip.transform(model, **options), "cpu", fused=fused)


@seeded
@given(seeds, st.integers(-10, 24), optimizers, st.booleans())
def test_the_update_does_not_depend_on_a_power_of_two_scale(seed, exponent, optimizer, fused):
    plain, scaled = (
        trainer_of(mlp(), fused, optimizer=optimizer, max_norm=0.3, loss_scale=s) for s in (None, 2.0**exponent)
    )
    for step in range(3):
        batch = mlp_batch(seed=seed + step)
        assert plain.step(batch).grad_norm == scaled.step(batch).grad_norm
    assert same_bits(plain.weights(), scaled.weights())


@seeded
@given(seeds, st.integers(-12, 25), st.floats(1e-4, 1e3), st.sampled_from([1, 2, 3, np.inf]), st.booleans())
def test_the_clipped_norm_never_exceeds_max_norm(seed, magnitude, max_norm, p, fused):
    gradients = {name: normal(size, seed=seed + size, scale=10.0**magnitude) for name, size in (("a", 3), ("b", 70))}
    optimizer = ortclip.Adam(betas=(0, 0.9))  # m is then the clipped gradient
    stages = Stages(
        {n: 0 * g for n, g in gradients.items()}, fused, optimizer=optimizer, max_norm=max_norm, norm_type=p
    )
    report = stages.step(**gradients)
    norm = np.linalg.norm(np.concatenate([stages["ortclip/m/a"], stages["ortclip/m/b"]]).astype(np.float64), p)
    assert norm <= max_norm * (1 + 2**-22)  # max_norm, the factor and the product each round to float32 once
    assert norm == pytest.approx(
        min(report.grad_norm, max_norm * report.grad_norm / (report.grad_norm + 1e-6)), rel=1e-6
    )


@seeded
@given(
    seeds,
    st.lists(st.integers(1, 6), min_size=2, max_size=4),
    st.sampled_from(["ignored", "weighted", "mse"]),
    st.booleans(),
)
def test_micro_batches_equal_one_large_batch(seed, sizes, kind, fused):
    loss = {
        "ignored": "cross_entropy",
        "weighted": ortclip.Loss("cross_entropy", class_weights=[1, 5, 0.2]),
        "mse": "mse",
    }[kind]
    options = {"loss": loss, "max_norm": 0.2, "optimizer": ortclip.Adam(eps=1e-3)}
    whole, parts = trainer_of(mlp(), fused, **options), trainer_of(mlp(), fused, accumulate=len(sizes), **options)
    random = np.random.default_rng(seed)
    for window in range(2):
        batch = mlp_batch(sum(sizes), seed + window)
        batch["labels"][1:][random.random(sum(sizes) - 1) < 0.5] = -100
        if kind == "mse":
            batch["labels"] = normal(sum(sizes), 3, seed=seed)
        expected = whole.step(batch)
        pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        *inside, last = (parts.step({name: array[rows] for name, array in batch.items()}) for rows in pieces)
        assert all((r.updated, r.skipped, r.grad_norm) == (False, False, 0) for r in inside)
        assert last.updated
        assert last.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
    accumulated = parts.state()
    for key, array in whole.state().items():
        assert_allclose(accumulated[key], array, rtol=1e-4, atol=1e-7, err_msg=key)


def normalized_model():
    return parse(
        """g (float[batch, 6] x) => (float[batch, 3] y) {
            h = MatMul(x, w)
            y, new_mean, new_var = BatchNormalization<training_mode=1>(h, scale, bias, mean, var)
        }""",
        w=normal(6, 3),
        **{
            name: np.full(3, value, np.float32)
            for name, value in {"scale": 1.5, "bias": 0.1, "mean": 0, "var": 1}.items()
        },
    )


@seeded
@given(seeds, optimizers, st.integers(1, 3), st.sampled_from([np.inf, -np.inf, np.nan, 3e38]), st.booleans())
def test_a_skipped_step_keeps_every_bit(seed, optimizer, accumulate, poison, fused):
    schedule = ortclip.Schedule("cosine", 0, 9)
    trainer = trainer_of(normalized_model(), fused, optimizer=optimizer, accumulate=accumulate, schedule=schedule)
    for step in range(accumulate):
        trainer.step(mlp_batch(seed=seed + step))
    before = trainer.state()
    for step in range(accumulate):
        batch = mlp_batch(seed=step)
        if step == seed % accumulate:
            batch["x"][seed % 16] = poison
        report = trainer.step(batch)
    assert (report.skipped, report.updated) == (True, False)
    after = trainer.state()
    moved = {key for key in before if before[key].tobytes() != after[key].tobytes()}
    assert moved == {"ortclip/loss_scale", "ortclip/loss_scale/clean_updates"}
    assert [trainer.step(mlp_batch()).updated for _ in range(accumulate)][-1]


def test_running_statistics_see_every_micro_batch_of_a_window():
    frozen = ortclip.SGD(lr=0)
    each, windowed = (trainer_of(normalized_model(), optimizer=frozen, accumulate=k) for k in (1, 3))
    for step in range(6):
        each.step(mlp_batch(seed=step))
        windowed.step(mlp_batch(seed=step))
    for key in ("mean", "var"):
        assert_allclose(windowed.state()[key], each.state()[key], rtol=1e-6)
    assert each.state()["mean"].any()


def test_a_batch_without_labels_is_skipped_and_is_no_overflow():
    trainer, batch = trainer_of(mlp()), mlp_batch()
    before = trainer.state()
    report = trainer.step(batch | {"labels": np.full(16, -100)})
    assert report.skipped
    assert np.isnan(report.loss)
    assert same_bits(before, trainer.state())
