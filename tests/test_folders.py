"""A folder is the old one or the new one, wherever its writer is killed."""

import itertools
import os
import signal
import sys

import pytest

from ortclip import folders


def fill(new):
    for name in ("a.onnx", "b.onnx"):
        (new / name).write_text("new")


def old_folder(path):
    path.mkdir()
    for name in ("a.onnx", "b.onnx", "notes.txt"):
        (path / name).write_text("old")
    return path


def texts(folder):
    return [(folder / name).read_text() for name in ("a.onnx", "b.onnx", "notes.txt")]


def write_until_killed(folder, calls):
    """Returns whether the writer ended before it had made that many calls into Python's file functions."""

    def count(event, _):
        if event != "os.kill" and next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    counter = itertools.count()
    if not (child := os.fork()):
        try:
            sys.addaudithook(count)
            with folders.staged_folder(folder, fill, []):
                pass
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two folders at once")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_no_mixture(tmp_path):
    seen = []
    for calls in itertools.count():
        has_ended = write_until_killed(folder := old_folder(tmp_path / str(calls)), calls)
        seen.append(texts(folder))
        if has_ended:
            break
    assert [state for state, _ in itertools.groupby(seen)] == [["old"] * 3, ["new", "new", "old"]]


def test_other_systems_replace_it_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with folders.staged_folder(folder := old_folder(tmp_path / "model"), fill, []):
        assert texts(folder) == ["old"] * 3
    assert texts(folder) == ["new", "new", "old"] and list(tmp_path.iterdir()) == [folder]
