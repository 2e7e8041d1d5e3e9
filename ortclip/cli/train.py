"""`ortclip train`."""

from pathlib import Path
from typing import Annotated

import typer

import ortclip
from ortclip.cli.export import StepPath, tuned_path
from ortclip.cli.output import Json, show, tell


def train(
    step: StepPath,
    data: Annotated[Path, typer.Option(help="An .npz file with an array for each input of the step.")],
    epochs: Annotated[int, typer.Option(min=1)] = 1,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.tuned.onnx.")] = None,
    provider: Annotated[str, typer.Option(help="auto, cuda, rocm, migraphx or cpu.")] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one per core.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the shuffling.")] = 0,
    as_json: Json = False,
) -> None:
    """Train a step on a data set, and write the trained model."""
    import numpy as np
    from rich.console import Console
    from rich.progress import Progress

    from ortclip.files import check_writable
    from ortclip.runtime.data import Dataset

    trainer = ortclip.Trainer(step, provider, threads=threads)
    output = check_writable(output or tuned_path(step), data, *trainer._step._sources)
    dataset, random = Dataset(data, trainer._inputs), np.random.default_rng(seed)
    tell(f"Training on {trainer.provider}: {dataset.rows:,} rows.")
    steps = skips = 0
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=epochs * -(-dataset.rows // batch_size))
        for _ in range(epochs):
            for batch in dataset.batches(batch_size, random):
                report = trainer.step(batch)
                steps, skips = steps + 1, skips + report.skipped
                status = (
                    f"loss {report.loss:.4g}  norm {report.grad_norm:.3g}  scale {report.loss_scale:g}  skips {skips}"
                )
                progress.update(task, advance=1, description=status)
    trainer.export(output)
    result = {"model": str(output), "provider": trainer.provider, "steps": steps, "skipped": skips, "loss": report.loss}
    show(result, [f"{steps} steps, {skips} skipped, last loss {report.loss:.4g}.", f"Wrote {output}."], as_json=as_json)
