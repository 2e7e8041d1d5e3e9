"""`ortclip transform`."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ortclip
from ortclip.cli.output import Json, show
from ortclip.errors import listing
from ortclip.graph.gc_pause import without_collecting

if TYPE_CHECKING:
    from ortclip.transforms.step import Step


def _panel(title: str) -> Callable[..., Any]:
    return lambda help, *names: typer.Option(*names, help=help, rich_help_panel=title, show_default=False)


_loss, _parameters, _optimizer = _panel("Loss"), _panel("Parameters"), _panel("Optimizer")
_schedule, _clipping, _precision = _panel("Schedule"), _panel("Clipping"), _panel("Precision")
_provider = _panel("Provider")
_tuning = _panel("Fine-tuning")
ModelFile = Annotated[str | None, typer.Option(help="Which of a folder's or a repository's models.")]


@without_collecting()
def transform(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model or a training graph, its folder, or its name on the hub.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.train.onnx.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of options. Flags win over it.")] = None,
    as_json: Json = False,
    model_file: ModelFile = None,
    loss: Annotated[
        str | None, _loss("A built-in loss, or a scalar output of the model. Default: a guess, announced.")
    ] = None,
    loss_output: Annotated[str | None, _loss("The output that the loss reads. Default: the first.")] = None,
    labels: Annotated[str | None, _loss("The name of the labels input. Default: labels.")] = None,
    class_axis: Annotated[int | None, _loss("Default: the one that the graph shows.")] = None,
    loss_reads: Annotated[
        str | None, _loss("logits, probabilities or log_probabilities. Default: what the graph shows.")
    ] = None,
    label_smoothing: Annotated[float | None, _loss("For cross_entropy and causal_lm.")] = None,
    class_weights: Annotated[str | None, _loss("One weight per class: 1,2,0.5.")] = None,
    ignore_index: Annotated[int | None, _loss("A label to ignore, beside -100.")] = None,
    pos_weight: Annotated[str | None, _loss("For bce_with_logits.")] = None,
    delta: Annotated[float | None, _loss("For huber.")] = None,
    temperature: Annotated[float | None, _loss("For distillation and contrastive.")] = None,
    loss_pooling: Annotated[str | None, _loss("For contrastive: mean, first or last.")] = None,
    blank: Annotated[int | None, _loss("For ctc: the class of the blank.")] = None,
    lengths: Annotated[str | None, _loss("For ctc: the name of the number of frames in each row.")] = None,
    label_lengths: Annotated[str | None, _loss("For ctc: the name of the number of labels in each row.")] = None,
    zero_infinity: Annotated[bool | None, _loss("For ctc: a row with too few frames has a loss of 0.")] = None,
    exclusive: Annotated[bool | None, _loss("For dice: whether a position has only one class.")] = None,
    smooth: Annotated[float | None, _loss("For dice.")] = None,
    train: Annotated[list[str] | None, _parameters("Train only what matches this glob. Repeatable.")] = None,
    freeze: Annotated[list[str] | None, _parameters("Do not train what matches this glob. Repeatable.")] = None,
    group: Annotated[
        list[str] | None, _parameters("Globs with settings of their own: 'head.* lr=1e-2 optimizer=sgd'. Repeatable.")
    ] = None,
    no_decay: Annotated[bool | None, _parameters("No weight decay on biases and norms.", "--no-decay")] = None,
    weights: Annotated[
        Path | None, _parameters("A safetensors or .npz file with values for the graph's weights.")
    ] = None,
    gradient: Annotated[
        list[str] | None, _parameters("PARAMETER=OUTPUT, for a graph with its own gradients. Repeatable.")
    ] = None,
    seed: Annotated[str | None, _parameters("The value where such a graph's backward pass starts.")] = None,
    checkpoint: Annotated[
        Path | None, _parameters("onnxruntime-training's checkpoint. Default: the one beside its training model.")
    ] = None,
    repair: Annotated[bool | None, _parameters("Undo what the exporter did to the parameters. Default: on.")] = None,
    batch_norm: Annotated[
        str | None, _parameters("train or eval: normalise by the batch or by running statistics. Default: as exported.")
    ] = None,
    keep_backward: Annotated[
        bool | None, _parameters("Keep that model's gradient operators, to run on that runtime.", "--keep-backward")
    ] = None,
    lora: Annotated[list[str] | None, _tuning("Adapt the matrix products that match this glob. Repeatable.")] = None,
    lora_rank: Annotated[int | None, _tuning("Default: 8.")] = None,
    lora_alpha: Annotated[float | None, _tuning("Adapters are scaled by alpha / rank. Default: the rank.")] = None,
    lora_dropout: Annotated[float | None, _tuning("Dropout on an adapter's input. Default: 0.")] = None,
    lora_seed: Annotated[int | None, _tuning("Seeds the adapters' first values. Default: 0.")] = None,
    lora_start: Annotated[Path | None, _tuning("Go on from the adapters in this folder of PEFT's.")] = None,
    head: Annotated[int | None, _tuning("Give the model a fresh head with this many classes.")] = None,
    head_on: Annotated[str | None, _tuning("The tensor that it reads. Default: a guess, announced.")] = None,
    head_pooling: Annotated[str | None, _tuning("mean, first, last or none.")] = None,
    head_mask: Annotated[str | None, _tuning("The input that marks padding. Default: attention_mask.")] = None,
    head_axis: Annotated[int | None, _tuning("The features' axis. Default: the last up to rank 3, else 1.")] = None,
    head_features: Annotated[int | None, _tuning("Their number, where the graph does not tell.")] = None,
    head_seed: Annotated[int | None, _tuning("Seeds the head's first values. Default: 0.")] = None,
    optimizer: Annotated[str | None, _optimizer("adam, adamw, lamb, muon or sgd. Default: adamw.")] = None,
    lr: Annotated[float | None, _optimizer("Default: 0.001.")] = None,
    betas: Annotated[str | None, _optimizer("Default: 0.9,0.999.")] = None,
    eps: Annotated[float | None, _optimizer("Default: 1e-8, and 1e-6 for lamb.")] = None,
    weight_decay: Annotated[float | None, _optimizer("Default: 0.01 for adamw and lamb, 0.1 for muon, else 0.")] = None,
    decay_order: Annotated[str | None, _optimizer("Decay the weight before or after the update.")] = None,
    l2: Annotated[float | None, _optimizer("An L2 penalty beside the decoupled decay.")] = None,
    bias_correction: Annotated[str | None, _optimizer("moments, step_size or none.")] = None,
    amsgrad: Annotated[bool | None, _optimizer("Divide by the largest second moment so far.")] = None,
    grad_averaging: Annotated[bool | None, _optimizer("Weigh the gradient by 1 - beta1. Default: on.")] = None,
    step_bounds: Annotated[str | None, _optimizer("AdaBound: FINAL_LR,GAMMA.")] = None,
    trust_ratio: Annotated[str | None, _optimizer("For lamb: true, false or decayed.")] = None,
    ratio_bounds: Annotated[str | None, _optimizer("For lamb: LOW,HIGH.")] = None,
    weight_norm_bounds: Annotated[str | None, _optimizer("For lamb: LOW,HIGH.")] = None,
    momentum: Annotated[float | None, _optimizer("For sgd and muon.")] = None,
    dampening: Annotated[float | None, _optimizer("For sgd.")] = None,
    nesterov: Annotated[bool | None, _optimizer("For sgd and muon.")] = None,
    ns_steps: Annotated[int | None, _optimizer("For muon: Newton-Schulz iterations. Default: 5.")] = None,
    adjust_lr: Annotated[str | None, _optimizer("For muon: match_rms_adamw (the default) or original.")] = None,
    ema: Annotated[
        float | None, _optimizer("Average the weights with this decay, for validation and export: 0.99.")
    ] = None,
    accumulate: Annotated[int | None, _optimizer("Micro-batches per update. Default: 1.")] = None,
    schedule: Annotated[str | None, _schedule("constant, linear, cosine or polynomial.")] = None,
    warmup: Annotated[
        float | None, _schedule("Updates over which the rate rises from 0, or a share of all: 0.1.")
    ] = None,
    total: Annotated[int | None, _schedule("The update at which the decay ends. Default: the run's last.")] = None,
    lr_end: Annotated[float | None, _schedule("The final rate, as a share of lr. Default: 0.")] = None,
    power: Annotated[float | None, _schedule("For polynomial decay.")] = None,
    max_norm: Annotated[str | None, _clipping("A number, or none. Default: 1.")] = None,
    clip_eps: Annotated[float | None, _clipping("Added to the norm. Default: 1e-6.")] = None,
    norm_type: Annotated[float | None, _clipping("The p of the norm, or inf. Default: 2.")] = None,
    clip_value: Annotated[float | None, _clipping("Also clip each element to this size.")] = None,
    report: Annotated[list[str] | None, _clipping("Output grad_norm or trust_ratio per parameter. Repeatable.")] = None,
    precision: Annotated[str | None, _precision("fp32, fp16 or bf16. Default: the model's own.")] = None,
    keep_fp32: Annotated[
        list[str] | None, _precision("A node name or operator type to keep in float32, as a glob. Repeatable.")
    ] = None,
    recompute: Annotated[int | None, _precision("Save memory: recompute activations in this many blocks.")] = None,
    loss_scale: Annotated[str | None, _precision("dynamic, none or a number. Default: dynamic.")] = None,
    scale_init: Annotated[float | None, _precision("Default: 65536.")] = None,
    growth_interval: Annotated[int | None, _precision("Default: 2000.")] = None,
    growth_factor: Annotated[float | None, _precision("Default: 2.")] = None,
    backoff_factor: Annotated[float | None, _precision("Default: 0.5.")] = None,
    hysteresis: Annotated[int | None, _precision("The overflow that first shrinks the scale. Default: 1.")] = None,
    scale_floor: Annotated[float | None, _precision("Default: 1.")] = None,
    scale_ceiling: Annotated[float | None, _precision("Default: 2^24.")] = None,
    target: Annotated[
        str | None, _provider("cpu, cuda, rocm, migraphx or web: for hosts that run the step without ortclip.")
    ] = None,
    shape: Annotated[
        list[str] | None, _provider("Fix a dynamic size, batch=32, or an input's shape, x=32,64. Repeatable.")
    ] = None,
) -> None:
    """Make a training step: loss scale, backward pass, unscale, norm, clip and optimizer in one graph."""
    from ortclip.cli.config import merged_options
    from ortclip.data.model_files import find_model
    from ortclip.files import check_writable
    from ortclip.transforms.step import state_path, write_step

    flags = {name: value for name, value in context.params.items() if name not in _NOT_OPTIONS}
    options = merged_options(config, flags)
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


_NOT_OPTIONS = ("model", "output", "config", "as_json", "model_file")


def default_place(model: str) -> Path:
    """What default names are made from. For a model of the hub, they are in the working folder."""
    from ortclip.data.model_files import is_hub_name

    if is_hub_name(model):
        return Path(f"{Path(model).name}.onnx")
    return Path(f"{os.path.abspath(model)}.onnx") if os.path.isdir(model) else Path(model)


def describe_frozen(frozen: dict[str, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in frozen.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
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


def with_its_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command, as its keyword arguments, each flag of `transform` that it does not define itself."""
    own = inspect.signature(command).parameters
    flags = [
        flag
        for name, flag in inspect.signature(transform).parameters.items()
        if name not in (*own, *_NOT_OPTIONS, "context")
    ]
    parameters = [*(flag for flag in own.values() if flag.kind != flag.VAR_KEYWORD), *flags]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in parameters}
    return command
