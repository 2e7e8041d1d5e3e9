"""Measures setting up: the transform of MiniLM, its and `Trainer`'s growth with the nodes, and a 2.5 GB model's memory.

    python tools/benchmark_transform.py [minilm] [scaling] [trainer] [memory]

Run it on an idle machine. `minilm` downloads 90 MB; `memory` needs 11 GB in the temporary folder.
It exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

import ortclip

# Each is timed in a process of its own, with the model's path and the step's.
_TRANSFORM = 'transform(sys.argv[1], loss="mse").save(sys.argv[2])'
_TRAINER = 'Trainer(sys.argv[2], "cpu", threads=1)'
_TIMED = """
import sys, time, onnxruntime
from ortclip import Trainer, transform
start, cpu = time.perf_counter(), time.process_time()
{}
print(time.perf_counter() - start, time.process_time() - cpu)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def command(*arguments: object) -> Usage:
    """Of one whole `ortclip` process, imports and files included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ortclip", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"ortclip {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def residual_stack(blocks: int, width: int) -> ir.Model:
    """Five nodes and three parameters a block. Weights are made as they are written.

    Names are as in PyTorch's TorchScript export, so that the repair has every matrix to rename.
    """
    tape = ir.tape.Tape()

    def weight(name: str, *shape: int) -> ir.Value:
        seed = len(tape.initializers)

        def draw() -> ir.Tensor:
            return ir.Tensor((np.random.default_rng(seed).random(shape, np.float32) - 0.5) / width**0.5)

        return tape.initializer(ir.LazyTensor(draw, ir.DataType.FLOAT, ir.Shape(shape)), name)

    first = x = ir.val("x", ir.DataType.FLOAT, ["batch", width])
    for block in range(blocks):
        h = tape.op("LayerNormalization", [x, weight(f"block{block}.norm.weight", width)])
        h = tape.op("MatMul", [h, weight(f"onnx::MatMul_{block}", width, width)], name=f"/block{block}/dense/MatMul")
        h = tape.op("Add", [h, weight(f"block{block}.dense.bias", width)], name=f"/block{block}/dense/Add")
        x = tape.op("Add", [x, tape.op("Tanh", [h])])
    x.name, x.type, x.shape = "y", first.type, first.shape
    graph = ir.Graph([first], [x], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 20}, name="g")
    return ir.Model(graph, ir_version=10, producer_name="pytorch")


def report(text: str, target: str, met: bool) -> bool:
    print(f"{text} (target: {target}, {'met' if met else 'MISSED'})", flush=True)
    return met


def minilm(folder: Path) -> bool:
    from huggingface_hub import hf_hub_download

    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    runs = [command("transform", model, "--loss", "mse", "-o", folder / "step.onnx") for _ in range(3)]
    seconds, cpu, _ = map(statistics.median, zip(*runs, strict=True))
    return report(f"MiniLM, the whole command: {seconds:.2f} s, {cpu:.2f} s of CPU", "under 5 s", seconds < 5)


def timed(statement: str, folder: Path) -> tuple[float, float]:
    """Seconds, and those of CPU time. Without the imports, which would flatter a ratio."""
    arguments = [sys.executable, "-c", _TIMED.format(statement), folder / "model.onnx", folder / "step.onnx"]
    seconds, cpu = map(float, subprocess.check_output(arguments).split())
    return seconds, cpu


def growth(name: str, statements: Sequence[str], folder: Path, nodes: int, most: int) -> bool:
    """Of the last statement, from `nodes` to ten times as many."""
    times = []
    for count in (nodes, 10 * nodes):
        ir.save(residual_stack(count // 5, 8), folder / "model.onnx")
        *_, (seconds, cpu) = (timed(statement, folder) for statement in statements)
        print(f"{name}, {count} nodes: {seconds:.2f} s, {cpu:.2f} s of CPU", flush=True)
        times.append(cpu)
    ratio = times[1] / times[0]
    return report(f"Ten times the nodes: {ratio:.1f} times the CPU time", f"at most {most}", ratio <= most)


def scaling(folder: Path) -> bool:
    return growth("transform", [_TRANSFORM], folder, 500, most=13)


def trainer(folder: Path) -> bool:
    met = [growth("Trainer", [_TRANSFORM, _TRAINER], folder, nodes, most=12) for nodes in (200, 500)]
    return all(met)


def memory(folder: Path) -> bool:
    """Peak resident memory, which counts the pages of mapped files too."""
    model, step = folder / "model.onnx", folder / "step.onnx"
    ir.save(residual_stack(149, 2048), model, external_data="model.onnx.data")
    size, met = sum(file.stat().st_size for file in folder.iterdir()), True
    cases = {
        "all trains": [],
        "a third trains": ["--freeze", "block?.*", "--freeze", "block??.*"],
        "LoRA": ["--lora", "*"],
    }
    for case, flags in cases.items():
        peak = command("transform", model, "--loss", "mse", "-o", step, *flags).peak_bytes
        text = f"A model of {size / 1e9:.2f} GB, {case}: {peak / 1e9:.2f} GB, {peak / size:.2f} times its size"
        met &= report(text, "under 1.5", peak < 1.5 * size)
    return met


def main() -> None:
    parts = {part.__name__: part for part in (minilm, scaling, trainer, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all four")
    chosen = parser.parse_args().parts or list(parts)
    if not set(chosen) <= parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    print(f"ortclip {ortclip.__version__}, {os.cpu_count()} cores")
    met = True
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            met &= parts[name](Path(folder))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
