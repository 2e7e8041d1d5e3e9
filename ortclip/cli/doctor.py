"""`ortclip doctor`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ortclip.cli.output import Json, show, tell
from ortclip.errors import Error

if TYPE_CHECKING:
    from ortclip.inspection.doctor.installation import Diagnosis
    from ortclip.inspection.doctor.trials import ExampleResult


def doctor(
    provider: Annotated[
        str | None, typer.Option(help="Also train example graphs on cuda, rocm, migraphx, web or cpu, against the CPU.")
    ] = None,
    device_id: Annotated[int, typer.Option(help="Which GPU to train on.")] = 0,
    fused: Annotated[bool, typer.Option("--fused", help="Fail unless every kernel is in use.")] = False,
    capture: Annotated[bool, typer.Option("--capture", help="Fail unless each step is one CUDA graph.")] = False,
    as_json: Json = False,
) -> None:
    """Check the installation, and say how to mend it. With --provider, check that a GPU trains rightly."""
    from ortclip.inspection.doctor.installation import examine
    from ortclip.inspection.doctor.trials import dropout_is_fresh, trials

    if provider is None and (device_id or fused or capture):
        raise Error("--device-id, --fused and --capture need --provider.")
    diagnosis = examine()
    result, lines, passed = asdict(diagnosis), list(_describe(diagnosis)), not diagnosis.problems
    if provider is not None:
        options: Mapping[str, Any] = {"device_id": device_id, "fused": fused or None, "capture": capture or None}
        tell(f"Training the examples on {provider}.")
        try:
            done, fresh = list(trials(provider, **options)), dropout_is_fresh(provider, **options)
        except Error:
            tell("\n".join(lines))
            raise
        result |= {"trials": [asdict(trial) for trial in done], "fresh_dropout": fresh}
        lines += ["", *_table(done), f"Dropout draws {'a fresh mask each step' if fresh else 'THE SAME MASK again'}."]
        passed = passed and fresh and all(trial.passed for trial in done)
    show(result | {"ok": passed}, [*lines, "All is well." if passed else "Some checks failed."], as_json=as_json)
    if not passed:
        raise typer.Exit(1)


def _describe(found: "Diagnosis") -> Iterator[str]:
    wheels = ", ".join(f"{name} {version}" for name, version in found.wheels.items())
    providers = (name if starts else f"{name} (does not start)" for name, starts in found.providers.items())
    yield f"Runtime wheel:  {wheels or 'none'}"
    yield f"Runtime loaded: {found.runtime or 'none'}"
    yield f"Providers:      {', '.join(providers) or 'none'}"
    yield f"Fused kernels:  {'loaded' if found.cpu_kernels else 'not loaded'} for the CPU"
    if found.instruction_set:
        yield f"Vector width:   {found.vector_bits} bits ({found.instruction_set})"
    yield f"Triton:         {found.triton or 'none'} (it compiles the kernels for cuda and rocm)"
    yield from found.remarks
    for problem in found.problems:
        yield f"Problem: {problem.what}"
        yield f"  Run: {problem.command}"


def _table(trials: list["ExampleResult"]) -> Iterator[str]:
    yield f"{'example':<12} precision  difference  result  ms/step  on CPU  nodes left to the host"
    for t in trials:
        host = ", ".join(f"{count} {name}" for name, count in sorted((t.on_host or {}).items())) or "none"
        yield (
            f"{t.example:<12} {t.precision:<9}  {t.difference:<10.1e}  {'ok' if t.passed else 'FAILED':<6}  "
            f"{t.milliseconds:7.2f} {t.cpu_milliseconds:7.2f}  {'-' if t.on_host is None else host}"
        )
