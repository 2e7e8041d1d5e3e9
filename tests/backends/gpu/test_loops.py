import pytest

import ortclip
from tests.backends.cpu.test_loops import assert_follows_the_portable_step, operators_in_bodies, recurrent_step

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("kind", ["Loop", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("Scan", "nested"))])
def test_a_body_has_kernels_in_both_passes(kind):
    trainer = ortclip.Trainer(step := recurrent_step(kind), "cuda", fused=True)
    ran = operators_in_bodies(trainer)
    assert "Launch" in ran and not {"Sigmoid", "Tanh"} & ran
    assert_follows_the_portable_step(trainer, step)


def test_a_batch_that_is_too_large_is_still_refused():
    session = ortclip.Trainer(recurrent_step("Loop"), "cuda", fused=True)._bound.session
    session._admit({"x": (2**20, 2, 6), "h": (2**20, 6), "labels": (2**20, 6)})
    with pytest.raises(ortclip.Error, match="count only to"):
        session._admit({"x": (2**29, 2, 6), "h": (2**29, 6), "labels": (2**29, 6)})
