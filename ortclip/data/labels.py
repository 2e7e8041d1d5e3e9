"""What the labels ask of a model: numbers or classes, in which order, and whether it needs a new head for them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ortclip.data.examples import ModelSpec
from ortclip.data.numbers import PATTERNS
from ortclip.data.sentence_transformers import pooling_of
from ortclip.data.tables import Column, folded
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL

_Pieces = Callable[[], Iterable[Column]]

MOST_CLASSES = 50_000
# Beyond this, whole numbers are taken for amounts.
_MOST_NUMBERED_CLASSES = 100
_WHOLE = re.compile(r"([-+]?\d{1,20})(?:[.,]0{1,2})?", re.ASCII)
_NUMBER = re.compile("|".join(PATTERNS.values()), re.ASCII)
_PLACEHOLDERS = ("n/a", "#n/a", "na", "nan", "null", "<na>", "?", "-", "#div/0!", "#value!", "#ref!")
_CLASS_LOSSES = ("cross_entropy", "bce_with_logits")
_USUAL_LOSSES = {"multi_label": "bce_with_logits", "amounts": "mse", "embeddings": "contrastive", "ctc": "ctc"}
_SEVERAL_CLASSES = "For several classes in a row, write a list in each row, or give --loss bce_with_logits."
_NAME_THEM = "If that is a class of its own, name each class with --class."


@dataclass(frozen=True)
class Task:
    # None leaves the guess to the transform.
    loss: str | None = None
    # In the order of the model's outputs. Empty if the labels are numbers.
    classes: Sequence[str] = ()
    # The width of the new head, if the model needs one.
    head: int | None = None
    notes: Sequence[str] = ()
    # Whether each label is one number, in units of its own.
    is_amount: bool = False
    # Whether a label may be the number of an output, whatever its name.
    is_numbered: bool = False
    # classes, multi_label, amounts, tags, embeddings, text (which is generated) or ctc.
    kind: str = "amounts"
    loss_settings: Mapping[str, Any] = field(default_factory=dict)
    # The tokens that an encoder's decoder starts from.
    prefix: Sequence[int] = ()

    def indices(self, column: Column) -> Array:
        """The class of each row."""
        column.require_filled()
        encoded, known = column.texts().dictionary_encode(), self._indices
        found = [
            known[x] if x in known else known.get(_key(x), -1) for x in map(str.strip, encoded.dictionary.to_pylist())
        ]
        indices: Array = np.array(found, np.int64)[np.asarray(encoded.indices)]
        column.require(indices != -1, f"That is none of the classes {listing(self.classes)}.")
        return indices

    @cached_property
    def _indices(self) -> dict[str, int]:
        """By name, and by key where that tells the classes apart."""
        exact = {name: index for index, name in enumerate(self.classes)}
        if self.is_numbered and not any(map(_WHOLE.fullmatch, exact)):
            exact |= {str(index): index for index in range(len(self.classes))}
        keys = Counter(map(_key, exact))
        loose = {_key(name): index for name, index in exact.items() if keys[_key(name)] == 1}
        return ({str(IGNORED_LABEL): IGNORED_LABEL} if self.loss == "cross_entropy" else {}) | loose | exact


class _Spellings(Counter[str]):
    """The rows that have each spelling of a label. It stops once there are too many for classes."""

    def __init__(self, pieces: _Pieces) -> None:
        super().__init__()
        self._pieces = pieces
        for column in pieces():
            column.require_filled()
            self.update(pc.utf8_trim_whitespace(column.texts()).to_pylist())
            if len(self) > MOST_CLASSES:
                break

    def refuse(self, text: str, problem: str) -> None:
        """Names the first row that has it."""
        for column in self._pieces():
            column.require(pc.not_equal(pc.utf8_trim_whitespace(column.texts()), text), problem)


def find_task(pieces: _Pieces, model: ModelSpec, named: Sequence[str], *, in_order: bool = True) -> Task:
    """`named` are the classes, if the user or the file's schema lists them. The user's are `in_order`."""
    known = {_key(name) for name in model.classes}
    if named:
        if len(set(named)) < len(named):
            raise Error(f"classes: a name is there twice: {listing(named)}.")
        keeps_order = not in_order and known >= set(map(_key, named))
        return _classification(model.classes if keeps_order else [name.strip() for name in named], model, ())
    if model.loss not in (None, *_CLASS_LOSSES):
        return _regression(model)
    spellings = _Spellings(pieces)
    keys = set(map(_key, spellings))
    negatives = [key for key in keys if key[0] == "-"]
    if keys - {str(IGNORED_LABEL)} <= known:
        return _classification(model.classes, model, _merged(spellings)[1])
    if words := [text for text in spellings if not _NUMBER.match(text)]:
        _check_words(spellings, words, wants_a_number=model.width == 1)
    elif model.loss != "cross_entropy" and _are_amounts(keys, spellings.total(), model):
        return _regression(model)
    elif model.width and _are_indices(keys, model):
        names = model.classes or [str(index) for index in range(model.width)]
        notes = [f"The labels count the model's own classes: {listing(names, most=20)}."] if model.classes else []
        return Task("cross_entropy", names, notes=notes, is_numbered=True, kind="classes")
    elif negatives == ["-1"] and "0" in keys and ("2" in keys or len(keys) - 1 == model.width):
        text = next(text for text in spellings if _key(text) == "-1")
        spellings.refuse(text, f"-1 often marks a missing label: remove the row, or write -100. {_NAME_THEM}")
    names, notes = _merged(spellings)
    return _classification(names, model, notes)


def task_of_tokens(largest: int, model: ModelSpec, named: Sequence[str]) -> Task:
    """For a label on each token, of which `largest` is the highest."""
    if model.is_decoder and not (named or model.gives_features):
        return Task("causal_lm", kind="text")
    if (named and model.classes and list(map(_key, named)) != list(map(_key, model.classes))) or model.gives_features:
        names = named or [str(index) for index in range(max(largest + 1, 2))]
        return Task("cross_entropy", names, _head(model, len(names), f"{len(names):,} classes"), kind="tags")
    return Task(None, named, kind="tags")


def served_task(model: ModelSpec, named: Sequence[str]) -> Task:
    """What the model does as it is. `named` are the user's names for its outputs."""
    kind, width = model.kind, model.width or model.token_width or 0
    if kind == "amounts" and (named or model.loss == "bce_with_logits"):
        kind = "classes"
    kind = "multi_label" if kind == "classes" and width > 1 and model.loss == "bce_with_logits" else kind
    usual = "causal_lm" if model.is_decoder else "bce_with_logits" if width == 1 else "cross_entropy"
    loss = model.loss or model.tuning.loss or _USUAL_LOSSES.get(kind, usual)
    settings = model.tuning.loss_settings if loss == model.tuning.loss else {}
    if kind == "embeddings" and not (model.is_pooled or "pooling" in settings):
        settings = {"pooling": pooling_of(model.beside) or "mean", **settings}
    if kind not in ("classes", "multi_label", "tags"):
        return Task(loss, kind=kind, loss_settings=settings)
    numbers = [str(index) for index in range(max(width, 2))]
    if named and len(named) != len(numbers):
        raise Error(f"classes: {len(named):,} are named, but the model has {len(numbers):,}.")
    return Task(loss, named or model.classes or numbers, is_numbered=True, kind=kind, loss_settings=settings)


