"""LoRA: `x·W` becomes `x·W + (alpha / rank)·x·Aᵀ·Bᵀ`, and export adds the second term to W.

The branch stays apart from W while it trains, so that no gradient or state has W's size.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from onnx_ir.passes import common as passes

from ortclip.errors import Error, listing, suggestion
from ortclip.files import Array, PathLike
from ortclip.finetune.initialization import linear_init
from ortclip.finetune.layers import LinearLayer, layers_of
from ortclip.finetune.lora_branches import Adapter, Mark, attach, is_read_elsewhere
from ortclip.finetune.matmul import WeightMatMul, as_matmul
from ortclip.finetune.peft_folder import Factors, files_in, read_peft
from ortclip.frontends.source import Source
from ortclip.globs import matching
from ortclip.graph.editor import Editor
from ortclip.graph.io import FILES, files_of
from ortclip.iterables import grouped
from ortclip.options import Options, option

_Found = Sequence[tuple[LinearLayer, WeightMatMul]]


@dataclass(frozen=True)
class LoRA(Options):
    """Adapts the matmuls whose weight, layer or node matches one of `targets`."""

    _subject = "lora"
    targets: str | Sequence[str] = option((), "")
    _: KW_ONLY
    rank: int = option(8, "The adapters' rank.", least=1)
    alpha: float | None = option(None, "Adapters are scaled by alpha / rank. Default: the rank.", above=0)
    dropout: float = option(0.0, "Dropout on an adapter's input.", least=0, below=1)
    seed: int = option(0, "Seeds the adapters' first values.", least=0)
    start: PathLike | None = option(
        None, "Go on from this folder of PEFT's, with its targets, rank and alpha.", path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.targets and self.start is None:
            raise Error("lora needs targets: globs over the weights to adapt, such as '*.q_proj.weight', or '*'.")

    @property
    def _scale(self) -> float:
        return 1.0 if self.alpha is None else float(self.alpha / self.rank)


def add_adapters(source: Source, lora: LoRA | None) -> LoRA | None:
    """Returns the settings, with what `start` brings in its place."""
    if lora is None:
        return None
    if source.gradients:
        raise Error("lora: the graph has its own backward pass, which knows no adapters. Give the forward model.")
    if source.model.functions:
        passes.InlinePass()(source.model)  # a weight and its matmul may lie on either side of a call
    op, found = Editor(source.model), _adaptable(source, lora.targets)
    if lora.dropout and op.opset < 12:
        raise Error(f"lora: dropout needs opset 12, and the model has {op.opset}. Export it newer, or use no dropout.")
    given: dict[str, Factors] = {}
    if lora.start is not None:
        given = _by_layer(read_peft(lora.start), found)
        source.model.meta[FILES] = [*files_of(source.model), *(file.absolute() for file in files_in(lora.start))]
        lora = _continuing(lora, given)
    chosen = _chosen(found, lora.targets)
    for pairs in chosen.values():
        adapter = _adapter(pairs, lora, given.get(pairs[0][0].name))
        mark = attach(op, adapter, lora.dropout)
        source.added += [mark.a, mark.b]
    source.frozen_by_default = "only the adapters train"
    source.notes += _notes([matmul for pairs in chosen.values() for _, matmul in pairs], lora)
    return lora


def _adaptable(source: Source, targets: Sequence[str]) -> _Found:
    fixed = {*source.added, *(name for name in source.constants if name not in targets)}
    matmuls = [p for p in map(as_matmul, source.model.graph.all_nodes()) if p and p.weight.name not in fixed]
    if not matmuls:
        raise Error("lora: the model has no MatMul or Gemm with a matrix as its weight. Use train or freeze.")
    return [(layer, matmul) for matmul in matmuls for layer in layers_of(matmul)]


def _chosen(found: _Found, targets: Sequence[str]) -> Mapping[object, _Found]:
    """Matmuls that share a weight share its adapter."""
    aliases = sorted({alias for layer, _ in found for alias in layer.aliases})
    known = dict.fromkeys([*(matmul.weight.name or "" for _, matmul in found), *aliases])
    matched = matching("lora", targets, known, "weight or node of a MatMul or Gemm")
    chosen = [(layer, matmul) for layer, matmul in found if layer.aliases & matched]
    return grouped(chosen, lambda pair: (pair[1].weight, pair[0].columns))


def _adapter(pairs: _Found, lora: LoRA, given: Factors | None) -> Adapter:
    layer, matmul = pairs[0]
    inputs, outputs = matmul.sizes[0], len(range(*layer.columns or matmul.sizes[1:]))
    if given is None:
        if lora.rank > max(inputs, outputs, 1024):
            raise Error(f"lora: the rank {lora.rank} is far above the size of {layer.name!r}. Choose a lower one.")
        a = linear_init(layer.name, lora.seed, (lora.rank, inputs), inputs)
        given = Factors(a, np.zeros((outputs, lora.rank), np.float32), lora._scale)
    elif (given.a.shape[1], len(given.b)) != (inputs, outputs):
        raise Error(
            f"lora: the start is for another model. Its {layer.name!r} maps {given.a.shape[1]} features to "
            f"{len(given.b)}, and this model's {inputs} to {outputs}."
        )
    elif given.base is not None and not _is_copy(given.base, matmul):
        raise Error(
            f"lora: the start brings another weight for {layer.name!r} than this model has. "
            "Merge it into its model with PEFT, and export that to ONNX."
        )
    names = (f"{layer.name}.lora_{letter}.weight" for letter in "AB")
    mark = Mark(next(names), next(names), given.scale, matmul.outputs_first, layer.columns, layer.module)
    return Adapter(mark, [matmul for _, matmul in pairs], given.a, given.b)


def _is_copy(base: Array, matmul: WeightMatMul) -> bool:
    """Whether `base` is the weight, but for rounding to 16 bits. PyTorch stores some layers transposed."""
    if matmul.is_quantized or matmul.weight.const_value is None:
        return False
    own = matmul.weight.const_value.numpy().astype(np.float32)
    return any(x.shape == own.shape and np.allclose(x.astype(np.float32), own, 2**-7, 1e-7) for x in (base, base.T))


def _by_layer(adapters: Mapping[str, Factors], found: _Found) -> dict[str, Factors]:
    """The adapter's model and the exported one may be wrapped in different modules."""
    layers, by_layer = {layer.module: layer.name for layer, _ in found if layer.module}, {}
    for module, factors in adapters.items():
        alike = [own for own in layers if own.endswith(f".{module}") or module.endswith(f".{own}")]
        own, *others = [module] if module in layers or not alike else alike
        if others or own not in layers or layers[own] in by_layer:
            raise Error(f"lora: the start adapts {module!r}, which is no one layer here. {suggestion(module, layers)}")
        by_layer[layers[own]] = factors
    return by_layer


