"""Loads ONNX Runtime, and finds the backends that it can serve."""

import functools
import importlib
import importlib.util
import io
import os
from contextlib import redirect_stdout
from dataclasses import replace
from types import ModuleType
from typing import Any

from ortclip import validate
from ortclip.backends.backend import Backend
from ortclip.backends.registry import BACKENDS
from ortclip.backends.stream import Stream
from ortclip.errors import Error, first_line, listing


def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise Error(
            f"Training needs ONNX Runtime, which did not load ({error}). "
            "Install it with `pip install onnxruntime`, or `pip install onnxruntime-gpu` for CUDA."
        ) from error
    module: ModuleType = onnxruntime
    return module


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime().__version__.split(".")[:2]))


def installed() -> list[Backend]:
    """Those that are part of the runtime's wheel. They may still lack a device or a driver."""
    names = onnxruntime().get_available_providers()
    return [backend for backend in BACKENDS.values() if backend.runtime_name in names and not backend.plugin]


def candidates(requested: str, device_id: int = 0, capture: bool | None = None) -> list[Backend]:
    """The backends to try, in order. One that was asked for by name has no substitute."""
    name = next((b.name for b in BACKENDS.values() if requested == b.runtime_name), requested)
    validate.choice("provider", name, ("auto", *BACKENDS))
    validate.integer("device_id", device_id, least=0)
    if capture is not None:
        validate.flag("capture", capture)
    found = installed() if name == "auto" else [_present(BACKENDS[name].by_name())]
    if capture and not (found := [b for b in found if b.can_capture]):
        able = listing(b.name for b in BACKENDS.values() if b.can_capture)
        raise Error(f"capture needs the provider {able}. Leave it out on any other.")
    if device_id and not (found := [b for b in found if b.several_devices]):
        able = listing(b.name for b in BACKENDS.values() if b.several_devices)
        raise Error(f"device_id is {device_id}, but only the GPUs of {able} are several devices. Leave it out.")
    return [replace(backend, device_id=int(device_id), capture=capture) for backend in found]


def _present(backend: Backend) -> Backend:
    if backend.plugin:
        plugin_device(backend.name, backend.plugin)
    elif backend.runtime_name not in onnxruntime().get_available_providers():
        raise Error(
            f"The provider {backend.name!r} is not in this ONNX Runtime, which has "
            f"{', '.join(b.name for b in installed())}. "
            f"Uninstall it, then install ortclip with the extra [{backend.name}]."
        )
    return backend


@functools.cache
def plugin_device(provider: str, module: str) -> Any:
    runtime = onnxruntime()
    try:
        plugin = importlib.import_module(module)
    except ImportError as error:
        wheel = module.replace("_", "-")
        raise Error(f"The provider {provider!r} needs its plug-in: `pip install {wheel}`.") from error

    def devices() -> list[Any]:
        return [device for device in runtime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    try:
        if not devices():
            runtime.register_execution_provider_library(f"ortclip_{provider}", plugin.get_library_path())
        return devices()[0]
    except Exception as error:  # the runtime's exceptions share no base
        problem = first_line(error)
        raise Error(f"The provider {provider!r} found no GPU ({problem}). On Linux it needs Vulkan.") from error


def stream_of(backend: Backend) -> Stream | None:
    if backend.vendor_package:
        _preload(backend.vendor_package)
    try:
        return backend.stream(getattr(onnxruntime(), "cuda_version", None) or "")
    except Error as error:
        raise Error(f"{did_not_start(backend)} {error}") from error


def did_not_start(backend: Backend) -> str:
    return f"The provider {backend.name!r} is installed but did not start. Check its driver and libraries."


@functools.cache
def _preload(package: str) -> None:
    """Libraries from pip are not on the loader's path."""
    if importlib.util.find_spec(package) and hasattr(onnxruntime(), "preload_dlls"):
        with redirect_stdout(io.StringIO()):  # it prints what it misses, which the system may well have
            onnxruntime().preload_dlls()
