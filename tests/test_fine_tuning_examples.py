import re
import subprocess
import sys

import onnx
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def before_and_after(example, folder):
    result = subprocess.run([sys.executable, ROOT / "examples" / example, folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return map(float, re.findall(r"Held-out \w+ (?:before|after): ([\d.]+)", result.stdout))


def test_lora_lowers_the_perplexity_of_distilgpt2_and_leaves_no_trace_in_the_graph(tmp_path):
    before, after = before_and_after("distilgpt2_lora.py", tmp_path)
    assert after < 0.8 * before
    graph = onnx.load(tmp_path / "distilgpt2.tuned.onnx").graph
    assert not [item.name for item in (*graph.node, *graph.initializer) if "lora" in item.name]


def test_resnet18_with_a_new_head_learns_digits(tmp_path):
    before, after = before_and_after("resnet18_head.py", tmp_path)
    assert before < 0.3
    assert after > 0.9
