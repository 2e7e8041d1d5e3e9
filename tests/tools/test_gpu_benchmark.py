"""The command for whoever has a GPU, in the mode that needs none."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(tmp_path):
    def run(*arguments, **environment):
        command, environment = [sys.executable, ROOT / "tools/gpu_benchmark", *arguments], os.environ | environment
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run


def test_the_tiny_mode_checks_every_model_and_times_every_workload(benchmark, tmp_path):
    run = benchmark("--tiny")
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert "on cpu," in run.stdout and run.stdout == (tmp_path / "gpu-results/results.md").read_text()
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


def test_the_tiny_mode_runs_in_the_interpreter(benchmark):
    """One workload: tests/backends/gpu has the models, each of which takes a minute there."""
    run = benchmark("--tiny", "--only", "speed", "optimizer", "--tiles", "map=256x1x1x1", TRITON_INTERPRET="1")
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert "on cuda," in run.stdout and run.stdout.count("goal 0.8") == 2


def test_full_sizes_are_refused_without_a_gpu(benchmark):
    run = benchmark(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert run.returncode == 2
    assert "Only --tiny runs without one" in run.stderr
