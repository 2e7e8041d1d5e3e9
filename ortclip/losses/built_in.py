"""Gives each built-in loss what it reads: an output in the right form, and labels, which become inputs."""

from dataclasses import replace

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL
from ortclip.frontends.feeding import note_feeding
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import Dim, Dims, symbol
from ortclip.graph.replay import origin
from ortclip.graph.semantics import LOGITS, PROBABILITIES, source_of
from ortclip.graph.tensor import FLOAT, INT64, Tensor
from ortclip.graph.traits import VIEWS
from ortclip.losses.attached import Attached, output_of
from ortclip.losses.ctc import ctc
from ortclip.losses.dice import dice_of_classes, dice_of_masks
from ortclip.losses.embeddings import contrastive, members_apart, pooled
from ortclip.losses.formulas import FORMULAS, Total, beside_classes, class_axis
from ortclip.losses.logits import binary_logits, class_logits
from ortclip.losses.loss import BUILT_IN, Loss
from ortclip.losses.output_kind import OutputKind

# sentence-transformers' exports have this output beside the tokens'.
_POOLED = "sentence_embedding"


def built_in(model: Attached, loss: Loss) -> Total:
    if loss.name == "contrastive" and loss.output is None and loss.pooling == Loss.pooling and _POOLED in model.outputs:
        loss = replace(loss, output=_POOLED)
    return _OWN_WAYS.get(loss.name, _compared)(model, loss, *output_of(model, loss))


def _compared(model: Attached, loss: Loss, name: str, output: Tensor) -> Total:
    """A loss with a label for each element of the output, or for each set of classes."""
    if "class_axis" in BUILT_IN[loss.name]:
        usual, loss = class_axis(output, loss), with_class_axis(model, loss, output)
        if class_axis(output, loss) != usual:
            model.notes.append(f"The classes of {name!r} lie along axis {loss.class_axis}. If not, set class_axis.")
    if "reads" in BUILT_IN[loss.name]:
        output = _logits(
            model, loss, name, output, None if loss.name == "bce_with_logits" else class_axis(output, loss)
        )
    if loss.name in ("cross_entropy", "causal_lm"):
        axis = class_axis(output, loss)
        if output.dims[axis] == 1 or (loss.name == "causal_lm" and output.rank < 2):
            raise Error(f"{loss.name} cannot read {output}. For one logit per row, use bce_with_logits.")
        labels = _class_labels(model, loss, output, axis)
    else:
        labels = _float_labels(model, loss, output)
    _note(model, loss, name)
    model.compared.append((loss, output, labels))
    return FORMULAS[loss.name](model.op, output, labels, loss)


def _dice(model: Attached, loss: Loss, name: str, output: Tensor) -> Total:
    if output.rank < 2:
        raise Error(f"dice needs a mask for each row, and cannot read {output}.")
    axis = _axis_of_masks(model, loss, output)
    has_classes = axis is not None and output.dims[axis] != 1
    is_independent = model.semantics.kind(output) == PROBABILITIES and not model.semantics.are_exclusive(output)
    has_masks = loss.labels in model.inputs and model.inputs[loss.labels].is_float
    exclusive = has_classes and not (is_independent or has_masks) if loss.exclusive is None else loss.exclusive
    output = _logits(model, loss, name, output, axis if exclusive else None)
    if not exclusive:
        if loss.ignore_index != IGNORED_LABEL:
            raise Error(f"ignore_index needs labels that are classes, but dice compares {name!r} with masks.")
        total = dice_of_masks(model.op, output, _float_labels(model, loss, output), axis, loss.smooth)
    elif axis is None or not has_classes:
        raise Error(f"dice finds no classes in {output} that could exclude one another. Set class_axis.")
    else:
        labels = beside_classes(model.op, _class_labels(model, loss, output, axis), output, axis)
        total = dice_of_classes(model.op, output, labels, axis, loss.smooth)
    kind = f"{'exclusive classes' if exclusive else 'independent masks'} along axis {axis}"
    _note(model, loss, name, f", with {kind}" if has_classes else "")
    return total


def _axis_of_masks(model: Attached, loss: Loss, output: Tensor) -> int | None:
    """None if each row is one mask."""
    if loss.class_axis is not None:
        return class_axis(output, loss)
    if output.rank == 2 or (1 in output.dims[1:] and not model.semantics.are_exclusive(output)):
        return None
    return model.semantics.channel_axis(output) or (1 if output.rank > 3 else None)


