"""Where the benchmark runs: on the first GPU, or with tiny models on the CPU."""

import os
from dataclasses import dataclass

import torch

import ortclip


@dataclass(frozen=True)
class Place:
    tiny: bool

    @property
    def interpreted(self) -> bool:
        return os.environ.get("TRITON_INTERPRET") == "1"

    @property
    def device(self) -> str:
        """PyTorch's, which calls AMD's GPUs "cuda" too."""
        return "cpu" if self.tiny else "cuda"

    @property
    def provider(self) -> str:
        if self.tiny and not self.interpreted:
            return "cpu"
        return "rocm" if torch.version.hip and not self.tiny else "cuda"

    def synchronize(self) -> None:
        """Waits for every stream of this process, ONNX Runtime's included."""
        torch.get_device_module(self.device).synchronize()

    def free_megabytes(self) -> float:
        """Of the whole device, as its driver counts."""
        return 0 if self.tiny else torch.cuda.mem_get_info()[0] / 2**20

    def __str__(self) -> str:
        where = "no GPU, so the times mean nothing" if self.tiny else torch.cuda.get_device_name()
        return f"ortclip {ortclip.__version__} on {self.provider}, PyTorch {torch.__version__}: {where}"
