"""Real files: a decoder from onnxruntime-genai's builder, and a published text recogniser."""

import json
import re

import pytest

from tests.backends import wheels

pytestmark = pytest.mark.slow


def test_two_layers_of_smollm2_follow_peft_and_generate(tmp_path):
    folder = wheels.install("genai", tmp_path / "genai")
    figures = json.loads(wheels.python(folder, "-m", "tools.compare_with_peft", tmp_path, "--layers", 2))
    assert figures["fp32"]["loss_gap_to_peft"] < 1e-3
    assert figures["fp32"]["logit_gaps"]["peft"] < 1e-2
    for run in figures.values():
        assert run["losses"][-1] < 0.8 * run["losses"][0]
        assert run["logit_gaps"]["runtime_adapter"] < 1e-2 < 1 < run["logit_gaps"]["untuned"]
        assert all(run["answers"])


def test_a_recogniser_learns_a_style_with_ctc(tmp_path):
    printed = wheels.python(wheels.install("ocr", tmp_path), "examples/ocr_ctc.py")
    before, after = map(int, re.findall(r"(\d+)%", printed))
    assert after > before + 30
