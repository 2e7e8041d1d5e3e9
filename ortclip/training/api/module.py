"""Runs a training model's forward and backward pass, or its eval model."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ortclip import validate
from ortclip.errors import Error, listing
from ortclip.files import PathLike, as_path, staged
from ortclip.frontends.ort_training.artifacts import batch_and_parameters, forward_pass, is_training_model
from ortclip.frontends.ort_training.operators import ignore_labels, standardized
from ortclip.frontends.weights import bind_weights
from ortclip.graph.builder import OPSET
from ortclip.graph.extract import keep_only
from ortclip.graph.io import load_model, write_model
from ortclip.graph.modes import switch_to_inference
from ortclip.runtime.batch import checked_batch, describe_inputs
from ortclip.runtime.providers import candidates, onnxruntime
from ortclip.runtime.session import Session
from ortclip.training.api.checkpoint_state import CheckpointState
from ortclip.training.gradients import differentiated


class Module:
    """A training model with its eval model. Of `session_options`, only the number of threads is used."""

    def __init__(
        self,
        train_model_uri: PathLike,
        state: CheckpointState,
        eval_model_uri: PathLike | None = None,
        device: str = "cpu",
        session_options: Any = None,
    ) -> None:
        validate.instance("state", state, CheckpointState)
        path, model = as_path(train_model_uri), load_model(train_model_uri)
        if not is_training_model(model):
            raise Error(f"{path}: is not a training model. Give the training_model.onnx of generate_artifacts.")
        self.training, self.state, self._resets = True, state, True
        self._sources = [path, *([] if eval_model_uri is None else [as_path(eval_model_uri)])]
        provider, _, number = device.partition(":")
        self._backend = candidates(provider, int(number or 0), capture=False)[0]
        self._threads = getattr(session_options, "intra_op_num_threads", 0) or None
        self._batch, self._parameters, self.trainable = batch_and_parameters(model, path, state.checkpoint)
        state.checkpoint.frozen = self._parameters.keys() - set(self.trainable)
        state.gradients = {name: np.zeros(*self._layout(name)) for name in self.trainable}
        forward = forward_pass(model, path)
        self._outputs = [value.name or "" for value in forward.graph.outputs]
        self._passes = differentiated(forward, self.trainable)
        self._session = self.open(self._passes.model)
        self._inference = forward if eval_model_uri is None else _eval_model(eval_model_uri)
        switch_to_inference(self._inference)

    def __call__(self, *user_inputs: Any) -> Any:
        """The outputs, or the only one. In training, the gradients are added to those since the last reset."""
        self.state.require_values()
        names, parameters = self.input_names(), self.state.checkpoint.parameters
        if len(user_inputs) != len(names):
            raise Error(f"The model takes {len(names)} inputs, {listing(names)}, but got {len(user_inputs)}.")
        wrapped = [isinstance(x, onnxruntime().OrtValue) for x in user_inputs]
        given = [x.numpy() if is_value else x for x, is_value in zip(user_inputs, wrapped, strict=True)]
        session = self._session if self.training else self._eval_session
        declared = describe_inputs((x for x in session.model.graph.inputs if x.name in names), {})
        batch = checked_batch({name: x for name, x in zip(names, given, strict=True) if name in declared}, declared)
        results = dict(zip(session.outputs, session.run({**parameters, **batch}), strict=True))
        if self.training:
            sums, news = self.state.gradients, {name: results[y] for name, y in self._passes.gradients.items()}
            sums |= news if self._resets else {name: np.asarray(sums[name] + new) for name, new in news.items()}
            statistics = {name: results[y] for name, y in self._passes.statistics.items()}
            parameters |= {name: new for name, new in statistics.items() if np.isfinite(new).all()}
            self._resets = False
        outputs = [results[name] for name in self.output_names()]
        if wrapped and all(wrapped):
            outputs = list(map(onnxruntime().OrtValue.ortvalue_from_numpy, outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """The next call's gradients replace the sums."""
        self._resets = True

    def input_names(self) -> list[str]:
        if self.training:
            return list(self._batch)
        inputs = (x.name or "" for x in self._inference.graph.inputs if not x.is_initializer())
        return [name for name in inputs if name not in self._parameters]

    def output_names(self) -> list[str]:
        return list(self._outputs) if self.training else [y.name or "" for y in self._inference.graph.outputs]

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        return sum(math.prod(self._layout(name)[0]) for name in self._names(trainable_only))

    def get_contiguous_parameters(self, trainable_only: bool = False) -> Any:
        """One float32 OrtValue, in the order of the model's inputs."""
        self.state.require_values()
        arrays = [self.state.checkpoint.parameters[name].ravel() for name in self._names(trainable_only)]
        return onnxruntime().OrtValue.ortvalue_from_numpy(np.concatenate(arrays, dtype=np.float32))

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        flat = np.ravel(buffer.numpy() if hasattr(buffer, "numpy") else buffer)
        names, size = self._names(trainable_only), self.get_parameters_size(trainable_only)
        if not self.state.checkpoint.parameters and len(names) < len(self._parameters):
            raise Error("A nominal checkpoint needs the frozen parameters too. Pass trainable_only=False.")
        if flat.size != size:
            raise Error(f"The buffer has {flat.size:,} elements, but with {trainable_only=} there are {size:,}.")
        layouts = [self._layout(name) for name in names]
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape, _ in layouts])[:-1])
        for name, part, (shape, dtype) in zip(names, parts, layouts, strict=True):
            self.state.checkpoint.parameters[name] = part.reshape(shape).astype(dtype)

    def export_model_for_inferencing(self, inference_model_uri: PathLike, graph_output_names: Sequence[str]) -> None:
        self.state.require_values()
        model, names = self._inference.clone(), validate.strings("graph_output_names", graph_output_names)
        values = ir.convenience.create_value_mapping(ShapeInferencePass()(model).model.graph)
        if not names or any(name not in values for name in names):
            raise Error(f"graph_output_names: the model has no value {listing(n for n in names if n not in values)}.")
        keep_only(model, [values[name] for name in names])
        read = {x.name for x in model.graph.inputs}
        bind_weights(model, {name: x for name, x in self.state.checkpoint.parameters.items() if name in read})
        with staged(inference_model_uri, *self._sources) as stand_in:
            write_model(model, stand_in)

    def open(self, model: ir.Model) -> Session:
        """An evaluation model keeps its own opset, and kernels replace only the operators of a step's."""
        fused = None if model.opset_imports[""] >= OPSET else False
        return Session(model, self._backend, threads=self._threads, fused=fused)

    @functools.cached_property
    def _eval_session(self) -> Session:
        ignore_labels(model := self._inference.clone())
        return self.open(model)

    def _names(self, trainable_only: bool) -> list[str]:
        return [name for name in self._parameters if name in self.trainable or not trainable_only]

    def _layout(self, name: str) -> tuple[tuple[int, ...], Any]:
        value = self._parameters[name]
        return tuple(value.shape.numpy() if value.shape else ()), (value.dtype or ir.DataType.FLOAT).numpy()


def _eval_model(path: PathLike) -> ir.Model:
    """The training runtime writes it with BatchNorm's training outputs still there."""
    switch_to_inference(model := load_model(path))
    return standardized(model)
