"""A training step and its two files."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import onnx
import onnx_ir as ir

from ortclip.errors import Error, first_line, listing
from ortclip.files import MODEL, Array, Claim, PathLike, as_path, staged
from ortclip.finetune.lora_branches import merge_adapters
from ortclip.finetune.standardization import fold_standardization
from ortclip.format.integrity import check_meaning, verify
from ortclip.format.migrations import with_averaged_statistics
from ortclip.format.origin import is_origin, origin_of, record_origin
from ortclip.format.signature import (
    METADATA_KEY,
    ORIGINAL_KEY,
    REPORTS,
    Signature,
    decode_metadata,
    encode_metadata,
    entries_of,
)
from ortclip.frontends.repair.undo import undo_repairs
from ortclip.graph.io import files_of, load_model, write_model
from ortclip.graph.modes import switch_to_inference
from ortclip.optim.ema import served, served_key
from ortclip.tensor_files import Deferred, TensorData, defer_tensors, write_tensors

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
        write_step(self, path)

    @classmethod
    def load(cls, path: PathLike, state: PathLike | None = None) -> "Step":
        """Opens a step with the state file beside it, or with a checkpoint."""
        step = open_step(path, state)
        step.state = {key: np.asarray(x) for key, x in step.state.items()}
        return step

    def export(self, path: PathLike) -> None:
        """Writes the original model, in inference mode, with this step's weights. FOLDER/ keeps its layout."""
        from ortclip.transforms.export import write_export  # which builds on this module

        write_export(self, self.state, path)

    def export_adapter(self, path: PathLike) -> None:
        """Writes the adapters alone: a folder in PEFT's format, or NAME.onnx_adapter with NAME.base.onnx."""
        from ortclip.transforms.adapter_export import write_adapter  # which builds on this module

        write_adapter(self, self.state, path)


def open_step(path: PathLike, state: PathLike | None = None) -> Step:
    """For a trainer, which takes the state a tensor at a time: all but its single numbers are `Deferred`."""
    model = load_model(as_path(path))
    step = Step(model, {}, Signature.from_metadata(model.metadata_props, path), [as_path(path).absolute()])
    state = state_path(path) if state is None else as_path(state)
    step._sources.append(state.absolute())
    step.state = cast(dict[str, Array], read_state(step, state)[0])
    return step


def inputs_of(step: Step, output: PathLike) -> list[Path]:
    """The files that writing `output` must spare: the step's own, and those of the model that it was made from."""
    return [*step._sources, *files_of(step.model), *origin_at(step, output)]


def origin_at(step: Step, output: PathLike) -> list[Path]:
    """A stored step knows its model only by name and contents, so it looks where it is about to write."""
    places = (path := as_path(output), Path(f"{path}.data"))
    return [place for place in places if step._sources and is_origin(place, step.model, step._sources[0])]


def write_step(step: Step, path: PathLike, *, named: bool = True) -> None:
    """A default name replaces only an earlier step of the same model. Its state replaces no trained one."""
    state_file, sources = state_path(path), [file.resolve() for file in step._sources]
    over_itself = as_path(path).resolve() in sources[:1]
    if not sources:
        record_origin(step.model)

    def made(file: Path) -> bool:
        if file != state_file:
            return _is_step_of(file, step.model)
        untrained = (entries := entries_of(file)) and "checksum" not in entries
        return bool(untrained) or (over_itself and file.resolve() in sources)

    spared = [*([] if over_itself else files_of(step.model)), *origin_at(step, path)]
    with staged(path, *spared, claim=Claim(MODEL, named, made)) as stand_in:
        write_model(step.model, stand_in)
        write_tensors(stand_in.with_name(state_file.name), step.state, state_metadata(step))


def _is_step_of(file: Path, step: ir.Model) -> bool:
    try:
        earlier = load_model(file)
    except Error:
        return False
    same_model = list(origin_of(earlier))[:1] in ([], list(origin_of(step))[:1])
    return METADATA_KEY in earlier.metadata_props and same_model