def _continuing(lora: LoRA, given: Mapping[str, Factors]) -> LoRA:
    [((rank, scale), _)] = Counter((len(factors.a), factors.scale) for factors in given.values()).most_common(1)
    if lora.rank not in (LoRA.rank, rank) or lora.alpha not in (None, scale * rank):
        raise Error(f"lora: the start has the rank {rank} and the alpha {scale * rank:g}. Leave those two out.")
    return replace(lora, targets=(*given, *lora.targets), rank=rank, alpha=scale * rank, start=None)


def _notes(matmuls: Sequence[WeightMatMul], lora: LoRA) -> list[str]:
    readers = grouped(matmuls, lambda matmul: matmul.weight)
    floats = {weight: own for weight, own in readers.items() if not any(matmul.is_quantized for matmul in own)}
    fate = "Export merges it." if len(floats) == len(readers) else "Export leaves it beside the quantized weights."
    names = listing((weight.name for weight in readers), most=4)
    notes = [f"LoRA of rank {lora.rank} and scale {lora._scale:g} adapts {names}. {fate}"]
    if shared := [weight.name for weight, own in floats.items() if is_read_elsewhere(weight, own)]:
        notes.append(f"Other nodes read {listing(shared)} unadapted, so export writes a merged copy beside it.")
    return notes
