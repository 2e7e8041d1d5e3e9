"""What the labels ask of a model: numbers or classes, in which order, and whether it needs a new head for them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from ortclip.data.examples import ModelSpec
from ortclip.data.numbers import PATTERNS
from ortclip.data.tables import Column, folded
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL

MOST_CLASSES = 50_000
# Beyond this, whole numbers are taken for amounts.
_MOST_NUMBERED_CLASSES = 100
_WHOLE = re.compile(r"([-+]?\d{1,18})(?:[.,]0{1,2})?", re.ASCII)
_NUMBER = re.compile("|".join(PATTERNS.values()), re.ASCII)
_PLACEHOLDERS = ("n/a", "#n/a", "na", "nan", "null", "<na>", "?", "-", "#div/0!", "#value!", "#ref!")
_CLASS_LOSSES = ("cross_entropy", "bce_with_logits")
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

    def indices(self, column: Column) -> Array:
        """The class of each row."""
        column.require_filled()
        exact = {name: index for index, name in enumerate(self.classes)}
        keys = Counter(map(_key, self.classes))
        loose = {_key(name): index for name, index in exact.items() if keys[_key(name)] == 1}
        if self.loss == "cross_entropy":
            loose.setdefault(str(IGNORED_LABEL), IGNORED_LABEL)
        encoded = column.texts().dictionary_encode()
        found = [exact.get(text.strip(), loose.get(_key(text), -1)) for text in encoded.dictionary.to_pylist()]
        indices: Array = np.array(found)[np.asarray(encoded.indices)]
        column.require(indices != -1, f"That is none of the classes {listing(self.classes)}.")
        return indices


@dataclass(frozen=True)
class _Spelling:
    count: int
    # One cell that has it.
    cell: Column


def find_task(pieces: Iterable[Column], model: ModelSpec, named: Sequence[str] = ()) -> Task:
    """`named` are the classes, if the user lists them."""
    if named:
        if len(set(named)) < len(named):
            raise Error(f"classes: a name is there twice: {listing(named)}.")
        return _classification([name.strip() for name in named], model, ())
    if model.loss not in (None, *_CLASS_LOSSES):
        return _regression(model)
    spellings = _survey(pieces)
    rows = sum(spelling.count for spelling in spellings.values())
    words = [text for text in spellings if not _NUMBER.match(text)]
    if words:
        _check_words(spellings, words, rows, wants_a_number=model.width == 1)
    elif model.loss != "cross_entropy" and _are_amounts(list(spellings), rows, model):
        return _regression(model)
    elif model.width and _are_indices(list(spellings), model):
        names = model.classes or [str(index) for index in range(model.width)]
        return _Numbered("cross_entropy", names)
    names, notes = _merged(spellings)
    if {_key(name) for name in names} <= {_key(name) for name in model.classes}:
        return _classification(model.classes, model, notes)
    return _classification(names, model, notes)


class _Numbered(Task):
    """The labels are the numbers of the model's own outputs."""

    def indices(self, column: Column) -> Array:
        return Task(self.loss, [str(index) for index in range(len(self.classes))]).indices(column)


def _key(text: str) -> str:
    """The same for all spellings of one class."""
    if whole := _WHOLE.fullmatch(text.strip()):
        return str(int(whole[1]))
    return folded(text.replace("_", " ")).removesuffix(".") or text.strip()


def _survey(pieces: Iterable[Column]) -> dict[str, _Spelling]:
    """It stops once there are too many for classes."""
    counts: Counter[str] = Counter()
    cells: dict[str, Column] = {}
    for column in pieces:
        column.require_filled()
        encoded = pc.utf8_trim_whitespace(column.texts()).dictionary_encode()
        _, firsts, numbers = np.unique(encoded.indices, return_index=True, return_counts=True)
        for text, first, count in zip(encoded.dictionary.to_pylist(), firsts.tolist(), numbers.tolist(), strict=True):
            counts[text] += count
            if text not in cells:
                cells[text] = Column(column.name, column.cells.take([first]), column.rows[[first]])
        if len(counts) > MOST_CLASSES:
            break
    return {text: _Spelling(count, cells[text]) for text, count in counts.items()}