def state_metadata(step: Step, **entries: Any) -> dict[str, str]:
    folded = {"folded": step.signature.folded} if step.signature.folded else {}
    return encode_metadata({"settings": step.signature.settings, **folded, **entries})


def read_state(
    step: Step, path: PathLike, optional: Callable[[str], bool] = lambda _: False
) -> tuple[dict[str, TensorData], dict[str, Any]]:
    """The tensors and metadata of a state file. It must fit the step, but either may lack the `optional` keys."""
    tensors, metadata = defer_tensors(path)
    entries = decode_metadata(metadata, path)
    check_meaning(step.signature, entries, path)
    inputs = {value.name or "": value for value in step.model.graph.inputs if value.name not in step.signature.batch}
    stored, averages = tensors, {key: served_key(key, inputs) for key in step.signature.statistics}
    tensors = with_averaged_statistics(stored, averages)
    for keys, what in ((inputs.keys() - tensors.keys(), "lacks"), (tensors.keys() - inputs.keys(), "also has")):
        if wrong := sorted(key for key in keys if not optional(key)):
            raise Error(f"{path}: belongs to another step: it {what} {listing(wrong, most=4)}.")
    shared = {name: value for name, value in inputs.items() if name in tensors}
    for name, value in shared.items():
        array, dims = tensors[name], None if value.shape is None else tuple(value.shape)
        if dims == () and array.shape == (1,):  # np.ascontiguousarray does this to scalars
            array = tensors[name] = np.reshape(array, ())
        if value.dtype is None or array.dtype != value.dtype.numpy() or array.shape != dims:
            found = f"{array.dtype}{list(array.shape)}"
            raise Error(f"{path}: belongs to another step: {name!r} is {found}, not {value.dtype}{value.shape}.")
    roles, scalars = step.signature, {v.name for v in step.model.graph.outputs if v.dtype and v.shape == ()}
    lost = ({*roles.parameters, *roles.statistics, *roles.hyperparameters} - inputs.keys()) | (set(REPORTS) - scalars)
    if lost:
        raise Error(f"The step is damaged: its graph has no input or output {listing(sorted(lost))}.")
    verify(step.model, step.signature, stored, entries, path)
    return {name: tensors[name] for name in (*shared, *tensors)}, entries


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


def exported_model(
    step: Step, state: Mapping[str, TensorData], finish: Callable[[ir.Model], ir.Model] = merge_adapters
) -> ir.Model:
    """The user's own model with the weights of `state`. `finish` deals with the adapters."""
    return unrepaired(fold_standardization(finish(trained_model(step, state))))


def unrepaired(model: ir.Model) -> ir.Model:
    try:
        undo_repairs(model)
    except (msgspec.DecodeError, IndexError) as error:
        raise Error(f"The step's copy of the original model is damaged ({first_line(error)}).") from error
    return model


def trained_model(step: Step, state: Mapping[str, TensorData]) -> ir.Model:
    """The original model, in inference mode, with the weights of `state`, or their averages if it has those."""
    model = original_model(step, served(state))
    if not step.signature.own_gradients:  # their backward pass needs the training behaviour
        switch_to_inference(model)
    return model


def original_model(step: Step, state: Mapping[str, TensorData]) -> ir.Model:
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


def _in_own_type(name: str, master: TensorData, dtype: ir.DataType) -> ir.TensorProtocol:
    if isinstance(master, Deferred) and master.dtype == dtype.numpy():
        return ir.LazyTensor(lambda: ir.Tensor(master.fetch()), dtype, ir.Shape(master.shape), name=name)
    with np.errstate(over="ignore"):
        converted = np.asarray(master, dtype.numpy(), order="C")
    if dtype.bitwidth < 32 and (np.isfinite(converted) != np.isfinite(master)).any():
        raise Error(f"{name!r} has outgrown the model's type, {dtype.name.lower()}. Its master is in the checkpoint.")
    return ir.Tensor(converted, dtype, name=name)
