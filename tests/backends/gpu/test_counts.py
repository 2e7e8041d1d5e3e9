"""Whole steps on the real CUDA provider, with stand-ins for NVIDIA's libraries."""

import json

import pytest

from tests.backends import wheels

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


def test_bfloat16_convolutions_take_the_memory_of_float16(counts):
    assert counts["resnet50-bf16"]["device MiB"] <= 1.1 * counts["resnet50-fp16"]["device MiB"] <= 1.1 * 3300


@pytest.fixture(scope="module", params=["oldest triton", "installed triton"])
def kernels(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    if request.param in wheels.WHEELS:
        wheels.install(request.param, folder)

    def of(work, pattern):
        output = wheels.python(folder, "tools/gpu_counts.py", work, "--kernels", pattern, "--json")
        return [json.loads(line) for line in output.splitlines()]

    return of


def test_attention_s_instructions(kernels):
    attention = kernels("llama-2048", "^attention")
    assert len(attention) == 3 and not any(kernel["spills"] or "2" in kernel["loads by bytes"] for kernel in attention)
    assert all(kernel["tensor cores"] and kernel["loop instructions"][0] <= 480 for kernel in attention)
    with_dropout = [kernel for kernel in kernels("bert", "^attention") if kernel["launches"] > 1]
    assert len(with_dropout) == 3 and all(kernel["loop instructions"][0] <= 1000 for kernel in with_dropout)


def test_resnet_s_convolutions_and_batch_norms(kernels):
    found = kernels("resnet50-bf16", "")
    assert not any(kernel["spills"] for kernel in found)
    convolutions = [kernel for kernel in found if kernel["kind"] == "convolution"]
    assert sum(kernel["launches"] for kernel in convolutions) == 3 * 17 - 1  # the others are the library's matmuls
    for kernel in convolutions:
        assert kernel["tensor cores"] and min(map(int, kernel["loads by bytes"])) >= 8
        assert max(kernel["loop instructions"]) <= 500
    # All but the pooling and the update is BatchNorm's, with its ReLUs and residual sums.
    norms = [x for x in found if x["kind"] in ("map", "columns") and not x["layer"].endswith("MaxPool")]
    assert 10_000 < sum(kernel["MB moved"] for kernel in norms) <= 15_000
    for kernel in norms:
        large = 3 if kernel["layer"].endswith("BatchNormalization") else 10
        assert kernel["blocks"] >= 264 or kernel["MB moved"] < large * kernel["launches"]


def test_a_scan_whose_rows_are_not_aligned_takes_fewer_launches(wheel):
    portable, fused = json.loads(wheels.python(wheel, "tools/cuda_dry_run.py", "tests/backends/gpu/count_scan.py"))
    assert fused < portable
