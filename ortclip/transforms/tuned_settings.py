"""Keeps the settings beside a model true of the tuned one."""

import json
import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ortclip.finetune.head import CLASS_NAMES, TASK
from ortclip.frontends.layout import ModelFiles, files_in

_PROBLEMS = {
    "classes": "single_label_classification",
    "multi_label": "multi_label_classification",
    "amounts": "regression",
}
_POOLINGS = {"first": "cls_token", "mean": "mean_tokens", "last": "lasttoken"}
_SUBJECTS = {"pixel_values": "Image", "input_values": "Sequence", "input_features": "Audio"}
_ARCHITECTURE_ENDING = re.compile(r"(For[A-Z]\w*|(LMHead|Encoder)?Model\w*)$")


def has_added_head(model: ir.Model) -> bool:
    last = model.graph.outputs[0].producer()
    return last is not None and (last.name or "").startswith(("head/", "new_head/"))


def _task_of(model: ir.Model) -> dict[str, Any]:
    """What the run recorded. Empty for a model that was trained on arrays."""
    return dict(json.loads(model.metadata_props.get(TASK, "{}")))


def tuned_config(config: Mapping[str, Any], model: ir.Model) -> dict[str, Any]:
    """transformers' config.json, with the classes, the architecture and the kind of problem that the model has now."""
    kind, is_new = _task_of(model).get("kind"), has_added_head(model)
    shape = list(model.graph.outputs[0].shape or ())
    names = list(json.loads(model.metadata_props.get(CLASS_NAMES, "{}")).values())
    if not (is_new or names or kind in (*_PROBLEMS, "tags")):
        return dict(config)
    width = shape[-1] if shape and isinstance(shape[-1], int) else len(names) or len(config.get(CLASS_NAMES) or ())
    if (width, len(names)) == (1, 2):  # one sigmoid, which scores the second class
        names, kind = names[1:], "multi_label"
    tuned = dict(config)
    if len(names) == width or is_new or kind == "amounts":
        names = names if len(names) == width else [f"LABEL_{index}" for index in range(width)]
        tuned[CLASS_NAMES] = {str(index): name for index, name in enumerate(names)}
        tuned["label2id"] = {name: index for index, name in enumerate(names)}
        counts = {"num_labels": width, "_num_labels": width, "num_classes": width, "label_names": names}
        tuned |= {key: value for key, value in counts.items() if key in config}  # the last two are timm's
    if kind in _PROBLEMS:
        tuned["problem_type"] = _PROBLEMS[kind]
    elif is_new:
        tuned.pop("problem_type", None)
    if is_new and (architectures := config.get("architectures")):
        subject = next((_SUBJECTS[x.name] for x in model.graph.inputs if x.name in _SUBJECTS), "Sequence")
        ending = "CTC" if kind == "ctc" else f"{'Token' if len(shape) == 3 else subject}Classification"
        tuned["architectures"] = [f"{_ARCHITECTURE_ENDING.sub('', architectures[0])}For{ending}"]
    return tuned


def tuned_settings(files: ModelFiles, model: ir.Model) -> dict[str, Any]:
    """The contents of the JSON files that must change, by their names in the model's folder."""
    top = ModelFiles(files.folders[-1:])
    configs = files_in(top.folders[0], ["config.json"]) if top.folders else {}
    tuned = {name: tuned_config(top.settings(name), model) for name in configs or ["config.json"]}
    changed = {name: contents for name, contents in tuned.items() if contents != top.settings(name)}
    task, generation = _task_of(model), top.settings("generation_config.json")
    if (language := task.get("reading", {}).get("language")) and "lang_to_id" in generation:
        changed["generation_config.json"] = generation | {"language": language}
    pooling = task.get("loss_settings", {}).get("pooling") if task.get("kind") == "embeddings" else None
    if pooling and all(output.name != "sentence_embedding" for output in model.graph.outputs):
        changed |= _pooled_by(_POOLINGS[pooling], top)
    return changed


def _pooled_by(mode: str, files: ModelFiles) -> dict[str, Any]:
    """sentence-transformers' files for the pooling that was trained. Without any, it takes the mean."""
    own = files.settings("1_Pooling/config.json")
    if own.get(f"pooling_mode_{mode}", not own and mode == "mean_tokens"):
        return {}
    kept = {key: x for key, x in own.items() if not key.startswith("pooling_mode")}
    width = {} if own else {"word_embedding_dimension": files.settings("config.json").get("hidden_size")}
    flags = {f"pooling_mode_{name}": name == mode for name in _POOLINGS.values()}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate({"Transformer": "", "Pooling": "1_Pooling"}.items())
    ]
    return {
        "1_Pooling/config.json": kept | width | flags,
        "modules.json": files.settings("modules.json", list) or modules,
    }


def false_keys(config: Mapping[str, Any], model: ir.Model) -> list[str]:
    """Those that would make a library misread the model's outputs."""
    usual = {"problem_type": _PROBLEMS["classes"]}
    before, after = ({**usual, **{k: v for k, v in x.items() if v}} for x in (config, tuned_config(config, model)))
    return [key for key in (CLASS_NAMES, "architectures", "problem_type") if before.get(key) != after.get(key)]
