"""A step's update whose state is shared out among the ranks, and which looks from outside like a whole one."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch.distributed as dist

from ortclip.files import Array
from ortclip.iterables import grouped
from ortclip.optim.ema import served_key
from ortclip.runtime.batch import Input
from ortclip.runtime.bound import BoundStep, InitialState, Outcome
from ortclip.runtime.memory import Buffer
from ortclip.runtime.report import Report
from ortclip.tensor_files import Deferred, TensorData
from ortclip.torch.distributed_ranks import TorchRanks
from ortclip.torch.flat_buffer import Bucket, FlatBuffer
from ortclip.transforms.sharding import LocalUpdate, Partial, Sharding
from ortclip.transforms.step import Step


class ShardedStep:
    """Every rank has all weights and their averages. It updates its share of them in place, and sends it to the rest.

    Of any other tensor of a parameter, such as a moment, a rank has only its share. Reading one is a collective.
    A run finds the sum of this rank's share of the gradients in `gradients`, which is free until the next run.
    """

    _report: Report

    def __init__(
        self,
        step: Step,
        gradients: FlatBuffer,
        ranks: TorchRanks,
        bind: Callable[[ir.Model, InitialState], BoundStep],
    ) -> None:
        sharding = Sharding(step.model, step.signature, ranks.size)
        self.shares, self._gradients, self._ranks = sharding.shares, gradients, ranks
        self._gradient_of = {x.name: step.signature.cut.gradients[key] for x, key in sharding.parameter_of.items()}
        update = LocalUpdate(sharding, ranks.rank)
        self._own, self._extras = update.shares, update.extras
        parameters = [key for key in step.signature.cut.gradients if key in self.shares]
        whole = (*parameters, *(served_key(key, step.state) for key in parameters))
        self._weights = FlatBuffer({key: step.state[key].shape for key in whole}, gradients.device)
        self._published = self._weights.buckets(self.shares)
        held = {key: x for key, x in step.state.items() if key in self._own or key not in self.shares}
        self._local = bind(update.last, {key: self._initial(key, x) for key, x in held.items()})
        self.session = self._local.session
        for key in self._weights.shapes:
            self.write(key, step.state[key])
        self._open_phases(update)

    def checked(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Any]:
        return self._local.checked(batch, inputs)

    def run(self, batch: Mapping[str, Array]) -> None:
        for phase in self._phases:
            phase(batch)
        self._local.run(batch)
        self._local.bring_home()
        if (report := self._local.report()).updated:
            self._ranks.publish(self._published)
        totals = self._ranks.total([report.extras.get(name, 0) for name in self._extras]) if self._extras else ()
        self._report = replace(report, extras=dict(zip(self._extras, totals, strict=True)))

    def report(self) -> Report:
        return self._report

    def outcomes(self, newest: Report) -> Iterable[Outcome]:
        return self._local.outcomes(newest)

    def read(self, key: str) -> Array:
        """A tensor that is gathered lies where its parameter's gradient does, and so takes no memory of its own."""
        if key in self._weights.shapes:
            return self.session.memory.read(self._weights.buffer(key))
        if key not in self.shares:
            return self._local.read(key)
        place = self._gradient_of[key]
        if key in self._own:
            self.session.memory.put(self._gradients.buffer(place, self._own[key]), self._local.read(key))
        self._ranks.publish(self._gradients.buckets(self.shares, [place]))
        return self.session.memory.read(self._gradients.buffer(place))

    def feed(self, key: str) -> Array | Buffer:
        if key not in self._weights.shapes:
            return self._local.feed(key)
        return self.read(key) if self._weights.device == "cpu" else self._weights.buffer(key)

    def write(self, key: str, array: TensorData) -> None:
        if key not in self.shares:
            self._local.write(key, array)
            return
        if key in self._weights.shapes:
            self.session.memory.put(self._weights.buffer(key), array := np.asarray(array, np.float32, order="C"))
        if key in self._own:
            self._local.write(key, self._share_of(key, array))

    def _share_of(self, key: str, array: TensorData) -> Array:
        share = self._own[key]
        return np.ravel(array)[share.start : share.stop].reshape(share.shape_in(array.shape))

    def _initial(self, key: str, array: TensorData) -> TensorData | Buffer:
        if key in self._weights.shapes:
            return self._weights.buffer(key, self._own[key])
        if key not in self._own:
            return array
        return Deferred(
            self._own[key].shape_in(array.shape), array.dtype, functools.partial(self._share_of, key, array)
        )

    def _open_phases(self, update: LocalUpdate) -> None:
        """Binds, once and for all, each value that crosses from the passes or from one phase to a later one."""
        crossing = {name: self._gradients.buffer(name, self._own.get(name)) for name in self._gradients.shapes}
        crossing |= {running: crossing[gradient] for running, gradient in update.running_sums.items()}
        self._phases: list[Callable[[Mapping[str, Array]], None]] = []
        if update.accumulation is not None:
            self._add_run(update.accumulation, crossing, crossing)
        for phase in update.phases:
            kinds = [_Partials(x, self._gradients.device) for x in grouped(phase.partials, _kind).values()]
            if phase.model is not None:
                self._add_run(phase.model, crossing, {n: x for kind in kinds for n, x in kind.own.buffers().items()})
            for kind in kinds:
                self._phases.append(functools.partial(kind.combine, self._ranks))
                crossing |= kind.combined.buffers()
        self._local.share({name: x for name, x in crossing.items() if name in self.session.inputs})

    def _add_run(self, model: ir.Model, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        session = self.session.beside(model)
        binding = session.binding()
        binding.give({name: outputs[name] for name in session.outputs})
        fixed = {name: inputs[name] for name in session.inputs if name in inputs}

        def run(batch: Mapping[str, Array]) -> None:
            # Binding copies an input to wherever its readers are, so even those that stay put are bound again.
            rest = session.inputs - fixed.keys()
            binding.take(fixed | {name: batch[name] if name in batch else self._local.feed(name) for name in rest})
            binding.run()

        self._phases.append(run)


def _kind(partial: Partial) -> tuple[ir.DataType, bool]:
    return partial.dtype, partial.is_maximum


class _Partials:
    """Those of one phase that one all-reduce can combine."""

    def __init__(self, partials: list[Partial], device: str) -> None:
        shapes, dtype = {partial.name: () for partial in partials}, partials[0].dtype.numpy()
        self.own, self.combined = FlatBuffer(shapes, device, dtype), FlatBuffer(shapes, device, dtype)
        self._op = dist.ReduceOp.MAX if partials[0].is_maximum else dist.ReduceOp.SUM

    def combine(self, ranks: TorchRanks, _: object) -> None:
        ranks.reduce([Bucket(self.combined.span().copy_(self.own.span()))], self._op)
