"""`ortclip transform`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ortclip
from ortclip.cli.output import Json, show
from ortclip.errors import listing
from ortclip.graph.gc_pause import without_collecting
from ortclip.iterables import grouped

if TYPE_CHECKING:
    from ortclip.cli.flags import Given
    from ortclip.transforms.step import Step


ModelFile = Annotated[str | None, typer.Option(help="Which of a folder's or a repository's models.")]


@without_collecting()
def transform(
    model: Annotated[str, typer.Argument(help="A model or a training graph, its folder, or its name on the hub.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.train.onnx.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of options. Flags win over it.")] = None,
    as_json: Json = False,
    model_file: ModelFile = None,
    *,
    flags: "Given",
) -> None:
    """Make a training step: loss scale, backward pass, unscale, norm, clip and optimizer in one graph."""
    from ortclip.cli.config import transform_options
    from ortclip.data.model_files import default_place, find_model
    from ortclip.files import check_writable
    from ortclip.transforms.step import state_path, write_step

    options = transform_options(config, flags)
    file, place = find_model(model, model_file), default_place(model).absolute()
    named, output = output is not None, output or place.parent / f"{place.stem}.train.onnx"
    given = (file, config, options.get("weights"), options.get("checkpoint"))
    inputs = [path for path in given if isinstance(path, str | Path)]
    files = [check_writable(path, *inputs) for path in (output, state_path(output))]
    step = ortclip.transform(file, **options)
    write_step(step, output, named=named)
    result = {
        "step": str(files[0]),
        "state": str(files[1]),
        "inputs": step.signature.batch,
        "parameters": step.parameters,
        "frozen": step.frozen,
        "settings": step.signature.settings,
        "notes": step.notes,
    }
    show(
        result,
        [
            *describe_step(step),
            describe_stages(step.signature.settings, step.state),
            f"Wrote {files[0]} and {files[1]}.",
        ],
        as_json=as_json,
    )


def describe_frozen(frozen: dict[str, str]) -> Iterator[str]:
    for reason, names in grouped(frozen, frozen.__getitem__).items():
        yield f"Frozen ({reason}): {listing(names, most=6)}."


def describe_step(step: "Step") -> Iterator[str]:
    """Each choice that the transform made."""
    yield from step.notes
    count = sum(step.state[name].size for name in step.parameters)
    yield f"Trains {count:,} values in {len(step.parameters)} tensors: {listing(step.parameters, most=6)}."
    yield from describe_frozen(step.frozen)


def describe_stages(settings: Mapping[str, Any], state: Mapping[str, Any]) -> str:
    """The numbers come from the state, where the step reads them."""
    from ortclip.format.signature import PREFIX

    number = {key.removeprefix(PREFIX): str(value) for key, value in state.items() if not value.shape}
    if "beta1" in number and "beta2" in number:
        number["betas"] = f"[{number['beta1']}, {number['beta2']}]"
    scale = f"{float(number['loss_scale']):g}" if "loss_scale" in number else "none"
    main = ("lr", "betas", "momentum", "eps", "weight_decay")
    shown = [name for name in (*main, *(name for name in number if name.endswith("/lr"))) if name in number]
    optimizer, schedule = (x if isinstance(x := settings.get(key), dict) else {} for key in ("optimizer", "schedule"))
    own_optimizers = [x for x in settings.get("groups") or () if isinstance(x, dict) and "optimizer" in x]
    total = schedule.get("total")
    if "schedule_total" in number:
        total = int(float(number["schedule_total"])) or "the run's length"
    stages = [
        settings.get("precision"),
        f"loss scale {'dynamic from ' if isinstance(settings.get('loss_scale'), dict) else ''}{scale}",
        settings.get("accumulate", 1) != 1 and f"accumulate {settings['accumulate']}",
        "unscale, norm",
        f"clip at {number['max_norm']}" if "max_norm" in number else "no clip",
        "clip_value" in number and f"clip each value at {number['clip_value']}",
        f"{optimizer.get('name')} ({', '.join(f'{name} {number[name]}' for name in shown)})",
        *(f"{_name_of(group['optimizer'])} for {listing(group.get('params', ()))}" for group in own_optimizers),
        schedule and f"{schedule.get('decay')} schedule (warmup {schedule.get('warmup')}, total {total})",
        "ema" in number and f"average of the weights (decay {number['ema']})",
    ]
    return f"Stages: {', '.join(map(str, filter(None, stages)))}."


def _name_of(optimizer: Any) -> Any:
    return optimizer.get("name") if isinstance(optimizer, dict) else optimizer
