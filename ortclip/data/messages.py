"""A table's chats as lists of messages, in the form that chat templates take."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from ortclip.data.tables import Column, Table, folded
from ortclip.data.texts import CHAT
from ortclip.errors import Error

Message: TypeAlias = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Other trainers' names for OpenAI's `weight`.
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask", "loss_weight")


def chats_in(
    table: Table, names: Sequence[str], as_prompts: bool
) -> Iterator[tuple[Column, list[tuple[list[Any], Any]]]]:
    """Pieces of (messages, tools). `names` is the column of messages, or those of a prompt and its completion."""
    system, tools = table.find("system") or table.find("system_prompt"), table.find("tools")
    said = ("user", "assistant") if len(names) > 1 else ("user" if as_prompts else None,)
    roles = [*(["system"] if system else []), *said]
    for piece in table.read(list(filter(None, (system, *names, tools)))):
        offered = piece.pop().objects() if tools else [None] * len(piece[0].rows)
        chats = [[turn for part in row for turn in part] for row in zip(*map(_turns, piece, roles), strict=True)]
        yield piece[-1], [(chat, _parsed(own) or None) for chat, own in zip(chats, offered, strict=True)]


def as_message(given: Any) -> Message:
    """A message with its weight, also from ShareGPT's `from` and `value`."""
    given = _parsed(given)
    message = {folded(str(k)): x for k, x in given.items() if x is not None} if isinstance(given, Mapping) else {}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or (content is None and "tool_calls" in message)):
        raise Error('Each message needs a "role" and a "content" of text.')
    if (role := _ROLES.get(folded(role), folded(role))) not in _KNOWN_ROLES:
        raise Error(f"The role {role!r} is none of {', '.join(_KNOWN_ROLES)}.")
    weight, *others = [message.pop(key) for key in _WEIGHTS if key in message] or [role == "assistant"]
    if weight not in (0, 1) or others or message.keys() & {"mask", "masked"}:
        raise Error('A turn is learnt or not. Say which with one key, "weight", of 1 or 0.')
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": role, "content": content or "", "weight": weight}


def _turns(column: Column, role: str | None) -> list[list[Any]]:
    """With a `role`, a cell may also be the text of one turn."""
    if role != "system":
        column.require_filled()
    if role is None or column.is_nested:
        cells = column.objects()
    else:
        cells = [_parsed(x) if x and CHAT.match(x) else x for x in column.texts().to_pylist()]
    is_text = [role is not None and isinstance(x, str) and not CHAT.match(x) for x in cells]
    chats = [[{"role": role, "content": x}] if text else x or [] for x, text in zip(cells, is_text, strict=True)]
    column.require([isinstance(chat, list) for chat in chats], "A chat is a list of messages, in JSON.")
    if role == "user":  # an answer inside a prompt is only context
        return [[turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in chat] for chat in chats]
    return chats


def _call(call: Any) -> Any:
    """OpenAI's logs hold the arguments as JSON in a string, which a template would encode a second time."""
    if not isinstance(call, dict):
        raise Error('A tool call is an object, with a "function" that has a "name" and "arguments".')
    parts = {"function": _call, "arguments": _parsed}
    return {key: parts[key](x) if key in parts else x for key, x in call.items()}


def _parsed(value: Any) -> Any:
    if isinstance(value, list):
        return [_parsed(x) if isinstance(x, str) else x for x in value]
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value
