"""What a speech model writes for a batch while it trains, beside what it should have written."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ortclip.data.examples import DECODER_INPUT
from ortclip.files import Array
from ortclip.format.signature import PREFIX
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import ancestors, reads
from ortclip.losses.attached import LossOperands
from ortclip.losses.ctc import Ctc
from ortclip.serving.decoding import GreedySearch, ctc_text, transcript

_PATH, _NEXT = PREFIX + "ctc_path", PREFIX + "next_logits"
# Takes the names of outputs, the feeds, and the names of the inner values among those.
_Run = Callable[[tuple[str, ...], Mapping[str, Array], tuple[str, ...]], list[Array]]


class Transcription:
    """`outputs` go into the graph. Those `with_loss` come from the run that measures the loss."""

    def __init__(self, op: Builder, compared: LossOperands, inputs: Mapping[str, object]) -> None:
        loss, logits = compared.loss, compared.output
        self._labels, self.outputs = loss.labels, {}
        if isinstance(loss, Ctc):
            classes, path = logits.dims[2], op.ArgMax(logits, axis=2, keepdims=0)
            self._blank = loss.blank % classes if isinstance(classes, int) else loss.blank
            if compared.frames is not None:
                is_real = shapes.positions(op, shapes.size(op, path, 1)) < op.Reshape(compared.frames, [-1, 1])
                path = op.Where(is_real, path, self._blank)
            self.outputs[_PATH] = path
        elif DECODER_INPUT in inputs:
            self.outputs[_NEXT] = op.Gather(logits, -1, axis=1)
        self.with_loss = self.outputs.keys() & {_PATH}

    def texts(
        self, batch: Mapping[str, Array], results: Mapping[str, Array], search: GreedySearch, model: ir.Model, run: _Run
    ) -> tuple[Array, Array]:
        meant = [transcript(row[row >= 0].tolist(), search.tokenizer) for row in batch[self._labels]]
        if _PATH in results:
            return np.array([ctc_text(path, self._blank, search.tokenizer) for path in results[_PATH]]), np.array(meant)
        # A step has no KV cache, but the encoder's part need run only once.
        names = _ready_for_the_decoder(model, batch)
        feeds = {**batch, **dict(zip(names, run(names, batch, ()), strict=True))}

        def next_logits(tokens: Array) -> Array:
            own = {DECODER_INPUT: tokens, "decoder_attention_mask": np.ones_like(tokens)}
            return run(
                (_NEXT,), feeds | {name: x.astype(batch[name].dtype) for name, x in own.items() if name in batch}, names
            )[0]

        return np.array(search.texts(next_logits, search.start(next_logits, len(meant)))), np.array(meant)


def _ready_for_the_decoder(model: ir.Model, batch: Mapping[str, Array]) -> tuple[str, ...]:
    """The values that the decoder reads, and that depend on the batch but not on the decoder's tokens."""
    needed = ancestors(value for value in model.graph.outputs if value.name == _NEXT)
    given = [value for value in model.graph.inputs if value.name in batch]
    decoded = {value for value in given if (value.name or "").startswith("decoder_")}
    encoded: set[ir.Value] = set()
    ready: list[str] = []
    for node in (node for node in model.graph if node in needed):
        if decoded.intersection(read := reads(node)):
            decoded.update(node.outputs)
            ready += [value.name or "" for value in read if value in encoded]
        elif any(value in encoded or value in given for value in read):
            encoded.update(node.outputs)
    return tuple(dict.fromkeys(ready))
