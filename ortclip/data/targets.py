"""A column of labels as the loss takes it: classes, amounts, or texts to generate or to align."""

import unicodedata
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ortclip.data import tags
from ortclip.data.examples import DECODER_INPUT, Examples
from ortclip.data.features import numbers_of
from ortclip.data.labels import Task, find_task
from ortclip.data.media import Folder
from ortclip.data.numbers import Numbers, lists
from ortclip.data.request import Request
from ortclip.data.spool import EvenRows, RaggedRows
from ortclip.data.tables import Column, Table
from ortclip.data.texts import strings
from ortclip.data.tokens import Tokens
from ortclip.errors import Error, listing
from ortclip.runtime.batch import Input

if TYPE_CHECKING:
    from ortclip.data.sound import Clips

# The characters of the first label that a note shows.
_SHOWN = 320
_MULTILINGUAL_TOKENS = 51865


def labelled(examples: Examples, request: Request, table: Table, name: str | None, numbers: Numbers | None) -> Examples:
    """Also settles the request's task."""
    model, classes = request.model, request.reading.classes
    if model.has_encoder:
        return _with_target_texts(examples, request, table, name)
    if name is None:
        return examples
    pieces = partial(table.column, name)
    are_numbers = tags.holds_numbers(next(table.column(name))) and name not in table.classes
    if not are_numbers and tags.are_several(table, name, request):
        return examples.with_labels(model.labels, tags.multi_hot(table, name, request))
    if are_numbers and not classes:
        kind = "multi_label" if model.loss == "bce_with_logits" else "ctc" if model.loss == "ctc" else "amounts"
        request.task = request.task or Task(model.loss or "mse", kind=kind)
    request.task = task = request.task or find_task(
        pieces, model, classes or table.classes.get(name, ()), in_order=bool(classes)
    )
    labels: EvenRows | RaggedRows
    if task.kind == "classes":
        labels = EvenRows(np.int64)
        for column in pieces():
            labels.extend(task.indices(column))
    elif isinstance(table, Folder):
        raise Error("has folders that are named like amounts. If they are classes, give --loss cross_entropy.")
    elif task.loss in ("cross_entropy", "ctc"):
        labels = RaggedRows(np.int64)
        for column in pieces():
            labels.extend([row.ravel() for row in lists(column, np.dtype(np.int64))])
    else:
        anything = Input(model.labels, np.dtype(np.float32), None, holds_labels=False, classes=None)
        labels = numbers_of(table, [name], anything, numbers or Numbers(table, [name], request.reading.decimal))
    return examples.with_labels(model.labels, labels)


def _with_target_texts(examples: Examples, request: Request, table: Table, name: str | None) -> Examples:
    """The decoder reads its start token and then the target, which it predicts one token ahead."""
    tokenizer, settings = request.tokenizer, request.model.beside.settings
    configs = settings("config.json").get("decoder", {}) | settings("generation_config.json") | settings("config.json")
    start = configs.get("decoder_start_token_id")
    if start is None or getattr(tokenizer, "tgt_lang", True) is None:
        raise Error("needs decoder_start_token_id in config.json, and any tgt_lang in tokenizer_config.json.")
    is_whisper = type(tokenizer).__name__.startswith("Whisper")
    prefix, notes = _whisper_prefix(request) if is_whisper else ([start], [])
    request.task = Task("cross_entropy", notes=notes, kind="text", prefix=tuple(prefix))
    if name is None:
        return examples
    labels, read = RaggedRows(np.int64), RaggedRows(np.int64, tokenizer.pad_token_id or 0)
    limit, unknown, cut = request.limit, 0, 0
    for column in table.column(name):
        rows = tokenizer(text_target=(targets := strings(column)), verbose=False)["input_ids"]
        fits = [len(row) <= limit for row in rows]
        if not (isinstance(examples, Tokens) and request.purpose == "train"):  # all of it was said, or is compared
            column.require(fits, f"That is more than {limit:,} tokens. Split the row, or raise --max-length.")
        rows = rows if all(fits) else tokenizer(text_target=targets, truncation=True, max_length=limit)["input_ids"]
        rows = [row[1:] for row in rows] if is_whisper else rows  # its tokenizer writes the start token too
        unknown, cut = unknown + sum(tokenizer.unk_token_id in row[:-1] for row in rows), cut + fits.count(False)
        labels.extend(rows)
        read.extend([[start, *row[:-1]] for row in rows])
    first = tokenizer.decode(labels.row(0), clean_up_tokenization_spaces=False)
    examples.notes.append(f"The first target is {first[:_SHOWN]!r}.")
    losses = {f"were cut short at {limit:,} tokens": cut, "have characters that the tokenizer does not know": unknown}
    examples.notes += [f"{count:,} of the targets {what}." for what, count in losses.items() if count]
    return examples.with_labels(request.model.labels, labels).with_labels(DECODER_INPUT, read)


