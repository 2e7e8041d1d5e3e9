"""GroupQueryAttention, the attention of the decoders that onnxruntime-genai builds, on a whole sequence at once."""

from ortclip.autodiff.registry import lowering
from ortclip.autodiff.rules.attention import attention, join_heads, rotary_embedding, split_heads
from ortclip.autodiff.rules.normalization import rms_norm
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import INT64, Tensor, Unsupported


def _rotated(op: Builder, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, interleaved: int) -> Tensor:
    """RoPE, as far as the tables are wide. Without a cache, the kernel counts on from the very first position id."""
    if not isinstance(half := cos.dims[-1], int):
        raise Unsupported("the width of its rotary tables is not fixed")
    positions = op.Unsqueeze(shapes.positions(op, shapes.size(op, x, 2)), [0])
    if position_ids is not None:
        positions += op.Gather(op.Reshape(position_ids, [-1]), 0)
    return rotary_embedding(op, x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=2 * half)


@lowering("com.microsoft::GroupQueryAttention")
def group_query_attention(
    op: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_keys: Tensor | None = None,
    total_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
) -> tuple[Tensor, ...]:
    """Rows are padded on the right, so under a causal mask no real query can see the padding."""
    if past_key is not None and not shapes.is_empty(past_key):
        raise Unsupported("its cache is not empty; name the inputs that hold it past_key_values.N.key and .value")
    if key_scale is not None or value_scale is not None:
        raise Unsupported("its cache is quantized; build the model with a float cache")
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = op.emit("Split", [split_heads(op, query, sum(heads)), heads], {"axis": 1}, 3)
    else:
        q, k, v = split_heads(op, query, num_heads), *(split_heads(op, x, kv_num_heads) for x in (key, value))
    if query_norm is not None and key_norm is not None:
        q, k = (rms_norm(op, x, w, epsilon=qk_norm_epsilon)[0] for x, w in ((q, query_norm), (k, key_norm)))
    if do_rotary and cos is not None and sin is not None:
        q, k = (_rotated(op, x, cos, sin, position_ids, rotary_interleaved) for x in (q, k))
    if not causal and last_keys is not None:
        if bias is not None or local_window_size > 0:
            raise Unsupported("it has a bias or a window, but is not causal")
        bias = shapes.positions(op, shapes.size(op, k, 2)) <= op.Reshape(op.cast(last_keys, INT64), [-1, 1, 1, 1])
    y, _, _, logits = attention(
        op,
        *(q, k, v, bias),
        scale=scale or None,
        is_causal=causal,
        softcap=softcap,
        left_window_size=local_window_size - 1 if local_window_size > 0 else -1,
        qk_matmul_output_mode=2,
    )
    if sink is not None or smooth_softmax == 1:
        # One more logit, whose value is zero, takes its share of the softmax.
        others = op.ReduceLogSumExp(logits, [-1])
        y *= op.Sigmoid(others if sink is None else others - op.Unsqueeze(sink, [1, 2]))
    return join_heads(op, y), k, v
