"""Writes a step's adapters as files of their own: PEFT's folder, or ONNX Runtime's file with its base model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import MODEL, Array, Claim, PathLike, as_path, check_writable, staged
from ortclip.finetune.lora_branches import detach
from ortclip.finetune.peft_folder import CONFIG, FACTORS, Factors, write_peft
from ortclip.finetune.runtime_adapter import SUFFIX, take_adapters_out, write_runtime_adapter
from ortclip.graph.io import write_model
from ortclip.tensor_files import TensorData
from ortclip.transforms.step import Step, exported_model, inputs_of, trained_model

_OR_RUNTIME = f"Export the whole model, or an adapter whose name ends in {SUFFIX}."


def base_path(adapter: Path) -> Path:
    """tuned.onnx_adapter goes with tuned.base.onnx."""
    return adapter.with_suffix(".base.onnx")


def check_adapter_path(step: Step, path: PathLike) -> None:
    """Raises what `write_adapter` would, so that a run can ask before it starts."""
    path = as_path(path)
    if not step.signature.settings.get("lora"):
        raise Error("adapter: the step has no adapters. Transform the model with lora, or export it whole.")
    if path.suffix == SUFFIX:
        check_writable(path, *inputs_of(step, path))
        base = base_path(path)
        check_writable(base, *inputs_of(step, base), claim=_claim_of_base(path))
        return
    if path.is_dir():
        check_writable(path / FACTORS, *inputs_of(step, path / FACTORS))
    elif path.exists() or path.suffix in (".onnx", ".safetensors"):
        raise Error(f"{path}: names a file. An adapter is a folder in PEFT's format, or its name ends in {SUFFIX}.")
    else:
        check_writable(path)
    shapes = {value.name or "": value.shape for value in step.model.graph.inputs}
    keys = (*step.signature.parameters, *step.signature.statistics)
    _by_module(step, {key: np.zeros((shapes[key] or ir.Shape([])).numpy(), np.float32) for key in keys})


def write_adapter(step: Step, state: Mapping[str, TensorData], path: PathLike) -> list[Path]:
    """Returns what it wrote."""
    check_adapter_path(step, path := as_path(path))
    return _write_for_runtime(step, state, path) if path.suffix == SUFFIX else _write_for_peft(step, state, path)


def _claim_of_base(adapter: Path) -> Claim:
    """A base model is replaced only together with its adapter."""
    return Claim(MODEL, named=adapter.exists(), remedy="Move it away, or choose another name for the adapter.")


def _write_for_runtime(step: Step, state: Mapping[str, TensorData], path: Path) -> list[Path]:
    factors: dict[str, Array] = {}

    def as_base(model: ir.Model) -> ir.Model:
        factors.update(take_adapters_out(model))
        return model

    base = base_path(path)
    with (
        staged(path, *inputs_of(step, path)) as adapter_file,
        staged(base, *inputs_of(step, base), claim=_claim_of_base(path)) as base_file,
    ):
        write_model(exported_model(step, state, as_base), base_file)
        write_runtime_adapter(adapter_file, factors)
    return [path, base]


def _write_for_peft(step: Step, state: Mapping[str, TensorData], folder: Path) -> list[Path]:
    signature, adapters = step.signature, _by_module(step, state)
    is_decoder = any(loss.get("name") == "causal_lm" for loss in signature.evaluation.losses)
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise Error(f"{folder}: cannot be written: {error.strerror}.") from error
    claim = Claim(made=lambda file: file.name == CONFIG)
    with staged(folder / FACTORS, *inputs_of(step, folder / FACTORS), claim=claim) as stand_in:
        dropout = signature.settings["lora"].get("dropout", 0.0)
        write_peft(stand_in.parent, adapters, lora_dropout=dropout, task_type="CAUSAL_LM" if is_decoder else None)
    return [folder]


def _by_module(step: Step, state: Mapping[str, TensorData]) -> dict[str, Factors]:
    signature, adapters = step.signature, detach(trained_model(step, state))
    factors = {signature.initializers.get(name) for adapter in adapters for name in (adapter.mark.a, adapter.mark.b)}
    if others := [key for key in (*signature.parameters, *signature.statistics) if key not in factors]:
        raise Error(f"adapter: PEFT's folder would lack {listing(others)}, which also train. {_OR_RUNTIME}")
    if nameless := [adapter.mark.a for adapter in adapters if adapter.mark.module is None]:
        raise Error(f"adapter: the model does not tell which modules {listing(nameless)} belong to. {_OR_RUNTIME}")
    return {adapter.mark.module or "": Factors(adapter.a, adapter.b, adapter.mark.scale) for adapter in adapters}
