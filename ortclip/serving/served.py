"""A model's own files in ONNX Runtime, unchanged, and the KV cache between their runs."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.data.model_files import ModelFiles
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.frontends.encoder_decoder import parts_in
from ortclip.graph.dataflow import every_node
from ortclip.graph.io import ModelLike, load_model
from ortclip.graph.modes import switch_to_inference
from ortclip.runtime.batch import Input, conformed, describe_inputs
from ortclip.runtime.session import Session

_PAST, _PRESENT = (re.compile(f"^{name}(_key_values)?(?=[._])") for name in ("past", "present"))
_OF_THE_ENCODER = re.compile(r"\.encoder\.|_cross_")
# On a first run: no cache is used, and the logits of all positions are kept.
_STEERING = ("use_cache_branch", "logits_to_keep", "num_logits_to_keep")


class Served:
    """One file. A cache that it is not given is empty."""

    def __init__(self, model: ir.Model, open_session: Callable[[ir.Model], Session], files: ModelFiles) -> None:
        self.inputs = describe_inputs((value for value in model.graph.inputs if not value.is_initializer()), {})
        self.outputs = [value.name or "" for value in model.graph.outputs]
        # Such a quantizer takes its scale from the whole batch.
        self.mixes_rows = any(node.op_type.startswith("DynamicQuantize") for node in every_node(model))
        switch_to_inference(model)
        self.model, self._session = model, open_session(model)
        self._head_size = files.settings("genai_config.json").get("model", {}).get("decoder", {}).get("head_size", 0)

    def run(self, given: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        rows, names = len(next(iter(given.values()))), outputs or self.outputs
        if missing := [x for x in self.inputs if not (x in given or x in _STEERING or _PAST.match(x))]:
            raise Error(f"The model takes {listing(missing)}, which the data does not give.")
        feeds = {
            name: conformed(given[name], wanted) if name in given else self._zeros(wanted, rows)
            for name, wanted in self.inputs.items()
        }
        return dict(zip(names, self._session.run(feeds, names), strict=True))

    def _zeros(self, wanted: Input, rows: int) -> Array:
        sizes = [dim if isinstance(dim, int) else 0 for dim in wanted.dims or ()]
        if wanted.name in _STEERING:
            return np.zeros([1] * len(sizes), wanted.dtype)
        sizes[int(len(sizes) == 5)] = rows  # with five axes, the first holds the keys and the values
        sizes[-1] = sizes[-1] or self._head_size
        return np.zeros(sizes, wanted.dtype)


def served_parts(
    given: ModelLike, whole: ir.Model, open_session: Callable[[ir.Model], Session], files: ModelFiles
) -> list[Served]:
    """The one model, or an encoder and its decoders. `whole` is the model as it was loaded."""
    if (parts := parts_in(given)) is None:
        return [Served(whole, open_session, files)]
    paths = (parts.encoder, parts.merged) if parts.merged else (parts.encoder, parts.decoder, parts.cached)
    return [Served(load_model(path), open_session, files) for path in paths if path]


class CachedDecoder:
    """The next token's logits, for one batch. `decoders` is one file, or one that starts and one that continues."""

    def __init__(self, decoders: Sequence[Served], context: Mapping[str, Array]) -> None:
        self._first, self._later, self._context = decoders[0], decoders[-1], context
        self._cache_inputs = {_PAST.sub("", name): name for name in self._later.inputs if _PAST.match(name)}
        self._cache: dict[str, Array] = {}
        self._length = 0

    def __call__(self, tokens: Array) -> Array:
        # Some files continue by only one token. One whose outputs do not name its whole cache starts again too.
        if tokens.shape[1] != self._length + 1 or len(self._cache) < len(self._cache_inputs):
            self._cache = {}
        cached, self._length = self._length if self._cache else 0, tokens.shape[1]
        places, decoder = np.arange(cached, self._length), self._later if cached else self._first
        feeds = {
            "input_ids": tokens[:, cached:],
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.tile(places, (len(tokens), 1)),
            "cache_position": places,
            "use_cache_branch": np.array([cached > 0]),
        }
        results = decoder.run(feeds | dict(self._context) | self._cache)
        for output, array in results.items():
            name = self._cache_inputs.get(_PRESENT.sub("", output))
            # The encoder's keys and values are made once. A merged decoder later gives dummies in their place.
            if name and not (cached and _OF_THE_ENCODER.search(name)):
                self._cache[name] = array
        return results.get("logits", results[decoder.outputs[0]])[:, -1]
