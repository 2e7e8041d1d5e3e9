#!/usr/bin/env python3
"""Run a script on ONNX Runtime's real CUDA provider without a GPU, and count the work that it queues.

    python tools/cuda_dry_run.py SCRIPT.py [ARGUMENTS]

    from cuda_dry_run import recorded      # in SCRIPT.py
    with recorded() as work:
        trainer.step(batch)
    print(work.summary(), work.commonest())

Needs onnxruntime-gpu (CUDA 13), gcc, binutils, and Triton for its copies of the vendors' headers. NVIDIA's libraries
are replaced by stand-ins, so all of the provider's host code runs: its checks of shapes and types, its allocator, its
choice of kernels. No kernel runs, so results are zeros and there is no timing. A host that touches device memory
crashes, as it would on a GPU.

HIP mirrors CUDA, so onnxruntime-rocm and onnxruntime-migraphx load on the same stand-ins. Their launches have no names.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
VENDOR = re.compile(r"lib(cu|nv|hip|amd|roc|MIOpen|migraphx)")
# Library calls that start work on the device.
QUEUES = re.compile(r"(?i)gemm|geam|LtMatmul$|scal_|copy_|Forward(Inference|Training)?$|(Reduce|Add)Tensor$|Execute$")
LAUNCHES = ("kernel", "library", "memset", "copy on_device")

# The names in each library, by symbol version.
Symbols = dict[str, dict[str, set[str]]]


def variable(name: str, kind: type = ctypes.c_size_t) -> ctypes.c_size_t:
    """One of the stand-ins' own, such as `dry_allocated`, `dry_pinned` and `dry_capacity`, which are in bytes."""
    return kind.in_dll(ctypes.CDLL("libdry.so"), name)


class Work(list[list[str]]):
    """One entry for each call, such as ["kernel", NAME, BLOCKS, THREADS] or ["copy", WAY, BYTES, SOURCE, STREAM]."""

    def summary(self) -> dict[str, int]:
        kinds = Counter(" ".join(call[:2]) if call[0] == "copy" else call[0] for call in self)
        launches = sum(kinds[kind] for kind in LAUNCHES)
        return {"launches": launches, **kinds, "device MiB": variable("dry_allocated").value >> 20}

    def commonest(self, count: int = 12) -> list[tuple[str, int]]:
        names = "\n".join(call[1] for call in self if call[0] in ("kernel", "library"))
        plain = subprocess.run(["c++filt", "-p"], input=names, capture_output=True, text=True, check=True).stdout
        return Counter(name.split("<")[0].split("::")[-1] for name in plain.splitlines()).most_common(count)


@contextmanager
def recorded() -> Iterator[Work]:
    library, work = ctypes.CDLL("libdry.so"), Work()
    with tempfile.NamedTemporaryFile("r") as log:
        library.dry_start(log.name.encode())
        try:
            yield work
        finally:
            library.dry_stop()
            work.extend(line.split() for line in log)


def output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def folder_of(package: str) -> Path:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else sys.exit(f"{package} is not installed.\n\n{__doc__}")


def add_imports(provider: Path, symbols: Symbols) -> None:
    """What the provider takes from the vendor's libraries."""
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


def wanted_symbols(providers: list[Path]) -> Symbols:
    symbols: Symbols = {}
    for provider in providers:
        add_imports(provider, symbols)

    def offer(library: str, pattern: bytes, source: Path) -> None:
        """For those who look a function up by its name."""
        versions = symbols.setdefault(library, defaultdict(set))
        versions[""] |= {name.decode() for name in re.findall(pattern, source.read_bytes())}.difference(
            *versions.values()
        )

    headers = folder_of("triton") / "backends"
    for library in list(symbols):
        if library.startswith("libamdhip64"):
            offer(library, rb"\bhip[A-Z]\w+(?=\()", headers / "amd/include/hip/hip_runtime_api.h")
        elif library.startswith("libcudart"):
            offer(library, rb"(?<=dry_)cuda[A-Z]\w+", SOURCE)
            offer("libcuda.so.1", rb"\bcu[A-Z]\w+", headers / "nvidia/include/cuda.h")
            offer("libcudnn.so.9", rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", next(p for p in providers if "cuda" in p.stem))
    return symbols


def build(providers: list[Path], folder: Path) -> None:
    output("gcc", "-shared", "-fPIC", "-O1", "-w", SOURCE, "-o", folder / "libdry.so")
    written = set(re.findall(r"\bdry_(\w+)\(", SOURCE.read_text()))

    def stand_in(name: str) -> str:
        for twin in (name, re.sub("^(_*)hip", r"\1cuda", name)):
            if twin in written:  # a jump keeps the arguments, whatever they are
                return f'__asm__(".globl {name}; .type {name}, @function; {name}: jmp dry_{twin}@PLT");'
        if re.fullmatch(r"migraphx_\w+_size", name):
            return f"int {name}(long *size) {{ return *size = 0; }}"
        queues = QUEUES.search(name) and not name.startswith(("cudnnGet", "cudnnSet"))
        return f'int {name}() {{ return dry_call("{name}"); }}' if queues else f"int {name}() {{ return 0; }}"

    source, script = folder / "stand_in.c", folder / "stand_in.map"
    for library, versions in wanted_symbols(providers).items():
        source.write_text("\n".join(["int dry_call(const char *);", *map(stand_in, set().union(*versions.values()))]))
        script.write_text("".join(f"{v} {{ global: {';'.join(n)}; }};\n" for v, n in versions.items() if v))
        flags = [f"-Wl,-soname,{library}", f"-L{folder}", "-ldry"]
        flags += [f"-Wl,--version-script={script}"] if script.read_text() else []
        output("gcc", "-shared", "-fPIC", source, "-o", folder / library, *flags)
    (folder / "libcudnn.so").symlink_to("libcudnn.so.9")


def main() -> int:
    found = folder_of("onnxruntime").glob("capi/libonnxruntime_providers_*.so")
    providers = [path for path in found if not path.stem.endswith("shared")]
    if len(sys.argv) < 2 or not providers:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:  # the loader reads its path at start-up, hence the child process
        build(providers, Path(folder))
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"LD_LIBRARY_PATH": folder, "PYTHONPATH": paths, "ORTCLIP_SKIP_TRIALS": "1"}
        return subprocess.run([sys.executable, *sys.argv[1:]], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
