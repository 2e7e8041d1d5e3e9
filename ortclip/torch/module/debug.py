"""ORTModule's debug options, under the names that onnxruntime-training gave them."""

import enum
from dataclasses import KW_ONLY, dataclass

from ortclip import validate
from ortclip.errors import Error
from ortclip.files import PathLike, as_path


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


@dataclass(frozen=True)
class DebugOptions:
    """`save_onnx` writes each graph, without weights, to `save_path` as `<onnx_prefix>_<graph>_<mode>.onnx`.

    `compare` runs PyTorch beside each new export, once, and leaves to PyTorch the operators that disagree with it.
    """

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""
    save_path: PathLike = ""
    _: KW_ONLY
    compare: bool = True

    def __post_init__(self) -> None:
        validate.instance("log_level", self.log_level, LogLevel)
        validate.flag("save_onnx", self.save_onnx)
        validate.flag("compare", self.compare)
        validate.instance("onnx_prefix", self.onnx_prefix, str)
        if self.save_onnx and not self.onnx_prefix.strip():
            raise Error("save_onnx needs an onnx_prefix, with which the files' names begin.")
        if self.save_onnx and not as_path(self.save_path).is_dir():
            raise Error(f"{self.save_path}: save_path is not a folder. Create it first.")
