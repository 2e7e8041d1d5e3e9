"""The training loop: epochs, validation, checkpoints, and stopping cleanly."""

import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from ortclip import checks
from ortclip.data.epochs import Arrays, Batching, Data, Stream, open_data
from ortclip.errors import Error
from ortclip.files import Array, check_writable, prepare_output, read_metadata
from ortclip.fit.evaluation import Evaluation
from ortclip.fit.log import Log
from ortclip.fit.progress import Plan, Position, RunOptions
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import REPORTS, decode_metadata
from ortclip.graph.io import files_of

# Between checkpoints, unless `checkpoint_every` gives a number of steps.
CHECKPOINT_SECONDS = 300

Observer = Callable[[dict[str, Any]], object]

_log = logging.getLogger("ortclip")
_END: Any = object()


@dataclass(frozen=True)
class Run:
    """How a run ended. The counts include what came before a resume."""

    steps: int
    epochs: int
    skipped: int
    # The mean over the steps of the last epoch.
    loss: float
    # Of the weights that the trainer is left with.
    validation: Evaluation | None
    stopped_early: bool


def train(trainer: Trainer, data: Data, *, on_record: Observer | None = None, **options: Unpack[RunOptions]) -> Run:
    """Trains on a file, a folder, a dict of arrays, or an iterable of batches. `on_record` gets each line of the log.

    Ctrl-C and SIGTERM first save the checkpoint, and then do what they always do.
    """
    checks.instance("trainer", trainer, Trainer)
    loop = Loop(trainer, data, Plan.from_options(options))
    run = loop.run(on_record)
    if loop.signal is not None:
        signal.raise_signal(loop.signal)
    return run


