import numpy as np
import pytest

import ortclip
from tests.support import parse


@pytest.mark.parametrize("fused", [False, None])
def test_a_long_sum_does_not_drift(fused):
    model = parse("m (float[n, 3] x) => (float[n, 3] y) { y = Add(x, b) }", b=np.ones(3, np.float32))
    batch = {"x": np.full((6_000_000, 3), 0.3, np.float32), "labels": np.zeros((6_000_000, 3), np.float32)}
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse"), "cpu", fused=fused)
    assert trainer.evaluate(batch).loss == pytest.approx(1.69, rel=1e-4)
    report = trainer.step(batch)
    assert (report.loss, report.grad_norm) == pytest.approx((1.69, 2.6 / 3**0.5), rel=1e-4)
