"""ortclip's unscale, norm, clip and update graph, run on PyTorch's tensors in place."""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, make_dataclass
from typing import Any

import numpy as np
import torch

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT, PREFIX, REPORTS, slot_key
from ortclip.graph.gc_pause import without_collecting
from ortclip.graph.traits import COPIES, behind, constant_of
from ortclip.optim.groups import Group
from ortclip.optim.loss_scaling import LossScale
from ortclip.optim.optimizers import Optimizer
from ortclip.runtime.in_place import updatable_in_place
from ortclip.runtime.memory import Scalars
from ortclip.runtime.providers import runtime_version
from ortclip.runtime.report import Report, read_report
from ortclip.runtime.session import Binding
from ortclip.torch import memory
from ortclip.torch.tensor_groups import TensorGroup
from ortclip.transforms.pipeline import update_step

_MAX_NORM = PREFIX + "max_norm"
_NO_LOSS = {"loss": np.array(math.nan)}
# By then the runtime's pool has stopped growing. Each graph holds one of the few tables that a kernel can keep.
_REPEATS_BEFORE_CAPTURE, _MOST_GRAPHS = 3, 2


@functools.cache
def with_own_count(kind: type[Optimizer]) -> type[Optimizer]:
    """A step has one count of updates, but PyTorch keeps one for each parameter, which lags without a gradient."""
    return make_dataclass(kind.__name__, [("t", float, 1.0)], bases=(kind,), frozen=True)


