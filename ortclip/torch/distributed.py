"""Data parallelism: the step is cut where the gradients end, and the ranks average them before the update."""

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch

from ortclip import validate
from ortclip.backends.backend import Backend
from ortclip.backends.rewrites.randomness import COUNTER, PRIME
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.fit.accumulation import PAST_ANY_LENGTH
from ortclip.fit.fair_lock import locked
from ortclip.fit.trainer import RuntimeOptions, Trainer
from ortclip.format.integrity import checksum
from ortclip.format.signature import slot_key
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.extract import part
from ortclip.optim.accumulate import POSITION
from ortclip.runtime.batch import checked_batch, row_count
from ortclip.runtime.bound import UNCHANGED, Bound
from ortclip.runtime.device import bind
from ortclip.runtime.providers import candidates
from ortclip.runtime.report import Report
from ortclip.runtime.session import Session
from ortclip.torch.distributed_ranks import TorchRanks
from ortclip.torch.flat_buffer import FlatBuffer
from ortclip.torch.sharded_step import ShardedStep
from ortclip.transforms.sharding import update_of
from ortclip.transforms.step import Step, open_step

__all__ = ["DistributedTrainer"]

_Batch = Mapping[str, Any] | None


class DistributedTrainer(Trainer):
    """A Trainer that is one rank among several. Every rank makes the same calls, each with a batch of its own.

    All start from rank 0's state and stay identical. Only rank 0 reads and writes checkpoints and exports.
    With `shard`, each holds and updates only a share of the optimizer's state, so `save` and `state` need every rank.
    """

    def __init__(
        self,
        step: Step | PathLike,
        provider: str = "auto",
        *,
        threads: int | None = None,
        fused: bool | None = None,
        shard: bool = False,
    ) -> None:
        validate.instance("shard", shard, bool)
        if (device := candidates(provider)[0].device) not in ("cpu", "cuda"):
            raise Error(f"torch.distributed cannot reach the memory of {device}. Use another provider.")
        # A launcher may also show each rank only its own GPU.
        device_id = 0 if device == "cpu" else int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
        if threads is None:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            threads = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(device_id)  # first, or every rank would open a context on GPU 0 too
        step = open_step(step) if isinstance(step, str | os.PathLike) else step
        self._ranks = TorchRanks()
        self._shards = shard and self._ranks.size > 1
        super().__init__(step, provider, threads=threads, fused=fused, device_id=device_id, capture=False)
        if self._bound.session.provider.device != self._flat.device:
            raise Error(f"The step runs on {self.provider}, but this PyTorch has no GPU. Install a build that has.")
        self._open_passes(threads, fused)
        self._ranks.join(self._flat.device)
        self.live.ranks, self.live.sharded = self._ranks, self._shards
        self._start_alike(step)
        # A fixed start would repeat dropout's masks after a restart.
        self._draws = itertools.count(self._ranks.on_first(lambda: int(np.random.default_rng().integers(PRIME))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Ends the process group, if this trainer made it."""
        self._ranks.close()

    @locked
    def step(self, batch: Mapping[str, Any] | None) -> Report:
        """One step on all the ranks' batches. None stands for no rows. If one rank's batch fails, all raise."""
        self._require_length()
        if batch is None:
            self._flat.span().zero_()
        weigh = self._weigh_terms if self._shares else self._weigh_gradients
        share_of_rows, scalars = weigh(batch)
        self._flat.span(self._statistics).mul_(share_of_rows)
        self._ranks.reduce(self._buckets)
        self._bound.run({name: np.array(scalars[name], np.float32) for name in self._scalars})
        return self._report()

    def _weigh_gradients(self, batch: _Batch) -> tuple[float, dict[str, float]]:
        """Leaves this rank's share of the gradients in the buffer. Returns its share of the rows, and the scalars."""

        def run(arrays: Mapping[str, Array], rows: int) -> list[float]:
            loss, count = self._run_passes(arrays)
            return [1, rows, count, loss * rows, loss * count]

        (_, rows, count, *_), (busy, all_rows, all_count, loss_by_rows, loss_by_count) = self._on_all(batch, run, 5)
        if self._count_is_fixed and all_count == busy:  # a loss with no known count is taken for a mean over rows
            share, loss, all_count = rows / all_rows, loss_by_rows / all_rows, 1
        else:
            share, loss = (count / all_count, loss_by_count / all_count) if all_count else (0, loss_by_count)
        self._flat.span(self._gradients).mul_(share)
        return rows / all_rows, dict(zip(self._scalars, (loss, all_count), strict=True))

    def _weigh_terms(self, batch: _Batch) -> tuple[float, dict[str, float]]:
        """The same for a loss with several counts. The ranks add those up first, and the passes apply the shares."""

        def count(arrays: Mapping[str, Array], rows: int) -> list[float]:
            assert self._counting is not None
            return [rows, *(x.item() for x in self._counting.run(self._feeds(self._counting, arrays)))]

        own, totals = self._on_all(batch, count, 1 + len(self._shares))
        share_of_rows, *shares = (mine / total if total else 0 for mine, total in zip(own, totals, strict=True))
        given = {name: np.array(share, np.float32) for name, share in zip(self._shares, shares, strict=True)}
        _, scalars = self._on_all(batch, lambda arrays, _: self._run_passes({**arrays, **given}), len(self._scalars))
        return share_of_rows, dict(zip(self._scalars, scalars, strict=True))

    def _on_all(
        self, batch: _Batch, work: Callable[[Mapping[str, Array], int], list[float]], length: int
    ) -> tuple[list[float], list[float]]:
        """What `work` makes of this rank's batch and its rows, and the sums over all ranks."""
        own, refusal = [0.0] * length, None
        try:
            if batch is not None:
                arrays = checked_batch(batch, self._inputs)
                self._admit(arrays)
                own = work(arrays, row_count(arrays, self._inputs))
        except Error as error:
            refusal = error
        failures, busy, *totals = self._ranks.total([refusal is not None, batch is not None, *own])
        if failures or not busy:
            raise refusal or Error("The batch of another rank failed." if failures else "No rank has a batch.")
        return own, totals

    def export(self, path: PathLike) -> None:
        if self._ranks.rank == 0:
            super().export(path)

    def _bind(self, step: Step, options: RuntimeOptions, backend: Backend) -> Bound:
        """The update alone. The passes write into one buffer, the ranks reduce it there, and the update reads it."""
        cut = step.signature.cut
        tensors = [*cut.every_gradient(), *cut.statistics.items()]
        if lost := {key for key, _ in tensors} - step.state.keys():
            raise Error(f"The step's metadata is damaged at 'cut': its state lacks {listing(sorted(lost))}.")
        self._scalars, self._statistics = cut.scalars(), list(cut.statistics.values())
        self._gradients = [name for _, name in cut.every_gradient()]
        device = backend.device if torch.cuda.is_available() else "cpu"
        self._flat = FlatBuffer({name: step.state[key].shape for key, name in tensors}, device)
        start = functools.partial(bind, provider=backend, threads=options.threads, fused=options.fused)
        if device != backend.device:  # an error, unless this provider does not start either
            return start(step.model, step.state)
        if self._shards:
            sharded = ShardedStep(step, self._flat, self._ranks, start)
            self._buckets = self._flat.buckets(sharded.shares)
            return sharded
        self._buckets = self._flat.buckets({})
        bound = start(update_of(step.model, step.signature), step.state)
        bound.share(self._flat.buffers())
        return bound

    def _open_passes(self, threads: int | None, fused: bool | None) -> None:
        model, terms = self._step.model, self._step.signature.cut.terms
        self._shares = [term.share for term in terms]
        passes = part(model, inputs=self._shares, outputs=[*self._flat.shapes, *self._scalars])
        self._passes = Session(
            passes, self._bound.session.provider, threads=threads, fused=fused, carries_state=True, failing=UNCHANGED
        )
        self._counting = self._passes.beside(part(model, outputs=[term.count for term in terms])) if terms else None
        self._count_is_fixed = not _depends_on_inputs(passes.graph.outputs[-1])
        self._results = [np.zeros((), np.float32) for _ in self._scalars]
        self._binding = self._passes.binding()
        self._binding.give({**self._flat.buffers(), **dict(zip(self._scalars, self._results, strict=True))})

    def _start_alike(self, step: Step) -> None:
        """Only the tensors that differ from rank 0's travel."""
        ranks, state = self._ranks, step.state
        mark = zlib.crc32(repr((self.live.model_marks, self._flat.shapes, step.signature.settings)).encode())
        if ranks.total([ranks.on_first(lambda: [mark, self._shards]) != [mark, self._shards]])[0]:
            raise Error("The ranks have different steps. Give each the same files and options.")
        own = {key: checksum({key: x}) for key, x in state.items()}
        first = ranks.on_first(lambda: own)
        differing = ranks.total([own[key] != crc for key, crc in first.items()])
        self.live.adopt(lambda: {key: state[key] for key in itertools.compress(first, differing)})

    def _close_window(self) -> Report:
        """As in one process, by a last batch that weighs nothing."""
        self._flat.span(self._gradients).zero_()
        self._ranks.wait()
        buffers, memory = self._flat.buffers(), self._bound.session.memory
        for key, name in self._step.signature.cut.statistics.items():
            memory.put(buffers[name], self._bound.read(slot_key("pending", key)))
        self._bound.write(POSITION, PAST_ANY_LENGTH)
        self._bound.run({name: np.zeros((), np.float32) for name in self._scalars})
        return self._bound.report()

    def _run_passes(self, batch: Mapping[str, Array]) -> list[float]:
        """Returns the loss and the counts."""
        self._binding.take(self._feeds(self._passes, {**batch, **self._counters()}))
        self._binding.run()
        return [result.item() for result in self._results]

    def _counters(self) -> dict[str, Array]:
        """Dropout's masks are a hash of these. The ranks count alike, each from a place of its own."""
        counters = dict.fromkeys(self._passes.added.state, next(self._draws))
        if COUNTER in self._keys:  # the step's own, which the update advances
            counters[COUNTER] = self._bound.read(COUNTER).item()
        offset = self._ranks.rank * (PRIME // self._ranks.size)
        return {name: np.array(count + offset, np.int64) for name, count in counters.items()}

    def _feeds(self, session: Session, batch: Mapping[str, Array]) -> dict[str, Any]:
        return {name: batch[name] if name in batch else self._bound.feed(name) for name in session.inputs}


def _depends_on_inputs(value: ir.Value) -> bool:
    return any(read.is_graph_input() for node in ancestors([value]) for read in reads(node))