def _ctc(model: Attached, loss: Loss, name: str, output: Tensor) -> Total:
    op, order = model.op, _rows_frames_classes(model, loss, output)
    output = _logits(model, loss, name, output, order[2])
    logits = shapes.transpose(op, output, order)
    logits = op.Squeeze(logits, list(range(3, output.rank))) if output.rank > 3 else logits
    rows, classes, blank = logits.dims[0], logits.dims[2], loss.blank
    if not (-classes <= blank < classes if isinstance(classes, int) else blank >= 0):
        raise Error(f"blank is {blank}, but the loss reads {output}.")
    blank += classes if isinstance(classes, int) and blank < 0 else 0
    rows = rows if model.rows is None or model.members is not None else model.rows
    given = _labels(model, loss.labels, INT64, (rows, symbol(f"{loss.labels}_length")))
    if given.rank != 2:
        raise Error(f"ctc needs a row of labels for each example, but the input {given} is none. Give it other labels.")
    model.classes[loss.labels] = classes if isinstance(classes, int) else None
    # Reshaping fails on a wrong number of rows, where one would broadcast in silence.
    labels = shapes.reshape(op, op.cast(given, INT64), shapes.size(op, logits, 0), shapes.size(op, given, 1))
    if loss.label_lengths is None:
        note_feeding(given.value, padding=IGNORED_LABEL, blank=blank)
    else:
        counts, width = _lengths(model, loss.label_lengths, rows, logits), shapes.size(op, labels, 1)
        labels = op.Where(shapes.positions(op, width) < counts, labels, IGNORED_LABEL)
        labels = op.Where((counts < 0) | (counts > width), blank, labels)  # which no label may be
    lengths = None if loss.lengths is None else _lengths(model, loss.lengths, rows, logits)
    _note(model, loss, name, f", with frames along axis {order[1]}, classes along {order[2]}, and the blank {blank}")
    return ctc(op, logits, labels, lengths, blank, zero_infinity=loss.zero_infinity)


def _rows_frames_classes(model: Attached, loss: Loss, output: Tensor) -> list[int]:
    """These three axes, and then any others, which have the size 1."""
    axis = model.semantics.channel_axis(output) if loss.class_axis is None else class_axis(output, loss)
    classes = axis or output.rank - 1
    others = [other for other in range(output.rank) if other != classes]
    ones = [other for other in others[:0:-1] if output.dims[other] == 1][: max(output.rank - 3, 0)]
    if output.rank - len(ones) != 3 or axis == 0:
        raise Error(f"ctc needs an output of rows, frames and classes, and cannot read {output}.")
    first, second = (other for other in others if other not in ones)
    if output.dims[first] != model.rows and output.dims[second] == model.rows:
        first, second = second, first
    return [first, second, classes, *ones]


def _lengths(model: Attached, name: str, rows: Dim, logits: Tensor) -> Tensor:
    """A column, from a tensor that the model computes, or else from an input."""
    computed = {**model.inner, **model.outputs}
    given = computed[name] if name in computed else _labels(model, name, INT64, (rows,))
    return shapes.reshape(model.op, model.op.cast(given, INT64), shapes.size(model.op, logits, 0), 1)


def _contrastive(model: Attached, loss: Loss, name: str, output: Tensor) -> Total:
    op, embeddings = model.op, _embeddings(model, loss, output)
    how = f", pooling {loss.pooling}," if output.rank == 3 else ""
    if model.members is None or loss.labels in model.outputs:
        other = output_of(model, replace(loss, output=loss.labels))[1]
        anchors, candidates, against = embeddings, _embeddings(model, loss, other), f"the output {loss.labels!r}"
    else:
        anchors, candidates = members_apart(op, embeddings, model.members)
        against = "the batch. Each row holds an anchor, its match and any hard negatives, along a new second axis"
    model.notes.append(f"Loss: contrastive of {name!r}{how} against {against}.")
    return contrastive(op, anchors, candidates, loss.temperature or 1.0)


def _embeddings(model: Attached, loss: Loss, output: Tensor) -> Tensor:
    if output.rank == 3:
        mask = model.inputs.get("attention_mask")
        is_text = loss.labels not in model.outputs or (mask is not None and mask.dims[-1] == output.dims[1])
        return pooled(model.op, output, mask if is_text else None, loss.pooling)
    if output.rank < 2 or any(dim != 1 for dim in output.dims[2:]):
        raise Error(f"contrastive needs an embedding, or a sequence of them, for each row, and cannot read {output}.")
    return model.op.Flatten(output, axis=1)


