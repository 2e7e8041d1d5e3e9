"""Checks ortclip on a GPU, and then times it beside PyTorch (Linux only). It downloads nothing.

    python tools/gpu_benchmark [--only check | speed] [--precision fp16 | bf16] [--tiles SIZES ...] [WORKLOAD ...]

It needs ortclip with its GPU extra, transformers, a PyTorch for the same GPU, and that GPU to itself.
`--tiny` needs no GPU: it runs small models on the CPU, or with TRITON_INTERPRET=1 in Triton's interpreter.
The tables, and the time of each kernel, are saved in the folder of --output as they come.
It exits with 1 if a kernel or a step is wrong or does not run. A missed goal is only printed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "benchmark"))

import torch
from agreement import check
from models import WORKLOADS
from place import Place
from report import Report
from speed import CONTENDERS, compare, contend
from tiles import trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"to time, of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--only", choices=["check", "speed"])
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp16", help="of the timed steps")
    parser.add_argument("--tiles", action="append", type=trial, default=[], help=trial.__doc__)
    parser.add_argument("--against", nargs="*", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    place = Place(options.tiny)
    if not set(options.workloads) <= WORKLOADS.keys():
        parser.error(f"the workloads are {', '.join(WORKLOADS)}")
    if not place.tiny and (place.interpreted or not torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU, or TRITON_INTERPRET is set. Only --tiny runs without one.")
    if options.serve:
        return contend(options.serve, options.workloads[0], options.precision, place, options.output)

    options.output.mkdir(parents=True, exist_ok=True)
    (report := Report(options.output)).line(str(place))
    with tempfile.TemporaryDirectory() as folder:
        # With an empty cache, each generated kernel is held to its body before its first use.
        os.environ.update(XDG_CACHE_HOME=folder, TRITON_CACHE_DIR=str(Path(folder, "triton")))
        passed = options.only == "speed" or check(place, report)
        if options.only != "check":
            names = ["ortclip", *options.tiles, *options.against]
            passed &= compare(options.workloads or list(WORKLOADS), names, options.precision, place, report)
    sys.exit(None if passed else "FAILED: see the rows above.")


if __name__ == "__main__":
    main()
