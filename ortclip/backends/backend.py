"""What the rest of ortclip may know of an execution provider."""

import functools
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.rewrites import randomness
from ortclip.backends.rewrites.adapt import apply_rewrites, operators_lacking
from ortclip.backends.rewrites.fixed_sizes import require_fixed_sizes
from ortclip.backends.rewrites.operators import Operators
from ortclip.backends.rewrites.rounding import round_explicitly
from ortclip.backends.stream import Stream
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array
from ortclip.format.signature import METADATA_KEY
from ortclip.fusion.regions import Decision
from ortclip.graph.splice import Rewrite

# Runs a model on each of some feeds, and returns all its outputs. With the path of a library of custom operators, the
# model runs as it is on the session's device. With None, it runs on the CPU, with standard operators.
Run: TypeAlias = Callable[[ir.Model, Sequence[Mapping[str, Array]], str | None], list[list[Array]]]


class DeviceFault(Error):
    """The device itself cannot be trusted, so no other way of running on it would help."""


class _Refused(Error):
    """The user insists on kernels, and one cannot be had."""


@dataclass
class Fused:
    """A model as a backend has prepared it, and what it needs."""

    # It has no functions.
    model: ir.Model
    # The custom operators that it calls.
    library: str | None = None
    # Inputs K, with outputs K.next, that no checkpoint holds.
    state: dict[str, Array] = field(default_factory=dict)
    # More of those, each a 16-bit copy of the float32 state that it names.
    mirrors: dict[str, str] = field(default_factory=dict)
    # The initializers that the runtime has no reason to change, and so need not copy.
    read_in_place: Container[ir.Value] = ()
    disabled_optimizers: Sequence[str] = ()
    # Lives as long as the session.
    held: object = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a session asks of `Backend.prepare`."""

    threads: int | None
    # None takes kernels where there are some, and True insists.
    fused: bool | None
    # Whether the caller feeds each output K.next back as the input K, for added state too.
    carries_state: bool
    run: Run


@dataclass(frozen=True)
class Backend:
    # Also the name of its target, and of the extra that installs it.
    name: ClassVar[str]
    runtime_name: ClassVar[str]
    # The module that brings it, if it is no part of the runtime's wheel.
    plugin: ClassVar[str | None] = None
    # The package that brings the vendor's libraries from pip.
    vendor_package: ClassVar[str | None] = None
    # The command to run where it does not start.
    remedy: ClassVar[str | None] = None
    # What a user must know before trusting a check of it.
    remark: ClassVar[str | None] = None

    # What PyTorch calls its memory.
    device: ClassVar[str] = "cpu"
    several_devices: ClassVar[bool] = False
    # Whether a step keeps its reports on the device until they are read.
    defers_reports: ClassVar[bool] = True
    # Whether it runs nodes as they are written, so that the graph's order makes an update in place safe.
    in_place: ClassVar[bool] = True
    # Whether it takes initializers from the caller's memory.
    borrows_weights: ClassVar[bool] = False
    # Whether a run can return while the device still works.
    queues: ClassVar[bool] = False
    can_capture: ClassVar[bool] = False
    # It compiles a step once, with the sizes and the random numbers that it finds then.
    compiles: ClassVar[bool] = False
    # Of a tensor that one of the provider's own kernels reads or writes.
    most_elements: ClassVar[int | None] = None

    operators: ClassVar[Operators | None] = None
    rewrites: ClassVar[Sequence[Rewrite]] = ()
    # The 16-bit types that it would not round, or not load.
    emulated: ClassVar[Sequence[ir.DataType]] = ()

    disabled_optimizers: ClassVar[Sequence[str]] = ()

    # What the user chose. `capture` is None to replay a step as one graph where that is safe.
    device_id: int = 0
    capture: bool | None = False

    def by_name(self) -> "Backend":
        """The backend for a user who asks for this one, and not for whichever is best."""
        return self

    def prepare(self, model: ir.Model, request: Request) -> Fused:
        """The model that runs. The given one is only read."""
        if request.fused:
            raise Error(f"There are no fused kernels for {self.name}.")
        return Fused(copy := model.clone(), state=self.adapt_to_run(copy))

    def decisions(self, model: ir.Model) -> list[Decision]:
        """Which regions of a step would run as which kernel, and why others would not. This needs no device."""
        return []

    def has_fast_bfloat16(self, fused: bool | None) -> bool:
        """Whether its device multiplies bfloat16 itself. Raises Error if there is no device."""
        return False

    def session_options(self, fused: Fused) -> Mapping[str, object]:
        """Attributes of the runtime's SessionOptions, an enumeration by its member's name."""
        return {}

    def provider_options(self, model: ir.Model) -> dict[str, str]:
        return {"device_id": str(self.device_id)} if self.device_id else {}

    def stream(self, toolkit: str) -> Stream | None:
        """None unless its memory is a GPU's, with addresses. `toolkit` is the runtime's CUDA version, if it tells."""
        return None

    def memory(self, knows_vendors: bool) -> str:
        """What the runtime calls its memory."""
        return self.device

    @property
    def arena(self) -> str | None:
        """The runtime's name for a pool that holds blocks of just the sizes that it was asked for."""
        return None

    def captures_unasked(self, model: ir.Model, runtime_version: tuple[int, ...]) -> bool:
        """Whether a prepared model is certain to be replayed rightly."""
        return False

    def newest_opset(self, model: ir.Model) -> int | None:
        return None

    def adapt(self, model: ir.Model, *, replayed: bool = False) -> dict[str, Array]:
        """Rewrites the model for what the provider lacks or gets wrong, and returns the state that this adds.

        The result is still standard ONNX with the same numbers, so adapting it again is harmless.
        `replayed` says that the host may record one run and play it again, as CUDA graph capture does.
        """
        state = {}
        if self.compiles and METADATA_KEY in model.metadata_props:
            require_fixed_sizes(model, f"The target {self.name}")
        if (self.compiles or replayed) and randomness.draw_from_state(model):
            state[randomness.COUNTER] = np.zeros((), np.int64)
        self.rewrite(model)
        return state

    def rewrite(self, model: ir.Model) -> None:
        if self.emulated:
            round_explicitly(model, self.emulated)
        if self.rewrites:
            apply_rewrites(model, self.name, self.rewrites, self.operators, self.newest_opset(model))

    def adapt_to_run(self, model: ir.Model) -> dict[str, Array]:
        state = self.adapt(model, replayed=bool(self.capture))
        inline(model)
        return state

    def adapt_step(self, model: ir.Model, notes: list[str], *, fixed: bool) -> dict[str, Array]:
        """For `transform`, which says what was done. A step whose sizes were `fixed` is made fit for graph capture."""
        if self.compiles:
            require_fixed_sizes(model, f"The target {self.name}")
        if state := self.adapt(model, replayed=fixed and self.can_capture):
            notes.append(
                f"Random numbers come from the counter {randomness.COUNTER!r} in the state, which is their seed."
            )
        if slow := self.left_to_host(model):
            notes.append(f"On {self.name}, {listing(slow)} may run on the CPU, which is right but slow.")
        return state

    def left_to_host(self, model: ir.Model) -> list[str]:
        """The operators of an adapted model that the provider lacks, shape arithmetic aside."""
        return operators_lacking(model, self.operators) if self.operators else []

    def check_placement(self, on_device: int, on_host: Mapping[str, int]) -> None:
        """Is told where the runtime has put the nodes."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@contextmanager
def or_without(subject: str, request: Request) -> Iterator[None]:
    """The standard operators are always right, so no failure on the way to a kernel need stop a run."""
    try:
        yield
    except (_Refused, DeviceFault):
        raise
    except Exception as error:
        cause = first_line(error) if isinstance(error, Error) else f"{type(error).__name__}: {first_line(error)}"
        if request.fused:
            raise _Refused(f"{subject} cannot be used: {cause.removesuffix('.')}.") from error
        warn_once(f"{subject} cannot be used: {cause.removesuffix('.')}. Slower standard operators run instead.")


def inline(model: ir.Model) -> None:
    if model.functions:
        passes.InlinePass()(model)
        model.functions.clear()
    model.graph.sort()
