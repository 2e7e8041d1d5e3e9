"""Data parallelism: the step is cut where the gradients end, and the ranks average them before the update."""

import itertools
import math
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch

from ortclip.backends.rewrites.randomness import COUNTER, PRIME
from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.fit.fair_lock import locked
from ortclip.fit.trainer import Trainer
from ortclip.graph.dataflow import ancestors, reads
from ortclip.graph.extract import part
from ortclip.runtime.batch import checked_batch, row_count
from ortclip.runtime.bound import UNCHANGED
from ortclip.runtime.memory import Buffer
from ortclip.runtime.providers import candidates
from ortclip.runtime.report import Report
from ortclip.runtime.session import Session
from ortclip.torch.distributed_ranks import TorchRanks
from ortclip.transforms.step import Step

__all__ = ["DistributedTrainer"]

_BUCKET_ELEMENTS = 25 * 2**20 // 4
# Each tensor starts on a 256-byte boundary of the shared buffer, as it would in memory of its own.
_ALIGNMENT = 64
_Batch = Mapping[str, Any] | None


class DistributedTrainer(Trainer):
    """A Trainer that is one rank among several. Every rank makes the same calls, each with a batch of its own.

    All start from rank 0's state and stay identical. Only rank 0 reads and writes checkpoints and exports.
    """

    def __init__(
        self, step: Step | PathLike, provider: str = "auto", *, threads: int | None = None, fused: bool | None = None
    ) -> None:
        if (device := candidates(provider)[0].device) not in ("cpu", "cuda"):
            raise Error(f"torch.distributed cannot reach the memory of {device}. Use another provider.")
        # A launcher may also show each rank only its own GPU.
        device_id = 0 if device == "cpu" else int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
        if threads is None:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            threads = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(device_id)  # first, or every rank would open a context on GPU 0 too
        super().__init__(step, provider, threads=threads, fused=fused, device_id=device_id, capture=False)
        self._device = self._bound.session.provider.device
        if self._device != "cpu" and not torch.cuda.is_available():
            raise Error(f"The step runs on {self.provider}, but this PyTorch has no GPU. Install a build that has.")
        terms = self._step.signature.cut.terms
        self._shares = [term.share for term in terms]
        passes = part(self._step.model, inputs=self._shares, outputs=[*self._shapes, *self._scalars])
        self._passes = Session(
            passes, self._bound.session.provider, threads=threads, fused=fused, carries_state=True, failing=UNCHANGED
        )
        counts = [term.count for term in terms]
        self._counting = self._passes.beside(part(self._step.model, outputs=counts)) if terms else None
        self._count_is_fixed = not _depends_on_inputs(passes.graph.outputs[-1])
        self._share_memory()
        self._ranks = self.live.ranks = TorchRanks(on_gpu=self._device != "cpu")
        mark = zlib.crc32(repr((self.live.model_marks, self._shapes, self._step.signature.settings)).encode())
        if self._ranks.total([self._ranks.on_first(lambda: mark) != mark])[0]:
            raise Error("The ranks have different steps. Give each the same files.")
        # A fixed start would repeat dropout's masks after a restart.
        self._draws = itertools.count(self._ranks.on_first(lambda: int(np.random.default_rng().integers(PRIME))))
        self.live.adopt(dict)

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
            self._flat.zero_()
        weigh = self._weigh_terms if self._shares else self._weigh_gradients
        share_of_rows, scalars = weigh(batch)
        self._flat[self._gradients_end :].mul_(share_of_rows)
        self._ranks.sum_in_place(self._flat.split(_BUCKET_ELEMENTS))  # type: ignore[no-untyped-call]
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
        self._flat[: self._gradients_end].mul_(share)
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

    def _model_to_bind(self, step: Step) -> ir.Model:
        """The update alone. What it reads from the passes becomes its inputs."""
        cut = step.signature.cut
        tensors = [*cut.every_gradient(), *cut.statistics.items()]
        if lost := {key for key, _ in tensors} - step.state.keys():
            raise Error(f"The step's metadata is damaged at 'cut': its state lacks {listing(sorted(lost))}.")
        self._scalars = [cut.loss, cut.count, *(term.count for term in cut.terms if term.gradients)]
        self._shapes = {name: list(step.state[key].shape) for key, name in tensors}
        update = part(step.model, inputs=[*self._shapes, *self._scalars])
        update.graph.inputs[:] = [v for v in update.graph.inputs if v.name not in step.signature.batch or v.uses()]
        return update

    def _share_memory(self) -> None:
        """The passes write into one buffer, the ranks reduce it where it lies, and the update reads it there."""
        sizes = [-(-max(math.prod(shape), 1) // _ALIGNMENT) * _ALIGNMENT for shape in self._shapes.values()]
        starts = list(itertools.accumulate(sizes, initial=0))
        self._flat = torch.zeros(starts[-1], dtype=torch.float32, device=self._device)
        self._gradients_end = starts[len(self._step.signature.cut.every_gradient())]
        shared = {}
        for (name, shape), start in zip(self._shapes.items(), starts, strict=False):
            address = self._flat[start:].data_ptr()
            shared[name] = Buffer(tuple(shape), np.dtype(np.float32), address, self._flat.is_cpu)
        self._bound.share(shared)
        self._results = [np.zeros((), np.float32) for _ in self._scalars]
        self._binding = self._passes.binding()
        self._binding.give({**shared, **dict(zip(self._scalars, self._results, strict=True))})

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
