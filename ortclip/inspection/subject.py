"""One side of a diff, or what is inspected: a model, a step or a checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import PathLike, existing_file
from ortclip.format.signature import METADATA_KEY, Signature, decode_metadata
from ortclip.graph.io import ModelLike, files_of, load_model
from ortclip.inspection.tensors import open_tensors
from ortclip.transforms.step import Step, original_model, state_path

SubjectLike: TypeAlias = ModelLike | Step


@dataclass
class Subject:
    title: str
    # Empty for a checkpoint.
    model: ir.Model = field(default_factory=lambda: ir.Model(ir.Graph([], [], nodes=[]), ir_version=10))
    signature: Signature | None = None
    # Empty for a plain model, and for a step whose state file is missing.
    state: dict[str, ir.TensorProtocol] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    @property
    def is_checkpoint(self) -> bool:
        return not self.model.graph.outputs

    @property
    def step(self) -> Signature:
        return self.signature or Signature.from_metadata({}, self.title)  # which explains that it is no step

    def state_inputs(self) -> dict[str, ir.Value]:
        batch = set(self.step.batch)
        return {value.name or "": value for value in self.model.graph.inputs if value.name not in batch}

    def original(self) -> ir.Model:
        """The model that a step trains. Without a state file, its parameters are zeros."""
        state = {key: tensor.numpy() for key, tensor in self.state.items()}
        for key in {*self.step.parameters, *self.step.statistics} - state.keys():
            shape = self.state_inputs()[key].shape
            state[key] = np.zeros(() if shape is None else shape.numpy(), np.float32)
        return original_model(Step(self.model, {}, self.step), state)


def open_subject(source: SubjectLike, title: str, checkpoint: PathLike | None = None) -> Subject:
    """`title` names a source that is no file."""
    if isinstance(source, Step):
        state: dict[str, ir.TensorProtocol] = {key: ir.Tensor(array) for key, array in source.state.items()}
        subject = Subject(title, load_model(source.model), source.signature, state, files=list(source._sources))
    elif isinstance(source, str | os.PathLike) and existing_file(source).suffix.lower() == ".safetensors":
        state, metadata = open_tensors(Path(source))
        settings = decode_metadata(metadata, source).get("settings")
        return Subject(str(source), state=state, settings=settings or {}, files=[Path(source)])
    else:
        files = [Path(source)] if isinstance(source, str | os.PathLike) else []
        subject = Subject(str(source) if files else title, load_model(source), files=files)
        subject.files = [*files, *files_of(subject.model)]
        if METADATA_KEY not in subject.model.metadata_props:
            return subject
        subject.signature = Signature.from_metadata(subject.model.metadata_props, subject.title)
        if checkpoint is None and files and state_path(files[0]).is_file():
            checkpoint = state_path(files[0])
    subject.settings = subject.step.settings
    if lost := {*subject.step.parameters, *subject.step.statistics} - subject.state_inputs().keys():
        raise Error(f"{subject.title}: the step is damaged: its graph has no input {listing(sorted(lost))}.")
    if checkpoint is not None:
        subject.files.append(existing_file(checkpoint))
        subject.state = open_tensors(subject.files[-1])[0]
        if lacking := set(subject.step.parameters) - subject.state.keys():
            raise Error(f"{checkpoint}: belongs to another step: it lacks {listing(sorted(lacking), most=4)}.")
    return subject
