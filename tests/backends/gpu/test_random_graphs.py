import numpy as np
import pytest

import ortclip
from tests.backends.gpu.random_graphs import case

pytestmark = pytest.mark.usefixtures("cuda")


def compare(seed):
    model, batches = case(seed)
    step = ortclip.transform(model, loss="mse", optimizer=ortclip.SGD(lr=0.01, momentum=0.5), loss_scale=None)
    generated, portable = ortclip.Trainer(step, "cuda", fused=True), ortclip.Trainer(step, "cpu", fused=False)
    updates = 0
    for batch in batches:
        try:
            expected = portable.step(batch)
        except ortclip.Error:  # some of the CPU's own kernels refuse a tensor without elements
            assert not batch["x"].size
            continue
        report = generated.step(batch)
        assert (report.skipped, report.updated) == (expected.skipped, expected.updated)
        updates += report.updated
        if report.updated:
            np.testing.assert_allclose(
                [report.loss, report.grad_norm], [expected.loss, expected.grad_norm], rtol=2e-4, atol=1e-6
            )
        for (name, actual), wanted in zip(generated.state().items(), portable.state().values(), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5, err_msg=name)
    assert updates


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))])
def test_the_kernels_agree_with_the_portable_step(seed):
    compare(seed)
