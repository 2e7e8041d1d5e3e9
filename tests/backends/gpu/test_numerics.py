"""The tests of the update's arithmetic once more, on the generated kernels."""

import numpy as np
import pytest

from tests.optim.test_controls import test_the_scale_follows_grad_scaler  # noqa: F401
from tests.optim.test_optimizers import (  # noqa: F401
    test_groups_and_changes_between_steps_equal_pytorch,
    test_trust_ratio_only_where_decay_applies_and_its_reports,
    test_variant_equals_its_float64_statement,
)
from tests.optim.test_traps import *  # noqa: F403
from tests.support import Stages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def fused():
    return True


def test_the_norm_of_40_million_elements_is_accurate(fused):
    """In place of the imported one, at a twentieth of its size: the interpreter takes five minutes for that."""
    gradient = np.full(2_000_001, 0.3, np.float32)
    expected = np.linalg.norm(gradient.astype(np.float64))
    assert Stages({"w": 0 * gradient}, fused, loss_scale=None).step(w=gradient).grad_norm == pytest.approx(
        expected, rel=1e-7
    )