class Loop:
    """Making one checks the data and all names of files, and resumes. `reads` and `writes` are the caller's files."""

    def __init__(
        self, trainer: Trainer, data: Data, plan: Plan, reads: Sequence[Path] = (), writes: Sequence[Path] = ()
    ) -> None:
        self._trainer, self._plan, self._ranks = trainer, plan, trainer._ranks
        batching = Batching(trainer._inputs, plan.arrays, self._ranks, plan.batch_size, plan.seed, plan.shuffle)
        self._data = open_data(data, batching)
        self._validation = self._open_validation(replace(batching, shuffle=False))
        if isinstance(self._data, Stream):
            if plan.batch_size is not None:
                raise Error("batch_size applies to arrays. An iterable brings its own batches.")
            if not self._data.repeats and (plan.epochs or 1) > 1:
                raise Error("A generator gives only one epoch. Pass a list or a DataLoader, or use steps.")
            self._plan = plan if self._data.repeats else replace(plan, epochs=1)
        held = [] if self._validation is None else self._validation.files
        self._ranks.on_first(lambda: self._check_files([*reads, *self._data.files, *held], writes))
        self.position = self._start()
        # The signal that stopped the run.
        self.signal: int | None = None
        self._latest: Evaluation | None = None
        self._best_state: dict[str, Array] = {}
        self._file: Log | None = None
        self._observer: Observer | None = None
        self._saved_at = time.monotonic()

    @property
    def total(self) -> int | None:
        """The number of steps in all, if it is known."""
        return min(filter(None, (self._plan.steps, (self._plan.epochs or 0) * len(self._data))), default=None)

    def run(self, observer: Observer | None = None) -> Run:
        plan, at = self._plan, self.position
        self._observer, at.finished = observer, False
        if (plan.log or plan.plot) and self._ranks.rank == 0:
            self._file = Log(plan.log, keep=at.records)
        try:
            with self._catching_signals():
                while not self._done() and self._epoch():
                    pass
                if self._done():
                    self._validate()
                at.finished = self._done()
                self._save()
            if self._file is not None and plan.plot is not None:
                self._file.plot(plan.plot)
        finally:
            if self._file is not None:
                self._file.close()
        if at.finished:
            self._restore_best()
        loss = at.loss_sum / at.loss_count if at.loss_count else math.nan
        return Run(at.step, at.epoch, at.skipped, loss, self._latest, self._out_of_patience())

    def _epoch(self) -> bool:
        """Goes on with the current epoch. Returns whether the run may go on with the next."""
        plan, at = self._plan, self.position
        # A rank whose batches have run out takes part in the others' steps.
        for batch in itertools.chain(self._data.epoch(at.epoch, at.batch), itertools.repeat(_END)):
            overdue = plan.checkpoint_every is None and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
            busy, signalled, overdue_ranks = self._ranks.total([batch is not _END, self.signal or 0, overdue])
            if not busy:
                break
            if self._done():
                return False
            if signalled:
                self.signal = self.signal or signal.SIGTERM
                return False
            if overdue_ranks:
                self._save()
            self._step(None if batch is _END else batch)
            if plan.validate_every and at.step % plan.validate_every == 0:
                self._validate()
            if plan.checkpoint_every and at.step % plan.checkpoint_every == 0:
                self._save()
            if self._done() and isinstance(self._data, Stream) and not self._data.repeats:
                return False  # without taking a batch that the caller may still want
        if not at.batch:
            raise Error(f"The data has no batches for epoch {at.epoch + 1}. A generator can be used only once.")
        if plan.validate_every is None:
            self._validate()
        at.epoch, at.batch = at.epoch + 1, 0
        return True

    def _step(self, batch: Any) -> None:
        at = self.position
        try:
            report = self._trainer.step(batch)
        except Error as error:
            raise Error(f"Step {at.step + 1}: {error}") from error
        if not at.batch:
            at.loss_sum, at.loss_count = 0.0, 0
        if math.isfinite(report.loss):
            at.loss_sum, at.loss_count = at.loss_sum + report.loss, at.loss_count + 1
        at.step, at.batch, at.skipped = at.step + 1, at.batch + 1, at.skipped + report.skipped
        self._record({name: getattr(report, name) for name in REPORTS} | report.extras)

    def _validate(self) -> None:
        at = self.position
        if self._validation is None or at.validated == at.step:
            return
        self._latest = result = self._evaluate()
        self._record({"validation_loss": result.loss, "validation_accuracy": result.accuracy})
        at.validated, at.stale = at.step, at.stale + 1
        if math.isfinite(result.loss) and (not at.best_step or result.loss < at.best_loss):
            at.best_step, at.best_loss, at.stale = at.step, result.loss, 0
            at.best_kept = self._plan.best is not None
            if self._plan.best is not None:
                self._trainer._save(self._plan.best, {})
            elif self._plan.keep_best:
                self._best_state = self._trainer.state()

    def _evaluate(self) -> Evaluation:
        return self._trainer.evaluate(filter(None, () if self._validation is None else self._validation.epoch(0)))

    def _restore_best(self) -> None:
        at = self.position
        if self._plan.keep_best and at.best_step not in (0, at.step):
            if self._plan.best is not None:
                self._trainer.load(self._plan.best)
            else:
                self._trainer._restore(self._best_state)
            self._latest = None
        if self._validation is not None and self._latest is None:
            self._latest = self._evaluate()

    def _record(self, values: Mapping[str, Any]) -> None:
        at = self.position
        record = {"step": at.step, "epoch": at.epoch + bool(at.batch), **values}
        at.records += 1
        if self._file is not None:
            self._file.write(record)
        if self._observer is not None:
            self._observer(record)

    def _save(self) -> None:
        if self._plan.checkpoint is not None:
            if self._file is not None:
                self._file.flush()
            self._trainer._save(self._plan.checkpoint, {"position": asdict(self.position)})
        self._saved_at = time.monotonic()

    def _done(self) -> bool:
        plan, at = self._plan, self.position
        return at.step >= (plan.steps or math.inf) or at.epoch >= (plan.epochs or math.inf) or self._out_of_patience()

    def _out_of_patience(self) -> bool:
        return self.position.stale >= (self._plan.patience or math.inf)

    def _open_validation(self, batching: Batching) -> Arrays | Stream | None:
        given = self._plan.validation
        if isinstance(given, int | float):
            if not isinstance(self._data, Arrays):
                raise Error("validation can be a share of arrays only. With an iterable, give a second one.")
            return self._data.hold_out(given)
        validation = None if given is None else open_data(given, batching)
        if isinstance(validation, Stream) and not validation.repeats:
            raise Error("validation is read many times, so it cannot be a generator. Pass a list or a DataLoader.")
        return validation

    def _check_files(self, reads: Sequence[Path], writes: Sequence[Path]) -> None:
        plan, step = self._plan, self._trainer._step
        outputs = [path for path in (*writes, plan.checkpoint, plan.best, plan.log, plan.plot) if path is not None]
        for index, path in enumerate(outputs):
            check_writable(path, *reads, *step._sources, *files_of(step.model))
            if path.resolve() in [other.resolve() for other in outputs[:index]]:
                raise Error(f"{path}: is the name of two outputs. Choose another for one.")
        if plan.checkpoint is not None and not plan.resume and _is_unfinished(plan.checkpoint):
            raise Error(f"{plan.checkpoint}: holds an unfinished run. Continue it with --resume, or delete it.")
        for path in outputs:
            prepare_output(path)

    def _start(self) -> Position:
        plan, identity = self._plan, self._data.identity
        if self._ranks.total([self._ranks.on_first(lambda: identity) != identity])[0]:
            raise Error("The ranks differ in their data, batch size or seed. Each needs the same: it takes its share.")
        if (path := plan.checkpoint) is None or not plan.resume:
            return Position(data=identity)
        if not self._ranks.on_first(path.exists):
            _log.warning("%s does not exist yet, so the run starts from the beginning.", path)
            return Position(data=identity)
        position = Position.from_json(self._ranks.on_first(lambda: _entries(path).get("position")), path)
        for name, now in identity.items():
            if (then := position.data.get(name)) != now:
                raise Error(
                    f"{path}: cannot be resumed: the {name} was {then}, and is now {now}. "
                    "Change it back, or start a new run from this file with --state."
                )
        self._trainer.load(path)
        if plan.best is not None and not (position.best_kept and self._ranks.on_first(plan.best.exists)):
            position.best_step = 0  # the run did not keep it, so the search starts again
        return position

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first signal asks for a stop after the current step. A second Ctrl-C does not wait."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        usual = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

        def note(number: int, _: object) -> None:
            self.signal = number
            if number == signal.SIGINT:  # schedulers repeat SIGTERM, and must not cut the save short by that
                signal.signal(number, usual[signal.SIGINT])

        for number in usual:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)


def _entries(path: Path) -> dict[str, Any]:
    return decode_metadata(read_metadata(path), path)


def _is_unfinished(path: Path) -> bool:
    try:
        position = _entries(path).get("position")
    except Error:
        return False
    return isinstance(position, dict) and position.get("finished") is False
