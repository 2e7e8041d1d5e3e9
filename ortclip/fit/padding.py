"""Chooses a padding under which a row gives what it gives alone, as the model is served."""

import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ortclip.data.tokens import Padding, Tokens
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.fit.evaluation import Inference
from ortclip.fit.run_options import RunOptions
from ortclip.runtime.batch import Input

# Of an output's spread. Rounding stays below it, also in a GPU's TF32.
_TOLERANCE = 2e-3
_ROWS_LOOKED_AT, _MOST_PADDING = 256, 16
_CAUSE = "Padding changes this model's results, with any pad_token on either side"


def settle_padding(
    inputs: Mapping[str, Input], inference: Callable[[], Inference], data: Sequence[Tokens], plan: RunOptions
) -> list[str]:
    """Sets the padding of the training data, which comes first, and of the rest. Returns notes."""
    tokens, sizes = data[0], (x.dims[x.row_axis] for x in inputs.values() if x.dims and x.has_rows)
    fixed = next((size for size in sizes if isinstance(size, int)), None)
    if tokens.width is not None:  # it is served with padding too
        tokens.checksum += tokens.padding.side == "left"
        return []
    is_alone = (fixed or plan.batch_size) == 1 and not tokens.paired
    if is_alone or not np.ptp(np.concatenate([own.token_counts for own in data])):
        return []
    trial = PaddingTrial(inputs, inference(), tokens, fixed or 1)
    padding = next(filter(trial.passes, tokens.paddings), None)
    if padding is None and (tokens.paired or fixed or not plan.shuffle):
        remedy = "" if tokens.paired or fixed else ", give --batch-size 1, or let the rows be shuffled"
        raise Error(f"{_CAUSE}. Export it with an attention_mask that it heeds{remedy}.")
    for own in data:
        own.padding, own.is_unpadded = padding or own.padding, padding is None
    if padding != tokens.plain_padding and not trial.passes(tokens.plain_padding):  # so the choice bears on a resume
        tokens.checksum = zlib.crc32(repr((tokens.checksum, padding)).encode())
    if padding is None:
        return [f"{_CAUSE}, so a batch holds only rows of one length."]
    told = f"Rows are padded with the token {padding.token} on the {padding.side}, which does not change their results."
    return [] if padding == tokens.paddings[0] else [told]


class PaddingTrial:
    """Runs the shortest of the first rows alone, and with padding."""

    def __init__(self, inputs: Mapping[str, Input], inference: Inference, tokens: Tokens, batch_size: int) -> None:
        self._tokens, self._inputs, self._inference = tokens, inputs, inference
        counts = tokens.token_counts
        row = int((counts[:_ROWS_LOOKED_AT] if np.ptp(counts[:_ROWS_LOOKED_AT]) else counts).argmin())
        self._rows, self._length = np.full(batch_size, row), int(counts[row])
        self._width = int(np.clip(counts.max(), self._length + 1, self._length + _MOST_PADDING))
        try:
            self._alone = self._results(tokens.padding, self._length)
        except Error as error:
            raise Error(f"The model fails on a row of {self._length} tokens, as it would if served: {error}") from error

    def passes(self, padding: Padding) -> bool:
        try:
            padded = self._results(padding, self._width)
        except Error:  # some attention takes padding only on the right
            return False
        are_sequences = all(padded[name].shape != x.shape for name, x in self._alone.items())
        if self._tokens.paired and are_sequences and "attention_mask" not in self._inputs:
            return False  # the loss would pool the padding too
        own = slice(-self._length, None) if padding.side == "left" else slice(self._length)
        for name, expected in self._alone.items():
            sizes = zip(padded[name].shape, expected.shape, strict=True)
            found = padded[name][tuple(own if x == (self._width, self._length) else slice(x[1]) for x in sizes)]
            spread = max(expected.std(), np.abs(expected).mean() / 20)
            if not np.sqrt(np.mean((found - expected) ** 2)) <= _TOLERANCE * spread:
                return False
        return True

    def _results(self, padding: Padding, width: int) -> dict[str, Array]:
        """Without the keys and values for a cache."""
        tokens = self._tokens
        batch = tokens.collate(self._rows, padding, width) | tokens.labels(self._rows // tokens.members)
        fed = {name: np.moveaxis(batch[name], 0, x.row_axis) for name, x in self._inputs.items() if name in batch}
        outputs = {name: x for name, x in self._inference.predict(fed).items() if isinstance(x, np.ndarray) and x.size}
        return {name: x for name, x in outputs.items() if x.dtype.kind == "f" and not name.startswith("present")}
