"""The losses of embeddings, and the pooling that makes one embedding of a sequence."""

from dataclasses import dataclass

from ortclip.errors import Error
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT, INT64, Tensor
from ortclip.losses.attached import LossContext, LossOperands, output_of
from ortclip.losses.base import BuiltIn
from ortclip.losses.built_in import CrossEntropy
from ortclip.losses.labels import labels_input
from ortclip.losses.terms import Total
from ortclip.options import option

# As in PyTorch's `normalize`.
_LEAST_NORM = 1e-12
_NO_SHARE = -1e30
# sentence-transformers' exports have this output beside the tokens'.
_POOLED = "sentence_embedding"


@dataclass(frozen=True, kw_only=True)
class OnEmbeddings(BuiltIn):
    temperature: float = option(0.05, "What the scores are divided by.", above=0)
    pooling: str = option(
        "mean", "How tokens become one embedding.", flag="loss_pooling", choices=("mean", "first", "last")
    )

    def _read(self, model: LossContext, name: str, output: Tensor) -> tuple[Tensor, str]:
        """The embeddings, and where they are from."""
        if self.output is None and self.pooling == "mean" and _POOLED in model.outputs:
            name, output = output_of(model, _POOLED)
        return self._embeddings(model, output), repr(name) + (f", pooling {self.pooling}," if output.rank == 3 else "")

    def _embeddings(self, model: LossContext, output: Tensor) -> Tensor:
        if output.rank == 3:
            mask = model.inputs.get("attention_mask")
            is_text = self.labels not in model.outputs or (mask is not None and mask.dims[-1] == output.dims[1])
            return _pooled(model.op, output, mask if is_text else None, self.pooling)
        if output.rank < 2 or any(dim != 1 for dim in output.dims[2:]):
            raise Error(
                f"{self.name} needs an embedding, or a sequence of them, for each row, and cannot read {output}."
            )
        return model.op.Flatten(output, axis=1)


class Contrastive(OnEmbeddings, name="contrastive"):
    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        op, (embeddings, source) = model.op, self._read(model, name, output)
        if model.members is None or self.labels in model.outputs:
            other = output_of(model, self.labels)[1]
            anchors, candidates, against = embeddings, self._embeddings(model, other), f"the output {self.labels!r}"
        else:
            anchors, candidates = _members_apart(op, embeddings, model.members)
            against = "the batch. Each row holds an anchor, its match and any hard negatives, along a new second axis"
        model.notes.append(f"Loss: contrastive of {source} against {against}.")
        model.compared.append(LossOperands(self, anchors, candidates, None))
        return _contrastive(op, anchors, candidates, self.temperature, _other_matches(model, self.labels))


class Cosent(OnEmbeddings, name="cosent"):
    """Of two pairs, that with the higher score must have the higher cosine. So the scores may be on any scale."""

    def attach(self, model: LossContext, name: str, output: Tensor) -> Total:
        op, (embeddings, source) = model.op, self._read(model, name, output)
        if model.members is None or model.rows is None:
            raise Error(f"cosent takes scores from an input, but {self.labels!r} is an output. Give it other labels.")
        first, second = (_unit(op, x) for x in _members_apart(op, embeddings, model.members))
        cosines = op.ReduceSum(first * op.Reshape(second, shapes.shape(op, first)), [1], keepdims=0)
        scores = op.Reshape(labels_input(model, self.labels, FLOAT, (model.rows,)), shapes.shape(op, cosines))
        is_lower = op.Unsqueeze(scores, [1]) < op.Unsqueeze(scores, [0])
        gaps = op.Unsqueeze(cosines, [1]) - op.Unsqueeze(cosines, [0])
        margins = op.Where(is_lower, gaps / self.temperature, _NO_SHARE)
        loss = op.ReduceLogSumExp(shapes.pad(op, op.Reshape(margins, [-1]), [1, 0], [0], 0), [0], keepdims=0)
        model.notes.append(f"Loss: cosent of {source} against {self.labels!r}. Each row holds a pair, along axis 1.")
        model.compared.append(LossOperands(self, cosines, scores, None))
        rows = shapes.element_count(op, cosines, [0], loss.dtype)
        return Total(loss * rows, rows)


def _unit(op: Builder, x: Tensor) -> Tensor:
    return x / op.Max(op.ReduceL2(x, [1]), _LEAST_NORM)


def _pooled(op: Builder, x: Tensor, mask: Tensor | None, pooling: str) -> Tensor:
    """One embedding a row, from [rows, positions, features]. First and last count only what the mask leaves."""
    sizes = shapes.shape(op, x, 0, 2)
    seen = shapes.full(op, sizes, 1, INT64) if mask is None else op.Min(op.cast(mask, INT64), 1)
    seen = op.assume(op.Reshape(seen, sizes), x.dims[:2])
    if pooling != "mean":
        seen *= op.cast(op.Equal(op.CumSum(seen, 1, reverse=pooling == "last"), 1), INT64)
    weights = op.Unsqueeze(op.cast(seen, x.dtype), [2])
    return op.ReduceSum(x * weights, [1], keepdims=0) / op.Max(op.ReduceSum(weights, [1], keepdims=0), 1)


def _members_apart(op: Builder, embeddings: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The first member of each row, and all the others: every row's second, then every row's third, and so on."""
    features = shapes.size(op, embeddings, 1)
    by_member = op.Transpose(op.Reshape(embeddings, shapes.vector(op, -1, members, features)), perm=[1, 0, 2])
    return op.Gather(by_member, 0), op.Flatten(op.Slice(by_member, [1], [2**63 - 1], [0]), axis=2)


def _other_matches(model: LossContext, labels: str) -> Tensor | None:
    """[anchors, candidates]: copies of an anchor's match, and the matches of its copies. Only tokens can tell."""
    op, inputs = model.op, [x for name, x in model.inputs.items() if not (x.is_float and "mask" in name)]
    if model.members is None or labels in model.outputs or any(x.is_float or x.rank != 3 for x in inputs):
        return None
    tokens = op.Flatten(op.Concat(*(op.cast(x, INT64) for x in inputs), axis=2), axis=2)
    anchors, candidates = _members_apart(op, tokens, model.members)

    def same(rows: Tensor, columns: Tensor) -> Tensor:
        equal = op.Equal(op.Unsqueeze(rows, [1]), op.Unsqueeze(columns, [0]))
        return op.ReduceMin(op.cast(equal, FLOAT), [2], keepdims=0)

    rows, columns = (shapes.positions(op, shapes.size(op, x, 0)) for x in (anchors, candidates))
    is_match = op.MatMul(same(anchors, anchors), same(op.Gather(candidates, rows), candidates)) > 0
    return is_match & op.Not(op.Equal(op.Unsqueeze(rows, [1]), columns))


def _contrastive(
    op: Builder, anchors: Tensor, candidates: Tensor, temperature: float, left_out: Tensor | None
) -> Total:
    """Anchor i must pick candidate i from all of them, by cosine similarity."""
    anchors, candidates = _unit(op, anchors), _unit(op, candidates)
    scores = op.MatMul(anchors / temperature, shapes.swap_axes(op, candidates))
    if left_out is not None:  # as low as a score can be, and then so far below that it has no share
        scores = op.Where(op.assume(left_out, scores.dims), -1 / temperature - 100, scores)
    return CrossEntropy().formula(op, scores, shapes.positions(op, shapes.size(op, anchors, 0)), 1)
