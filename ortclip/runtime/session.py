"""Opens a model on one provider, with the rewrites and kernels that suit it."""

import functools
import importlib.util
import io
import os
import tempfile
import threading
import warnings
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ortclip.backends import cpu as kernels
from ortclip.backends.gpu import nvcc as gpu
from ortclip.backends.rewrites import adapt
from ortclip.errors import Error, first_line
from ortclip.graph.io import is_large, to_proto, write_model
from ortclip.runtime.graph_optimizers import unsafe_optimizers
from ortclip.runtime.providers import Provider, onnxruntime, webgpu_device

_FATAL_ONLY = 4  # errors arrive as exceptions, and the log would print them a second time
_REGISTERING = threading.Lock()
_KEPT_BACKWARD = ". Its gradient operators need onnxruntime-training. For any other, transform without keep_backward."


class Session:
    """`fused` is None to use the compiled kernels if they are there, and True to insist, which a GPU needs."""

    def __init__(self, model: ir.Model, provider: Provider, *, threads: int | None, fused: bool | None) -> None:
        self.provider, self.threads = provider, threads
        options = onnxruntime().SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        # Threads that spin between runs would starve whatever prepares the next batch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(provider.device != "cpu")))
        if provider.name == "cpu":
            # Nodes run in the order written, and each buffer is freed after its last reader. The runtime's own
            # plans put off the weight gradients and hold buffers for reuse, which takes half as much memory again.
            options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = options.enable_mem_reuse = False
        # The model as it runs: adapted, fused and inlined.
        self.model = model.clone()
        use_kernels = fused is not False and _register_kernels(options, provider, fused)
        with gpu.kernels_set_aside(self.model) if use_kernels and provider.device != "cpu" else nullcontext():
            self.added_state = adapt(self.model, provider.name, replayed=provider.capture)
        self.fused = kernels.fuse(self.model, kernels=use_kernels)
        if use_kernels and provider.name == "cpu":
            self.fused = kernels.fuse_passes(self.model, threads or os.cpu_count() or 1)
        try:
            self.runtime: Any = _open(self.model, options, provider)
        except Exception as error:  # the runtime's exceptions share no base
            kept = any(node.domain == "com.microsoft" and "Grad" in node.op_type for node in self.model.graph)
            problem = first_line(error) + (_KEPT_BACKWARD if kept else "")
            raise Error(f"ONNX Runtime cannot load the model on {provider.name}: {problem}") from error
        if provider.runtime_name not in self.runtime.get_providers():
            raise Error(
                f"The provider {provider.name!r} is installed but did not start. Check its driver and libraries."
            )
        self.run_options = onnxruntime().RunOptions()
        self.run_options.log_severity_level = _FATAL_ONLY
        if provider.name == "cpu":  # the default; but finding it unset costs the runtime a C++ exception in every run
            self.run_options.add_run_config_entry("gpu_graph_id", "0")


def _open(model: ir.Model, options: Any, provider: Provider) -> Any:
    settings = {"device_id": str(provider.device_id)} if provider.device_id else {}
    if provider.name == "cuda":
        _preload_cuda()
        # TF32 is on by default, and would round the operands of every float32 product to 10 bits.
        settings |= {"use_tf32": "0", "enable_cuda_graph": str(int(provider.capture))}
    chosen: list[tuple[str, dict[str, str]]] | None = [(provider.runtime_name, settings)]
    if provider.name == "web":
        options.add_provider_for_devices([webgpu_device()], {})
        chosen = None
    start = functools.partial(
        onnxruntime().InferenceSession,
        sess_options=options,
        providers=chosen,
        enable_fallback=0,
        disabled_optimizers=unsafe_optimizers(model),
    )
    if not is_large(model):
        return start(to_proto(model).SerializeToString())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_model(model, Path(folder, "model.onnx"))
        return start(str(Path(folder, "model.onnx")))


@functools.cache
def _preload_cuda() -> None:
    """NVIDIA's libraries from pip are not on the loader's path."""
    if importlib.util.find_spec("nvidia") and hasattr(onnxruntime(), "preload_dlls"):
        with redirect_stdout(io.StringIO()):  # it prints what it misses, which the system may well have
            onnxruntime().preload_dlls()


def _register_kernels(options: Any, provider: Provider, insist: bool | None) -> bool:
    library = kernels.cpu_library() if provider.name == "cpu" else None
    if insist and provider.name in gpu.COMPILERS:
        library = gpu.library(provider.name)
    if library is not None:
        with _REGISTERING:
            options.register_custom_ops_library(library._name)
    elif insist:
        raise Error(kernels.MISSING if provider.name == "cpu" else f"There are no fused kernels for {provider.name}.")
    elif provider.name == "cpu":
        _warn_once(kernels.MISSING)
    return library is not None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
