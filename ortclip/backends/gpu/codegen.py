"""Codegen: from a region to the Triton source of its kernels, and what to launch them with."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ortclip.backends.gpu.arithmetic import TYPES
from ortclip.backends.gpu.loop_writer import LoopWriter
from ortclip.backends.gpu.schedule.loops import Kind, Loop
from ortclip.backends.gpu.schedule.scheduler import LoopRegion
from ortclip.backends.gpu.source_lines import KernelParameter, Pointer
from ortclip.backends.gpu.tuning import Tuning, among_many, power_of_two, tunings
from ortclip.fusion.canonical.trace import typical
from ortclip.graph.dims import Dim, product

_IMPORTS = """import triton
import triton.language as tl

from ortclip.backends.gpu import device_functions as device
"""
_NEVER = 2**62


@dataclass(frozen=True)
class TritonKernel:
    """A kernel's source, with all else that compiling takes. Layers of the same form have equal ones."""

    name: str
    source: str
    # Triton's type for each parameter, and whether it points to a multiple of 16 bytes.
    signature: tuple[tuple[str, bool], ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class Work:
    """One loop: its arguments, and how many programs it takes."""

    loop: Loop
    arguments: Sequence[Pointer | Dim]
    tile: int
    variant: int = 0

    @property
    def programs(self) -> int:
        """The number of programs, for a loop whose sizes are fixed."""
        return -(-typical(self.loop.rows) // self.tile) * self.loop.parts


@dataclass(frozen=True)
class Launch:
    kernel: TritonKernel
    work: Sequence[Work]
    # For several loops at once: how many the kernel's table has room for, and the words in each one's entry.
    room: tuple[int, int] | None = None

    def table(self) -> list[Pointer | Dim]:
        """Each loop's first program, and then for each its variant and its arguments."""
        slots, width = self.room or (0, 0)
        firsts = list(itertools.accumulate((work.programs for work in self.work), initial=0))[:-1]
        entries = ([work.variant, *work.arguments, *[0] * width][:width] for work in self.work)
        return [*[*firsts, *[_NEVER] * slots][:slots], *(word for entry in entries for word in entry)]

    def grid(self) -> list[tuple[Dim, int]]:
        """The number of programs is the product of these quotients, each rounded up."""
        if self.room is not None:
            return [(sum(work.programs for work in self.work), 1)]
        loop = self.work[0].loop
        return [(loop.rows, self.work[0].tile), (product([loop.batch, loop.parts]), 1)]


def launches_of(region: LoopRegion) -> list[Iterator[Launch]]:
    """For each launch that the region takes: the ways to do it, best first."""
    if region.kind is Kind.MANY:
        return [(_many(region.loops, attempt) for attempt in range(3))]
    return [map(_single, itertools.repeat(loop), tunings(loop)) for loop in region.loops]


def _single(loop: Loop, tuning: Tuning) -> Launch:
    writer = LoopWriter(loop, tuning)
    name = _name(loop.shape.name.lower(), writer.lines)
    parameters = writer.parameters
    source = _function(name, [p.name for p in parameters], ["program = tl.program_id(0)", *writer.lines])
    signature = tuple(("*" * isinstance(p.argument, Pointer) + TYPES[p.dtype][1], p.is_aligned) for p in parameters)
    kernel = TritonKernel(name, _IMPORTS + source, signature, tuning.warps, tuning.stages)
    return Launch(kernel, [Work(loop, [p.argument for p in parameters], tuning.rows)])


def _many(loops: Sequence[Loop], attempt: int) -> Launch:
    """A multi-tensor kernel. A program looks up its loop in a table, and calls the code that all such loops share."""
    variants: dict[tuple[tuple[str, ...], ...], int] = {}
    work = []
    for loop in loops:
        writer = LoopWriter(loop, tuning := among_many(loop, attempt), any_size=True)
        names, fetched = zip(*((p.name, _fetched(p, word)) for word, p in enumerate(writer.parameters, 1)), strict=True)
        variant = variants.setdefault((names, fetched, tuple(writer.lines)), len(variants))
        work.append(Work(loop, [p.argument for p in writer.parameters], tuning.rows, variant))
    slots, width = power_of_two(len(work)), 1 + max(len(entry.arguments) for entry in work)
    source = _IMPORTS
    lines = [
        "program = tl.program_id(0)",
        f"number = tl.sum((tl.load(table + tl.arange(0, {slots})) <= program).to(tl.int32), 0) - 1",
        "program -= tl.load(table + number).to(tl.int32)",
        f"entry = table + {slots} + number * {width}",
        "variant = tl.load(entry)",
    ]
    for (names, fetched, body), variant in variants.items():
        source += _function(f"variant{variant}", ["program", *names], body)
        lines += [f"if variant == {variant}:", f"    variant{variant}(program, {', '.join(fetched)})"]
    source += _function(name := _name("many", [source, *lines]), ["table"], lines)
    return Launch(TritonKernel(name, source, (("*i64", True),), tuning.warps, 1), work, (slots, width))


def _name(kind: str, lines: Sequence[str]) -> str:
    """A profiler tells kernels apart only by their names."""
    return f"ortclip_{kind}_{zlib.crc32(''.join(lines).encode()):08x}"


def _fetched(parameter: KernelParameter, word: int) -> str:
    dtype = TYPES[parameter.dtype][0]
    if not isinstance(parameter.argument, Pointer):
        return f"tl.load(entry + {word}).to({dtype})"
    pointer = f"tl.load(entry + {word}).to(tl.pointer_type({dtype}))"
    return f"tl.multiple_of({pointer}, 16)" if parameter.is_aligned else pointer


def _function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return f"\n\n@triton.jit\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