def _whisper_prefix(request: Request) -> tuple[list[int], list[str]]:
    """A model for English alone has no tokens for the language and the task."""
    tokenizer, settings = request.tokenizer, request.model.beside.settings
    generation, reading = settings("generation_config.json"), request.reading
    if not generation.get("is_multilingual", settings("config.json").get("vocab_size", 0) >= _MULTILINGUAL_TOKENS):
        return tokenizer.prefix_tokens, []
    request.used.add("language")
    stated = request.model.tuning.reading.get("language") or generation.get("language") or tokenizer.language
    reading.language = known = reading.language or (stated and stated.strip("<|>"))
    try:
        tokenizer.set_prefix_tokens(language=known or "en", task=generation.get("task") or "transcribe")
    except ValueError as error:
        raise Error(f"language: Whisper has no {known!r}. Give a code such as de, or a name such as german.") from error
    is_guess = not known and request.purpose != "predict"
    return tokenizer.prefix_tokens, ["The transcripts are taken for English. --language names another."] * is_guess


def transcribed(clips: "Clips", request: Request, table: Table, name: str | None) -> Examples:
    """For CTC, whose blank is the padding token."""
    tokenizer = request.tokenizer
    counts = {"lengths": "frame_counts"} if clips.counts_frames else {}
    notes = ["The labels are taken for transcripts. For classes, give --loss cross_entropy."] * bool(name)
    request.task = Task("ctc", notes=notes, kind="ctc", loss_settings={"blank": tokenizer.pad_token_id, **counts})
    if name is None:
        return clips
    clips.is_unpadded |= clips.frames is None  # the loss could not tell which frames are padding
    labels, spelling = RaggedRows(np.int64), _Spelling(tokenizer)
    for column in table.column(name):
        rows = [spelling.tokens(column, index, text) for index, text in enumerate(strings(column))]
        if clips.frames is not None:  # a blank must stand between two equal tokens
            needed = [len(row) + np.equal(row[1:], row[:-1]).sum() for row in rows]
            column.require(
                needed <= clips.frames[len(labels) :][: len(rows)], "Its clip is too short for so much text."
            )
        labels.extend(rows)
    if spelling.dropped:
        clips.notes.append(f"Left out, as the model cannot write them: {listing(sorted(spelling.dropped), most=20)}.")
    clips.notes.append(f"The first target is {tokenizer.decode(labels.row(0), group_tokens=False)[:_SHOWN]!r}.")
    return clips.with_labels(request.model.labels, labels)


class _Spelling:
    """Transcripts in a small alphabet: in its letter case, and without the punctuation that it lacks."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known = set("".join(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)))
        self.dropped: set[str] = set()

    def tokens(self, column: Column, index: int, text: str) -> list[int]:
        spelt = " ".join("".join(map(self._spelt, unicodedata.normalize("NFC", text))).split())
        ids: list[int] = self._tokenizer(spelt, verbose=False)["input_ids"]
        if self._tokenizer.unk_token_id in ids:
            unknown = listing(sorted(set(spelt) - self._known - {" "}))
            raise column.refusal(index, f"The model cannot write {unknown}. Spell it in the model's alphabet.")
        return ids

    def _spelt(self, character: str) -> str:
        forms = (character, character.upper(), character.lower(), character.replace("’", "'"))
        if known := next((form for form in forms if self._known.issuperset(form)), None):
            return known
        if not unicodedata.category(character).startswith("P") or character in "%&@#":
            return character
        self.dropped.add(character)
        return "" if character in "'’" else " "