def _check_words(spellings: Mapping[str, _Spelling], words: Sequence[str], rows: int, *, wants_a_number: bool) -> None:
    first = spellings[words[0]].cell
    if 2 * sum(spellings[word].count for word in words) < rows:
        raise first.refusal(0, f"Most labels are numbers. {_NAME_THEM}")
    for word in (word for word in words if folded(word) in _PLACEHOLDERS):
        raise spellings[word].cell.refusal(0, f"That looks like a missing label: remove the row. {_NAME_THEM}")
    has_units = all(re.search(r"\d", word) for word in words) and len(spellings) > 2
    if has_units and (wants_a_number or any(re.search(r"[$€£¥%]", word) for word in words)):
        raise first.refusal(0, f"If that is an amount, write the number alone. {_NAME_THEM}")
    if len(spellings) > min(MOST_CLASSES, max(rows // 2, 20)):
        raise first.refusal(
            0, f"That is no number, and {len(spellings):,} different labels in {rows:,} rows are too many for classes."
        )


def _are_amounts(texts: Sequence[str], rows: int, model: ModelSpec) -> bool:
    keys = set(map(_key, texts))
    if not all(map(_WHOLE.fullmatch, keys)):
        return True
    if model.width == 1:
        return not keys <= {"0", "1"}
    fits_the_model = model.width is not None and (len(keys) == model.width or _are_indices(texts, model))
    return not fits_the_model and len(keys) > min(_MOST_NUMBERED_CLASSES, max(rows // 2, 20))


def _are_indices(texts: Sequence[str], model: ModelSpec) -> bool:
    """Labels 0 to 9 are hardly meant as the first ten of a model's thousand classes."""
    keys, width = set(map(_key, texts)) - {str(IGNORED_LABEL)}, model.width or 0
    if any(_WHOLE.fullmatch(name) and _key(name) != str(index) for index, name in enumerate(model.classes)):
        return False  # its classes are named by other numbers
    in_range = all(key.isdecimal() and int(key) < width for key in keys)
    return width > 1 and in_range and (2 * len(keys) > width or not model.takes_head)


def _merged(spellings: Mapping[str, _Spelling]) -> tuple[list[str], list[str]]:
    """The sorted classes, each in its commonest spelling, and a note on those that have several."""
    by_key = defaultdict(list)
    for text in sorted(spellings, key=lambda text: -spellings[text].count):
        by_key[_key(text)].append(text)
    by_key.pop(str(IGNORED_LABEL), None)
    names, notes = [], []
    for key in sorted(by_key, key=lambda key: (0, int(key), "") if _WHOLE.fullmatch(key) else (1, 0, key)):
        usual, *others = by_key[key]
        if others and len(key) == 1 and key.isalpha():
            raise spellings[others[0]].cell.refusal(0, f"Other rows have {usual!r}: write them alike. {_NAME_THEM}")
        names.append(key if _WHOLE.fullmatch(key) and not usual.isdecimal() else " ".join(usual.split()))
        notes += [f"The labels {listing([usual, *others])} are taken for one class."] if others else []
    counts = [sum(spellings[text].count for text in by_key[_key(name)]) for name in names]
    few = min(2, max(counts, default=0) // 10)
    if rare := [name for name, count in zip(names, counts, strict=True) if count <= few]:
        notes.append(f"Only a row or two have the labels {listing(rare)}. If those are misspelt, correct them.")
    return names, notes


def _classification(names: Sequence[str], model: ModelSpec, notes: Sequence[str]) -> Task:
    if len(names) < 2:
        raise Error(f"has only the class {listing(names)}, and there is nothing to learn from one.")
    if len(names) == 2 and (model.loss == "bce_with_logits" or (model.width == 1 and model.loss is None)):
        note = f"The model's one output is the score of {names[1]!r} against {names[0]!r}."
        return Task("bce_with_logits", names, _head(model, 1, "two classes"), [*notes, note])
    if model.loss not in (None, "cross_entropy"):
        raise Error(f"has {len(names):,} classes, which the loss {model.loss!r} cannot take. Use cross_entropy.")
    has_others = bool(model.classes) and list(model.classes) != list(names) and model.takes_head
    head = len(names) if has_others else _head(model, len(names), f"the {len(names):,} classes {listing(names)}")
    return Task("cross_entropy", names, head, [*notes, f"The {len(names):,} classes, in order: {listing(names)}."])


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
