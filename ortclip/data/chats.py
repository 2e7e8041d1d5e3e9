"""Chats through the model's template, with labels on the assistant's turns only."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortclip.data.messages import Message, as_message, chats_in
from ortclip.data.tables import Table
from ortclip.data.templates import render
from ortclip.data.texts import whole
from ortclip.data.tokens import Encoded
from ortclip.errors import Error, listing
from ortclip.format.signature import IGNORED_LABEL

# Two characters that no text has.
_MARKER = "\U0010fffd\U0010fffc"
_MARKED_TURN = {"role": "assistant", "content": _MARKER}
# The keys that hold what a turn says.
_SAID = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")


def encoded_chats(
    table: Table, names: Sequence[str], tokenizer: Any, limit: int, as_prompts: bool
) -> Iterator[list[Encoded]]:
    if not (tokenizer.chat_template and tokenizer.is_fast):
        raise Error(
            "holds chats, which need a tokenizer.json and a chat template. Put a chat_template.jinja beside it."
        )
    keys: set[str] = set()
    for column, chats in chats_in(table, names, as_prompts):
        rows = []
        for index, (messages, tools) in enumerate(chats):
            try:
                chat = Chat(list(map(as_message, messages)), tools, tokenizer)
                rows.append(chat.prompt(limit) if as_prompts else chat.encoded(limit))
            except Error as error:
                raise column.refusal(index, str(error)) from error
            keys.update(*chat.messages)
        yield whole(column, rows, limit) if as_prompts else rows
    if unread := sorted(key for key in keys - set(_SAID) if key not in str(tokenizer.chat_template)):
        table.notes.append(f"The chat template does not read the keys {listing(unread)} of the messages.")


class Chat:
    """A turn's place in the text is what changes when the turn is replaced. Its start alone may render otherwise."""

    def __init__(self, messages: list[Message], tools: Any, tokenizer: Any) -> None:
        if messages[:1] == messages[1:2] != [] and messages[0]["role"] == "system":  # in its column, and in the chat
            del messages[0]
        self._learnt = [index for index, message in enumerate(messages) if message.pop("weight")]
        self.messages, self._tools, self._tokenizer = messages, tools, tokenizer

    def prompt(self, limit: int) -> Encoded:
        """Up to where the assistant answers. An answer that the chat ends in is left out."""
        while self.messages and self.messages[-1]["role"] == "assistant":
            self.messages.pop()
        if not self.messages:
            raise Error("It has no turn to answer.")
        self._text = self._render(self.messages, self._tools)
        self._refuse_what_is_dropped()
        text = self._render(self.messages, self._tools, add_generation_prompt=True)
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Encoded(ids, cut=len(ids) > limit)

    def encoded(self, limit: int) -> Encoded:
        if not self._learnt:
            raise Error("It has no turn of the assistant with a weight of 1, so there is nothing to learn.")
        if any(self.messages[index]["role"] != "assistant" for index in self._learnt):
            raise Error('Only the turns of the assistant are learnt, so no other can have a "weight" of 1.')
        self._text = self._render(self.messages, self._tools)
        self._refuse_what_is_dropped()
        tokens = self._tokenizer(self._text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, ends) = np.array(tokens["input_ids"]), np.array(tokens["offset_mapping"]).reshape(-1, 2).T
        is_mark = np.isin(ids, list(self._tokenizer.added_tokens_decoder))
        kept = slice(-limit, None) if self._tokenizer.truncation_side == "left" else slice(limit)
        closing = self._render([*self.messages[: self._learnt[0]], _MARKED_TURN], self._tools).partition(_MARKER)[2]
        learnt = np.zeros(len(ids), bool)
        for index in self._learnt:
            start, end = self._span(index)
            # The model must also learn to end its turn: with what the template closes one, or else with the next mark.
            rest = self._text[end:]
            ending = rest[: _shared_start(closing.rstrip(), rest)]
            if ending != closing.rstrip():  # the rest closes only the whole chat, and may begin like the next turn
                ending = re.sub(r"(?<=\S)\s+\S*$", "", ending)
            closed = end + max(len(ending), len(rest) - len(rest.lstrip()))
            learnt[(ends > start) & (starts < end)] = True
            for place in range(np.searchsorted(starts, end), len(ids)):
                learnt[place] = starts[place] < closed or (is_mark[place] and not closing.strip())
                if not learnt[place] or (is_mark[place] and self._text[starts[place] : ends[place]].strip()):
                    break
        if not (closing or self._tokenizer.eos_token is None or self._text.endswith(self._tokenizer.eos_token)):
            ids, learnt = np.append(ids, self._tokenizer.eos_token_id), np.append(learnt, learnt[-1])
        return Encoded(ids[kept], labels=np.where(learnt, ids, IGNORED_LABEL)[kept], cut=len(ids) > limit)

    def _span(self, index: int) -> tuple[int, int]:
        text, later = self._text, self.messages[index + 1 :]
        has_results = bool(later) and "tool_calls" in self.messages[index]
        # A tool's result may render in another way once the call is gone.
        if has_results and text.startswith(head := self._render(self.messages[: index + 1], self._tools).rstrip()):
            text, later = head, []
        marked = self._render([*self.messages[:index], _MARKED_TURN, *later], self._tools)
        before, found, after = (marked if text is self._text else marked.rstrip()).partition(_MARKER)
        if not found:
            raise Error("The model's chat template leaves the assistant's turn out.")
        start = _shared_start(before, text)
        end = len(text) - _shared_start(after[::-1], text[start:][::-1])
        if index and start < len(before):  # the template wraps it, as in <think>, which the model must open itself
            prompt = self._render(self.messages[:index], self._tools, add_generation_prompt=True)
            if text[:start].startswith(prompt) and prompt != self._render(self.messages[:index], self._tools):
                start = len(prompt)
        if has_results and later:
            changed = [*self.messages[: index + 1], later[0] | {"content": _MARKER}, *later[1:]]
            if _shared_start(self._render(changed, self._tools), text) < end:
                raise Error("The model's chat template does not keep a tool call apart from its result.")
        return start, end

    def _refuse_what_is_dropped(self) -> None:
        text = "".join(self._text.split())
        if self._tools and self._render(self.messages, None) == self._text:
            raise Error("The model's chat template leaves the tools out. Give it one that renders them.")
        for index, message in enumerate(self.messages):
            for key in (key for key in _SAID if str(message.get(key, "")).strip()):
                # The same words may be elsewhere in the chat, so the text must also change without them.
                without = {name: x for name, x in message.items() if name != key} | (
                    {key: ""} if key == "content" else {}
                )
                is_unread = self._renders_alike([*self.messages[:index], without, *self.messages[index + 1 :]])
                if is_unread or not all(any(form in text for form in _forms(x)) for x in _strings(message[key])):
                    raise Error(
                        f"The model's chat template drops some of the {key!r} of turn {index + 1}. "
                        "Give it a template that renders all of it, or take that out of the data."
                    )

    def _renders_alike(self, messages: list[Message]) -> bool:
        try:
            return self._render(messages, self._tools) == self._text
        except Error:
            return False

    def _render(self, messages: list[Message], tools: Any, **options: bool) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
        except ValueError as error:
            raise Error("The model has several chat templates, and none is the default.") from error
        return render(template, messages, tools=tools, **options, **self._tokenizer.special_tokens_map)


def _strings(value: Any) -> Iterator[str]:
    """What must show in the text. A template may leave out the id and the type of a tool call."""
    if isinstance(value, dict | list):
        inner = [x for key, x in value.items() if key not in ("id", "type")] if isinstance(value, dict) else value
        yield from (text for x in inner for text in _strings(x))
    elif isinstance(value, str):
        yield value


def _forms(text: str) -> list[str]:
    """A string as a template may write it, without spaces."""
    quoted = (repr(text), json.dumps(text), json.dumps(text, ensure_ascii=False))
    return ["".join(form.split()) for form in (text, *(x[1:-1] for x in quoted))]


def _shared_start(*texts: str) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 - by character, as is meant here
