"""Times ortclip and its peers in turns, on the same models, data and threads (Linux only).

    python tools/benchmark [WORKLOAD ...] [--with CONTENDER ...]

`lamb` needs `pip install --no-deps timm`, `distilgpt2-lora` peft, and `onnxsim` its package. `ort-training` needs
--ort-training-python, the Python of an environment with onnxruntime-training-cpu 1.19.2.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import torch
import workloads
from turns import SETTLING_SECONDS, Contender

UPDATES = ("adamw", "lamb")
PYTORCH = ("eager", "compile", "eager-nhwc", "compile-nhwc")
# The least that an update must move per parameter: the norm reads g, then (w, g, m, v) are read and (w, m, v) written.
UPDATE_BYTES = {"adamw": 4 * (1 + 7), "lamb": 4 * (1 + 6 + 4)}
UPDATE_PARAMETERS = 22.6e6


def started(name, workload, folder, options):
    python = options.ort_training_python if name == "ort-training" else sys.executable
    command = [python, Path(__file__).with_name("contenders.py"), name, workload, folder]
    environment = {"OMP_NUM_THREADS": str(options.threads), "PRECISION": options.precision}
    return Contender(name, command, folder, environment).wait_for_start()


def fastest(work):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def floor_timer(workload, flops, threads):
    """Times the model's matmuls at the runtime's rate on a large one, or the update at memory's."""
    if workload in UPDATES:
        a, b = torch.ones(2, 2**26)
        return lambda: UPDATE_BYTES[workload] * UPDATE_PARAMETERS / (3 * a.nbytes / fastest(lambda: a.add_(b)))
    text = (
        '<ir_version: 10, opset_import: ["": 20]> g (float[2048, 2048] a) => (float[2048, 2048] y) { y = MatMul(a, a) }'
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, a = (
        onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options),
        np.ones((2048, 2048), "f"),
    )
    return lambda: flops / (2 * 2048**3 / fastest(lambda: session.run(None, {"a": a})))


def measure(workload, options, folder):
    flops = 0 if workload in UPDATES else workloads.export(workload, Path(folder))
    names = [name for name in options.contenders if workload not in UPDATES or name in ("ortclip", "portable", "eager")]
    names = [name for name in names if workload in workloads.ON_IMAGES or not name.endswith("-nhwc")]
    everyone = [started(name, workload, folder, options) for name in names]
    running = [contender for contender in everyone if contender.start]
    time_floor, floors = floor_timer(workload, flops, options.threads), []
    for _ in range(options.rounds):
        floors.append(time_floor())
        time.sleep(SETTLING_SECONDS)
        for contender in running:
            contender.run_round()
    for contender in everyone:
        contender.stop()
    peer = min((c for c in running if c.name in PYTORCH), key=lambda c: np.median(c.seconds), default=None)
    if peer is None:
        sys.exit(f"PyTorch did not run {workload}: {next(c for c in everyone if c.name in PYTORCH).refusal()}")
    agreed = True
    for c in everyone:
        if not c.start:
            print(f"| {workload} | {c.name} | did not run: {c.refusal()[:110]} |")
            continue
        low, ratio, high = np.percentile(c.seconds / peer.seconds, [25, 50, 75])
        # The first result shows that the model is the same. Later ones drift, and not every peer clips and decays.
        errors = np.abs(np.divide(c.start["results"], peer.start["results"]) - 1)
        tolerance = 1e-2 if workload in UPDATES else 1e-4  # PyTorch's float32 norm is the less exact
        tolerance = 5e-2 if options.precision == "bf16" else tolerance  # autocast rounds in other places
        agreed &= bool(errors[0] < tolerance) or workload in workloads.WITH_DROPOUT
        cells = [
            f"{np.median(c.seconds) * 1e3:.4g}",
            f"{ratio:.2f} ({low:.2f}–{high:.2f})",
            f"{np.median(c.seconds / floors):.2f}",
        ]
        cells += [f"{c.rounds[-1]['memory']:.0f} ({c.start['idle']:.0f})", f"{c.start['first']:.1f}"]
        cells += [f"{errors[0]:.0e}, {errors[-1]:.0e}"]
        print(f"| {workload} | {c.name} | {' | '.join(cells)} |", flush=True)
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*UPDATES, *workloads.WORKLOADS])
    parser.add_argument("--with", dest="contenders", nargs="+", default=["ortclip", "portable", *PYTORCH])
    parser.add_argument("--ort-training-python")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not set(PYTORCH) & set(options.contenders):
        parser.error("--with needs eager or compile to compare against")
    torch.set_num_threads(options.threads)
    columns = "ms | ÷ PyTorch (quartiles) | ÷ floor | Peak MiB (before any step) | First step, s | Error, steps 1, 3"
    print(f"| Work | Contender | {columns} |")
    print("| --- " * 8 + "|")
    agreed = True
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            agreed &= measure(workload, options, folder)
    sys.exit(None if agreed else "The contenders disagree on a first loss.")


main()
