"""The WebGPU provider on Mesa's software Vulkan driver: real device memory and real shaders, without a GPU."""

import shutil
import subprocess

import pytest

from tests.backends import wheels


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is needed to install the Vulkan driver")
def test_training_with_the_state_in_device_memory(tmp_path):
    mesa = tmp_path / "mesa"
    # WebGPU refuses the older driver of Debian 12.
    packages = ["mesa-lavapipe", "libvulkan-loader"]
    subprocess.run(["micromamba", "create", "-y", "-q", "-p", mesa, "-c", "conda-forge", *packages], check=True)
    (loader := tmp_path / "loader").mkdir()
    (loader / "libvulkan.so.1").symlink_to(mesa / "lib/libvulkan.so.1")
    output = wheels.python(
        wheels.install("web", tmp_path / "site"),
        *("tests/backends/on_webgpu.py", tmp_path),
        LD_LIBRARY_PATH=str(loader),
        VK_ICD_FILENAMES=str(next(mesa.glob("share/vulkan/icd.d/lvp*.json"))),
        ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1",
    )
    assert output.split() == ["fp32", "fp16", "bf16"]
