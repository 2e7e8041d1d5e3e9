"""The training loop: epochs, validation, checkpoints, and stopping cleanly."""

import itertools
import json
import logging
import math
import signal
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortclip.data.epochs import Batching, Data, Rows, Stream, open_data
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.fit.accumulation import in_window
from ortclip.fit.evaluation import Evaluation
from ortclip.fit.learning_rates import LENGTH, Rates, fit_schedule
from ortclip.fit.log import Log
from ortclip.fit.outputs import Outputs
from ortclip.fit.resume import continued, restarted
from ortclip.fit.run_checks import check_rates, why_untrained
from ortclip.fit.run_options import RunOptions
from ortclip.fit.tensorboard import Board
from ortclip.fit.trainer import Trainer
from ortclip.format.migrations import why_data_differs, with_every_setting
from ortclip.format.position import Position, saved_position
from ortclip.format.signature import PREFIX, REPORTS, entries_of, typed
from ortclip.runtime.report import Report
from ortclip.serving.decoding import GreedySearch
from ortclip.tensor_files import TensorData
from ortclip.transforms.step import read_state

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
    # The choices that were made about the data, and about the step if the run made it.
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # The validation before the first step.
    untuned: Evaluation | None = None


class TrainingLoop:
    """Making one checks the data. Entering it reserves the outputs, and resumes.

    It is `steered` if the caller's code runs between steps, and so may change the learning rate.
    With `speech`, validation transcribes its rows too.
    """

    def __init__(
        self,
        trainer: Trainer,
        data: Data,
        plan: RunOptions,
        *,
        steered: bool = False,
        speech: GreedySearch | None = None,
    ) -> None:
        plan = plan if plan.steps or plan.epochs else replace(plan, epochs=1)
        self.trainer, self.plan, self._ranks, self._speech = trainer, plan, trainer.live.ranks, speech
        batching = Batching(trainer.live.inputs, plan.arrays, self._ranks, plan.batch_size, plan.seed, plan.shuffle)
        self._data = open_data(data, batching)
        self._validation = self._open_validation(replace(batching, shuffle=False))
        if isinstance(self._data, Stream):
            if plan.batch_size is not None:
                raise Error("batch_size applies to arrays. An iterable brings its own batches.")
            if not self._data.repeats and (plan.epochs or 1) > 1:
                raise Error("A generator gives only one epoch. Pass a list or a DataLoader, or use steps.")
            self.plan = plan if self._data.repeats else replace(plan, epochs=1)
        self._steered = steered or isinstance(self._data, Stream)
        self._outputs = Outputs(trainer.live.step, plan)
        self.position = Position(0, 0, 0, self._data.identity, standardized=dict(plan.standardized), updated=False)
        # The signal that stopped the run.
        self.signal: int | None = None
        self._latest: Evaluation | None = None
        self._file: Log | None = None
        self._observers: list[Observer] = []
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        reads = [*self.plan.reads, *self._data.files, *([] if self._validation is None else self._validation.files)]
        try:
            self._ranks.on_first(lambda: self._outputs.reserve(reads))
            self._start()
        except BaseException:
            self._outputs.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._outputs.release()

    @property
    def total(self) -> int | None:
        """The number of steps in all, if it is known."""
        return min(filter(None, (self.plan.steps, (self.plan.epochs or 0) * len(self._data))), default=None)

    @property
    def untuned(self) -> Evaluation | None:
        stored: Any = self.position.untuned
        return stored and typed({"loss": math.nan, "accuracy": None} | stored, Evaluation, "The checkpoint")

    def run(self, observer: Observer | None = None) -> Run:
        plan, at = self.plan, self.position
        self._observers, self._rates, at.finished = [], Rates(self.trainer), False
        with ExitStack() as files:
            if (plan.log or plan.plot) and self._ranks.rank == 0:
                self._file = files.enter_context(closing(Log(plan.log, keep=at.records)))
                self._observers.append(self._file.write)
            if plan.tensorboard and self._ranks.rank == 0:
                self._observers.append(files.enter_context(closing(Board(plan.tensorboard, at.step))).write)
            self._observers += [] if observer is None else [observer]
            with self._catching_signals():
                if self._validation is not None and not at.step:
                    measured = asdict(self._evaluate())
                    at.untuned = {name: x for name, x in measured.items() if x is not None and math.isfinite(x)}
                while not self._done() and self._epoch():
                    pass
                if self._done():
                    self._finish()
                else:
                    self._save()
            if self._file is not None and plan.plot is not None:
                self._file.plot(plan.plot)
        if at.finished:
            self._restore_best()
            if reason := why_untrained(self.trainer, at):
                if plan.output or plan.adapter:
                    raise Error(f"{reason} No model was written.")
                warnings.warn(reason, stacklevel=3)
        loss = at.loss_sum / at.loss_count if at.loss_count else math.nan
        return Run(at.step, at.epoch, at.skipped, loss, self._latest, self._out_of_patience(), untuned=self.untuned)

    def _epoch(self) -> bool:
        """Goes on with the current epoch. Returns whether the run may go on with the next."""
        plan, at = self.plan, self.position
        # A rank whose batches have run out takes part in the others' steps.
        batches = itertools.chain(self._data.epoch(at.epoch, at.batch), itertools.repeat(_END))
        ahead: list[Any] = []

        def was_last() -> bool:
            """Looks ahead only after a step, and only at a batch that the run would take next."""
            if self._done() or at.epoch + 1 != plan.epochs:
                return self._done()
            ahead.append(next(batches))
            return not self._ranks.total([ahead[0] is not _END])[0]

        while True:
            batch = ahead.pop() if ahead else next(batches)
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
            report = self._step(None if batch is _END else batch)
            if not (report.updated or report.skipped) and was_last() and (closed := self._close_window()):
                report = replace(closed, loss=report.loss)
            rates = self._rates.after(report) if self._observers else {}
            self._record({name: getattr(report, name) for name in REPORTS} | rates | report.extras)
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

    def _step(self, batch: Any) -> Report:
        at = self.position
        try:
            report = self.trainer.step(batch)
        except Error as error:
            raise Error(f"Step {at.step + 1}: {error}") from error
        if not at.batch:
            at.loss_sum, at.loss_count = 0.0, 0
        if math.isfinite(report.loss):
            at.loss_sum, at.loss_count = at.loss_sum + report.loss, at.loss_count + 1
        at.step, at.batch = at.step + 1, at.batch + 1
        at.skipped, at.updated = at.skipped + report.skipped, at.updated or report.updated
        return report

    def _close_window(self) -> Report | None:
        at, report = self.position, self.trainer.flush()
        if report is not None:
            at.skipped, at.updated = at.skipped + report.skipped, at.updated or report.updated
            self._latest = None
        return report

    def _finish(self) -> None:
        """The model is written first and moves into place last, so that the checkpoint can record its fingerprint."""
        at = self.position
        self._close_window()  # an early stop was not foreseen
        self._validate()
        at.finished = True
        wanted = (self.plan.output or self.plan.adapter) and not why_untrained(self.trainer, at)

        def stage() -> str:
            weights = self._best() if self._ends_with_best() else self.trainer.live.weight_views()
            return stack.enter_context(self._outputs.staged_results(weights))

        with ExitStack() as stack:
            try:
                if wanted:
                    at.exported = self._ranks.on_first(stage)
            finally:
                self._save()
            self._ranks.on_first(stack.close)

    def _validate(self) -> None:
        at = self.position
        if self._validation is None or at.validated == at.step:
            return
        self._latest = result = self._evaluate()
        # The untuned model has no record of its own, since programs count on one validation for each epoch.
        shown = {"validation": result, "untuned": None if at.validated else self.untuned}
        self._record({f"{kind}_{name}": x for kind, own in shown.items() if own for name, x in own.measures().items()})
        at.validated, at.stale = at.step, at.stale + 1
        if math.isfinite(result.loss) and (not at.best_step or result.loss < at.best_loss):
            at.best_step, at.best_loss, at.stale = at.step, result.loss, 0
            at.best_kept = self.plan.best is not None
            if self.plan.keep_best:
                entries = {"best": at.step, "standardized": at.standardized}
                self.trainer.live.save(pending := self._outputs.pending_best, entries)
                at.best_checksum = self._ranks.on_first(lambda: entries_of(pending).get("checksum"))

    def _evaluate(self) -> Evaluation:
        batches = filter(None, () if self._validation is None else self._validation.epoch(0))
        return self.trainer.evaluate(batches, speech=self._speech)

    def _ends_with_best(self) -> bool:
        return self.plan.keep_best and self.position.best_step > 0

    def _best(self) -> dict[str, TensorData]:
        """On the first rank."""
        if (file := self._outputs.best_file(self.position.best_checksum)) is None:
            remedy = " The checkpoint has the last state." if self.plan.checkpoint else ""
            raise Error(f"{self.plan.best or 'The best state'}: was removed or replaced during the run.{remedy}")
        return read_state(self.trainer.live.step, file, lambda key: key.startswith(PREFIX))[0]

    def _restore_best(self) -> None:
        """The settings stay those in force, and the window stays closed."""
        if self._ends_with_best():
            kept = set(self.trainer.live.step.signature.hyperparameters)
            self.trainer.live.adopt(
                lambda: {k: x for k, x in self._best().items() if k not in kept and not in_window(k)}
            )
            self._latest = self._latest if self.position.best_step == self.position.step else None
        if self._validation is not None and self._latest is None:
            self._latest = self._evaluate()

    def _record(self, values: Mapping[str, Any]) -> None:
        at = self.position
        record = {"step": at.step, "epoch": at.epoch + bool(at.batch), **values}
        at.records += 1
        for observer in self._observers:
            observer(record)

    def _save(self) -> None:
        if self.plan.checkpoint is not None:
            if self._file is not None:
                self._file.flush()
            self.trainer.live.save(self.plan.checkpoint, {"position": asdict(self.position)})
            if self._ranks.rank == 0:
                self._outputs.publish_best(self.position.best_checksum)
        self._saved_at = time.monotonic()

    def _done(self) -> bool:
        plan, at = self.plan, self.position
        return at.step >= (plan.steps or math.inf) or at.epoch >= (plan.epochs or math.inf) or self._out_of_patience()

    def _out_of_patience(self) -> bool:
        return self.position.stale >= (self.plan.patience or math.inf)

    def _open_validation(self, batching: Batching) -> Rows | Stream | None:
        given = self.plan.validation
        if isinstance(given, int | float):
            if not isinstance(self._data, Rows):
                raise Error("validation can be a share of arrays only. With an iterable, give a second one.")
            return self._data.hold_out(given)
        validation = None if given is None else open_data(given, batching)
        if isinstance(validation, Stream) and not validation.repeats:
            raise Error("validation is read many times, so it cannot be a generator. Pass a list or a DataLoader.")
        return validation

    def _start(self) -> None:
        plan, trainer, identity = self.plan, self.trainer, self._data.identity
        if self._ranks.total([self._ranks.on_first(lambda: identity) != identity])[0]:
            raise Error("The ranks differ in their data, batch size or seed. Each needs the same: it takes its share.")
        own, yardstick = trainer.live.scalars(), self._yardstick()
        if (path := plan.checkpoint) is not None and plan.resume and self._ranks.on_first(path.exists):
            self._resume(path, own, yardstick)
        else:
            if plan.resume and not self._ranks.rank:
                _log.warning("%s does not exist yet, so the run starts from the beginning.", path)
            if (state := plan.state) is not None:
                trainer.live.adopt(lambda: restarted(trainer.live.step, state))
        at = self.position
        at.asked, at.yardstick = (
            {key: own[key].item() for key in trainer.live.step.signature.hyperparameters},
            yardstick,
        )
        trainer.set(**plan.hyperparameters)
        if own.get(LENGTH) == 0:
            fit_schedule(trainer, self._ranks.on_first(lambda: self.total))
        if not self._done():
            check_rates(trainer, interrupted=at.step > 0 and not at.finished, steered=self._steered)

    def _resume(self, path: Path, own: dict[str, Array], yardstick: int | None) -> None:
        at = self.position = typed(self._ranks.on_first(lambda: asdict(saved_position(path))), Position, str(path))
        for name, now in self._data.identity.items():
            is_checksum, then = name.startswith("checksum"), at.data.get(name)
            if then != now and not (is_checksum and then is not None and then == self._data.earlier_checksum):
                raise Error(
                    f"{path}: cannot be resumed: the {name} was {then}, and is now {now}. "
                    f"{why_data_differs(at) if is_checksum else ''}"
                    "Change it back, or start a new run from this file with --state."
                )
        at.data, at.standardized = self._data.identity, dict(self.plan.standardized)
        if LENGTH in own and (at.asked or {}).get(LENGTH) == 0:  # what this trainer has came from the run
            own[LENGTH] = np.zeros_like(own[LENGTH])
        self.trainer.live.adopt(lambda: continued(self.trainer.live.step, path, own, at.asked))
        kept = self.plan.best is not None and at.best_kept
        kept = kept and self._ranks.on_first(lambda: self._outputs.best_file(at.best_checksum) is not None)
        if at.yardstick not in (yardstick, None):
            at.stale, at.validated, at.untuned = 0, 0, None
        if kept and at.yardstick != yardstick:
            self._measure_best_again()
        elif not kept and (self.plan.keep_best or at.yardstick not in (yardstick, None)):
            at.best_step = at.validated = 0  # there is nothing to compare with, so the search starts again

    def _yardstick(self) -> int | None:
        if self._validation is None or self.plan.checkpoint is None:
            return None
        losses = json.dumps(list(map(with_every_setting, self.trainer.live.step.signature.evaluation.losses))).encode()
        own = zlib.crc32(losses, self._validation.checksum())
        return own if isinstance(self._validation, Rows) else int(self._ranks.total([own])[0])

    def _measure_best_again(self) -> None:
        trainer = self.trainer
        latest = {key: np.array(view) for key, view in trainer.live.weight_views().items()}
        trainer.live.adopt(lambda: {key: x for key, x in self._best().items() if key in latest})
        loss = self._evaluate().loss
        trainer.live.restore(latest)
        if math.isfinite(loss):
            self.position.best_loss = loss
        else:
            self.position.best_step = 0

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
