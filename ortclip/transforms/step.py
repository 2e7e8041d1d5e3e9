"""A training step and its two files."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.errors import Error, first_line, listing
from ortclip.files import Array, PathLike, as_path, read_tensors, staged, write_tensors
from ortclip.finetune.lora import merge_adapters
from ortclip.format.integrity import verify
from ortclip.format.signature import ORIGINAL_KEY, REPORTS, Signature, decode_metadata, encode_metadata
from ortclip.graph.io import files_of, load_model, write_model
from ortclip.graph.modes import switch_to_inference

_MOST_EMBEDDED_BYTES = 1024


def state_path(step: PathLike) -> Path:
    path = as_path(step)
    if path.suffix == ".safetensors" or not path.name:
        raise Error(f"{path}: a step's name ends in .onnx. Its state goes beside it, ending in .safetensors.")
    return path.with_suffix(".safetensors")


@dataclass(repr=False, eq=False)
class Step:
    """One training step: a plain ONNX model, and the state that its first run starts from."""

    model: ir.Model
    state: dict[str, Array]
    signature: Signature
    # The files that it was made or loaded from, which saving and exporting must not overwrite.
    _sources: list[Path] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<ortclip.Step: {len(self.parameters)} parameters, batch {listing(self.signature.batch)}>"

    @property
    def parameters(self) -> list[str]:
        """The names of what trains."""
        return list(self.signature.parameters)

    @property
    def frozen(self) -> dict[str, str]:
        """The model's other float initializers, each with the reason why it does not train."""
        return dict(self.signature.frozen)

    @property
    def notes(self) -> list[str]:
        """The choices that the transform made."""
        return list(self.signature.notes)

    def save(self, path: PathLike) -> None:
        """Writes the graph to `path`, and the state beside it with the suffix .safetensors."""
        state_file = state_path(path)
        over_itself = any(file.resolve() == as_path(path).resolve() for file in self._sources[:1])
        with staged(path, *([] if over_itself else files_of(self.model))) as stand_in:
            write_model(self.model, stand_in)
            write_tensors(stand_in.with_name(state_file.name), self.state, state_metadata(self))

    @classmethod
    def load(cls, path: PathLike, state: PathLike | None = None) -> "Step":
        """Opens a step with the state file beside it, or with a checkpoint."""
        model = load_model(as_path(path))
        step = cls(model, {}, Signature.from_metadata(model.metadata_props, path), [as_path(path)])
        step._sources.append(state_path(path) if state is None else as_path(state))
        step.state = read_state(step, step._sources[-1])[0]
        return step

    def export(self, path: PathLike) -> None:
        """Writes the original model, in inference mode, with this step's weights."""
        write_export(self, self.state, path)


def state_metadata(step: Step, **entries: Any) -> dict[str, str]:
    return encode_metadata({"settings": step.signature.settings, **entries})


def read_state(step: Step, path: PathLike) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors and metadata of a state file, which must fit the step exactly."""
    tensors, metadata = read_tensors(path)
    entries = decode_metadata(metadata, path)
    inputs = {value.name or "": value for value in step.model.graph.inputs if value.name not in step.signature.batch}
    for wrong, what in ((inputs.keys() - tensors.keys(), "lacks"), (tensors.keys() - inputs.keys(), "also has")):
        if wrong:
            raise Error(f"{path}: belongs to another step: it {what} {listing(sorted(wrong), most=4)}.")
    for name, value in inputs.items():
        array, dims = tensors[name], None if value.shape is None else tuple(value.shape)
        if dims == () and array.shape == (1,):  # np.ascontiguousarray does this to scalars
            array = tensors[name] = array.reshape(())
        if value.dtype is None or array.dtype != value.dtype.numpy() or array.shape != dims:
            found = f"{array.dtype}{list(array.shape)}"
            raise Error(f"{path}: belongs to another step: {name!r} is {found}, not {value.dtype}{value.shape}.")
    roles, scalars = step.signature, {v.name for v in step.model.graph.outputs if v.dtype and v.shape == ()}
    lost = ({*roles.parameters, *roles.statistics, *roles.hyperparameters} - inputs.keys()) | (set(REPORTS) - scalars)
    if lost:
        raise Error(f"The step is damaged: its graph has no input or output {listing(sorted(lost))}.")
    verify(step.model, step.signature, tensors, entries, path)
    return {name: tensors[name] for name in inputs}, entries


def embed_original(step: ir.Model, original: ir.Model, keys: Mapping[str, str]) -> dict[str, str]:
    """Stores the original graph, less its weights, in the step. Returns where each of those weights is.

    `keys` gives the key of the state for the initializers that became state.
    """
    skeleton, places = original.clone(), {}
    kept = {id(value.const_value): name for name, value in step.graph.initializers.items()}
    taken = set(ir.convenience.create_value_mapping(step.graph))
    for name, value in skeleton.graph.initializers.items():
        data = value.const_value
        if data is None or data.dtype == ir.DataType.STRING:
            continue
        if name in keys:
            places[name] = keys[name]
        elif data.nbytes <= _MOST_EMBEDDED_BYTES:
            value.const_value = ir.Tensor(data.numpy(), data.dtype)
            continue
        elif id(data) in kept:
            places[name] = kept[id(data)]
        else:  # the loss does not need it, but export does
            places[name] = f"original/{name}" if name in taken else name
            spare = ir.Value(name=places[name], const_value=data, type=value.type, shape=value.shape)
            step.graph.register_initializer(spare)
        empty = onnx.TensorProto(name=name, data_type=int(data.dtype), dims=data.shape.numpy())
        value.const_value = ir.serde.TensorProtoTensor(empty)
    serialized = ir.serde.serialize_model(skeleton).SerializeToString(deterministic=True)
    step.metadata_props[ORIGINAL_KEY] = base64.b64encode(serialized).decode()
    return places


def trained_model(step: Step, state: Mapping[str, Array]) -> ir.Model:
    """The original model, in inference mode, with the weights of `state`."""
    model = original_model(step, state)
    if not step.signature.own_gradients:  # their backward pass needs the training behaviour
        switch_to_inference(model)
    return model


def original_model(step: Step, state: Mapping[str, Array]) -> ir.Model:
    """The model as the transform took it, with the weights of `state`."""
    try:
        serialized = base64.b64decode(step.model.metadata_props[ORIGINAL_KEY])
        model = ir.serde.deserialize_model(onnx.load_model_from_string(serialized))
        for name, place in step.signature.initializers.items():
            value = model.graph.initializers[name]
            if place in state and value.dtype is not None:
                value.const_value = _in_own_type(name, state[place], value.dtype)
            else:
                value.const_value = step.model.graph.initializers[place].const_value
    except Error:
        raise
    except Exception as error:  # whatever the parsers raise
        raise Error(f"The step's copy of the original model is damaged ({first_line(error)}).") from error
    return model


def _in_own_type(name: str, master: Array, dtype: ir.DataType) -> ir.TensorProtocol:
    with np.errstate(over="ignore"):
        converted = np.asarray(master, dtype.numpy(), order="C")
    if dtype.bitwidth < 32 and (np.isfinite(converted) != np.isfinite(master)).any():
        raise Error(f"{name!r} has outgrown the model's type, {dtype.name.lower()}. Its master is in the checkpoint.")
    return ir.Tensor(converted, dtype, name=name)


def write_export(step: Step, state: Mapping[str, Array], path: PathLike) -> None:
    with staged(path, *step._sources, *files_of(step.model)) as stand_in:
        write_model(merge_adapters(trained_model(step, state)), stand_in)
