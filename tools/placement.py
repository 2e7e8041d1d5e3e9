#!/usr/bin/env python3
"""Show what a GPU provider leaves to the host, as one line of JSON for each step.

    python tools/placement.py [--capture] STEP.onnx ...
    python tools/cuda_dry_run.py tools/placement.py STEP.onnx ...     (without a GPU)

It needs onnx and onnxruntime-gpu or onnxruntime-rocm, and not ortclip. Transform with --target first.
"""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path

import onnx
import onnx.inliner
import onnxruntime as ort

CAPTURE = {"CUDAExecutionProvider": "enable_cuda_graph", "ROCMExecutionProvider": "enable_hip_graph"}


def load(step: str, provider: str, capture: bool, folder: Path) -> tuple[onnx.GraphProto, str]:
    """The graph as it would run, and the session's log, which is where all versions say what went where."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 0, 1
    options.optimized_model_filepath = str(folder / "placed.onnx")
    stderr = os.dup(2)
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), 2)
        try:
            chosen = (provider, {CAPTURE[provider]: str(int(capture))})
            session = ort.InferenceSession(step, options, providers=[chosen], enable_fallback=0)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load")
    return onnx.load(options.optimized_model_filepath, load_external_data=False).graph, (folder / "log").read_text()


def on_host(graph: onnx.GraphProto, log: str) -> list[onnx.NodeProto]:
    if "All nodes placed on [CPU" in log:
        return list(graph.node)
    if "placed on [" not in log:
        raise RuntimeError("the log does not say where the nodes went")
    section = log.partition("placed on [CPUExecutionProvider]")[2].partition("placed on [")[0]
    names = set(re.findall(r"VerifyEachNodeIsAssignedToAnEp\]\s+\w+ \((.*)\)", section))
    return [node for node in graph.node if node.name in names]


def data_values(graph: onnx.GraphProto) -> set[str]:
    """The values that depend on the elements of an input. All others are shape arithmetic."""
    data = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and data.intersection(node.input):
            data.update(node.output)
    return data


def types(step: str, placed: onnx.GraphProto) -> dict[str, str]:
    source = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(onnx.load(step))).graph
    values = (v for graph in (placed, source) for v in (*graph.input, *graph.value_info, *graph.output))
    return {v.name: onnx.TensorProto.DataType.Name(t) for v in values if (t := v.type.tensor_type.elem_type)}


def placement(step: str, provider: str, capture: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        graph, log = load(step, provider, capture, Path(folder))
    host, data = on_host(graph, log), data_values(graph)
    copies = [min(n.input[0], n.output[0], key=len) for n in graph.node if n.op_type == "MemcpyToHost"]
    known = types(step, graph) if copies else {}
    return {
        "nodes": len(graph.node),
        "shape_arithmetic_on_host": sum(not data.intersection(node.output) for node in host),
        "data_on_host": [f"{node.op_type} {node.name}" for node in host if data.intersection(node.output)],
        "copies_to_host": [{"name": name, "type": known.get(name), "data": name in data} for name in copies],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="+")
    parser.add_argument("--capture", action="store_true", help="also ask for graph capture")
    arguments = parser.parse_args()
    provider = next((name for name in CAPTURE if name in ort.get_available_providers()), None)
    if provider is None:
        parser.error("this Python has neither onnxruntime-gpu nor onnxruntime-rocm")
    for step in arguments.steps:
        try:
            result = placement(step, provider, arguments.capture)
        except Exception as error:  # the runtime's exceptions share no base
            result = {"error": str(error)}
        print(json.dumps({"step": step, **result}), flush=True)


if __name__ == "__main__":
    main()
