"""Renders chat templates with transformers, in a process of their own: a stranger's may take any time or memory."""

import atexit
import faulthandler
import functools
import json
import os
import subprocess
import sys
import threading
from datetime import datetime
from typing import Any
from unittest import mock

from ortclip.errors import Error, first_line

_MOST_SECONDS, _MOST_BYTES, _MOST_CHARACTERS = 5, 2**29, 2**23
_TURN = threading.Lock()


def render(template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    request = {"conversations": [messages], "chat_template": template, **variables}
    with _TURN:
        worker = _worker(os.getpid())
        assert worker.stdin is not None and worker.stdout is not None
        try:
            print(json.dumps([_MOST_SECONDS, request], default=str), file=worker.stdin, flush=True)
            text, problem = json.loads(worker.stdout.readline())
        except BaseException as error:  # after Ctrl-C too, or the next request would get this one's answer
            _worker.cache_clear()
            worker.kill()
            if not isinstance(error, OSError | ValueError):
                raise
            text, problem = "", f"it ran for more than {_MOST_SECONDS} s, or its process failed"
    if problem:
        raise Error(f"The model's chat template refuses it: {problem}.")
    return str(text)


@functools.cache
def _worker(parent: int) -> "subprocess.Popen[str]":
    """One for each process, since a fork must not share its parent's. It ends when its input does."""
    program = f"import sys; sys.path = sys.argv[1:]; import {__name__} as worker; worker.serve()"
    command, environment = [sys.executable, "-c", program, *sys.path], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    options: dict[str, Any] = {"env": environment, "start_new_session": True}  # out of reach of Ctrl-C
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, text=True, **options)
    atexit.register(worker.wait)
    atexit.register(worker.kill)
    return worker


def serve() -> None:
    sys.modules |= dict.fromkeys(["torch"])  # type: ignore[arg-type]  # it would take seconds, and most of the memory
    from transformers.utils import chat_template_utils

    if sys.platform == "linux":  # other systems do not enforce such a limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    # Not today's date, or a run could not be resumed tomorrow.
    mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2025, 1, 1))).start()
    for seconds, request in map(json.loads, sys.stdin):
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no turn of the interpreter
        try:
            text = chat_template_utils.render_jinja_template(**request)[0][0]
            answer = (text, "") if len(text) <= _MOST_CHARACTERS else ("", "its text is too long")
        except Exception as error:  # a template can raise anything
            answer = "", "it takes too much memory" if isinstance(error, MemoryError) else first_line(error)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)
