"""Which execution provider a step runs on."""

from dataclasses import dataclass
from types import ModuleType

from ortclip import checks
from ortclip.errors import Error


@dataclass(frozen=True)
class Provider:
    # Also the name of the extra that installs it, and of its target.
    name: str
    runtime_name: str
    # What OrtValue calls its memory.
    device: str


# Best first.
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("cuda", "CUDAExecutionProvider", "cuda"),
        Provider("rocm", "ROCMExecutionProvider", "cuda"),
        Provider("migraphx", "MIGraphXExecutionProvider", "cuda"),
        Provider("cpu", "CPUExecutionProvider", "cpu"),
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


def candidates(requested: str) -> list[Provider]:
    """The providers to try, in order. One that was asked for by name has no substitute."""
    name = next((p.name for p in PROVIDERS.values() if requested == p.runtime_name), requested)
    checks.choice("provider", name, ("auto", *PROVIDERS))
    present = [p for p in PROVIDERS.values() if p.runtime_name in onnxruntime().get_available_providers()]
    if name == "auto":
        return present
    if PROVIDERS[name] not in present:
        raise Error(
            f"The provider {name!r} is not in this ONNX Runtime, which has {', '.join(p.name for p in present)}. "
            f"Uninstall it, then install ortclip with the extra [{name}]."
        )
    return [PROVIDERS[name]]
