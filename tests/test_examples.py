import runpy

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("optimizer", "precision"), [("adamw", "fp32"), ("lamb", "fp16")])
def test_digits_reach_95_percent(optimizer, precision):
    assert runpy.run_path(str(ROOT / "examples/digits.py"))["held_out_accuracy"](optimizer, precision) >= 0.95


@pytest.mark.slow
def test_minilm_retrieves_better_after_fine_tuning():
    from examples import minilm_retrieval

    before, after = minilm_retrieval.main()
    assert after >= before + 0.3
