"""Whole steps on the real CUDA provider, with stand-ins for NVIDIA's libraries."""

import json

import pytest

from tests.targets import wheels

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return wheels.install("cuda", tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="module")
def counts(wheel):
    output = wheels.python(wheel, "tools/gpu_counts.py", "--json")
    return {row["work"]: row for row in map(json.loads, output.splitlines())}


def test_launches(counts):
    assert counts["bert"]["launches"] <= 400 and counts["resnet18"]["launches"] <= 300
    updates = [row["launches"] for work, row in counts.items() if work.startswith("update")]
    assert 0 < min(updates) <= max(updates) <= 8
    assert (counts["bert-fixed"]["graph launches"], counts["bert-fixed"]["launches"]) == (1, 0)


def test_waits(counts):
    assert max(row["waits"] for row in counts.values()) <= 1


def test_memory(counts):
    assert counts["bert"]["device MiB"] <= 1300
    assert 1 < counts["llama-4096"]["activations MiB"] / counts["llama-2048"]["activations MiB"] <= 2.2


def test_a_scan_whose_rows_are_not_aligned_takes_fewer_launches(wheel):
    portable, fused = json.loads(wheels.python(wheel, "tools/cuda_dry_run.py", "tests/gpu/count_scan.py"))
    assert fused < portable
