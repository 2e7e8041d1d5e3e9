"""The command for whoever has a GPU, in the mode that needs none."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def benchmark(*arguments, **environment):
    command = [sys.executable, ROOT / "tools/gpu_benchmark", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_the_tiny_mode_checks_every_model_and_times_every_workload():
    run = benchmark("--tiny")
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert "on cpu," in run.stdout
    rows = [line.strip("| ").split(" | ") for line in run.stdout.splitlines()]
    assert {tuple(row[:2]) for row in rows if row[-1] == "agree"} == {
        (model, precision) for model in ("mlp", "cnn", "bert", "llama") for precision in ("fp32", "fp16", "bf16")
    }
    assert [row[0] for row in rows if "goal 0.8" in row[-2:][0]] == [
        "optimizer",
        "bert-base",
        "llama-135m",
        "resnet-50",
    ]


def test_the_tiny_mode_runs_in_the_interpreter():
    """One workload: tests/gpu has the models, each of which takes a minute there."""
    run = benchmark("--tiny", "--only", "speed", "optimizer", TRITON_INTERPRET="1")
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert "on cuda," in run.stdout and "goal 0.8" in run.stdout


def test_full_sizes_are_refused_without_a_gpu():
    run = benchmark(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert run.returncode == 2
    assert "Only --tiny runs without one" in run.stderr
