"""Checks ortclip on a GPU, and then times it beside PyTorch (Linux only). It downloads nothing.

    python tools/gpu_benchmark [--only check | speed] [--precision fp16 | bf16] [WORKLOAD ...]

It needs ortclip with its GPU extra, transformers, a PyTorch for the same GPU, and that GPU to itself.
`--tiny` needs no GPU: it runs small models on the CPU, or with TRITON_INTERPRET=1 in Triton's interpreter.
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
from speed import CONTENDERS, compare
from turns import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"to time, of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--only", choices=["check", "speed"])
    parser.add_argument("--precision", choices=["fp16", "bf16"], default="fp16", help="of the timed steps")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--serve", choices=list(CONTENDERS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    place = Place(options.tiny)
    if not set(options.workloads) <= WORKLOADS.keys():
        parser.error(f"the workloads are {', '.join(WORKLOADS)}")
    if not place.tiny and (place.interpreted or not torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU, or TRITON_INTERPRET is set. Only --tiny runs without one.")
    if options.serve:
        return serve(CONTENDERS[options.serve](options.workloads[0], options.precision, place))

    print(place, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # With an empty cache, each generated kernel is held to its body before its first use.
        os.environ.update(XDG_CACHE_HOME=folder, TRITON_CACHE_DIR=str(Path(folder, "triton")))
        passed = options.only == "speed" or check(place)
        if options.only != "check":
            passed &= compare(options.workloads or list(WORKLOADS), options.precision, place, Path(folder))
    sys.exit(None if passed else "FAILED: see the rows above.")


if __name__ == "__main__":
    main()
