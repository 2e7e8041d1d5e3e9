"""Examines the installation: the runtime's wheels, its providers, and the compiled kernels."""

import importlib.metadata
import json
import os
import shlex
import sys
from dataclasses import dataclass, field

import numpy as np

from ortclip.backends.cpu import MISSING, cpu_library
from ortclip.errors import Error
from ortclip.fit.trainer import Trainer
from ortclip.runtime.providers import installed, onnxruntime
from ortclip.transforms.pipeline import update_step

_PIP = f"{shlex.quote(sys.executable)} -m pip"
_DRIVER_HELP = {
    "cuda": f"nvidia-smi && {_PIP} install 'onnxruntime-gpu[cuda,cudnn]'",
    "rocm": "rocminfo",
    "migraphx": "rocminfo",
}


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
    problems: list[Problem] = field(default_factory=list)


def examine() -> Diagnosis:
    wheels, damaged = _wheels()
    found = Diagnosis(wheels)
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
            found.problems.append(Problem(failure, _DRIVER_HELP.get(provider.name, reinstall)))
    failure = MISSING if cpu_library() is None else _failure("cpu", fused=True)
    found.cpu_kernels = failure is None
    if failure:
        again = f"{_PIP} install --force-reinstall --no-deps --no-cache-dir {shlex.quote(_origin())}"
        found.problems.append(Problem(failure, again))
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
    weights = {"w": np.ones(2, np.float32)}
    try:
        trainer = Trainer(update_step(weights), provider, fused=fused)
        updated = trainer.step({"w.grad": weights["w"], "batch_loss": np.float32(0)}).updated
    except Error as error:
        return str(error)
    return None if updated else f"The provider {provider!r} starts, but a step on it updates nothing."


def _origin() -> str:
    """What pip installed ortclip from."""
    try:
        record = importlib.metadata.distribution("ortclip").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    return str(json.loads(record).get("url", "ortclip")) if record else "ortclip"
