"""The ranks of torch.distributed's default process group. Nothing that passes between them is pickled."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.runtime.ranks import Ranks
from ortclip.torch.flat_buffer import Bucket

_T = TypeVar("_T")


class TorchRanks(Ranks):
    """Joins the group that the caller made, or else makes the one that torchrun's variables describe."""

    def __init__(self) -> None:
        self._own_group = not dist.is_initialized()
        if not self._own_group:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            raise Error("There is no process group. Start the program with torchrun, or call init_process_group.")

    def join(self, device: str) -> None:
        """Before any collective."""
        self._device = torch.device(device)
        if self._own_group:
            try:
                dist.init_process_group("gloo" if device == "cpu" else "nccl")  # on ROCm, "nccl" is RCCL
            except (RuntimeError, ValueError) as error:
                raise Error(f"The ranks could not meet: {first_line(error)}") from error

    def close(self) -> None:
        if self._own_group and dist.is_initialized():
            dist.destroy_process_group()

    def total(self, values: Sequence[float]) -> Sequence[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.reduce([Bucket(tensor)])
        return tensor.tolist()

    def reduce(self, buckets: Sequence[Bucket], op: Any = dist.ReduceOp.SUM) -> None:
        """For all ranks. A bucket with an owner is summed for that one alone, and is undefined on the rest."""
        shared = (dist.all_reduce(x, op, async_op=True) for x, owner in buckets if owner is None)
        self._complete(itertools.chain(shared, self._sums([(x, owner) for x, owner in buckets if owner is not None])))

    def publish(self, buckets: Iterable[Bucket]) -> None:
        """All ranks get each owner's elements."""
        self._complete(work for x, owner in buckets if owner is not None for work in self._copies(x, owner))

    def _sums(self, owned: Sequence[tuple[torch.Tensor, int]]) -> Iterator[Any]:
        """Gloo's own reduce and broadcast take twice as long as its plain messages."""
        if self._device.type != "cpu":
            yield from (dist.reduce(x, owner, async_op=True) for x, owner in owned)
            return
        yield from (dist.isend(x, owner) for x, owner in owned if owner != self.rank)
        mine = [x for x, owner in owned if owner == self.rank]
        arrival = torch.empty(max(map(len, mine), default=0))
        for x, sender in itertools.product(mine, self._others()):
            dist.recv(arrival[: len(x)], sender)
            x.add_(arrival[: len(x)])

    def _copies(self, x: torch.Tensor, owner: int) -> list[Any]:
        if self._device.type != "cpu":
            return [dist.broadcast(x, owner, async_op=True)]
        return [dist.isend(x, rank) for rank in self._others()] if owner == self.rank else [dist.irecv(x, owner)]

    def _others(self) -> list[int]:
        """Each starts at another, so that no rank has all of them waiting for it."""
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def wait(self) -> None:
        """For PyTorch's work on the device, since the runtime has a stream of its own."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _complete(self, started: Iterable[Any]) -> None:
        try:
            for work in list(started):
                work.wait()
            self.wait()
        except RuntimeError as error:
            problem = first_line(error)
            raise Error(f"Contact with another rank was lost. Resume from the checkpoint. ({problem})") from error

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
        """Rank 0's array of this shape and type. It may overwrite this one."""
        return self._broadcast(torch.from_numpy(np.require(array, requirements=["C", "W"])))

    def _broadcast(self, tensor: torch.Tensor) -> Array:
        self.publish([Bucket(tensor := tensor.to(self._device), 0)])
        return tensor.cpu().numpy()
