"""`ortclip.train`: from a model and data to a tuned model. The command line calls it too."""

import logging
import math
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ortclip.data.epochs import Data
from ortclip.data.model_files import default_place, find_model, tuned_path
from ortclip.data.options import DataOptions
from ortclip.errors import Error, listing
from ortclip.files import as_path
from ortclip.fit.job import Job
from ortclip.fit.loop import Observer, Run, TrainingLoop
from ortclip.fit.run_options import RunOptions
from ortclip.fit.trainer import RuntimeOptions, Trainer
from ortclip.graph.io import ModelLike
from ortclip.host_memory import reclaim
from ortclip.optim.optimizers import as_optimizer
from ortclip.options import Table, as_table, declared, refuse_unknown, taken
from ortclip.serving.decoding import transcriber
from ortclip.transforms.settings import OPTION_NAMES, Settings
from ortclip.transforms.step import Step

# Beside the options of `transform`.
RUN_OPTIONS = (RunOptions, DataOptions, RuntimeOptions)
# For each of those that `train` knows under another name, the name that `transform` has.
ALIASES = {details.alias: name for name, (details, _) in declared(Settings).items() if details.alias}


class Caller:
    """What `train` tells whoever called it, and asks of them. This is a Python program; the command line prints."""

    # Whether outputs that were not named get default names, and whether processes of torchrun train together.
    names_outputs = joins_ranks = False
    # The files that the caller has read, which no output may replace.
    reads: tuple[Path, ...] = ()

    def __init__(self, on_record: Observer | None = None) -> None:
        self.on_record = on_record

    def prepared(self, notes: list[str], step: Step | None) -> None:
        """The choices about the data, and the step if the run has made it."""
        for note in (*notes, *(step.notes if step else ())):
            logging.getLogger("ortclip").info("%s", note)

    @contextmanager
    def running(self, loop: TrainingLoop) -> Iterator[Observer | None]:
        yield self.on_record

    def stopped(self, loop: TrainingLoop, number: int) -> None:
        """By a signal, after the checkpoint was saved."""
        signal.raise_signal(number)


def train(
    trainer: Trainer | Step | ModelLike,
    data: Data,
    *,
    on_record: Observer | None = None,
    caller: Caller | None = None,
    **options: Any,
) -> Run:
    """Trains on arrays, a table, a folder of images, or an iterable of batches. `on_record` gets each line of the log.

    In place of a trainer it takes a step, or a model by path, folder or hub name, with the options of `transform`.
    Ctrl-C and SIGTERM first save the checkpoint, and then do what they always do.
    """
    if on_record is not None and not callable(on_record):
        raise Error(f"on_record must be a function, not {on_record!r}.")
    caller = caller or Caller(on_record)
    if not isinstance(trainer, Trainer | Step | str | os.PathLike | onnx.ModelProto | ir.Model):
        raise Error(f"trainer must be a Trainer, a step or a model, not a {type(trainer).__name__}.")
    refuse_unknown(
        "train", options, [*(name for kind in RUN_OPTIONS for name in declared(kind)), *OPTION_NAMES, *ALIASES, "lr"]
    )
    run, reading, runtime = (taken(options, kind) for kind in RUN_OPTIONS)
    if isinstance(trainer, Trainer) and runtime:
        raise Error(f"{listing(runtime)} cannot apply to a Trainer that is made already. Give them to Trainer.")
    if run.get("shard") is not None and not caller.joins_ranks:
        raise Error("In Python, train does not join ranks. Give shard to DistributedTrainer, and that to train.")
    run |= _default_names(trainer, run) if caller.names_outputs else {}
    if not (isinstance(trainer, Trainer) or run.get("output") or run.get("adapter")):
        raise Error("train needs output, the name of the tuned model, unless it is given a Trainer to keep the result.")
    chosen = RuntimeOptions(**runtime)
    job = Job(data, RunOptions(**run), DataOptions(**reading), chosen)
    model = find_model(trainer, job.plan.model_file) if isinstance(trainer, str | os.PathLike) else trainer
    job.plan.reads = [path for path in (model, job.plan.state, *caller.reads) if isinstance(path, Path)]
    step = job.step_for(model.live.step if isinstance(model, Trainer) else model, _for_transform(options))
    notes = [*job.notes, *(step.notes if job.transformed else ())]
    caller.prepared(job.notes, step if job.transformed else None)
    reclaim(size := sum(math.prod(x.shape) * x.dtype.itemsize for x in step.state.values()))
    with ExitStack() as stack:
        trainer = model if isinstance(model, Trainer) else _trainer_for(step, chosen, job.plan, caller, stack)
        del step  # the trainer has its own copy of the state
        reclaim(size)
        notes += (later := job.settle_padding(trainer.live.inputs, trainer.live.inference))
        caller.prepared(later, None)
        steered, speech = caller.on_record is not None, transcriber(job.reader)
        loop = stack.enter_context(TrainingLoop(trainer, job.data, job.plan, steered=steered, speech=speech))
        with caller.running(loop) as observer:
            result = loop.run(observer)
    if loop.signal is not None:
        caller.stopped(loop, loop.signal)
    return replace(result, notes=tuple(notes))


def is_under_torchrun() -> bool:
    """Other launchers leave one or another of these in the environment of single processes too."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _default_names(model: Any, run: Table) -> dict[str, Any]:
    names = {} if "output" in run or "adapter" in run else {"output": tuned_path(default_place(model))}
    result = as_path(names.get("output") or run.get("output") or os.path.relpath(run["adapter"]))
    names |= {} if "checkpoint" in run else {"checkpoint": result.parent / f"{result.stem}.checkpoint.safetensors"}
    return {**names, "default_names": list(names.values())}


def _for_transform(given: Table) -> dict[str, Any]:
    options = {ALIASES.get(name, name): value for name, value in given.items()}
    if (lr := options.pop("lr", None)) is not None:
        optimizer = as_table(declared(Settings)["optimizer"][0], options.get("optimizer") or {})
        is_table = isinstance(optimizer, Mapping)
        options["optimizer"] = {**optimizer, "lr": lr} if is_table else replace(as_optimizer(optimizer), lr=lr)
    return options


def _trainer_for(step: Step, options: RuntimeOptions, plan: RunOptions, caller: Caller, stack: ExitStack) -> Trainer:
    if not (caller.joins_ranks and is_under_torchrun()):
        return Trainer(step, **vars(options))
    if options.device_id or options.capture:
        raise Error("--device-id and --capture are for one process. Each rank takes a GPU of its own.")
    try:
        from ortclip.torch.distributed import DistributedTrainer
    except ImportError as error:
        raise Error(f"Several processes need PyTorch, which did not load ({error}).") from error
    chosen: Table = {"threads": options.threads, "fused": options.fused, "shard": plan.shard is not False}
    return stack.enter_context(DistributedTrainer(step, options.provider, **chosen))
