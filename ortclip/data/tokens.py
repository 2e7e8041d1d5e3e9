"""Sequences of tokens, and how they are collated into a batch."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortclip.data.examples import Batch, Examples, ModelSpec
from ortclip.data.spool import RaggedRows
from ortclip.data.tokenizer import first_position, fixed_length, token_input
from ortclip.errors import Error
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL

_DECODER_BATCH_SIZE = 8
_SHOWN_CHARACTERS = 160


@dataclass(frozen=True)
class Encoded:
    ids: Sequence[int] | Array
    # Which text of a pair each token is from.
    types: Sequence[int] | Array | None = None
    # A label for each token.
    labels: Sequence[int] | Array | None = None
    positions: Sequence[int] | Array | None = None
    # Which tokens begin a word that is tagged.
    starts: Array | None = None
    cut: bool = False


class Padding(NamedTuple):
    token: int
    side: str


class Tokens(Examples):
    """With several `members`, that many sequences are one row, and its arrays are [rows, members, length]."""

    def __init__(
        self, pieces: Iterable[Sequence[Encoded]], model: ModelSpec, tokenizer: Any, limit: int, *, members: int = 1
    ) -> None:
        super().__init__()
        self._model, self._name, self.members = model, token_input(model) or "input_ids", members
        self.paired = paired = members > 1
        self.width, config = fixed_length(model), model.beside.settings("config.json")
        self._first_position = first_position(config)
        self._spools = {name: RaggedRows(np.int32) for name in ("ids", "labels", "positions")}
        self._spools |= {name: RaggedRows(np.int8) for name in ("types", "starts")}
        cut = unlabelled = largest = self.largest_label = 0
        for piece in pieces:
            if not len(self._spools["ids"]):
                self.notes += [_example(row, tokenizer) for row in piece[:members]]
            for field, spool in self._spools.items():
                if getattr(piece[0], field) is not None:
                    spool.extend([getattr(row, field) for row in piece])
            labels = [int(np.max(row.labels)) for row in piece if row.labels is not None]
            largest = max(largest, *(int(np.max(row.ids)) for row in piece))
            cut, unlabelled = cut + sum(row.cut for row in piece), unlabelled + sum(x < 0 for x in labels)
            self.largest_label = max([self.largest_label, *labels])
        known = model.inputs[self._name].indices or range(2**31)
        if largest not in known:
            raise Error(f"has the token {largest:,}, and the model knows {known.stop:,}. Is the tokenizer its own?")
        self.token_counts = counts = self._spools["ids"].lengths()
        self.lengths = None if paired else counts  # negatives of a like length would be too alike
        self.checksum = sum(spool.checksum for spool in self._spools.values())
        self.checksum += self._first_position if "position_ids" in model.inputs else 0
        self.batch_size = _DECODER_BATCH_SIZE if model.is_decoder else self.batch_size
        # The tokenizer's way comes first. fit/padding.py takes the first that leaves a row's result as it is.
        own, end = (None, None) if tokenizer is None else (tokenizer.pad_token_id, tokenizer.eos_token_id)
        tokens = dict.fromkeys(
            x for x in (own, config.get("pad_token_id"), end, 0) if isinstance(x, int) and x in known
        )
        keeps_side = tokenizer is not None and not (self.width and len(self._spools["labels"]))
        sides = dict.fromkeys([tokenizer.padding_side if keeps_side else "right", "right", "left"])
        self.paddings = [Padding(token, side) for side in sides for token in tokens]
        self.padding, self.plain_padding = self.paddings[0], Padding(own or 0, "right")
        lost = f", which leaves {unlabelled:,} without a label" if unlabelled and cut else ""
        self.notes.append(
            f"{cut:,} of {len(counts):,} {'texts' if paired else 'rows'} were cut short at {limit:,} tokens{lost}. "
            f"The mean length is {counts.mean():.0f}."
        )
        if unlabelled == len(counts):
            raise Error(f"has no token to learn from within the first {limit:,} of any row. Raise --max-length.")

    def __len__(self) -> int:
        return len(self.token_counts) // self.members

    def inputs(self, rows: Array) -> Batch:
        rows = (self.members * rows[:, None] + np.arange(self.members)).ravel()
        batch = self.collate(rows, self.padding, self.width or self.token_counts[rows].max())
        return {name: x.reshape(-1, self.members, x.shape[-1]) for name, x in batch.items()} if self.paired else batch

    def collate(self, sequences: Array, padding: Padding, width: int) -> Batch:
        mask = (np.arange(width) < self.token_counts[sequences, None])[:, :: -1 if padding.side == "left" else 1]
        fills = {"ids": padding.token, "types": 0, "positions": 0, "starts": 0, "labels": IGNORED_LABEL}
        taken = {name: spool.take(sequences, mask, fills[name]) for name, spool in self._spools.items() if len(spool)}
        is_shifted = self._model.loss == "causal_lm" or (self._model.is_decoder and not self._model.gives_features)
        if "labels" in taken and is_shifted and "starts" not in taken:
            taken["labels"][:, 1:][~mask[:, :-1]] = IGNORED_LABEL  # padding must not predict the first token
        positions = np.where(mask, mask.cumsum(1) - 1 + self._first_position, max(self._first_position - 1, 0))
        batch = {
            self._name: taken["ids"],
            "attention_mask": mask,
            "token_type_ids": taken.get("types", np.zeros_like(taken["ids"])),
            "position_ids": taken.get("positions", positions),
        }
        batch |= {"word_starts": taken["starts"] != 0} if "starts" in taken else {}
        return batch | ({self._model.labels: taken["labels"]} if "labels" in taken else {})


def _example(row: Encoded, tokenizer: Any) -> str:
    learnt, parts = np.zeros(len(row.ids)) if row.labels is None else np.greater_equal(row.labels, 0), []
    for is_learnt, run in itertools.groupby(zip(np.asarray(row.ids).tolist(), learnt, strict=True), lambda x: x[1]):
        ids = [id_ for id_, _ in run]
        text = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
        if len(text) > 2 * _SHOWN_CHARACTERS:
            text = f"{text[:_SHOWN_CHARACTERS]} … {text[-_SHOWN_CHARACTERS:]}"
        parts.append(f"⟦{text}⟧" if is_learnt else text)
    return f"The model reads the first row as {''.join(parts)!r}{', and learns what is in ⟦ ⟧' * bool(any(learnt))}."
