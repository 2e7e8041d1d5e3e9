"""The same training step in ortclip and in PyTorch: autocast, a loss scale in float16, the clip, and AdamW.

Both take the batch from the host in every step, and neither waits for the device.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import workloads
from models import Case

import ortclip

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Low enough that no step is skipped, which would spare its update.
LOSS_SCALE = 128.0
# With a smaller eps, Adam would blow the rounding noise in a gradient that is exactly 0 up to whole steps.
ADAMW = {"lr": 1e-4, "eps": 1e-4}


def ortclip_training(
    case: Case, precision: str, provider: str, *, dynamic: bool
) -> tuple[ortclip.Trainer, Callable[[], ortclip.Report]]:
    """Raises ortclip.Error if a generated kernel disagrees with its body."""
    module, x, labels = case
    scale = ortclip.DynamicLossScale(LOSS_SCALE) if precision == "fp16" else None
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        workloads.write_onnx(module, x, path := Path(folder, "model.onnx"), dynamic=dynamic)
        step = ortclip.transform(
            path, loss="cross_entropy", optimizer=ortclip.AdamW(**ADAMW), precision=precision, loss_scale=scale
        )
        trainer = ortclip.Trainer(step, provider, fused=True)
    if not trainer.fused:
        raise ortclip.Error("The step runs without generated kernels.")
    batch = {"x": x.numpy(), "labels": labels.numpy()}
    return trainer, lambda: trainer.step(batch)


def torch_training(case: Case, precision: str, device: str, compiler: str | None = None) -> Callable[[], torch.Tensor]:
    """It trains the case's own module."""
    module, x, labels = case
    if device != "cpu":  # as a DataLoader hands them over at its best
        x, labels = x.pin_memory(), labels.pin_memory()
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    parameters = list(module.to(device, memory_format=layout).parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)
    scaler = torch.amp.GradScaler(device, LOSS_SCALE, enabled=precision == "fp16")
    loss_of = torch.compile(workloads.loss_of, backend=compiler) if compiler else workloads.loss_of

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        on_device = x.to(device, non_blocking=True).to(memory_format=layout)
        with torch.autocast(device, DTYPES[precision], enabled=precision != "fp32"):
            loss = loss_of(module, on_device, labels.to(device, non_blocking=True))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step
