"""What a model or a step asks of its data, and the names of classes and columns that an export carries."""

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import onnx
import onnx_ir as ir

from ortclip.data.examples import ModelSpec, Tuning
from ortclip.data.model_files import ModelFiles
from ortclip.errors import Error, first_line
from ortclip.finetune.head import CLASS_NAMES, TASK, traced
from ortclip.format.signature import ORIGINAL_KEY
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.graph.traits import behind
from ortclip.losses import Loss
from ortclip.losses.decoders import is_decoder
from ortclip.runtime.batch import describe_inputs
from ortclip.transforms.step import Step

# The key that lists, for each input, the columns of a table that it takes.
COLUMNS = "input_columns"
_CACHE_INPUTS = ("past_key", "past_value", "use_cache_branch")
_FEATURES = re.compile("hidden_state|pooler_output|embed|^features$")
_MAKING_FEATURES = ("Tanh", "LayerNormalization", "LpNormalization", "Gelu")


def spec_of_model(model: ir.Model, beside: ModelFiles, loss: Loss) -> ModelSpec:
    given = [value for value in model.graph.inputs if not value.is_initializer() and value.name != loss.labels]
    batch = [value for value in given if not (value.name or "").startswith(_CACHE_INPUTS)]
    spec = ModelSpec(describe_inputs(batch, {}), loss.labels, beside, loss.name and loss.title, tuning=_tuning(model))
    outputs = [value for value in model.graph.outputs if value.dtype in FLOAT_TYPES]
    if loss.name is None and (scalar := next((value for value in outputs if value.shape == ()), None)):
        return replace(spec, loss=scalar.name, takes_head=False)
    output = _scored(model, loss.output)
    config, width = beside.settings("config.json"), _width(model, output)
    last = output.shape[-1] if output is not None and output.shape else None
    count = width or (last if isinstance(last, int) else None)
    classes = _names(model.metadata_props.get(CLASS_NAMES), count) or _names(config.get(CLASS_NAMES), count)
    may_continue = width is None and not spec.has_encoder and spec.tuning.kind not in ("tags", "embeddings")
    continues = may_continue and (len(batch) < len(given) or _is_decoder(model, output, spec, config))
    is_pooled = width is not None or any(value.name == "sentence_embedding" for value in outputs)
    spec = replace(spec, columns=_columns(model), is_decoder=continues, is_pooled=is_pooled)
    if output is not None and width != 1 and CLASS_NAMES not in model.metadata_props and _gives_features(output):
        spec = replace(spec, gives_features=True)
    else:
        spec = replace(spec, width=width, classes=classes, token_width=None if width else count)
    return replace(spec, kind=_kind(spec, config))


def _kind(spec: ModelSpec, config: Mapping[str, Any]) -> str:
    if spec.loss in ("contrastive", "cosent") or (spec.gives_features and not spec.tuning.kind):
        return "embeddings"
    if spec.tuning.kind:
        return spec.tuning.kind
    if spec.has_encoder or spec.is_decoder:
        return "text"
    if spec.width is None:
        return "ctc" if spec.takes_sound else "tags" if "input_ids" in spec.inputs else "amounts"
    if config.get("problem_type") == "multi_label_classification":
        return "multi_label"
    has_classes = spec.classes or (spec.width > 1 and spec.loss not in ("mse", "l1", "huber"))
    return "classes" if has_classes and config.get("problem_type") != "regression" else "amounts"


def _gives_features(output: ir.Value) -> bool:
    maker = behind(output).producer()
    return bool(_FEATURES.search(output.name or "")) or (maker is not None and maker.op_type in _MAKING_FEATURES)


