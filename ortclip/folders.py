"""Writes a model's folder, under the rules for files. It changes in one step, so that no kill leaves a mixture.

What else the folder holds is kept, but for the writer's own earlier files, which a manifest lists.
"""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ortclip.errors import Error, listing
from ortclip.files import MANIFEST, PathLike, fingerprint, flush, followed, staging_prefix, writing

_WORKING_FOLDER, _EXCHANGE = -100, 2  # renameat2's AT_FDCWD and RENAME_EXCHANGE


def check_folder(folder: Path, names: Collection[str], inputs: Collection[PathLike]) -> set[str]:
    """Refuses a folder that cannot take the files `names`. Returns the files that it would lose."""
    try:
        earlier = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        earlier = {}
    own = {
        name for name, mark in earlier.items() if os.path.isfile(folder / name) and fingerprint(folder / name) == mark
    }
    lost = own | {name for name in names if os.path.lexists(folder / name)}
    for file in (folder / name for name in sorted(lost)):
        if file.exists() and any(os.path.exists(source) and file.samefile(source) for source in inputs):
            raise Error(f"{file}: is also an input and would be overwritten. Choose another folder.")
        if file.is_dir() or (file.parent != folder and file.parent.is_symlink()):
            raise Error(f"{file}: is a folder, or lies behind a link. Move it away, or choose another folder.")
    if lost and not earlier and not any(name.endswith(".onnx") for name in lost):
        raise Error(f"{folder}: is no model's folder, and would lose {listing(sorted(lost))}. Choose another folder.")
    if lost and _is_pinned(folder):
        raise Error(f"{folder}: holds a model, and cannot be replaced in one step from here. Name a folder inside it.")
    return lost


@contextmanager
def staged_folder(folder: Path, fill: Callable[[Path], None], inputs: Collection[PathLike]) -> Iterator[Path]:
    """Yields the stand-in for `folder` that `fill` has written, before it moves into place."""
    target, is_pinned = followed(folder), _is_pinned(folder)
    place = target if is_pinned else target.parent
    with writing(folder), tempfile.TemporaryDirectory(dir=place, prefix=staging_prefix(folder)) as staging:
        (new := Path(staging, "new")).mkdir()
        fill(new)
        marks = {
            file.relative_to(new).as_posix(): fingerprint(file) for file in sorted(new.rglob("*")) if file.is_file()
        }
        (new / MANIFEST).write_text(json.dumps(marks, indent=2))
        lost = check_folder(folder, marks, inputs) | {MANIFEST}
        for path in (*new.rglob("*"), new):
            flush(path)
        yield new
        if is_pinned:  # nothing is replaced, and there is no model until the last file has come
            for name in sorted((*marks, MANIFEST), key=lambda name: name.endswith(".onnx")):
                os.renames(new / name, target / name)
        elif target.exists():
            _carry_over(target, new, lost)
            _exchange(new, target)
        else:
            new.rename(target)
        flush(place)


def _is_pinned(folder: Path) -> bool:
    """Whether it cannot move, or would take the working folder with it."""
    target = followed(folder)
    is_in_use = Path.cwd().is_relative_to(target)
    return target.is_dir() and (is_in_use or os.path.ismount(target) or not os.access(target.parent, os.W_OK))


def _carry_over(old: Path, new: Path, lost: Collection[str]) -> None:
    """By hard links, so that the old folder stays whole, and an open log goes on."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # the file system has none
            shutil.copy2(source, target)

    def ignored(place: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(place, name).relative_to(old).as_posix() in lost]

    for name in (name for name in lost if (new / name).is_file() and (old / name).is_file()):
        shutil.copymode(old / name, new / name)
    shutil.copytree(old, new, symlinks=True, ignore=ignored, copy_function=link, dirs_exist_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """Linux does it at once. Elsewhere, a kill between two renames leaves the old folder whole, beside its name."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 and not renameat2(_WORKING_FOLDER, os.fsencode(new), _WORKING_FOLDER, os.fsencode(old), _EXCHANGE):
        return
    aside = old.rename(old.with_name(f"{old.name}.replaced-{os.getpid()}"))
    try:
        new.rename(old)
    finally:
        aside.rename(new if old.exists() else old)
