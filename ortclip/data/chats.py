"""Chats through the model's template, with labels on the assistant's turns only."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortclip.data.numbers import holds_lists
from ortclip.data.tables import Column, Table, folded
from ortclip.data.templates import ChatTemplate
from ortclip.data.tokens import Encoded, Vocabulary
from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Two characters that no text begins or ends with.
_MARKER = "\U0010fffd\U0010fffc"


def encoded_chats(table: Table, names: Sequence[str], vocabulary: Vocabulary) -> Iterator[list[Encoded]]:
    """`names` is the column of messages, or those of a prompt and its completion."""
    template, tools = ChatTemplate(vocabulary), table.find("tools")
    special = {id_ for id_, token in vocabulary.tokenizer.get_added_tokens_decoder().items() if token.special}
    for piece in table.read([*names, *([tools] if tools else [])]):
        offered = _tools(piece.pop()) if tools else [None] * len(piece[0].rows)
        roles = ("user", "assistant") if len(piece) > 1 else (None,)
        turns = zip(*map(_turns, piece, roles), strict=True)
        rows = []
        for index, parts in enumerate(turns):
            try:
                messages = [_message(given) for part in parts for given in part]
                rows.append(_encoded(messages, offered[index], template, vocabulary, special))
            except Error as error:
                raise piece[-1].refusal(index, str(error)) from error
        yield rows


def _tools(column: Column) -> list[Any]:
    valid = np.asarray(column.cells.is_valid())
    given = iter(Column(column.name, column.cells.drop_null(), column.rows[valid]).objects())
    return [next(given) if has else None for has in valid]


def _turns(column: Column, role: str | None) -> list[list[Any]]:
    """With a `role`, a cell may also be the text of one turn."""
    column.require_filled()
    if role is not None and not (holds_lists(column) and "content" in str(column.cells[0])):
        return [[{"role": role, "content": text}] for text in column.texts().to_pylist()]
    chats = column.objects()
    column.require([isinstance(chat, list) for chat in chats], "A chat is a list of messages.")
    return chats


def _message(given: Any) -> Message:
    """Also from ShareGPT's `from` and `value`."""
    message = {folded(str(k)): x for k, x in given.items() if x is not None} if isinstance(given, Mapping) else {}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or (content is None and "tool_calls" in message)):
        raise Error('Each message needs a "role" and a "content" of text.')
    if (role := _ROLES.get(folded(role), folded(role))) not in _KNOWN_ROLES:
        raise Error(f"The role {role!r} is none of {', '.join(_KNOWN_ROLES)}.")
    return message | {"role": role, "content": content or ""}


def _encoded(
    messages: Sequence[Message], tools: Any, template: ChatTemplate, vocabulary: Vocabulary, special: set[int]
) -> Encoded:
    text = template.render(messages, tools)
    tokens = vocabulary.tokenizer.encode(text, add_special_tokens=False)
    ids, (starts, ends) = np.array(tokens.ids), np.array(tokens.offsets).reshape(-1, 2).T
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise Error("It has no turn of the assistant, so there is nothing to learn.")
    learnt = np.zeros(len(ids), bool)
    for index in answers:
        start, end = _span(messages, index, text, template, tools)
        first, last = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end, "left")
        # The model must also learn to end its turn.
        while last < len(ids) and ids[last] not in special and not text[starts[last] : ends[last]].strip():
            last += 1
        learnt[first : last + (last < len(ids) and ids[last] in special)] = True
        if first >= vocabulary.limit:
            break
    labels = np.where(learnt, ids, IGNORED_LABEL)
    return Encoded(ids[: vocabulary.limit], labels=labels[: vocabulary.limit], cut=len(ids) > vocabulary.limit)


def _span(messages: Sequence[Message], index: int, text: str, template: ChatTemplate, tools: Any) -> tuple[int, int]:
    """What changes in the text when one turn is replaced. Its start alone may render differently, so it is no guide."""
    marked = template.render(
        [*messages[:index], {"role": "assistant", "content": _MARKER}, *messages[index + 1 :]], tools
    )
    before, found, after = marked.partition(_MARKER)
    if not found:
        raise Error("The model's chat template leaves the assistant's turn out.")
    start = _shared_start(before, text)
    return start, len(text) - _shared_start(after[::-1], text[start:][::-1])


def _shared_start(*texts: str) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 - by character, as is meant here
