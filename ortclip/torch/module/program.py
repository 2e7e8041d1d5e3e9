"""One export of a module, run in ONNX Runtime as a node of PyTorch's autograd."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortclip.errors import Error
from ortclip.graph.tensor import INT64
from ortclip.graph.traits import RANDOM
from ortclip.torch import memory
from ortclip.torch.module.halves import Passes
from ortclip.torch.module.nesting import rebuild
from ortclip.torch.module.noise import hoist_noise
from ortclip.torch.module.size_conditions import Shapes, evaluate
from ortclip.torch.module.trace import Call, Export

# Is told of each model, with a name for it, before that first runs.
Observer = Callable[[str, ir.Model], None]

_SHAPES_REMEMBERED = 4096


class _Pass:
    """One model, which reads PyTorch's tensors and the runtime's own values by name."""

    def __init__(self, what: str, model: ir.Model, device: torch.device) -> None:
        self._session, self._device = memory.open_session(model, device, what), device
        self.inputs, self.outputs = self._session.inputs, list(self._session.outputs)
        self._on_host: set[str] = set()

    def keep_on_host(self, names: Sequence[str]) -> None:
        self._on_host.update(names)

    def run(self, tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any]) -> list[Any]:
        binding = self._session.binding()
        for on_host, names in itertools.groupby(self.outputs, self._on_host.__contains__):
            binding.leave(names, on_host=on_host)
        held = {name: memory.laid_out(tensor) for name, tensor in tensors.items() if name in self.inputs}
        inputs = {name: memory.as_buffer(tensor) for name, tensor in held.items()}
        memory.run(binding, inputs | {name: x for name, x in values.items() if name in self.inputs}, self._device)
        return binding.values()


class Program:
    """Its inputs are the call's tensors, followed by the random numbers."""

    def __init__(self, call: Call, export: Export, observer: Observer) -> None:
        self.export, self._device, self._observer = export, call.device, observer
        observer("torch_exported", export.model)
        self._noise = hoist_noise(export.model, export.sizes)
        self.noise_shapes = functools.lru_cache(_SHAPES_REMEMBERED)(self._noise_shapes)
        self._passes = passes = Passes(
            export.model,
            [*call.names, *(f"noise/{index}" for index in range(len(self._noise)))],
            [index for index, tensor in enumerate(call.tensors) if tensor.requires_grad],
            [index for index, wanted in enumerate(export.requires_grad) if wanted],
        )
        self.sources, self._names = passes.sources, [x.name for x in passes.inputs]
        model = passes.forward_model()
        self.draws_by_itself = _seed_from_torch(model)
        observer("forward", model)
        self._forward = _Pass("The forward pass", model, call.device)
        self._forward.keep_on_host([v.name or "" for v in passes.saved if v.dtype == INT64 and _is_vector(v)])
        self._backward: dict[tuple[int, ...], tuple[_Pass, list[int]]] = {}
        self._building = threading.Lock()
        read = self._backward_for(tuple(passes.seeds))[0].inputs if self.sources else set()
        # The inputs that must not change between the two passes.
        self.kept = [index for index, name in enumerate(self._names) if name in read]

    def serves(self, call: Call) -> bool:
        unchanged = all(tensor._version == version for tensor, version in self.export.constants)
        return unchanged and self.noise_shapes(call.varying_shapes) is not None

    def __call__(self, call: Call) -> Any:
        """Returns what the module would, and leaves behind what it would."""
        outputs, count = self.outputs(call, call.tensors), len(self.export.names)
        for index, new in zip(self.export.changed, outputs[count:], strict=True):
            call.tensors[index].copy_(new)
        result, assigned, changed = rebuild(self.export.plan, [*call.tensors, *outputs])
        call.surroundings.assign(assigned)
        for key, new in changed.items():
            argument = call.arguments[key]
            argument.clear()
            argument.extend(new) if isinstance(argument, list) else argument.update(new)
        return result

    def outputs(self, call: Call, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        shapes = self.noise_shapes(call.varying_shapes) or ()
        inputs = [
            *tensors,
            *(noise.draw(shape, self._device) for noise, shape in zip(self._noise, shapes, strict=True)),
        ]
        if not self.sources:
            return self.forward(inputs)[0]
        for index in self.export.changed:
            inputs[index] = inputs[index].clone()  # the backward pass wants the old value
        outputs: Sequence[torch.Tensor] = ORTFunction.apply(self, inputs, *(inputs[i] for i in self.sources))  # type: ignore[no-untyped-call]
        return outputs

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[str, Any]]:
        """The outputs, and the values that the backward pass will read."""
        values, count = self._forward.run(dict(zip(self._names, inputs, strict=True)), {}), len(self._passes.outputs)
        saved = dict(zip(self._forward.outputs[count:], values[count:], strict=True))
        return [memory.as_tensor(value, self._device) for value in values[:count]], saved

    def backward(
        self, kept: Sequence[torch.Tensor], saved: Mapping[str, Any], seeds: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """As in PyTorch, a source that only unused outputs depend on gets None."""
        given = {index: seed for index, seed in enumerate(seeds) if seed is not None and index in self._passes.seeds}
        if not self._passes.reached(given):
            return [None] * len(self.sources)
        model, reached = self._backward_for(tuple(given))
        tensors = {self._names[index]: tensor for index, tensor in zip(self.kept, kept, strict=True)}
        tensors |= {self._passes.seeds[index].name: seed for index, seed in given.items()}
        results = (memory.as_tensor(value, self._device) for value in model.run(tensors, saved))
        gradients = dict(zip(reached, results, strict=True))
        return [gradients.get(index) for index in self.sources]

    def _backward_for(self, seeded: tuple[int, ...]) -> tuple[_Pass, list[int]]:
        with self._building:
            if seeded not in self._backward:
                model = self._passes.backward_model(seeded)
                self._observer("backward", model)
                self._backward[seeded] = _Pass("The backward pass", model, self._device), self._passes.reached(seeded)
        return self._backward[seeded]

    def _noise_shapes(self, shapes: Shapes) -> list[list[int]] | None:
        """None if the export does not hold for inputs of these shapes."""
        bindings = self.export.sizes.bind(shapes)
        return None if bindings is None else [[evaluate(dim, bindings) for dim in x.shape] for x in self._noise]


class ORTFunction(torch.autograd.Function):
    """Each forward pass has a context of its own, so any number of them may wait for their backward pass."""

    @staticmethod
    def forward(ctx: Any, program: Program, inputs: Sequence[torch.Tensor], *sources: torch.Tensor) -> Any:
        outputs, ctx.saved = program.forward(inputs)
        ctx.program = program
        ctx.save_for_backward(*(inputs[index] for index in program.kept))
        ctx.set_materialize_grads(False)
        wanted = program.export.requires_grad
        ctx.mark_non_differentiable(*(y for y, needs in zip(outputs, wanted, strict=True) if not needs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise Error("ORTModule has no gradients of gradients (create_graph=True). Use its .module for that pass.")
        if ctx.saved is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True.")
        gradients = ctx.program.backward(ctx.saved_tensors, ctx.saved, seeds)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.saved = None  # the context itself lives as long as the loss
        return None, None, *gradients


def _is_vector(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()


def _seed_from_torch(model: ir.Model) -> bool:
    """Returns whether the model draws any random numbers."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in RANDOM]
    for node in nodes:
        seed = int(torch.randint(2**24, ()))
        node.attributes["seed"] = (
            ir.AttrInt64("seed", seed) if node.op_type == "Dropout" else ir.AttrFloat32("seed", seed)
        )
    return bool(nodes)
