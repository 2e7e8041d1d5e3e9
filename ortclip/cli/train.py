"""`ortclip train`."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ortclip
from ortclip.cli.export import Adapter, tuned_path
from ortclip.cli.output import Json, show, tell
from ortclip.cli.transform import (
    ModelFile,
    _panel,
    _parameters,
    default_place,
    describe_stages,
    describe_step,
    with_its_flags,
)
from ortclip.errors import Error, listing

if TYPE_CHECKING:
    from ortclip.fit.job import Job
    from ortclip.fit.loop import Run
    from ortclip.transforms.step import Step

_data, _validation, _files = _panel("Data"), _panel("Validation"), _panel("Checkpoints and logs")
_tables, _images, _runtime = _panel("Tables and texts"), _panel("Images"), _panel("Runtime")


@with_its_flags
def train(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model, its folder, its name on the Hugging Face hub, or a step.")],
    data: Annotated[Path, _data("CSV, TSV, JSON Lines or Parquet; a folder of images; .npz, safetensors or .npy.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.tuned.onnx.")] = None,
    adapter: Adapter = None,
    epochs: Annotated[int | None, typer.Option(help="Default: the recipe's, and 1 for arrays.")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this many batches in all.")] = None,
    lr: Annotated[float | None, typer.Option(help="The learning rate. Default: the recipe's or the step's.")] = None,
    as_json: Json = False,
    model_file: ModelFile = None,
    label: Annotated[str | None, _tables("The column to predict. Default: label or labels.")] = None,
    text: Annotated[list[str] | None, _tables("The column of text. Give two for pairs.")] = None,
    messages: Annotated[str | None, _tables("The column of chats. Default: messages or conversations.")] = None,
    features: Annotated[
        list[str] | None, _tables("A column of numbers. Repeatable. Default: all but the label.", "--feature")
    ] = None,
    classes: Annotated[
        list[str] | None, _tables("Each class, in order. Repeatable. Default: the labels, sorted.", "--class")
    ] = None,
    separator: Annotated[str | None, _tables("Between cells: a character, or tab. Default: detected.")] = None,
    decimal: Annotated[str | None, _tables("The decimal mark, . or , where the numbers do not show it.")] = None,
    encoding: Annotated[str | None, _tables("Default: UTF-8.")] = None,
    tokenizer: Annotated[str | None, _tables("Its folder or hub name. Default: beside the model.")] = None,
    max_length: Annotated[int | None, _tables("In tokens. Default: the model's limit, up to 1024.")] = None,
    image_size: Annotated[int | None, _images("The side. Default: the model's own, or 224.")] = None,
    image_mean: Annotated[str | None, _images("R,G,B or one number. Default: the model's own, or ImageNet's.")] = None,
    image_std: Annotated[str | None, _images("Likewise.")] = None,
    array: Annotated[
        list[str] | None, _data("INPUT=ARRAY or INPUT=COLUMN, where their names differ. Repeatable.")
    ] = None,
    batch_size: Annotated[
        int | None, _data("Over all ranks. Default: 32, 8 for chats, or the model's fixed size.")
    ] = None,
    shuffle: Annotated[bool, _data("Shuffle the rows in each epoch. Default: on.")] = True,
    seed: Annotated[int, _data("Seeds the shuffling. Default: 0.")] = 0,
    validation: Annotated[str | None, _validation("Data like --data, or a share of it to hold out: 0.1.")] = None,
    validate_every: Annotated[int | None, _validation("In steps. Default: after each epoch.")] = None,
    keep_best: Annotated[
        bool, _validation("Write the weights with the lowest validation loss.", "--keep-best")
    ] = False,
    patience: Annotated[int | None, _validation("Stop after this many validations without a new best.")] = None,
    checkpoint: Annotated[Path | None, _files("Default: beside the output, as NAME.checkpoint.safetensors.")] = None,
    checkpoint_every: Annotated[int | None, _files("In steps. Default: every five minutes.")] = None,
    resume: Annotated[bool, _files("Continue from the checkpoint, if there is one.", "--resume")] = False,
    state: Annotated[Path | None, _files("Start a new run, with its own settings, from this checkpoint.")] = None,
    # torchrun takes --log for an abbreviation of its own options, wherever it stands.
    log: Annotated[Path | None, _files("A line of JSON for each step and validation.", "--log", "--log-file")] = None,
    plot: Annotated[Path | None, _files("Plot loss, norm, scale and skips: a .png, .svg or .pdf.")] = None,
    tensorboard: Annotated[Path | None, _files("Also write the log for TensorBoard, into this folder.")] = None,
    provider: Annotated[str, _runtime("auto, cuda, rocm, migraphx, web or cpu. Default: auto.")] = "auto",
    device_id: Annotated[int, _runtime("Which GPU. Default: 0.")] = 0,
    capture: Annotated[bool | None, _runtime("Replay the step as one CUDA graph. Default: where it can be.")] = None,
    threads: Annotated[int | None, _runtime("Default: one per core, shared among the ranks.")] = None,
    backward_seed: Annotated[str | None, _parameters("What --seed is in `ortclip transform`.")] = None,
    source_checkpoint: Annotated[Path | None, _parameters("What --checkpoint is in `ortclip transform`.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file with any options of the transform.")] = None,
    **flags: Any,
) -> None:
    """Train on your data, and write the trained model. Under torchrun, the ranks share each batch."""
    from ortclip.cli.config import _assignment, _literal
    from ortclip.cli.progress import progress
    from ortclip.data.model_files import find_model
    from ortclip.data.options import DataOptions, ReadingOptions
    from ortclip.fit.job import Job
    from ortclip.fit.loop import TrainingLoop
    from ortclip.fit.run_plan import RunOptions
    from ortclip.format.signature import UPDATES

    named = output, checkpoint
    output = output or (None if adapter else tuned_path(default_place(model)))
    result = output or Path(os.path.relpath(adapter or ""))
    checkpoint = checkpoint or result.parent / f"{result.stem}.checkpoint.safetensors"
    reading = {name: value for name, value in context.params.items() if name in ReadingOptions.__annotations__}
    reading |= {name: _literal(reading[name]) for name in ("image_mean", "image_std") if reading[name]}
    job = Job(
        data,
        {name: value for name, value in context.params.items() if name in RunOptions.__annotations__}
        | {"arrays": dict(_assignment("--array", text) for text in array or ())}
        | {"validation": _share_or_path(validation), "checkpoint": checkpoint, "output": output},
        DataOptions(**reading),
    )
    # torchrun sets all three. Other launchers leave one or another in the environment of single processes too.
    parallel = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    first = not parallel or os.environ["RANK"] == "0"
    say = tell if first else lambda _: None
    flags |= {"lr": lr, "seed": backward_seed, "checkpoint": source_checkpoint}
    file = find_model(model, model_file)
    step, hyperparameters = _step(job, file, config, flags, checkpoint if resume else None)
    for line in (*job.notes, *(describe_step(step) if job.transformed else ())):
        say(line)
    plan = replace(
        job.plan,
        state=state,
        hyperparameters=hyperparameters,
        default_names=[path for path, given in zip((output, checkpoint), named, strict=True) if path and not given],
        reads=[path for path in (file, config, state) if path],
    )
    with ExitStack() as stack:
        if parallel and (device_id or capture):
            raise Error("--device-id and --capture are for one process. Each rank takes a GPU of its own.")
        if parallel:
            trainer: ortclip.Trainer = stack.enter_context(_parallel_trainer()(step, provider, threads=threads))
        else:
            trainer = ortclip.Trainer(step, provider, threads=threads, device_id=device_id, capture=capture)
        del step  # the trainer has its own copy of the state
        loop = stack.enter_context(TrainingLoop(trainer, job.data, plan))
        in_force = trainer._scalars_now()
        if state is not None and not loop.position.step:
            moments = "and moments" if in_force.get(UPDATES) else "alone, with new moments,"
            say(f"A new run starts from the weights {moments} of {state}.")
        say(describe_stages(trainer._step.signature.settings, in_force))
        ranks = f" in {trainer._ranks.size} processes" if parallel else ""
        resumed = f", from step {loop.position.step:,}" if loop.position.step else ""
        say(f"Training on {trainer.provider}{ranks}{resumed}.")
        with progress(loop.total, loop.position.step, loop.position.skipped, silent=not first) as observer:
            run = loop.run(observer)
        if not loop.position.finished:
            say(f"Stopped after step {run.steps:,} and saved {checkpoint}. Add --resume to continue.")
            raise typer.Exit(128 + (loop.signal or signal.SIGTERM))
    if first:
        written = {"model": output, "adapter": adapter, "checkpoint": checkpoint}
        *others, last = (files := {kind: str(path) for kind, path in written.items() if path}).values()
        summary = files | {"provider": trainer.provider, **asdict(run), "notes": job.notes}
        show(summary, [*_describe_run(run), f"Wrote {', '.join(others)} and {last}."], as_json=as_json)


def _share_or_path(text: str | None) -> float | Path | None:
    try:
        return None if text is None else Path(text) if os.path.exists(text) else float(text)
    except ValueError:
        return Path(text or "")


def _step(
    job: "Job", model: Path, config: Path | None, flags: Mapping[str, Any], resumed: Path | None
) -> tuple["Step", dict[str, float]]:
    """The step, and the hyperparameters that win over a checkpoint's."""
    from ortclip.cli.config import as_before, merged_options
    from ortclip.fit.learning_rates import LENGTH
    from ortclip.format.signature import METADATA_KEY, PREFIX, entries_of
    from ortclip.graph.io import load_model

    if os.path.isdir(model) or METADATA_KEY not in load_model(model).metadata_props:
        options = merged_options(config, flags)
        step = job.step_for(model, as_before(options, resumed and entries_of(resumed).get("settings")))
        keys = step.signature.hyperparameters if options else []
        return step, {key.removeprefix(PREFIX): step.state[key].item() for key in keys if key != LENGTH}
    given = [name for name, value in {**flags, "config": config}.items() if value not in (None, (), [])]
    if fixed := [f"--{name.replace('_', '-')}" for name in given if name != "lr"]:
        raise Error(f"{model}: is a step already, so {listing(fixed)} cannot apply. Transform the model again.")
    return job.step_for(model, {}), {} if flags["lr"] is None else {"lr": flags["lr"]}


def _parallel_trainer() -> Any:
    try:
        from ortclip.torch.distributed import DistributedTrainer
    except ImportError as error:
        raise Error(f"Several processes need PyTorch, which did not load ({error}).") from error
    return DistributedTrainer


def _describe_run(run: "Run") -> Iterator[str]:
    from ortclip.cli.progress import describe_scores

    early = " Stopped early: the validation loss no longer fell." if run.stopped_early else ""
    yield f"{run.steps:,} steps, {run.skipped:,} skipped, loss {run.loss:.4g} over the last epoch.{early}"
    if run.validation is not None:
        yield f"Validation on {run.validation.rows:,} rows: {describe_scores(asdict(run.validation))}."
