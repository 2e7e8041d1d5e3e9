"""Attention and rotary embeddings."""

import math
from functools import reduce

from ortclip.autodiff.registry import lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import BOOL, Tensor, Unsupported


def split_heads(op: Builder, x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, heads·size] to [batch, heads, length, size]."""
    if not heads:
        raise Unsupported("its input has three axes, but the number of heads is not given")
    return shapes.swap_axes(op, op.Reshape(x, [0, 0, heads, -1]), 1, 2)


def join_heads(op: Builder, x: Tensor) -> Tensor:
    return op.Reshape(shapes.swap_axes(op, x, 1, 2), [0, 0, -1])


def _repeat_heads(op: Builder, x: Tensor, query: Tensor) -> Tensor:
    if x.dims[1] == query.dims[1] or x.dims[1] == 1:
        return x
    heads = shapes.size(op, query, 1)
    repeated = op.Expand(op.Unsqueeze(x, [2]), shapes.vector(op, heads / shapes.size(op, x, 1), 1, 1))
    return shapes.reshape(op, repeated, shapes.size(op, x, 0), heads, shapes.shape(op, x, 2))


def _additive(op: Builder, mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != BOOL:
        return op.cast(mask, like.dtype)
    return op.Where(mask, op.constant(0, like.dtype), -math.inf)


def _visible(
    op: Builder, q: Tensor, k: Tensor, past: Tensor | None, key_counts: Tensor | None, left: int, right: int
) -> list[Tensor]:
    """Conditions on the keys that each query sees: the padding, and how far it looks to each side."""
    keys, queries = (shapes.positions(op, shapes.size(op, x, 2)) for x in (k, q))
    queries, conditions = op.Unsqueeze(queries, [1]), []
    if key_counts is not None:
        key_counts = op.Reshape(key_counts, [-1, 1, 1, 1])
        conditions.append(keys < key_counts)
        queries += key_counts - shapes.size(op, q, 2)
    elif past is not None:
        queries += shapes.size(op, past, 2)
    if left >= 0:
        conditions.append(keys >= queries - left)
    if right >= 0:
        conditions.append(keys <= queries + right)
    return conditions


@lowering("Attention")
def attention(
    op: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    is_causal: int = 0,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int | None = None,
) -> tuple[Tensor, ...]:
    given = ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    q, k, v = (x if x.rank == 4 else split_heads(op, x, heads) for x, heads in given)
    if past_key is not None and past_value is not None:
        k, v = op.Concat(past_key, k, axis=2), op.Concat(past_value, v, axis=2)
    q = q / op.Sqrt(shapes.element_count(op, q, [3], q.dtype)) if scale is None else q * scale
    scores = op.MatMul(q, shapes.swap_axes(op, _repeat_heads(op, k, q)))
    capped = op.Tanh(scores / softcap) * softcap if softcap > 0 else scores

    conditions = _visible(op, q, k, past_key, key_counts, left_window_size, 0 if is_causal else right_window_size)
    biases = [_additive(op, reduce(op.And, conditions), q)] if conditions else []
    if mask is not None:
        bias = _additive(op, mask, q)
        if mask.dims[-1] != k.dims[2]:
            short = shapes.size(op, k, 2) - shapes.size(op, mask, -1)
            bias = shapes.pad(op, bias, shapes.vector(op, 0, short), [-1], -math.inf)
        biases.append(bias)
    masked, logits, awake = capped, capped, op.constant(1, q.dtype)
    if biases:
        bias = reduce(op.Add, biases)
        logits = capped + bias
        masked = op.Where(bias > -math.inf, logits, -math.inf)
    if may_see_nothing := mask is not None or key_counts is not None or left_window_size >= 0:
        # A query that sees no key gives zeros. Its softmax must not see -inf alone, or the gradient would be NaN.
        sees = op.ReduceMax(bias, [-1]) > -math.inf
        logits, awake = capped + op.Where(sees, bias, 0), op.cast(sees, q.dtype)
    weights = op.Softmax(logits)
    y = op.MatMul(op.cast(weights, v.dtype), _repeat_heads(op, v, q))
    y = y * op.cast(awake, y.dtype) if may_see_nothing else y
    stage = (scores, capped, masked, weights * awake)[qk_matmul_output_mode]
    return y if query.rank == 4 else join_heads(op, y), k, v, stage


@lowering("RotaryEmbedding")
def rotary_embedding(
    op: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(op, x, num_heads)
    if position_ids is not None:
        cos, sin = op.Gather(cos, position_ids), op.Gather(sin, position_ids)
    cos, sin = op.Unsqueeze(cos, [1]), op.Unsqueeze(sin, [1])
    partial = rotary_embedding_dim not in (0, heads.dims[3])
    turning = op.Slice(heads, [0], [rotary_embedding_dim], [3]) if partial else heads
    if interleaved:
        turning, cos, sin = op.Reshape(turning, [0, 0, 0, -1, 2]), op.Unsqueeze(cos, [4]), op.Unsqueeze(sin, [4])
    real, imaginary = shapes.split(op, turning, 2, -1)
    y = op.Concat(real * cos - imaginary * sin, real * sin + imaginary * cos, axis=-1)
    y = op.Reshape(y, [0, 0, 0, -1]) if interleaved else y
    if partial:
        y = op.Concat(y, op.Slice(heads, [rotary_embedding_dim], shapes.size(op, heads, 3), [3]), axis=3)
    return op.assume(y if x.rank == 4 else join_heads(op, y), x.dims)
