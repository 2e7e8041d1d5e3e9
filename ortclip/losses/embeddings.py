"""The in-batch contrastive loss, and the pooling that makes one embedding of a sequence."""

from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor
from ortclip.losses.formulas import Total, cross_entropy
from ortclip.losses.loss import Loss

# As in PyTorch's `normalize`.
_LEAST_NORM = 1e-12


def pooled(op: Builder, x: Tensor, mask: Tensor | None, pooling: str) -> Tensor:
    """From [rows, positions, features]. The first and the last position are those that the mask leaves."""
    sizes = shapes.shape(op, x, 0, 2)
    seen = shapes.full(op, sizes, 1, INT64) if mask is None else op.Min(op.cast(mask, INT64), 1)
    seen = op.assume(op.Reshape(seen, sizes), x.dims[:2])
    if pooling != "mean":
        seen *= op.cast(op.Equal(op.CumSum(seen, 1, reverse=pooling == "last"), 1), INT64)
    weights = op.Unsqueeze(op.cast(seen, x.dtype), [2])
    return op.ReduceSum(x * weights, [1], keepdims=0) / op.Max(op.ReduceSum(weights, [1], keepdims=0), 1)


def members_apart(op: Builder, embeddings: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The first member of each row, and all the others: every row's second, then every row's third, and so on."""
    features = shapes.size(op, embeddings, 1)
    by_member = op.Transpose(op.Reshape(embeddings, shapes.vector(op, -1, members, features)), perm=[1, 0, 2])
    return op.Gather(by_member, 0), op.Flatten(op.Slice(by_member, [1], [2**63 - 1], [0]), axis=2)


def contrastive(op: Builder, anchors: Tensor, candidates: Tensor, temperature: float) -> Total:
    """Anchor i must pick candidate i from all of them, by cosine similarity."""
    anchors, candidates = (x / op.Max(op.ReduceL2(x, [1]), _LEAST_NORM) for x in (anchors, candidates))
    scores = op.MatMul(anchors / temperature, shapes.swap_axes(op, candidates))
    return cross_entropy(op, scores, shapes.positions(op, shapes.size(op, anchors, 0)), Loss("cross_entropy"))