_OWN_WAYS = {"ctc": _ctc, "contrastive": _contrastive, "dice": _dice}


def _note(model: Attached, loss: Loss, name: str, how: str = "") -> None:
    model.notes.append(f"Loss: {loss.name} of {name!r} against the input {model.inputs[loss.labels]}{how}.")


def _logits(model: Attached, loss: Loss, name: str, output: Tensor, axis: int | None) -> Tensor:
    """For a softmax along `axis`, or else a sigmoid. The reading is kept, so that a batch can confirm it."""
    kind, is_unbounded = _kind(model, loss, output), model.semantics.is_unbounded(output)
    in_doubt = not (is_unbounded or loss.reads) if kind == LOGITS else kind != model.semantics.kind(output)
    model.readings.append(OutputKind(name, output, kind, axis, is_unbounded, in_doubt))
    if kind == LOGITS:
        return output
    model.notes.append(f"{name!r} holds {kind.replace('_', '-')}, so the loss reads the logits behind them.")
    return (binary_logits if axis is None else class_logits)(model.op, output, kind)


def with_class_axis(model: Attached, loss: Loss, output: Tensor) -> Loss:
    if loss.class_axis is not None or not loss.follows_graph:
        return loss
    axis = model.semantics.channel_axis(output)
    is_batch = axis == 0 and not model.semantics.are_exclusive(output)
    return loss if is_batch else replace(loss, class_axis=axis)


def _kind(model: Attached, loss: Loss, output: Tensor) -> str:
    if loss.follows_graph:
        return loss.reads or model.semantics.kind(output)
    call = source_of(output, VIEWS).producer
    activation = "Sigmoid" if loss.name == "bce_with_logits" else "Softmax"
    return PROBABILITIES if call is not None and origin(call.node)[0] == activation else LOGITS


def _class_labels(model: Attached, loss: Loss, output: Tensor, axis: int) -> Tensor:
    op, classes = model.op, output.dims[axis]
    given = _labels(model, loss.labels, INT64, output.dims[:axis] + output.dims[axis + 1 :])
    model.classes[loss.labels] = classes if isinstance(classes, int) else None
    labels = _fitting(op, op.cast(given, INT64), output, axis)
    if loss.ignore_index == IGNORED_LABEL:
        return labels
    return op.Where(op.Equal(labels, loss.ignore_index), IGNORED_LABEL, labels)


def _float_labels(model: Attached, loss: Loss, output: Tensor) -> Tensor:
    op = model.op
    labels = _fitting(op, op.cast(_labels(model, loss.labels, FLOAT, output.dims), output.dtype), output)
    # Reshaping fails on a wrong count, where [N] against [N, 1] would broadcast in silence.
    return op.assume(op.Reshape(labels, shapes.shape(op, output)), output.dims)


def _labels(model: Attached, name: str, dtype: ir.DataType, dims: Dims) -> Tensor:
    if name not in model.inputs:
        # Sizes that the model computes are checked when the step runs, not promised here.
        declared = [dim if isinstance(dim, int) or dim.name else symbol() for dim in dims]
        model.inputs[name] = model.op.input(name, dtype, declared)
    labels = model.inputs[name]
    if dtype == INT64 and labels.is_float:
        raise Error(f"Class labels are integers, but the input {labels} is not. Give the loss other labels.")
    return labels


def _fitting(op: Builder, labels: Tensor, output: Tensor, without: int | None = None) -> Tensor:
    """Fails if an axis of the labels is longer than the output's. With the right count, none is then shorter."""
    axes = [axis for axis in range(output.rank) if axis != without]
    if labels.known_dims is None or labels.rank != len(axes):
        return labels
    pairs = [(own, output.dims[axis]) for own, axis in zip(labels.dims, axes, strict=True)]
    if any(isinstance(own, int) and isinstance(wanted, int) and own != wanted for own, wanted in pairs):
        raise Error(f"The labels {labels} do not fit {output}. Give the loss other labels.")
    # Equal names are checked with the batch: for the rows, and for every axis of class labels.
    checked = (isinstance(own, int) or not axis or without is not None for axis, (own, _) in enumerate(pairs))
    if sum(own != wanted or not sure for (own, wanted), sure in zip(pairs, checked, strict=True)) < 2:
        return labels
    sizes = op.Min(op.Shape(labels), op.Gather(op.Shape(output), axes))
    return op.assume(op.named("labels_in_the_shape_of_the_output", op.Reshape(labels, sizes)), labels.dims)
