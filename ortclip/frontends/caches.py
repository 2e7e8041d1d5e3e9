"""Turns a decoder that was exported for generating into one that reads a whole sequence, for use inside a step."""

import re
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.graph.editor import Editor

TOKENS = ("decoder_input_ids", "input_ids")
# As Optimum, onnxruntime-genai and ONNX Runtime's converters name them. A forecaster's `past_values` is no cache.
_CACHE = re.compile(r"past(_key_values|_key|_value|_conv)?(_self|_cross)?[._]\d+([._]\w+)*")
_OF_THE_ENCODER = re.compile(r"\.encoder\.|_cross_")
# What a recurrent layer keeps. It has no length, and starts as zeros.
_STATE = re.compile(r"_conv|_state$")
SWITCH = "use_cache_branch"
_LOGITS_KEPT = ("logits_to_keep", "num_logits_to_keep")


def mask_of(tokens: str) -> str:
    return "decoder_attention_mask" if tokens.startswith("decoder_") else "attention_mask"


def empty_caches(model: ir.Model, fed: Collection[str] = ()) -> list[str]:
    """Makes the inputs of a cache empty, and those that steer it constant. Returns their names.

    The model's opset is modern. A cache that is among the inputs to be `fed` stays as it is.
    """
    graph = model.graph
    inputs = {
        value.name or "": value for value in graph.inputs if value.shape is not None and not value.is_initializer()
    }
    caches = [value for name, value in inputs.items() if _CACHE.fullmatch(name)]
    tokens = next((inputs[name] for name in (*TOKENS, "inputs_embeds") if name in inputs), None)
    if tokens is None or len(tokens.shape or ()) < 2 or not caches or any(value.name in fed for value in caches):
        return []
    if not all(_length_axes(value) or _STATE.search(value.name or "") for value in caches):
        return []
    if SWITCH not in inputs and (crossing := [v.name for v in caches if _OF_THE_ENCODER.search(v.name or "")]):
        raise Error(
            f"The model can only continue a sequence: it takes the encoder's keys ready made, in {listing(crossing)}. "
            "Train the merged decoder instead, or the one without a cache."
        )
    edit = Editor(model)
    with edit.before(graph[0], "cache"):
        rows, length = edit.Shape(tokens, end=1), edit.Shape(tokens, start=1, end=2)
        made = {value: _empty(edit, value, rows) for value in caches}
        for value in (inputs[name] for name in (SWITCH, *_LOGITS_KEPT) if name in inputs):
            made[value] = edit.constant(np.zeros([1] * len(value.shape or ()), _type(value)))
        if (places := inputs.get("cache_position")) is not None:
            made[places] = edit.Cast(edit.Range(0, edit.Squeeze(length), 1), to=int(places.dtype or 0))
        for value, stand_in in made.items():
            if value.is_graph_output():
                graph.outputs[graph.outputs.index(value)] = stand_in = edit.Identity(stand_in)
            value.replace_all_uses_with(stand_in)
            graph.inputs.remove(value)
    if (mask := inputs.get(mask_of(tokens.name or ""))) is not None and len(mask.shape or ()) == 2:
        mask.shape = ir.Shape(list(tokens.shape or ())[:2])  # it covered the past too
    return [value.name or "" for value in made]


def _type(value: ir.Value) -> np.dtype[np.generic]:
    return (value.dtype or ir.DataType.FLOAT).numpy()


def _row_axis(cache: ir.Value) -> int:
    """The cache's batch axis. With five axes, the first holds the keys and the values."""
    return int(len(cache.shape or ()) == 5)


def _length_axes(cache: ir.Value) -> list[int]:
    """The size of a head may be left open too. It does not matter in a tensor without elements."""
    return [i for i, dim in enumerate(cache.shape or ()) if i != _row_axis(cache) and not isinstance(dim, int)]


def _empty(edit: Editor, cache: ir.Value, rows: ir.Value) -> ir.Value:
    empty = _length_axes(cache)
    sizes = [[dim] if isinstance(dim, int) else [0] if i in empty else rows for i, dim in enumerate(cache.shape or ())]
    return edit.Expand(np.zeros((), _type(cache)), edit.Concat(*sizes, axis=0))
