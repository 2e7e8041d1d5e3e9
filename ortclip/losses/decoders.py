"""Tells a language model that predicts the next token from one that fills in or translates."""

from collections.abc import Mapping

import numpy as np

from ortclip.graph.builder import Builder
from ortclip.graph.semantics import source_of
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import COMPARISONS, constant_of

_CORNER = 8


def is_decoder(op: Builder, inputs: Mapping[str, Tensor], logits: Tensor) -> bool:
    """Whether it scores the vocabulary that it reads, under a causal mask. With an encoder, labels come shifted."""
    if logits.rank != 3 or any("encoder" in name or "decoder" in name for name in inputs):
        return False
    tokens = set(inputs.values())
    lookups = [call for call in op.calls if _looks_up(call, tokens, logits)]
    return len(lookups) == 1 and any(map(_masks_the_future, op.calls))


def _looks_up(call: Call, tokens: set[Tensor], logits: Tensor) -> bool:
    is_lookup = call.operator in ("Gather", "com.microsoft::GatherBlockQuantized")
    table, indices = call.inputs[:2] if is_lookup else (None, None)
    if table is None or indices is None or source_of(indices) not in tokens:
        return False
    holds_weights = table.is_float or table.dtype.bitwidth <= 8
    return holds_weights and (table.known_dims or ())[:1] == logits.dims[-1:]


def _masks_the_future(call: Call) -> bool:
    if call.operator in COMPARISONS - {"Equal"}:  # a row of positions against a column
        whole = [x for x in (*call.outputs, *call.inputs) if x is not None and not x.is_float]
        counts = [sum(size != 1 for size in x.known_dims or ()) for x in whole]
        return len(counts) == 3 and counts[0] > max(counts[1:])
    return call.operator == "Trilu" or any(_is_triangle(x) for x in call.inputs if x is not None)


def _is_triangle(x: Tensor) -> bool:
    sizes = x.static_dims or ()
    if len(sizes) < 2 or sizes[-1] != sizes[-2] or sizes[-1] < 3 or (data := constant_of(x.value)) is None:
        return False
    corner = data.reshape(-1, *sizes[-2:])[:1, :_CORNER, :_CORNER]
    return bool(corner.size) and np.array_equal(corner[0] == corner[0, 0, 0], np.tri(corner.shape[-1], dtype=bool))
