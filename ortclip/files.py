"""Writing files so that a failure leaves the old ones whole, and reading tensor files with clear errors."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ortclip.errors import Error, first_line

PathLike: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = NDArray[Any]


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise Error(f"Expected a file name, not {path!r}.")
    return Path(path)


def existing_file(path: object) -> Path:
    found = as_path(path)
    if not os.path.isfile(found):
        raise Error(f"{found}: {'is not a file' if os.path.exists(found) else 'no such file'}.")
    return found


def check_writable(path: PathLike, *inputs: PathLike) -> Path:
    """Refuses an output that cannot be written or that is one of `inputs`. Call it before long work."""
    output = as_path(path)
    if os.path.isdir(output):
        raise Error(f"{output}: is a folder. Give a file name.")
    if not os.path.isdir(output.parent):
        raise Error(f"{output}: the folder {output.parent} does not exist.")
    if os.path.exists(output) and any(os.path.exists(source) and output.samefile(source) for source in inputs):
        raise Error(f"{output}: is also an input and would be overwritten. Choose another name.")
    return output


@contextmanager
def staged(path: PathLike, *inputs: PathLike) -> Iterator[Path]:
    """Yields a stand-in for `path`. It and every file written beside it move into place once all are flushed.

    None does if any would replace one of `inputs`.
    """
    output = check_writable(path, *inputs)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=_staging_prefix(output)) as folder:
            yield Path(folder, output.name)
            written = sorted(Path(folder).iterdir(), key=lambda file: file.name == output.name)
            for file in written:
                check_writable(output.with_name(file.name), *inputs)
                _flush(file)
            for file in written:
                file.replace(output.with_name(file.name))
        if os.name == "posix":
            _flush(output.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{output}: cannot be written: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def prepare_output(path: Path) -> None:
    """Before long work: removes what killed attempts to write `path` left, and proves that its folder takes files."""
    for folder in path.parent.glob(f"{_staging_prefix(path)}*"):
        shutil.rmtree(folder, ignore_errors=True)
    with staged(path):
        pass


def _staging_prefix(output: Path) -> str:
    return f".ortclip-{zlib.crc32(os.fsencode(output.name)):08x}-"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(path: Path, tensors: Mapping[str, Array], metadata: dict[str, str]) -> None:
    # safetensors writes a transposed view with the wrong contents.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(contiguous, path, metadata)
    path.chmod(mode)  # safetensors makes its file private, whatever the umask


def read_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def read_metadata(path: PathLike) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    source = existing_file(path)
    try:
        with safetensors.safe_open(source, framework="numpy") as file:
            yield file
    except (OSError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise Error(f"{source}: is not a whole safetensors file ({first_line(error)}).") from error
