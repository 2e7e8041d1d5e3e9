#!/usr/bin/env python3
"""Hold the fused GPU kernels to the CPU kernels, then time them against PyTorch's fused AdamW.

    python tools/gpu_kernels.py [--provider cuda|rocm]

It needs ortclip, the provider's runtime wheel, and nvcc or hipcc. The timing needs PyTorch for the same GPU.
The exit code is 1 if any number differs.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import ortclip
from ortclip.transforms.pipeline import update_step

SCALE = 1024.0
# More tensors than one launch takes, and sizes on both sides of a chunk's end.
AWKWARD = [(), (2**14 - 1,), (2**14,), (2**14 + 1,), (300, 2**14 + 3), *((size,) for size in range(1, 100))]


def tensors(shapes: list[tuple[int, ...]], seed: int, suffix: str = "") -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    return {f"w{i}{suffix}": np.asarray(random.standard_normal(shape), np.float32) for i, shape in enumerate(shapes)}


def agrees(optimizer: ortclip.Optimizer, provider: str, capture: bool) -> bool:
    step = update_step(tensors(AWKWARD, 0), optimizer=optimizer, loss_scale=SCALE)
    tried = ortclip.Trainer(step, provider, fused=True, capture=capture)
    reference = ortclip.Trainer(step, "cpu", fused=True)
    wrong = set()
    for seed, poison in enumerate([0, 0, np.inf, np.nan, 0], start=1):
        batch = tensors(AWKWARD, seed, ".grad") | {"batch_loss": np.float32(1)}
        batch["w4.grad"][-1, -1] += poison
        actual, expected = tried.step(batch), reference.step(batch)
        norms_agree = np.isclose(actual.grad_norm, expected.grad_norm, rtol=1e-6, atol=0, equal_nan=True)
        if actual.skipped != expected.skipped or not norms_agree:
            wrong.add(f"report {seed}")
        state = tried.state()
        for key, array in reference.state().items():
            if not np.allclose(state[key], array, rtol=1e-5, atol=1e-6 * np.abs(array).max()):
                wrong.add(key)
    print(f"{type(optimizer).__name__}{', captured' * capture}: {sorted(wrong)[:8] or 'agrees with the CPU kernels'}")
    return not wrong


def milliseconds(work: Callable[[], object]) -> float:
    """`work` must wait for the device."""
    times = []
    for _ in range(60):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[10:]) * 1000


def time_against_pytorch(provider: str, layers: int, width: int) -> None:
    import torch

    device = "cpu" if provider == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("This PyTorch has no GPU, so nothing is timed.")
        return
    block = [*[(width, width), (width,)] * 4, (width, 4 * width), (4 * width,), (4 * width, width), *[(width,)] * 5]
    weights, gradients = tensors(block * layers, 0), tensors(block * layers, 1, ".grad")
    name = "the CPU" if device == "cpu" else torch.cuda.get_device_name()
    print(f"Unscale, norm, clip and AdamW on {sum(w.size for w in weights.values()):,} parameters, on {name}:")

    step = update_step(weights, loss_scale=SCALE)
    for fused in (True, False):
        trainer = ortclip.Trainer(step, provider, fused=fused)
        # In a real step the gradients are born on the device, so neither their copy nor their check is timed.
        resident = {key: torch.from_numpy(gradient).to(device) for key, gradient in gradients.items()}
        for key, tensor in resident.items():
            trainer._bound.bind_memory(key, list(tensor.shape), tensor.data_ptr())

        def ours(bound=trainer._bound) -> None:
            bound.run({"batch_loss": np.ones((), np.float32)})
            assert bound.report().updated

        print(f"  ortclip, {'fused' if fused else 'portable'}: {milliseconds(ours):.3f} ms")

    parameters = [torch.nn.Parameter(torch.from_numpy(w).to(device)) for w in weights.values()]
    for parameter, gradient in zip(parameters, gradients.values(), strict=True):
        parameter.grad = torch.from_numpy(gradient).to(device)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1.0)  # at 1, the gradients last from round to round
    scaler.scale(torch.ones((), device=device))

    def theirs() -> None:
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        norm.item()

    print(f"  PyTorch, fused: {milliseconds(theirs):.3f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--provider", default="cuda", choices=["cuda", "rocm", "cpu"])
    parser.add_argument("--layers", type=int, default=12, help="of the transformer whose parameters are timed")
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()
    captures = [False, True] if arguments.provider == "cuda" else [False]
    optimizers = (ortclip.AdamW(), ortclip.Lamb())
    passed = [agrees(optimizer, arguments.provider, capture) for optimizer in optimizers for capture in captures]
    if importlib.util.find_spec("torch"):
        time_against_pytorch(arguments.provider, arguments.layers, arguments.width)
    else:
        print("There is no PyTorch, so nothing is timed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ortclip.Error as error:
        sys.exit(f"error: {error}")
