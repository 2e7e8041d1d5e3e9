#!/usr/bin/env python3
"""Run a command with empty stand-ins for NVIDIA's or AMD's libraries, so that a GPU provider loads without a GPU.

    python tools/stand_ins.py SCRIPT.py [ARGUMENTS]

The Python must have onnxruntime-gpu (CUDA 13), onnxruntime-rocm or onnxruntime-migraphx; gcc and binutils are needed.
The real provider then makes sessions and partitions graphs, and its "device" memory is host memory that can be
copied. No kernel runs, so this says nothing about results or speed.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

VENDOR = re.compile(r"lib(cu|nv|hip|amd|roc|MIOpen|migraphx)")
COPY = "(void *to, void *from, size_t n, int kind) { memmove(to, from, n); host_waits += kind == 2; return 0; }"
WAIT = "() { host_waits++; return 0; }"
ALLOCATE = "(void **p, size_t n) { int failed = posix_memalign(p, 512, n); memset(*p, 0, n); return failed; }"
# By name without the vendor's prefix. Everything else returns 0, which is success.
BODIES = {
    "GetDeviceCount": "(int *n) { *n = 2; return 0; }",
    "GetDevice": "(int *n) { *n = device; return 0; }",
    "SetDevice": "(int n) { device = n; return 0; }",
    **dict.fromkeys(("Malloc", "MallocHost", "HostMalloc"), ALLOCATE),
    **dict.fromkeys(("Memcpy", "MemcpyAsync"), COPY),
    **dict.fromkeys(("StreamSynchronize", "DeviceSynchronize", "EventSynchronize"), WAIT),
    "StreamEndCapture": "(void *stream, void **graph) { *graph = malloc(1); return 0; }",
    "GraphInstantiate": "(void **executable) { *executable = malloc(1); return 0; }",
    "GraphLaunch": "() { graph_launches++; return 0; }",
    "MemGetInfo": "(size_t *a, size_t *b) { *a = *b = 1UL << 33; return 0; }",
    "StreamCreateWithFlags": "(void **stream) { *stream = malloc(1); return 0; }",
    # The warp size, the most threads in a block, the largest block and grid, and the major version.
    **dict.fromkeys(
        ("GetDeviceProperties", "GetDevicePropertiesR0600"),
        "(int *p) { memset(p, 0, 400); p[77] = 32; for (int i = 80; i < 87; i++) p[i] = 1024; p[90] = 8; return 0; }",
    ),
}
PREAMBLE = "#include <stdlib.h>\n#include <string.h>\nstatic int device;\n"
# Tests read these through ctypes.
COUNTERS = ("host_waits", "graph_launches")


def output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def add_imports(provider: Path, symbols: dict[str, dict[str, set[str]]]) -> None:
    """Adds the symbols that the provider takes from the vendor's libraries, by library and symbol version."""
    needed = [n for n in re.findall(r"NEEDED.*\[(\S+)\]", output("readelf", "-d", provider)) if VENDOR.match(n)]
    for library in needed:
        symbols.setdefault(library, defaultdict(set))
    library_of, library = {}, ""
    for kind, name in re.findall(r"(File|Name): (\S+)", output("readelf", "-V", "-W", provider)):
        if kind == "File":
            library = name
        else:
            library_of[name] = library
    for line in output("nm", "-D", "--undefined-only", provider).splitlines():
        kind, symbol = line.split()
        name, _, version = symbol.partition("@")
        if library_of.get(version) in symbols:
            symbols[library_of[version]][version].add(name)
        elif needed and not version and kind == "U" and name != "Provider_GetHost":
            symbols[needed[0]][""].add(name)


def build(providers: list[Path], folder: Path) -> None:
    symbols: dict[str, dict[str, set[str]]] = {}
    for provider in providers:
        add_imports(provider, symbols)
    source, script = folder / "stand_in.c", folder / "stand_in.map"
    for library, versions in symbols.items():
        names = {name for names in versions.values() for name in names}
        functions = (f"int {n}{BODIES.get(re.sub('^(cuda|hip)', '', n), '() { return 0; }')}" for n in names)
        source.write_text(f"{PREAMBLE}int {', '.join(COUNTERS)};\n" + "\n".join(functions))
        script.write_text("".join(f"{v} {{ global: {';'.join(n)}; }};\n" for v, n in versions.items() if v))
        flags = [f"-Wl,--version-script={script}"] if script.read_text() else []
        output(
            "gcc",
            "-shared",
            "-fPIC",
            "-Wl,-Bsymbolic",
            "-o",
            folder / library,
            source,
            f"-Wl,-soname,{library}",
            *flags,
        )


def main() -> int:
    spec = find_spec("onnxruntime")
    found = Path(spec.origin).parent.glob("capi/libonnxruntime_providers_*.so") if spec and spec.origin else ()
    providers = [path for path in found if not path.stem.endswith("shared")]
    if len(sys.argv) < 2 or not providers:
        sys.exit(__doc__)
    # The loader reads its search path at start-up, so the command runs in a child process.
    with tempfile.TemporaryDirectory() as folder:
        build(providers, Path(folder))
        environment = os.environ | {"LD_LIBRARY_PATH": folder}
        return subprocess.run([sys.executable, *sys.argv[1:]], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
