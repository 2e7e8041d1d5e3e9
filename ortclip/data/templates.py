"""A model's chat template. It comes from a stranger, so it runs in Jinja's sandbox, with limits on time and size."""

import json
import re
import time
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from typing import Any

from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ortclip.data.tokens import Vocabulary
from ortclip.errors import Error, first_line

_MOST_SECONDS = 5
_MOST_CHARACTERS = 2**23
# Not today's, or a run could not be resumed tomorrow.
_DATE = datetime(2025, 1, 1)
# A tag of transformers that only marks the assistant's text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))
    deadline = 0.0

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() > self.deadline:
            raise TimeoutError(f"it ran for more than {_MOST_SECONDS} s")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        first, second = (len(x) if isinstance(x, Sized) else abs(x) for x in (left, right))
        if operator == "**" or first * second > _MOST_CHARACTERS:
            raise OverflowError("it computes something too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        source = vocabulary.beside.text("chat_template.jinja") or vocabulary.settings.get("chat_template")
        if isinstance(source, list):
            source = next(
                (x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), None
            )
        if not isinstance(source, str):
            raise Error("holds chats, but the model has no chat template. Put a chat_template.jinja beside it.")
        self._sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False, **options})
        names = {
            **vocabulary.special,
            "raise_exception": _refuse,
            "strftime_now": _DATE.strftime,
            "_tick": time.monotonic,
        }
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        try:
            tree = self._sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):  # only a call looks at the clock
                tick = nodes.Call(nodes.Name("_tick", "load"), [], [], None, None)
                loop.body.insert(0, nodes.ExprStmt(tick).set_lineno(loop.lineno))
            tree.set_environment(self._sandbox)
            self._template = self._sandbox.from_string(tree, names)
        except Exception as error:  # Jinja's, or Python's on the code that Jinja makes
            raise Error(f"holds chats, but the model's chat template is not valid ({first_line(error)}).") from error

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> str:
        self._sandbox.deadline = time.monotonic() + _MOST_SECONDS
        parts, size = [], 0
        try:
            for part in self._template.generate(messages=messages, tools=tools, add_generation_prompt=False):
                parts.append(part)
                if (size := size + len(part)) > _MOST_CHARACTERS:
                    raise OverflowError("its text is too long")
        except Exception as error:  # a template can raise anything
            raise Error(f"The model's chat template refuses it: {first_line(error)}.") from error
        return "".join(parts)


def _refuse(message: str) -> None:
    raise ValueError(message)