def _key(text: str) -> str:
    """The same for all spellings of one class."""
    if whole := _WHOLE.fullmatch(text.strip().removeprefix("LABEL_")):  # transformers' name for a class without one
        return str(int(whole[1]))
    return folded(text.replace("_", " ")).removesuffix(".") or text.strip()


def _check_words(spellings: _Spellings, words: Sequence[str], *, wants_a_number: bool) -> None:
    rows, keys = spellings.total(), set(map(_key, words))
    if 2 * sum(spellings[word] for word in words) < rows:
        spellings.refuse(words[0], f"Most labels are numbers. {_NAME_THEM}")
    for word in words:
        if folded(word) in _PLACEHOLDERS:
            spellings.refuse(word, f"That looks like a missing label: remove the row. {_NAME_THEM}")
        parts = re.split(r"[,;|]", word)
        if word.startswith(('["', "['")) or (parts[1:] and keys & set(map(_key, filter(str.strip, parts)))):
            spellings.refuse(word, f"{_SEVERAL_CLASSES} {_NAME_THEM}")
    has_units = all(re.search(r"\d", word) for word in words) and len(spellings) > 2
    if has_units and (wants_a_number or any(re.search(r"[$€£¥%]", word) for word in words)):
        spellings.refuse(words[0], f"If that is an amount, write the number alone. {_NAME_THEM}")
    if len(spellings) > min(MOST_CLASSES, max(rows // 2, 20)):
        many = f"{len(spellings):,} different labels in {rows:,} rows"
        spellings.refuse(words[0], f"That is no number, and {many} are too many for classes.")


def _are_amounts(keys: set[str], rows: int, model: ModelSpec) -> bool:
    if not all(map(_WHOLE.fullmatch, keys)):
        return True
    if model.width == 1:
        return not keys <= {"0", "1"}
    fits_the_model = model.width is not None and (len(keys) == model.width or _are_indices(keys, model))
    return not fits_the_model and len(keys) > min(_MOST_NUMBERED_CLASSES, max(rows // 2, 20))


def _are_indices(keys: set[str], model: ModelSpec) -> bool:
    """Labels 0 to 9 are hardly meant as the first ten of a model's thousand classes."""
    keys, width = keys - {str(IGNORED_LABEL)}, model.width or 0
    if any(_WHOLE.fullmatch(name) and _key(name) != str(index) for index, name in enumerate(model.classes)):
        return False  # its classes are named by other numbers
    in_range = all(key.isdecimal() and int(key) < width for key in keys)
    return width > 1 and in_range and (2 * len(keys) > width or not model.takes_head)


def _merged(spellings: _Spellings) -> tuple[list[str], list[str]]:
    """The sorted classes, each in its commonest spelling, and a note on those that have several."""
    by_key = defaultdict(list)
    for text, _ in spellings.most_common():
        by_key[_key(text)].append(text)
    by_key.pop(str(IGNORED_LABEL), None)
    names, notes = [], []
    for key in sorted(by_key, key=lambda key: (0, int(key), "") if _WHOLE.fullmatch(key) else (1, 0, key)):
        usual, *others = by_key[key]
        if others and len(key) == 1 and key.isalpha():
            spellings.refuse(others[0], f"Other rows have {usual!r}: write them alike. {_NAME_THEM}")
        names.append(key if _WHOLE.fullmatch(usual) and not usual.isdecimal() else " ".join(usual.split()))
        notes += [f"The labels {listing([usual, *others])} are taken for one class."] if others else []
    if joined := [name for name in names if re.search(r"\D[,;|]\D", name)]:
        notes.append(f"Each of the labels {listing(joined, most=3)} is taken for one class, not for several.")
    counts = [sum(spellings[text] for text in by_key[_key(name)]) for name in names]
    few = min(2, max(counts, default=0) // 10)
    if rare := [name for name, count in zip(names, counts, strict=True) if count <= few]:
        notes.append(f"Only a row or two have the labels {listing(rare)}. If those are misspelt, correct them.")
    return names, notes


def _classification(names: Sequence[str], model: ModelSpec, notes: Sequence[str]) -> Task:
    if len(names) < 2:
        raise Error(f"has only the class {listing(names)}, and there is nothing to learn from one.")
    if len(names) == 2 and (model.loss == "bce_with_logits" or (model.width == 1 and model.loss is None)):
        note = f"The model's one output is the score of {names[1]!r} against {names[0]!r}."
        return Task("bce_with_logits", names, _head(model, 1, "two classes"), [*notes, note], kind="classes")
    if model.loss not in (None, "cross_entropy"):
        raise Error(f"has {len(names):,} classes, which the loss {model.loss!r} cannot take. Use cross_entropy.")
    has_others = bool(model.classes) and list(map(_key, model.classes)) != list(map(_key, names)) and model.takes_head
    head = len(names) if has_others else _head(model, len(names), f"the {len(names):,} classes {listing(names)}")
    note = f"The {len(names):,} classes, in order: {listing(names)}."
    return Task("cross_entropy", names, head, [*notes, note], kind="classes")


def _regression(model: ModelSpec) -> Task:
    if model.loss not in (None, "mse", "l1", "huber", "bce_with_logits"):
        return Task(model.loss)
    note = "The labels are taken for amounts. For classes, give --loss cross_entropy."
    head, notes = _head(model, 1, "one number"), [] if model.loss else [note]
    return Task(model.loss or "mse", (), head, notes, is_amount=model.loss != "bce_with_logits")


def _head(model: ModelSpec, width: int, what: str) -> int | None:
    if model.width == width:
        return None
    if not model.takes_head:
        outputs = "no single row of" if model.width is None else f"{model.width:,}"
        raise Error(f"has labels of {what}, but the model gives {outputs} outputs. It needs a head of {width:,}.")
    return width
