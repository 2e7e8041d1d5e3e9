"""The tests of the update's arithmetic once more, on the generated kernels."""

import pytest

from tests.optim.test_controls import test_the_scale_follows_grad_scaler  # noqa: F401
from tests.optim.test_optimizers import (  # noqa: F401
    test_groups_and_changes_between_steps_equal_pytorch,
    test_trust_ratio_only_where_decay_applies_and_its_reports,
    test_variant_equals_its_float64_statement,
)
from tests.optim.test_traps import *  # noqa: F403

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreter")]


@pytest.fixture
def fused():
    return True
