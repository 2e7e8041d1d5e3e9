"""Other tile sizes than those of ortclip/backends/gpu/tuning.py, to time beside them."""

import argparse
import re

from ortclip.backends.gpu import tuning
from ortclip.backends.gpu.schedule.loops import Loop, Shape

KINDS = ("attention", "convolution", "columns", "rows", "map")


def trial(text: str) -> str:
    """Such as attention=128x64x8x3,map=2048x1x4x1: for each kind of kernel its rows, columns, warps and stages."""
    if not all(re.fullmatch(rf"({'|'.join(KINDS)})=\d+(x\d+){{3}}", part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"write KIND=ROWSxCOLUMNSxWARPSxSTAGES, with a kind of {', '.join(KINDS)}")
    return text


def prefer(text: str) -> None:
    parts, usual = (part.split("=") for part in text.split(",")), tuning.preferred
    wanted = {kind: tuning.Tuning(*map(int, sizes.split("x"))) for kind, sizes in parts}

    def preferred(loop: Loop) -> tuning.Tuning:
        is_attention = any(x.op == "matmul" for x in loop.expressions())
        kind = KINDS[not is_attention] if loop.shape is Shape.TILES else loop.shape.name.lower()
        return wanted.get(kind) or usual(loop)

    tuning.preferred = preferred
