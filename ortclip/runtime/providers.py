"""Which execution provider a step runs on."""

import functools
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from ortclip import checks
from ortclip.errors import Error, first_line


@dataclass(frozen=True)
class Provider:
    # Also the name of the extra that installs it, and of its target.
    name: str
    runtime_name: str
    # What PyTorch and, but for MIGraphX, the runtime call its memory.
    device: str
    # Whether it runs nodes as they are written, so that the graph's order makes an update in place safe.
    in_place: bool = True
    # Whether a run can return while the device still works.
    queues: bool = False
    # What the user chose.
    device_id: int = 0
    capture: bool = False

    @property
    def memory(self) -> str:
        """The device's name for OrtValue. Since the runtime knows vendors, "cuda" means NVIDIA's."""
        knows_vendors = hasattr(onnxruntime().OrtDevice, "device_vendor_id")
        return "gpu" if self.name == "migraphx" and knows_vendors else self.device


# Best first. Those after the CPU are used only when asked for.
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("cuda", "CUDAExecutionProvider", "cuda", queues=True),
        Provider("rocm", "ROCMExecutionProvider", "cuda", queues=True),
        Provider("migraphx", "MIGraphXExecutionProvider", "cuda", in_place=False),
        Provider("cpu", "CPUExecutionProvider", "cpu"),
        Provider("web", "WebGpuExecutionProvider", "webgpu", in_place=False),
    )
}


def onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise Error(
            f"Training needs ONNX Runtime, which did not load ({error}). "
            "Install it with `pip install onnxruntime`, or `pip install onnxruntime-gpu` for CUDA."
        ) from error
    module: ModuleType = onnxruntime
    return module


def installed() -> list[Provider]:
    """Those that are part of the runtime's wheel. They may still lack a device or a driver."""
    names = onnxruntime().get_available_providers()
    return [provider for provider in PROVIDERS.values() if provider.runtime_name in names and provider.name != "web"]


def candidates(requested: str, device_id: int = 0, capture: bool = False) -> list[Provider]:
    """The providers to try, in order. One that was asked for by name has no substitute."""
    name = next((p.name for p in PROVIDERS.values() if requested == p.runtime_name), requested)
    checks.choice("provider", name, ("auto", *PROVIDERS))
    checks.integer("device_id", device_id, least=0)
    checks.flag("capture", capture)
    present = installed()
    if name == "web":
        webgpu_device()
    elif name != "auto" and PROVIDERS[name] not in present:
        raise Error(
            f"The provider {name!r} is not in this ONNX Runtime, which has {', '.join(p.name for p in present)}. "
            f"Uninstall it, then install ortclip with the extra [{name}]."
        )
    found = present if name == "auto" else [PROVIDERS[name]]
    if capture and not (found := [p for p in found if p.name == "cuda"]):
        raise Error("capture needs the provider 'cuda'. Leave it out on any other.")
    if device_id and not (found := [p for p in found if p.device == "cuda"]):
        raise Error(f"device_id is {device_id}, but only cuda, rocm and migraphx have several devices. Leave it out.")
    return [replace(provider, device_id=int(device_id), capture=capture) for provider in found]


@functools.cache
def webgpu_device() -> Any:
    """The WebGPU provider is a plug-in with a wheel of its own."""
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise Error("The provider 'web' needs its plug-in: `pip install onnxruntime-ep-webgpu`.") from error
    runtime = onnxruntime()

    def devices() -> list[Any]:
        return [device for device in runtime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    try:
        if not devices():
            runtime.register_execution_provider_library("ortclip_webgpu", plugin.get_library_path())
        return devices()[0]
    except Exception as error:  # the runtime's exceptions share no base
        raise Error(f"The provider 'web' found no GPU ({first_line(error)}). On Linux it needs Vulkan.") from error