class Update:
    """The graph for one layout of tensor groups. Tensors and hyperparameters come anew with each run."""

    @without_collecting()
    def __init__(
        self, tensor_groups: Sequence[TensorGroup], settings: Sequence[Optimizer], clips: bool, loss_scale: LossScale
    ) -> None:
        weights, groups = dict[str, Array](), []
        # In the order of the groups' tensors.
        self._keys: list[str] = []
        for index, (tensor_group, recipe) in enumerate(zip(tensor_groups, settings, strict=True)):
            names = [f"{index}.{i}" for i in range(len(tensor_group.shapes))]
            for name, shape in zip(names, tensor_group.shapes, strict=True):
                weights[name] = np.broadcast_to(np.float32(0), shape)
            groups.append(Group(names, **{f.name: getattr(recipe, f.name) for f in fields(recipe)}))
            slots = [slot_key(slot, name) for slot in tensor_group.slots for name in names]
            self._keys += [f"{name}.grad" for name in names] + names + slots
        options: dict[str, Any] = {"max_norm": 1.0 if clips else None, "loss_scale": loss_scale, "groups": groups}
        step = update_step(weights, optimizer=settings[0], **options)
        self._device = tensor_groups[0].device
        self._session = session = memory.open_session(step.model, self._device, "The optimizer's step")
        in_place = updatable_in_place(session.model.graph) if session.provider.in_place else set()
        self._written = step.state.keys() & self._keys
        # Where the new values go that cannot be written in place, as those of a single number, by their places.
        self._spares = {
            index: torch.empty(step.state[key].shape, dtype=torch.float32, device=self._device)
            for index, key in enumerate(self._keys)
            if key in self._written and key not in in_place
        }
        small = {key: array for key, array in step.state.items() if key not in self._written}
        results = {
            name: np.zeros((), dtype.numpy())
            for name, dtype in session.outputs.items()
            if name.removesuffix(NEXT) not in self._written and dtype
        }
        # Sending a constant from the host in each run would wait for the device.
        outputs = {
            x.name or "": constant_of(behind(x, COPIES)) for x in session.model.graph.outputs if x.name in results
        }
        self._constants = {name: data.astype(results[name].dtype) for name, data in outputs.items() if data is not None}
        self._given = Scalars(session.memory, small | {"batch_loss": np.zeros((), np.float32)})
        self._results = Scalars(session.memory, results | self._constants)
        self._scaling = {name.removesuffix(NEXT): name for name in results if name.startswith(LOSS_SCALE)}
        # Binding copies these to the host, so they are bound for each run.
        on_host = session.inputs_on_host()
        self._copied = session.inputs if on_host is None else on_host
        self._scalars = {key: x for key, x in self._given.buffers.items() if key in self._copied}
        is_replayable = not self._copied and session.nodes_on_host() == {}
        self._may_capture = is_replayable and session.provider.captures_unasked(session.model, runtime_version())
        # By the addresses of the tensors that they were captured with.
        self._graphs: dict[tuple[int, ...], Binding] = {}
        # What stays in force from one run to the next.
        self._settings: list[Optimizer | None] = [None] * len(tensor_groups)
        self._bind_anew()

    def run(
        self,
        tensor_groups: Sequence[TensorGroup],
        settings: Sequence[Optimizer],
        max_norm: float | None,
        loss: float | None,
        scaling: Mapping[str, float],
    ) -> None:
        """`scaling` holds the loss scale and its counters. On a GPU the run is only queued."""
        given, tensors = {"batch_loss": loss or 0.0, _MAX_NORM: max_norm, **scaling}, list[torch.Tensor]()
        for index, tensor_group in enumerate(tensor_groups):
            if (recipe := settings[index]) is not self._settings[index]:
                given |= {f"{PREFIX}group{index}/{name}": x for name, x in recipe.hyperparameters().items()}
            given[f"{PREFIX}group{index}/t"] = tensor_group.step
            tensors += tensor_group.tensors
        self._given.write(given)
        self._settings[:] = settings
        self._has_loss = loss is not None
        addresses = sum((tensor_group.addresses for tensor_group in tensor_groups), ())
        if (binding := self._graphs.get(addresses)) is not None:
            self._start(binding, {})
        elif addresses != self._addresses:
            self._repeats = 0
            self._bind_and_run(tensors)
        else:
            self._start(self._binding, self._scalars)
            self._repeats += 1
            if self._may_capture and self._repeats == _REPEATS_BEFORE_CAPTURE:
                self._capture(addresses)
        for index, spare in self._spares.items():
            tensors[index].detach().copy_(spare)

    def outcome(self) -> tuple[Report, dict[str, float]]:
        """The last run's report, and the next loss scale with its counters. It waits for the device."""
        results = self._results.read()
        reported = {name: results[name] for name in REPORTS}
        scaling = {key: results[name].item() for key, name in self._scaling.items()}
        return read_report(reported if self._has_loss else reported | _NO_LOSS), scaling

    def _bind_anew(self) -> None:
        self._binding = self._session.binding(queued=True)
        self._binding.take(self._given.buffers)
        self._binding.give({name: x for name, x in self._results.buffers.items() if name not in self._constants})
        self._binding.give({self._keys[index] + NEXT: memory.as_buffer(x) for index, x in self._spares.items()})
        self._addresses: tuple[int | None, ...] = (None,) * len(self._keys)
        self._repeats = 0

    def _start(self, binding: Binding, inputs: dict[str, Any]) -> None:
        if self._device.type == "cpu" or self._copied:
            memory.run(binding, inputs, self._device)
            self._session.memory.wait()
            return
        binding.take(inputs)
        with memory.in_stream_order(self._session, self._device):
            binding.run()

    def _capture(self, addresses: tuple[int, ...]) -> None:
        """The runtime takes longer to go through a thousand tensors than the GPU takes to update them."""
        with suppress(Error):  # it then goes on node by node
            self._binding.capture()
            self._graphs[addresses] = self._binding
            self._bind_anew()
        self._may_capture = addresses in self._graphs and len(self._graphs) < _MOST_GRAPHS

    def _bind_and_run(self, tensors: Sequence[torch.Tensor]) -> None:
        """Binds only what has moved since the last run. The layout fixes all else about a tensor."""
        addresses, self._addresses = list(self._addresses), (None,) * len(tensors)
        inputs, outputs, temporary = dict(self._scalars), {}, []
        for index, (key, x) in enumerate(zip(self._keys, tensors, strict=True)):
            if addresses[index] != x.data_ptr():
                inputs[key] = memory.as_buffer(aligned := memory.laid_out(x))
                if is_written := key in self._written and index not in self._spares:
                    outputs[key + NEXT] = inputs[key]
                addresses[index] = x.data_ptr() if aligned is x and key not in self._copied else None
                temporary.append((x, aligned, is_written))
        self._binding.give(outputs)
        self._start(self._binding, inputs)
        for x, aligned, is_written in temporary:
            if is_written and aligned is not x:
                x.detach().copy_(aligned)
        self._addresses = tuple(addresses)
