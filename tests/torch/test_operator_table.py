"""Every differentiable float operator of PyTorch's OpInfo, on its samples and on extreme values."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# The operators that may stay in PyTorch, at least for some arguments.
STAYING = set(Path(__file__).with_name("operators_in_pytorch.txt").read_text().split())
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_no_operator_differs_or_leaves_the_runtime(part):
    from tests.torch.operator_table import OPERATORS, judge  # the table takes seconds to import

    verdicts = {name: judge(name, most=2) for name in list(OPERATORS)[part::PARTS]}
    assert len(verdicts) > 60
    assert {name: verdict.differences for name, verdict in verdicts.items() if verdict.differences} == {}
    assert {name: verdict.notes for name, verdict in verdicts.items() if verdict.notes and name not in STAYING} == {}
