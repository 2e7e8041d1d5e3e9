"""Examines the installation: the runtime's wheels, its providers, and the compiled kernels."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field

from ortclip.backends.cpu.library import BUILDS, MISSING, cpu_library, instruction_set
from ortclip.backends.registry import BACKENDS
from ortclip.errors import Error
from ortclip.fit.trainer import Trainer
from ortclip.inspection.doctor.trials import example
from ortclip.runtime.providers import installed, onnxruntime
from ortclip.transforms.pipeline import transform

_command_line = subprocess.list2cmdline if os.name == "nt" else shlex.join
_PIP = _command_line([sys.executable, "-m", "pip"])
_CONVOLUTION = "(float[2, 1, 3, 3] x) => (float[2, 10] logits) { y = Conv(x, k)  logits = Flatten(y) }"


@dataclass(frozen=True)
class Problem:
    what: str
    command: str


@dataclass
class Diagnosis:
    # Versions by name.
    wheels: dict[str, str]
    # The version that imports.
    runtime: str | None = None
    # Whether each provider of the wheel starts.
    providers: dict[str, bool] = field(default_factory=dict)
    cpu_kernels: bool = False
    # The build of them that this processor gets, and the bits in its vectors.
    instruction_set: str | None = None
    vector_bits: int | None = None
    # The version of Triton, which compiles the GPU kernels.
    triton: str | None = None
    remarks: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def examine() -> Diagnosis:
    wheels, damaged = _wheels()
    remarks = [remark for backend in BACKENDS.values() if (remark := backend.by_name().remark)]
    found = Diagnosis(wheels, triton=_version_of("triton"), remarks=remarks)
    # The plain wheel mostly arrives unasked, as another package's dependency.
    wanted = max(wheels, key=lambda name: name != "onnxruntime", default="onnxruntime")
    reinstall = f"{_PIP} install {wanted}"
    if wheels:
        reinstall = f"{_PIP} uninstall -y {' '.join(wheels)} && {reinstall}=={wheels[wanted]}"
    if len(wheels) > 1:
        found.problems.append(Problem(f"{' and '.join(wheels)} have overwritten each other's files.", reinstall))
    elif damaged:
        found.problems.append(Problem(f"{wanted} has lost files, as when a second runtime is uninstalled.", reinstall))
    try:
        found.runtime = str(onnxruntime().__version__)
        providers = installed()
    except (Error, AttributeError) as error:  # the remains of a wheel import as an empty package
        if not found.problems:
            found.problems.append(Problem(f"ONNX Runtime does not load ({error.__cause__ or error}).", reinstall))
        return found
    for provider in providers:
        failure = _failure(provider.name, fused=False)
        found.providers[provider.name] = failure is None
        if failure:
            found.problems.append(Problem(failure, provider.remedy.format(pip=_PIP) if provider.remedy else reinstall))
    failure = MISSING if cpu_library() is None else _failure("cpu", fused=True)
    found.cpu_kernels, found.instruction_set = failure is None, instruction_set()
    found.vector_bits = BUILDS[found.instruction_set][0] if found.instruction_set else None
    if failure:
        origin = _origin()
        again = f"{_PIP} install --force-reinstall --no-deps --no-cache-dir {_command_line([origin or '.'])}"
        found.problems.append(Problem(failure if origin else f"{failure} Do so in a clone of ortclip.", again))
    return found


def _wheels() -> tuple[dict[str, str], bool]:
    """The distributions that claim the folder `onnxruntime`, and whether any of their files is gone."""
    wheels, damaged = {}, False
    for distribution in importlib.metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if name.startswith(("onnxruntime", "ort-nightly")):
            # Not `files`, which leaves out those that are gone.
            paths = [line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
            if "onnxruntime/__init__.py" in paths:
                wheels[name] = distribution.version
                own = (path for path in paths if path.startswith("onnxruntime/") and not path.endswith(".pyc"))
                damaged |= not all(os.path.exists(str(distribution.locate_file(path))) for path in own)
    return dict(sorted(wheels.items())), damaged


def _failure(provider: str, *, fused: bool) -> str | None:
    """Why a small step fails, if it does. It convolves, because CUDA's provider misses cuDNN only then."""
    model, batch = example(_CONVOLUTION, {"k": (10, 1, 3, 3)})
    try:
        trainer = Trainer(transform(model, loss="cross_entropy"), provider, fused=fused, capture=False)
        updated = trainer.step(batch).updated
    except Error as error:
        return str(error)
    return None if updated else f"The provider {provider!r} starts, but a step on it updates nothing."


def _version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _origin() -> str | None:
    """What pip installed ortclip from. Never its bare name, which on the index is not ours."""
    records = (found.read_text("direct_url.json") for found in importlib.metadata.distributions(name="ortclip"))
    if (record := next(filter(None, records), None)) is None:
        return None
    origin = json.loads(record)
    repository = origin.get("vcs_info")
    return f"{repository['vcs']}+{origin['url']}@{repository['commit_id']}" if repository else str(origin["url"])
