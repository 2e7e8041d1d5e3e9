"""What the repairs tell the user: one note for each kind of damage, with the names that it touched."""

from collections import defaultdict

from ortclip.errors import listing

_UNOPTIMIZED = "export with optimize=False, or with do_constant_folding=False if dynamo=False"

LIFTED = "Repaired: weights from Constant nodes, functions or subgraphs are initializers now: {names}."
SEPARATED = "Repaired: separated {count} that the exporter had merged with others of equal value: {names}."
SEPARATED_BY_GUESS = (
    "Repaired, by a guess: different layers read one tensor of equal elements, so each has its own now: {names}. "
    "If they are meant to share it, switch repair off."
)
TIED = "Repaired: tied to the copies that the exporter had made of them: {names}."
BIASES = "Repaired: restored the biases that the exporter had deleted for being zero: {names}."
RENAMED = "Repaired: recovered the names of {count}, and PyTorch's layout for linear weights: {names}."
REPEATS = "Repaired: entries that folding had repeated are one again in {names}."
BATCH_MODE = "Repaired: the exporter wrote training-mode BatchNorm as inference. It uses the batch again in {names}."
ATTENTION_DROPS = "Repaired: the exporter had switched off the dropout inside attention. It drops again at {names}."
DETACHED = "Repaired: the gradient stops at detach() again, before {names}."
PADDING = "Repaired: no gradient reaches the padding_idx row of {names}."
PADDING_BY_GUESS = (
    "Repaired, by a guess: the one row of zeros in {names} is taken for a padding_idx, and gets no gradient. "
    "If it is none, switch repair off."
)
MASKED = "Repaired: the exporter had folded a mask into {names}. Their zeros stay zero."
ONE_BIAS = "Repaired: Keras has one bias where ONNX has two, so the second half of {names} stays zero."
UNCLEAR_DETACH = (
    "Warning: the records do not show which values around {names} were detached, so the gradient may differ there. "
    "Export with optimize=False."
)
MAYBE_NO_GRAD = (
    "Warning: {names} lay in a block of torch.no_grad() or of autocast; the file does not say which. "
    "The gradient flows through them. To stop it, write detach() on the block's results."
)
SCALED_BY_FREQUENCY = "Warning: {names} train without the module's scale_grad_by_freq."
CHANGING_BUFFER = (
    "Warning: the module's forward pass changes {names}, and the file's does not. They keep their values, "
    "and the tuned model computes as the module did in training mode. To be exact, export it in eval() mode."
)
MAYBE_COMPUTED = (
    "Warning: the exporter computed {names} from parameters, and did not record how. What it computed trains in "
    "their place, which is exact only for a slice or a reshape. To avoid it, export with do_constant_folding=False."
)
OPTIMIZED_AWAY = (
    "Warning: the exporter optimized away, or merged with others, some of the module's {names}, which then cannot "
    "train by themselves. Export with optimize=False."
)
# What each kind of file has no trace of.
BLIND_UNOPTIMIZED = "This file cannot show requires_grad=False. If the module has that, use freeze."
BLIND_OPTIMIZED = (
    "This file cannot show requires_grad=False, nor a detach() that the optimizer has hidden. "
    "If the module has those, use freeze, and export with optimize=False."
)
BLIND_UNRECORDED = (
    "This file cannot show detach(), no_grad, padding_idx, requires_grad=False, buffers, or all that was folded into "
    "a weight. If the module has those, export with dynamo=True and optimize=False, and use freeze."
)
ATTENTION_CANNOT_DROP = (
    "Warning: ONNX's Attention has no dropout, so {names} train without the module's. "
    "To keep it, export with an opset_version below 23."
)
REARRANGED = (
    "The exporter reshaped, sliced or joined {names}. They train in that form, without any rows that it dropped. "
    f"To keep PyTorch's form, {_UNOPTIMIZED}."
)
COMPUTED = (
    "Warning: the exporter replaced {names} by values computed from them, which train in their place. "
    f"To train the parameters themselves, {_UNOPTIMIZED}."
)
UNTIED = (
    "Warning: the exporter cut {names} into several tensors, which train apart. That is exact unless they overlap. "
    f"To avoid it, {_UNOPTIMIZED}."
)
MAYBE_COPIES = (
    "Warning: different layers read {names}, and go on sharing them. If they are copies (copy.deepcopy) and not "
    "tied, export with dynamo=True, or with do_constant_folding=False and keep_initializers_as_inputs=True."
)
FOLDED_NORM = (
    "Warning: BatchNorm was folded into {names}, so they train as plain layers, without batch statistics. To keep it, "
    "export with optimize=False, or with training=TrainingMode.TRAINING and do_constant_folding=False if dynamo=False."
)
INFERENCE_MODE = (
    "Warning: the exporter wrote training-mode BatchNorm as inference in {names}, which cannot be undone here. "
    "Export with dynamo=False and training=TrainingMode.TRAINING."
)
MISSING = (
    "The graph lacks the module's {names}. That is harmless if they are unused or tied to others; "
    "if the exporter optimized them away, export with optimize=False."
)
NO_RECORDS = (
    "Warning: the exporter's metadata was stripped, so there is no telling whether it deleted a bias of zeros, or "
    "folded a BatchNorm, at {names}. Keep the metadata, or export with optimize=False."
)
FIXED_BATCH = (
    "Warning: the first axis of {names} is fixed, so every batch must have that size. "
    "To free it, export with dynamic_shapes, or with dynamic_axes if dynamo=False."
)
QUANTIZED = "Quantized weights stay as they are: {names}. Adapt them with lora, or start from the float model."


class Notes:
    def __init__(self) -> None:
        self._names: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._new_names: dict[str, str] = {}

    def add(self, kind: str, name: str | None) -> None:
        self._names[kind][name or ""] = None

    def rename(self, old: str, new: str) -> None:
        self._new_names[old] = new

    def folded(self) -> list[str]:
        """The tensors that bear a parameter's name, but hold what the exporter made of it."""
        names = (name for kind in (COMPUTED, REARRANGED, FOLDED_NORM, MASKED) for name in self._names.get(kind, ()))
        return sorted({self._new_names.get(name, name) for name in names})

    def lines(self) -> list[str]:
        """Repairs first, warnings last."""
        notes = []
        for kind, touched in self._names.items():
            names = [self._new_names.get(name, name) for name in touched]
            notes.append(kind.format(count=f"{len(names)} tensor{'s' * (len(names) > 1)}", names=listing(names, 3)))
        return sorted(notes, key=lambda note: note.startswith("Warning") - note.startswith("Repaired"))
