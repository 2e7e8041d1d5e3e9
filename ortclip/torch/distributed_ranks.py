"""The ranks of torch.distributed's default process group. Nothing that passes between them is pickled."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.runtime.ranks import Ranks

_T = TypeVar("_T")


class TorchRanks(Ranks):
    """Joins the group that the caller made, or else makes the one that torchrun's variables describe."""

    def __init__(self, on_gpu: bool) -> None:
        self._own_group = not dist.is_initialized()
        if self._own_group:
            if "RANK" not in os.environ:
                raise Error("There is no process group. Start the program with torchrun, or call init_process_group.")
            try:
                dist.init_process_group("nccl" if on_gpu else "gloo")  # on ROCm, "nccl" is RCCL
            except (RuntimeError, ValueError) as error:
                raise Error(f"The ranks could not meet: {first_line(error)}") from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._device = torch.device("cuda" if on_gpu else "cpu")

    def close(self) -> None:
        if self._own_group and dist.is_initialized():
            dist.destroy_process_group()

    def total(self, values: Sequence[float]) -> Sequence[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.sum_in_place([tensor])
        return tensor.tolist()

    def sum_in_place(self, buckets: Sequence[torch.Tensor]) -> None:
        with _communicating():
            for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
                work.wait()
            if self._device.type == "cuda":
                torch.cuda.synchronize()  # the runtime reads on a stream of its own

    def on_first(self, work: Callable[[], _T]) -> _T:
        outcome: dict[str, Any] = {}
        if self.rank == 0:
            try:
                outcome = {"result": work()}
            except Error as error:
                outcome = {"error": str(error)}
        text = json.dumps(outcome).encode()
        size = int(self.total([len(text) * (self.rank == 0)])[0])
        outcome = json.loads(self._broadcast(torch.tensor(list(text.ljust(size)), dtype=torch.uint8)).tobytes())
        if "error" in outcome:
            raise Error(outcome["error"])
        result: _T = outcome["result"]
        return result

    def from_first(self, array: Array) -> Array:
        """Rank 0's array of this shape and type."""
        return self._broadcast(torch.from_numpy(array.copy()))

    def _broadcast(self, tensor: torch.Tensor) -> Array:
        tensor = tensor.to(self._device)
        with _communicating():
            dist.broadcast(tensor, 0)
        return tensor.cpu().numpy()


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Error(f"Contact with another rank was lost. Resume from the checkpoint. ({first_line(error)})") from error
