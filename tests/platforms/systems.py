"""Pythons in which ortclip is installed from a wheel, as a user has it: on this system, under Wine and under qemu."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from dataclasses import dataclass, field

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The host's settings for OpenBLAS name an x86 processor.
ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith(("OPENBLAS_", "PYTHONPATH"))}
TEST_TOOLS = ["pytest", "hypothesis"]

# Wine 8 lacks this library, which Rust's extensions import.
RANDOM_BYTES = """
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long size) { return SystemFunction036(to, size); }
"""
# The runtime would read the host's /proc/cpuinfo, and crash on it.
CORTEX_A72 = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def execute(*command, cwd=None, env=None, code=0):
    """Every stream is a pipe, which Python needs under Wine."""
    options = {"input": "", "capture_output": True, "encoding": "utf-8", "errors": "replace", "timeout": 3000}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT | (env or {}), check=False, **options)
    assert done.returncode == code, done.stdout[-6000:] + done.stderr[-3000:]
    return done


@dataclass
class System:
    interpreter: list
    environment: dict = field(default_factory=dict)
    # What `doctor` should find. None for this processor's own.
    instruction_set: str | None = None

    def python(self, *arguments, code=0, **environment):
        return execute(*self.interpreter, *arguments, env=self.environment | environment, code=code)

    def ortclip(self, *arguments, **options):
        return self.python("-m", "ortclip", *arguments, **options)


def wheel_for(platform, folder):
    if not list(folder.glob(f"*{platform}.whl")):
        execute(ROOT / "tools/build_wheels", platform, env={"OUT": str(folder), "PYTHON": sys.executable})
    return next(folder.glob(f"*{platform}.whl"))


def lowest_versions(*extras):
    requirements = [*PROJECT["dependencies"], *(x for extra in extras for x in PROJECT["optional-dependencies"][extra])]
    return [requirement.partition(",")[0].replace(">=", "==") for requirement in requirements]


def linux(folder, wheels, extras, pins=()):
    venv.create(folder, with_pip=True)
    wheel = wheel_for("manylinux_2_28_x86_64", wheels)
    execute(folder / "bin/pip", "install", "--quiet", "--no-compile", f"{wheel}[{extras}]", *pins)
    return System([folder / "bin/python"])


def install_foreign(target, wheel, version, platforms, *more):
    """pip takes markers to be about the host, so what they ask for on the other system must be in `more`."""
    flags = ["--quiet", "--no-compile", "--only-binary=:all:", "--python-version", version, "--target", target]
    flags += [f"--platform={platform}" for platform in platforms]
    execute(sys.executable, "-m", "pip", "install", *flags, f"{wheel}[cpu,data]", *TEST_TOOLS, *more)


def windows(folder, wheels):
    home, prefix = folder / "python", folder / "wine"
    conda = "--quiet", "--yes", "--channel", "conda-forge", "--platform", "win-64"
    execute("micromamba", "create", *conda, "--prefix", home, "python=3.12")
    (home / "DLLs/_wmi.pyd").unlink()  # platform.platform() would crash Wine 8
    shutil.copytree(home / "lib/python3.12/site-packages", home / "Lib/site-packages", dirs_exist_ok=True)
    shutil.rmtree(home / "lib")  # Wine would take it for Lib
    wheel = wheel_for("win_amd64", wheels)
    install_foreign(home / "Lib/site-packages", wheel, "3.12", ["win_amd64"], "colorama", "tzdata")

    search_path = f"Z:{home};Z:{home}/Library/bin".replace("/", "\\")
    environment = {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEPATH": search_path}
    environment["WINEDLLOVERRIDES"] = "mscoree,mshtml=;winedbg.exe=d"
    # Wine's services must not inherit a pipe, or nobody would see its end.
    in_silence = "sh", "-c", 'exec "$@" </dev/null >/dev/null 2>&1', "sh"
    execute(*in_silence, "wine", "reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", env=environment)
    (folder / "random.c").write_text(RANDOM_BYTES)
    library = prefix / "drive_c/windows/system32/bcryptprimitives.dll"
    zig = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"
    execute(*zig, "-shared", folder / "random.c", "-ladvapi32", "-o", library)
    environment["WINEDLLOVERRIDES"] += (
        ";ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b"  # NumPy needs them
    )
    execute(
        *in_silence, "sh", "-c", "wineserver -k; wineserver -w; wineserver -p900 && wine cmd /c ver", env=environment
    )
    return System(["wine", home / "python.exe"], environment)


def aarch64(folder, wheels):
    for name in ("lists/partial", "debs/partial", "root/proc"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "State::Lists": folder / "lists",
        "State::status": folder / "status",
        "Cache::archives": folder / "debs",
    }
    settings |= {"Cache::pkgcache": "", "Cache::srcpkgcache": ""}
    apt = ["apt-get", "-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apt += [f"-oDir::{name}={value}" for name, value in settings.items()]
    execute(*apt, "update")
    packages = "python3.11", "libstdc++6", "libglib2.0-0", "libxext6", "libxrender1"  # the last three for Graphviz
    execute(*apt, "install", "--download-only", "--yes", "--no-install-recommends", *packages)
    root = folder / "root"
    for package in folder.glob("debs/*.deb"):
        execute("dpkg", "--extract", package, root)
    (root / "proc/cpuinfo").write_text("".join(map(CORTEX_A72.format, range(os.cpu_count()))))
    platforms = [f"manylinux{x}_aarch64" for x in ("_2_28", "_2_27", "_2_26", "_2_24", "_2_17", "2014")]
    install_foreign(folder / "site", wheel_for(platforms[0], wheels), "3.11", platforms)
    qemu = "qemu-aarch64-static", "-cpu", "cortex-a72", "-L", root
    return System([*qemu, root / "usr/bin/python3.11"], {"PYTHONPATH": str(folder / "site")}, "neon")
