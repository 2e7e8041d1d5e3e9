"""Greedy decoding, by the rules of a model's generation_config.json, and of CTC."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from ortclip.files import Array
from ortclip.format.signature import typed

if TYPE_CHECKING:
    from ortclip.data.request import Request

# Takes the tokens so far, [rows, length], and gives the scores of the next, [rows, vocabulary].
NextLogits = Callable[[Array], Array]

_USUAL_NEW_TOKENS = 256
# transformers once wrote this max_length into every configuration.
_OLD_DEFAULT_LENGTH = 20
_POSITION_SETTINGS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")


class GenerationConfig(msgspec.Struct):
    """The settings that bear on a greedy search. transformers applies them only to PyTorch's tensors."""

    eos_token_id: int | list[int] | None = None
    max_new_tokens: int | None = None
    max_length: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    lang_to_id: dict[str, int] = {}


class GreedySearch:
    """The task's prefix starts an encoder's decoder. Its second token is Whisper's language, which may be open."""

    def __init__(self, request: "Request", max_new_tokens: int | None = None) -> None:
        files, tokenizer, prefix = request.model.beside, request.tokenizer, request.task.prefix if request.task else ()
        detects_language = request.reading.language is None
        model = files.settings("genai_config.json").get("model", {}) | files.settings("config.json")
        stated = {key: x for key, x in (files.settings("generation_config.json") or model).items() if x is not None}
        self._config = config = typed(stated, GenerationConfig, "The model's generation_config.json")
        ends = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
        self._ends = [] if ends is None else np.ravel(ends).tolist()
        self._positions = min((x for x in map(model.get, _POSITION_SETTINGS) if isinstance(x, int)), default=2**31)
        self.tokenizer, self._prefix, self._asked = tokenizer, prefix, max_new_tokens or config.max_new_tokens
        self._languages = np.array(list(config.lang_to_id.values()) if detects_language and prefix[1:] else [], int)

    def start(self, next_logits: NextLogits, rows: int) -> Array:
        """The decoder's first tokens."""
        tokens = np.tile(np.array(self._prefix, np.int64), (rows, 1))
        if self._languages.size:
            tokens[:, 1] = self._languages[next_logits(tokens[:, :1])[:, self._languages].argmax(1)]
        return tokens

    def texts(self, next_logits: NextLogits, tokens: Array) -> list[str]:
        """What follows each row of tokens."""
        rows, given = tokens.shape
        last, lengths = self._longest(given), np.zeros(rows, int)
        while not lengths.all() and tokens.shape[1] < last:
            logits = next_logits(tokens).astype(np.float32)
            for scores, earlier in zip(logits, tokens.tolist(), strict=True):
                self._apply_rules(scores, earlier, given, last)
            tokens = np.column_stack([tokens, logits.argmax(1)])
            lengths[(lengths == 0) & np.isin(tokens[:, -1], self._ends)] = tokens.shape[1]
        if not lengths.all():
            warnings.warn("Some texts reached the limit on their length, and were cut short.", stacklevel=2)
        own = (row[given : length or None] for row, length in zip(tokens.tolist(), lengths, strict=True))
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in own]

    def _longest(self, given: int) -> int:
        stated = self._config.max_length
        usual = stated if stated > given and stated != _OLD_DEFAULT_LENGTH else given + _USUAL_NEW_TOKENS
        return min(given + self._asked if self._asked else usual, self._positions)

    def _apply_rules(self, scores: Array, earlier: list[int], given: int, last: int) -> None:
        config, length = self._config, len(earlier)
        seen, penalty, size = scores[earlier], config.repetition_penalty, config.no_repeat_ngram_size
        scores[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
        ngrams = [earlier[start : start + size] for start in range(length - size + 1)] if size else []
        phrases = ngrams + [words for words in config.bad_words_ids if words[1:] or words[0] not in self._ends]
        banned = [final for *lead, final in phrases if earlier[length - len(lead) :] == lead]
        banned += config.suppress_tokens + (config.begin_suppress_tokens if length == given else [])
        banned += self._ends if length < max(config.min_length, given + config.min_new_tokens) else []
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        forced = {1: config.forced_bos_token_id, last - 1: config.forced_eos_token_id}.get(length)
        if forced is not None:
            scores[forced] = np.inf


def transcriber(request: "Request | None") -> GreedySearch | None:
    """None unless the data that was read is speech with its transcripts."""
    is_speech = request and request.task and request.task.kind in ("text", "ctc") and request.model.takes_sound
    return GreedySearch(request) if request and is_speech else None


def ctc_text(path: Array, blank: int, tokenizer: Any) -> str:
    """From the likeliest class of each frame: repeats merge, and then blanks go."""
    return transcript([token for token, _ in itertools.groupby(path.tolist()) if token != blank], tokenizer)


def transcript(tokens: Sequence[int], tokenizer: Any) -> str:
    """A CTC model's tokenizer would merge the two l of "all"."""
    text: str = tokenizer.decode(tokens, skip_special_tokens=True, group_tokens=False)
    return text
