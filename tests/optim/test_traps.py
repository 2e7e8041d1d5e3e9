"""Arithmetic that other frameworks had to fix after release, and traps beside it.

Adam hides scale errors: a gradient 512 times too small still takes a first step of about lr. So these assert on
the first moment. test_mutations.py takes each fix out and checks that its test then fails.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.support import Stages, parse, provider_under_test, same_bits

BOTH = pytest.mark.parametrize("optimizer", ["adam", "lamb"])


def clipped(stages, name):
    """The gradient that reached the optimizer on its first step."""
    return stages[f"ortclip/m/{name}"] / 0.1


def linear(fused, w, dtype="float", **options):
    """A whole step whose loss is x @ w, so that the gradient is x."""
    model = parse(
        f"g ({dtype}[1, {len(w)}] x) => ({dtype}[1, 1] y) {{ y = MatMul(x, w) }}",
        w=np.array(w, np.float16 if dtype == "float16" else np.float32)[:, None],
    )
    return ortclip.Trainer(ortclip.transform(model, loss="y", **options), provider_under_test(), fused=fused)


@BOTH
def test_unscale_comes_before_the_norm(fused, optimizer):
    """nnstreamer/nntrainer#2749"""
    stages = Stages({"w": [1, 1]}, fused, optimizer=optimizer, loss_scale=1024)
    assert stages.step(w=[0.3, 0.4]).grad_norm == pytest.approx(0.5)
    assert_allclose(clipped(stages, "w"), [0.3, 0.4], rtol=1e-6)


@pytest.mark.parametrize("gradient", [1e-3, 1e4])
def test_adam_computes_in_float32(fused, gradient):
    """chainer/chainer#7694: in float16, v is 0 for the small gradient and inf for the large one."""
    trainer = linear(fused, [1], "float16", optimizer="adam", max_norm=None, loss_scale=None)
    trainer.step({"x": np.float16([[gradient]])})
    assert_allclose(trainer.weights()["w"], 0.999, rtol=1e-6)
    assert_allclose(trainer.state()["ortclip/v/w"], 1e-3 * float(np.float16(gradient)) ** 2, rtol=1e-6)


def test_the_norm_covers_every_tensor(fused):
    """Lightning-AI/pytorch-lightning#963"""
    stages = Stages({"a": [0, 0], "b": [0]}, fused)
    assert stages.step(a=[30, 40], b=[0.5]).grad_norm == pytest.approx(50.0025, rel=1e-6)
    assert_allclose([*clipped(stages, "a"), *clipped(stages, "b")], np.array([30, 40, 0.5]) / 50.0025, rtol=1e-6)


def test_the_clip_has_its_epsilon(fused):
    stages = Stages({"w": [0, 0]}, fused, max_norm=1e-6)
    stages.step(w=[3e-6, 4e-6])
    assert_allclose(clipped(stages, "w"), np.array([3e-6, 4e-6]) / 6, rtol=1e-6)


def test_the_clip_has_no_branch_and_survives_a_zero_gradient(fused):
    stages = Stages({"w": [0, 0]}, fused, clip_eps=0)
    assert stages.step(w=[0, 0]).updated
    assert not stages["w"].any()
    assert "If" not in {node.op_type for node in stages.trainer._step.model.graph}


@BOTH
def test_max_norm_is_an_option(fused, optimizer):
    """microsoft/onnxruntime#6289"""
    stages = Stages({"w": [1, 1]}, fused, optimizer=optimizer, loss_scale=1024, max_norm=2)
    stages.step(w=[0.9, 1.2])
    assert_allclose(clipped(stages, "w"), [0.9, 1.2], rtol=1e-6)


def test_lamb_takes_the_norm_of_the_master(fused):
    """apache/mxnet#17700: in float16 these weights are 0."""
    optimizer = ortclip.Lamb(lr=0.01, weight_decay=0)
    trainer = linear(fused, [2e-8, 2e-8], optimizer=optimizer, precision="fp16", loss_scale=None)
    trainer.step({"x": np.float32([[1, 1]])})
    assert_allclose(trainer.weights()["w"], 1.98e-8, rtol=1e-6)


def test_the_norm_does_not_overflow(fused):
    stages = Stages({"w": [0, 0]}, fused, loss_scale=None)
    assert stages.step(w=[3e19, 4e19]).grad_norm == pytest.approx(5e19, rel=1e-6)
    assert_allclose(clipped(stages, "w"), [0.6, 0.8], rtol=1e-6)


def test_the_norm_of_40_million_elements_is_accurate(fused):
    gradient = np.full(40_000_000, 0.1, np.float32)
    stages = Stages({"w": np.zeros_like(gradient)}, fused, optimizer="sgd", loss_scale=None)
    assert stages.step(w=gradient).grad_norm == pytest.approx(float(gradient[0]) * gradient.size**0.5, rel=1e-6)


@BOTH
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_skip_selects(fused, optimizer, bad):
    stages = Stages({"a": [1, -0.0], "b": [3]}, fused, optimizer=optimizer, loss_scale=4)
    stages.step(a=[1, 0], b=[2])
    before = stages.trainer.state()
    report = stages.step(a=[1, 1], b=[bad])
    assert (report.skipped, report.updated) == (True, False)
    assert same_bits(before, stages.trainer.state())


@pytest.mark.parametrize("norm_type", [2, np.inf, 1.5])
def test_nan_is_caught_at_every_position(fused, norm_type):
    stages = Stages({"w": np.ones(64)}, fused, norm_type=norm_type)
    for position in range(64):
        assert stages.step(w=np.where(np.arange(64) == position, np.nan, 1)).skipped


def test_bias_correction_is_exact_for_beta_near_one(fused):
    stages = Stages({"w": [0]}, fused, optimizer=ortclip.Adam(lr=1, betas=(0.9, 0.999999)))
    stages.step(w=[0.5])
    assert_allclose(stages["w"], -1, rtol=1e-6)
    assert_allclose(stages["ortclip/v/w"], 0.25e-6, rtol=1e-6)
    assert stages["ortclip/updates"].dtype == np.int64


def test_small_updates_add_up_in_the_master(fused):
    trainer = linear(fused, [1], "float16", optimizer=ortclip.Adam(lr=1e-4), loss_scale=128)
    for _ in range(1000):
        trainer.step({"x": np.float16([[1]])})
    assert_allclose(trainer.weights()["w"], 0.9, rtol=1e-4)


def test_a_tied_weight_counts_once(fused):
    model = parse(
        "g (float[1] a, float[1] b) => (float[1] y) { p = Mul(a, w) q = Mul(b, w) y = Add(p, q) }", w=np.float32([1])
    )
    trainer = ortclip.Trainer(ortclip.transform(model, loss="y"), provider_under_test(), fused=fused)
    assert trainer.step({"a": np.float32([3]), "b": np.float32([1])}).grad_norm == pytest.approx(4)


def test_the_scale_has_a_floor(fused):
    stages = Stages({"w": [1]}, fused)
    for _ in range(200):
        try:
            stages.step(w=[np.inf])
        except ortclip.Error as error:
            assert "weights are intact" in str(error)
    report = stages.step(w=[0.5])
    assert (report.loss_scale, report.updated) == (1, True)
    assert_allclose(clipped(stages, "w"), 0.5, rtol=1e-6)


def test_finiteness_is_tested_after_unscaling(fused):
    stages = Stages({"w": [1]}, fused, loss_scale=2.0**-100)
    assert stages.trainer.step({"w.grad": np.float32([1e20]), "batch_loss": np.float32(0)}).skipped