def spec_of_step(step: Step, beside: ModelFiles) -> ModelSpec:
    loss: dict[str, Any] = next(iter(step.signature.evaluation.losses), {})
    labels, name = loss.get("labels", "labels"), loss.get("name")
    values = [value for value in step.model.graph.inputs if value.name in step.signature.batch and value.name != labels]
    spec = ModelSpec(describe_inputs(values, {}), labels, beside, name, takes_head=False)
    if ORIGINAL_KEY not in step.model.metadata_props:
        return spec
    original = ir.serde.deserialize_model(_original(step))
    width = step.signature.classes.get(labels) or _declared_width(_scored(original, loss.get("output")))
    classes = _names(original.metadata_props.get(CLASS_NAMES), width)
    spec = replace(spec, width=width, classes=classes, columns=_columns(original), is_decoder=name == "causal_lm")
    spec = replace(spec, tuning=_tuning(original))
    return replace(spec, kind=_kind(spec, {}))


def record(step: Step, key: str, value: Mapping[Any, Any]) -> None:
    """In the metadata of the step's copy of the model, from which each export is made. An empty value is removed."""
    original = _original(step)
    others = {entry.key: entry.value for entry in original.metadata_props if entry.key != key}
    onnx.helper.set_model_props(original, others | ({key: json.dumps(value, ensure_ascii=False)} if value else {}))
    step.model.metadata_props[ORIGINAL_KEY] = base64.b64encode(original.SerializeToString(deterministic=True)).decode()


def _columns(model: ir.Model) -> dict[str, list[str]]:
    try:
        return msgspec.json.decode(model.metadata_props.get(COLUMNS, "{}"), type=dict[str, list[str]])
    except msgspec.DecodeError:  # another program's entry of that name
        return {}


def _tuning(model: ir.Model) -> Tuning:
    try:
        return msgspec.json.decode(model.metadata_props.get(TASK, "{}"), type=Tuning)
    except msgspec.DecodeError as error:
        raise Error(f"The model's metadata {TASK!r} is damaged ({first_line(error)}).") from error


def _original(step: Step) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(base64.b64decode(step.model.metadata_props[ORIGINAL_KEY]))
    except Exception as error:  # whatever the parsers raise
        raise Error(f"The step's copy of the original model is damaged ({first_line(error)}).") from error


def _scored(model: ir.Model, name: str | None) -> ir.Value | None:
    """The output that the loss will read."""
    floats = (value for value in model.graph.outputs if value.dtype in FLOAT_TYPES and value.shape != ())
    return next((value for value in floats if name in (None, value.name)), None)


def _width(model: ir.Model, output: ir.Value | None) -> int | None:
    """Exporters leave sizes open that the graph fixes. A declared sequence or image needs no closer look."""
    if output is None or _declared_width(output) or (output.shape is not None and len(output.shape) > 2):
        return _declared_width(output)
    return _row_width(traced(model, output.name)[1][output.name].known_dims)


def _declared_width(output: ir.Value | None) -> int | None:
    return None if output is None or output.shape is None else _row_width(list(output.shape))


def _row_width(dims: Sequence[Any] | None) -> int | None:
    if not dims or not all(isinstance(dim, int) for dim in dims[1:]) or sum(dim != 1 for dim in dims[1:]) > 1:
        return None
    return int(math.prod(dims[1:]))


def _is_decoder(model: ir.Model, output: ir.Value | None, spec: ModelSpec, config: Mapping[str, Any]) -> bool:
    if "architectures" in config:
        return bool(re.search("CausalLM|LMHeadModel", str(config["architectures"])))
    if output is None or all(wanted.indices is None for wanted in spec.inputs.values()):
        return False
    op, tensors = traced(model, output.name)
    return is_decoder(op, {name: tensors[name] for name in spec.inputs if name in tensors}, tensors[output.name])


def _names(stored: Any, width: int | None) -> list[str]:
    """Empty unless there is a real name for each output. transformers makes up LABEL_0 and so on."""
    try:
        table = json.loads(stored) if isinstance(stored, str) else stored
        names = [str(table[str(index)]) for index in range(len(table))]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return names if len(names) == max(width or 0, 2) and width and names[0] != "LABEL_0" else []
