import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from ortclip.backends.cpu.backend import Cpu
from ortclip.fusion.canonical.intrinsics import MASK_COUNTER, spell_out
from ortclip.fusion.canonical.rewriter import Canonical
from ortclip.graph.io import load_model
from ortclip.runtime.session import Session
from tests.backends.cpu.comparison import operators
from tests.backends.cpu.test_attention import CAUSAL, attention, batch
from tests.support import normal, parse

TRAINING = "rate = Constant<value=float{0.25}>()  on = Constant<value=bool{1}>()"


def with_its_body(model):
    """The kernels on three threads, and the hash in standard operators."""
    fused = Session(load_model(model), Cpu(), threads=3, fused=True, carries_state=True)
    body = Canonical.of(load_model(model), carries_state=True).model
    spell_out(body)
    return fused, Session(body, Cpu(), threads=1, fused=False)


def dropping():
    return parse(
        f"g (float[n, m, k] x) => (float[n, m, k] y) {{ {TRAINING}  z = Mul(x, w)  y = Dropout(z, rate, on) }}",
        w=normal(1),
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 37), (2, 3, 40001), (4, 0, 5)])
@pytest.mark.parametrize("counter", [0, 2**32 + 5])
def test_a_mask_equals_its_formula(shape, counter):
    fused, body = with_its_body(ortclip.gradients(dropping(), loss="mse", wrt="x"))
    assert "DropoutMask" in operators(fused) and "Dropout" not in operators(fused)
    arrays = {"x": normal(*shape), "labels": normal(*shape, seed=1), MASK_COUNTER: np.array(counter)}
    gradient = fused.run(arrays)[1]
    assert gradient.shape == shape
    if gradient.size:
        assert_array_equal(gradient == 0, (expected := body.run(arrays)[1]) == 0)
        assert_allclose(gradient, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("sizes", [(2, 150, 150), (1, 1, 70), (3, 50, 1)])
def test_attention_draws_the_same_mask_in_both_passes_and_never_stores_it(sizes):
    form = f"{CAUSAL}  {TRAINING}  z = Where(seen, s, lowest)  p = Softmax(z)  w = Dropout(p, rate, on)"
    fused, body = with_its_body(attention(form))
    assert operators(fused).count("FlashAttention") == 2 and not {"DropoutMask", "Dropout", "Softmax"} & set(
        operators(fused)
    )
    arrays = batch(*sizes) | {MASK_COUNTER: np.array(12345)}
    for result, expected in zip(fused.run(arrays)[1:], body.run(arrays)[1:], strict=True):
        assert_allclose(result, expected, rtol=0, atol=5e-5)


def test_each_step_and_each_trainer_has_masks_of_its_own():
    step = ortclip.transform(dropping(), loss="mse", optimizer=ortclip.AdamW(lr=0))
    x = np.ones((4, 100, 100), np.float32)
    losses = [
        trainer.step({"x": x, "labels": 0 * x}).loss
        for trainer in (ortclip.Trainer(step, "cpu", fused=True) for _ in range(2))
        for _ in range(4)
    ]
    assert len(set(losses)) > 5
    assert_allclose(losses, normal(1).item() ** 2 / 0.75, rtol=0.02)
