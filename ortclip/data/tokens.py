"""Sequences of tokens, padded by batch, and the tokenizer that makes them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ortclip.data.examples import Batch, Examples, ModelSpec
from ortclip.data.model_files import ModelFiles, find_settings
from ortclip.data.options import DataOptions, data_extra
from ortclip.data.spool import RaggedRows
from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A model may allow far more, but a step's memory grows with the square of the length.
USUAL_LENGTH = 1024
_DECODER_BATCH_SIZE = 8
_LENGTH_SETTINGS = ("model_max_length", "max_position_embeddings", "n_positions", "context_length")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")


@dataclass(frozen=True)
class Encoded:
    ids: Sequence[int] | Array
    # Which text of a pair each token is from.
    types: Sequence[int] | Array | None = None
    # A label for each token.
    labels: Sequence[int] | Array | None = None
    cut: bool = False


class Vocabulary:
    """A model's tokenizer and its settings."""

    def __init__(self, model: ModelSpec, reading: DataOptions) -> None:
        self.beside = model.beside if reading.tokenizer is None else find_settings(reading.tokenizer)
        self.settings = self.beside.settings("special_tokens_map.json") | self.beside.settings("tokenizer_config.json")
        self.tokenizer = _load(self.beside)
        tokens = {name: self.settings.get(name) for name in _SPECIAL_TOKENS}
        tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
        self.special = {name: token for name, token in tokens.items() if isinstance(token, str)}
        self.padding = self.id_of("pad_token") or (self.tokenizer.padding or {}).get("pad_id", 0)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.limit = length_limit(model, reading.max_length, self.settings)

    def id_of(self, role: str) -> int | None:
        return self.tokenizer.token_to_id(self.special[role]) if role in self.special else None


class Tokens(Examples):
    """With `paired`, every two sequences are one row, and its arrays are [rows, 2, length]."""

    def __init__(
        self, pieces: Iterable[Sequence[Encoded]], model: ModelSpec, padding: int, limit: int, *, paired: bool = False
    ) -> None:
        super().__init__()
        self._name, self._labels, self._paired = token_input(model) or "input_ids", model.labels, paired
        self._width = fixed_length(model)
        self._spools = {"ids": RaggedRows(np.int32, padding)}
        self._spools |= {"types": RaggedRows(np.int8, 0), "labels": RaggedRows(np.int32, IGNORED_LABEL)}
        cut = unlabelled = largest = 0
        for piece in pieces:
            for field, spool in self._spools.items():
                if getattr(piece[0], field) is not None:
                    spool.extend([getattr(row, field) for row in piece])
            largest = max(largest, *(int(np.max(row.ids, initial=0)) for row in piece))
            cut += sum(row.cut for row in piece)
            unlabelled += sum(row.labels is not None and bool(np.all(np.less(row.labels, 0))) for row in piece)
        if (known := model.inputs[self._name].indices) is not None and largest not in known:
            raise Error(
                f"has the token {largest:,}, and the model knows {known.stop:,}. Is the tokenizer the model's own?"
            )
        self._lengths = self._spools["ids"].lengths()
        self.lengths = None if paired else self._lengths  # negatives of a like length would be too alike
        self.checksum = sum(spool.checksum for spool in self._spools.values())
        self.batch_size = _DECODER_BATCH_SIZE if model.is_decoder else self.batch_size
        count, lost = len(self._lengths), f", which leaves {unlabelled:,} without a label" if unlabelled and cut else ""
        self.notes.append(
            f"{cut:,} of {count:,} {'texts' if paired else 'rows'} were cut short at {limit:,} tokens{lost}. "
            f"The mean length is {self._lengths.mean():.0f}."
        )
        if unlabelled == count:
            raise Error(f"has no token to learn from within the first {limit:,} of any row. Raise --max-length.")

    def __len__(self) -> int:
        return len(self._lengths) // (2 if self._paired else 1)

    def batch(self, rows: Array) -> Batch:
        rows = (2 * rows[:, None] + np.arange(2)).ravel() if self._paired else rows
        taken = {field: spool.take(rows, self._width) for field, spool in self._spools.items() if len(spool)}
        positions = np.broadcast_to(np.arange(taken["ids"].shape[1]), taken["ids"].shape)
        batch = {
            self._name: taken["ids"],
            "attention_mask": positions < self._lengths[rows, None],
            "token_type_ids": taken.get("types", np.zeros_like(taken["ids"])),
            "position_ids": positions,
        }
        batch |= {self._labels: taken["labels"]} if "labels" in taken else {}
        return {name: x.reshape(-1, 2, x.shape[-1]) for name, x in batch.items()} if self._paired else batch


def token_input(model: ModelSpec) -> str | None:
    whole = [name for name, x in model.inputs.items() if x.dtype.kind in "iu" and len(x.dims or (0, 0)) > 1]
    others = [name for name in whole if name not in ("attention_mask", "token_type_ids", "position_ids")]
    return "input_ids" if "input_ids" in whole else others[0] if others else None


def fixed_length(model: ModelSpec) -> int | None:
    if (name := token_input(model)) is None or not (dims := model.inputs[name].dims):
        return None
    length = dims[0 if model.inputs[name].row_axis == len(dims) - 1 else -1]
    return length if isinstance(length, int) else None


def length_limit(model: ModelSpec, asked: int | None, tokenizer: dict[str, Any]) -> int:
    genai = model.beside.settings("genai_config.json").get("model")
    settings = (tokenizer, model.beside.settings("config.json"), genai if isinstance(genai, dict) else {})
    stated = [fixed_length(model), *(table.get(name) for table in settings for name in _LENGTH_SETTINGS)]
    most = min((int(float(str(x))) for x in stated if re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(x))), default=2**31)
    if asked is not None and asked > most:
        raise Error(f"max_length is {asked:,}, but the model takes {most:,} tokens at most.")
    return asked or min(most, USUAL_LENGTH)


def _load(beside: ModelFiles) -> "Tokenizer":
    with data_extra():
        from tokenizers import Tokenizer
    if (text := beside.text("tokenizer.json")) is None:
        raise Error("needs a tokenizer, and no tokenizer.json lies beside the model. Name its folder with --tokenizer.")
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # it raises no narrower kind
        raise Error(f"{beside.file('tokenizer.json')}: is no tokenizer ({first_line(error)}).") from error
