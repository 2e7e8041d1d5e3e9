"""What each generated kernel of a step is, once Triton has compiled it for an H100. gpu_counts.py prints this."""

import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx_ir as ir
import triton

from ortclip.backends.gpu.codegen import Launch, launches_of
from ortclip.backends.gpu.compiler import Target, compiled
from ortclip.backends.gpu.fuse import planned
from ortclip.backends.gpu.schedule.loops import Shape
from ortclip.backends.gpu.schedule.scheduler import LoopRegion
from ortclip.backends.gpu.source_lines import Pointer
from ortclip.fusion.canonical.trace import value_of, volume
from ortclip.graph.builder import NAMESPACE

H100, SHARED_BYTES = Target("cuda", 90), 227 << 10
Sizes = Mapping[Hashable, int]


def kernel_counts(model: ir.Model, sizes: Sizes, matching: str) -> list[dict[str, Any]]:
    """A row for each distinct kernel whose kind or layer has this pattern, with what all its launches move."""
    launches = [
        (region, list(ways)) for region in planned(model, carries_state=True)[1] for ways in launches_of(region)
    ]
    rows: dict[Hashable, tuple[list[Launch], dict[str, Any]]] = {}
    for region, ways in launches:
        about = {"kind": kind_of(ways[0]), "layer": layer_of(region)}
        if re.search(matching, " ".join(about.values())):
            row = rows.setdefault(ways[0].kernel, (ways, about | {"launches": 0, "MB moved": 0.0}))[1]
            row["launches"] += 1
            row["MB moved"] = round(row["MB moved"] + bytes_moved(ways[0], sizes) / 1e6, 1)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda pair: compiled_counts(pair[0], sizes) | pair[1], rows.values()))


def kind_of(launch: Launch) -> str:
    loop = launch.work[0].loop
    if launch.room is not None or loop.shape is not Shape.TILES:
        return "many" if launch.room else loop.shape.name.lower()
    return "attention" if any(x.op == "matmul" for x in loop.expressions()) else "convolution"


def layer_of(region: LoopRegion) -> str:
    """The name that most of its nodes have in the step."""
    names = Counter(node.metadata_props[NAMESPACE] for node in region.nodes if node.op_type != "Constant")
    return names.most_common(1)[0][0]


def bytes_moved(launch: Launch, sizes: Sizes) -> int:
    """A reduction reads a tensor again in each pass. The tiles that a matmul reads again are left to the cache."""
    total, passes = 0, launch.kernel.source.split("    for ")[1:]
    for work in launch.work:
        for index, x in enumerate(work.arguments):
            if isinstance(x, Pointer):
                reads = sum(f"tl.load(tensor{index} " in lines for lines in passes)
                times = 1 if launch.room or work.loop.shape is Shape.TILES else max(reads, 1)
                total += times * value_of(volume(x.tensor), sizes) * int(x.tensor.dtype.itemsize)
    return total


def compiled_counts(ways: list[Launch], sizes: Sizes) -> dict[str, Any]:
    for launch in ways:
        if not (binary := compiled(launch.kernel, H100)).spills and binary.shared_bytes <= SHARED_BYTES:
            break
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.image)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", "--dump-resource-usage", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +([^;]+);", dump)}
    loops = list(inner_loops(code))
    return {
        "kernel": launch.kernel.name,
        "blocks": math.prod(-(-value_of(size, sizes) // tile) for size, tile in launch.grid()),
        "registers": int(re.findall(r"REG:(\d+)", dump)[0]),
        "spills": binary.spills,
        "loads by bytes": dict(sorted(Counter(map(load_width, filter(is_load, code.values()))).items())),
        "loop instructions": [len(loop) for loop in loops],
        "tensor cores": any(re.search(r"\bHG?MMA", text) for text in code.values()),
    }


def inner_loops(code: Mapping[int, str]) -> Iterator[list[str]]:
    """A loop ends in a branch backwards."""
    branches = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), end) for end, text in code.items())
    spans = [(int(found[1], 16), end) for found, end in branches if found and int(found[1], 16) < end]
    for start, end in spans:
        if not any(start <= other[0] and other[1] < end for other in spans):
            yield [text for at, text in code.items() if start <= at <= end]


def is_load(instruction: str) -> bool:
    return re.search(r"\bLDG(STS)?\.", instruction) is not None


def load_width(instruction: str) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128)\b", instruction)
    return int(bits[1]) // 8 if bits else 4
