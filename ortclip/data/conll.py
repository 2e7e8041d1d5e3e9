"""CoNLL files: a line for each word and its tags, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from ortclip.errors import Error

_SUFFIX = re.compile(r"\.(conll\w*|iob2?|bio)")
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
# The start of a document, and a comment. CoNLL-U has more: any comment, and the lines of ranges and of empty nodes.
_SKIPPED, _SKIPPED_IN_U = re.compile(r"-DOCSTART-|# ?[\w.]+ ?= "), re.compile(r"#|\d+[-.]\d+\t")
_COLUMNS_OF_U = ("id", "tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COLUMNS_OF_2003 = ("tokens", "pos_tags", "chunk_tags", "ner_tags")


def is_conll(suffix: str, top: Sequence[str]) -> bool:
    """By its suffix, or as a .txt or .tsv whose first lines all end in tags such as O and B-PER."""
    lines = [line.split() for line in top if line.strip() and not _SKIPPED.match(line)]
    is_tagged = bool(lines) and all(len(fields) > 1 and ENTITY_TAG.fullmatch(fields[-1]) for fields in lines)
    return bool(_SUFFIX.fullmatch(suffix)) or (suffix in (".txt", ".tsv") and is_tagged)


def sentences(lines: Iterable[str], suffix: str) -> Iterator[dict[str, tuple[str, ...]]]:
    skipped, width = _SKIPPED_IN_U if suffix == ".conllu" else _SKIPPED, 0
    kept = ((number, line.strip(" \t\n")) for number, line in enumerate(lines, 1) if not skipped.match(line))
    for is_sentence, group in itertools.groupby(kept, lambda entry: bool(entry[1])):
        words = []
        for number, line in group if is_sentence else ():
            words.append(re.split(r" *\t[ \t]*" if "\t" in line else " +", line))
            if len(words[-1]) != (width := width or len(words[-1])):
                raise Error(f"line {number:,} has {len(words[-1])} fields, but the first word has {width}.")
        if words:
            usual = ("tokens", *(f"column_{place}" for place in range(2, width)), "ner_tags")
            names = _COLUMNS_OF_U if width == len(_COLUMNS_OF_U) else _COLUMNS_OF_2003 if width == 4 else usual
            yield dict(zip(names, zip(*words, strict=True), strict=False))
