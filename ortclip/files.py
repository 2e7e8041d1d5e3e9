"""The one way to write a file.

A file is replaced only if the user named it as the output, or if it is the writer's own earlier work.
A failure leaves the old files whole.
"""

import filecmp
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ortclip.errors import Error, first_line

PathLike: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = NDArray[Any]

MODEL, STATE, LOG = "an ONNX model", "a safetensors file", "a log"
FOLDER = "a model's folder"
# In a folder that ortclip wrote: the name and the fingerprint of each of its files.
MANIFEST = ".ortclip.json"
# What a name promises. A file of one kind is not written under the name of another.
_PROMISES = {
    **dict.fromkeys((".onnx", ".onnxtxt", ".onnxtext"), MODEL),
    **dict.fromkeys((".json", ".jsonl", ".log"), LOG),
    **dict.fromkeys((".npy", ".npz"), "NumPy's arrays"),
    **dict.fromkeys((".png", ".svg", ".pdf"), "a picture"),
    ".safetensors": STATE,
    ".toml": "a file of options",
    ".py": "a program",
}
# Windows can neither replace nor remove a file that is mapped into memory.
REPLACES_MAPPED_FILES = os.name == "posix"
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Claim:
    """What a writer is about to write, and what that may replace."""

    kind: str | None = None
    # Whether the user gave the name. A default name gives no right to the file that has it.
    named: bool = True
    # Whether a file that nobody named is this writer's own earlier work.
    made: Callable[[Path], bool] = lambda _: False
    remedy: str = "Move it away, or choose another name for the output."

    def refusal(self, path: Path) -> Error:
        return Error(f"{path}: exists already, and was not named as the output. {self.remedy}")


_NAMED = Claim()


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise Error(f"Expected a file name, not {path!r}.")
    return Path(path)


def model_kind(output: PathLike) -> str:
    """A folder if the name ends in a slash, which a `Path` drops, or if it is one already."""
    return FOLDER if os.path.isdir(as_path(output)) or os.fspath(output).endswith(("/", os.sep)) else MODEL


def existing_file(path: object) -> Path:
    found = as_path(path)
    if not os.path.isfile(found):
        raise Error(f"{found}: {'is not a file' if os.path.exists(found) else 'no such file'}.")
    return found


def check_writable(path: PathLike, *inputs: PathLike, claim: Claim = _NAMED) -> Path:
    """Refuses an output that cannot be written, is one of `inputs`, or is somebody else's. Call it before long work."""
    output = _checked_name(path, inputs, claim.kind)
    if os.path.exists(output) and not (claim.named or claim.made(output)):
        raise claim.refusal(output)
    return output


@contextmanager
def staged(path: PathLike, *inputs: PathLike, claim: Claim = _NAMED) -> Iterator[Path]:
    """Yields a stand-in for `path`. It and every file written beside it move into place once all are flushed.

    None does if any would replace one of `inputs`, or a file that `claim` does not cover.
    """
    output = _checked_name(path, inputs, claim.kind)
    with writing(output), ExitStack() as folders:

        def stand_in_for(file: Path) -> Path:
            place, prefix = followed(file).parent, staging_prefix(output)
            return Path(folders.enter_context(tempfile.TemporaryDirectory(dir=place, prefix=prefix)), file.name)

        stand_in = stand_in_for(output)
        yield stand_in
        moves = []
        for new in sorted(stand_in.parent.iterdir(), key=lambda file: file == stand_in):
            old = _checked_name(output.with_name(new.name), inputs, None)
            if old.exists() and not _may_replace(old, new, output, claim):
                raise claim.refusal(old)
            if followed(old).parent != followed(output).parent:  # a link may lead to another disk
                new = Path(shutil.move(new, stand_in_for(old)))
            flush(new)
            moves.append((new, old))
        for new, old in moves:
            move_into_place(new, old)


def move_into_place(new: Path, output: Path) -> None:
    """Follows a link, and keeps the permissions of the file that it replaces. `new` is flushed, and on its disk."""
    with writing(output):
        if (target := followed(output)).exists():
            if os.name == "posix":
                with suppress(PermissionError):  # only a member of the group may
                    os.chown(new, target.stat().st_uid if os.geteuid() == 0 else -1, target.stat().st_gid)
            shutil.copymode(target, new)
        new.replace(target)
        flush(target.parent)


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keeps other runs from an output. It also proves that the folder takes files, and clears what kills left there."""
    import filelock  # slow to import, and only a run needs it

    marker = beside(path, "lock")
    lock = filelock.FileLock(marker, blocking=False, thread_local=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise Error(f"{path}: is in use by another run. Wait for that one, or choose another name.") from error
    try:
        for folder in marker.parent.glob(f"{staging_prefix(path)}*"):
            shutil.rmtree(folder, ignore_errors=True)
        yield
    finally:
        with suppress(OSError):  # while it is held, or the next holder's marker could go
            marker.unlink()
        lock.release()


def beside(path: Path, purpose: str) -> Path:
    """A hidden name on the disk of `path`, which is the same through any link to it."""
    target = followed(path)
    return target.with_name(f".ortclip.{zlib.crc32(os.fsencode(target.name)):08x}.{purpose}")


def fingerprint(path: Path) -> str:
    """The size and the CRC-32 of a file, or of a folder's manifest. Empty if it cannot be read."""
    crc = 0
    try:
        with (path / MANIFEST if path.is_dir() else path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
            return f"{file.tell()}-{crc:08x}"
    except OSError:
        return ""


def _checked_name(path: PathLike, inputs: tuple[PathLike, ...], kind: str | None) -> Path:
    output = as_path(path)
    if kind == FOLDER and os.path.exists(output) and not os.path.isdir(output):
        raise Error(f"{output}: is a file, so it cannot be a folder. Move it away, or choose another name.")
    if kind != FOLDER and os.path.exists(output) and not os.path.isfile(output):
        raise Error(f"{output}: is a {'folder' if os.path.isdir(output) else 'device or a pipe'}. Give a file name.")
    for folder in (output.parent, followed(output).parent):
        if not os.path.isdir(folder):
            raise Error(f"{output}: the folder {folder} does not exist.")
    if os.path.exists(output) and any(os.path.exists(source) and output.samefile(source) for source in inputs):
        raise Error(f"{output}: is also an input and would be overwritten. Choose another name.")
    if kind not in (None, FOLDER) and (promised := _PROMISES.get(output.suffix.lower(), kind)) != kind:
        raise Error(f"{output}: is a name for {promised}, and this is {kind}. Choose another suffix.")
    return output


def _may_replace(old: Path, new: Path, output: Path, claim: Claim) -> bool:
    if old == output and claim.named:
        return True
    its_data = old.name == f"{output.name}.data" and _mentions(output, old.name)
    return its_data or claim.made(old) or filecmp.cmp(old, new, shallow=False)


def _mentions(model: Path, name: str) -> bool:
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(os.fsencode(name)) >= 0
    except (OSError, ValueError):  # absent or empty
        return False


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{output}: cannot be written: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def staging_prefix(output: Path) -> str:
    return f".ortclip-{zlib.crc32(os.fsencode(output.name)):08x}-"


def flush(path: Path) -> None:
    if path.is_dir() and os.name != "posix":  # Windows does not open folders
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
