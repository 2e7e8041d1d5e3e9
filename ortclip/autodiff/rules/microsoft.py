"""The fused operators that ONNX Runtime's optimizers write, lowered to standard ones."""

from typing import Any

from ortclip.autodiff.registry import lowering
from ortclip.autodiff.rules.attention import attention, join_heads, rotary_embedding, split_heads
from ortclip.autodiff.rules.convolution import causal_conv
from ortclip.autodiff.rules.normalization import rms_norm
from ortclip.autodiff.rules.quantization import scaled_integer_matmul
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import find_schema
from ortclip.graph.tensor import BOOL, Tensor, Unsupported


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


@lowering("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def gelu(op: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(_plus(x, bias))


@lowering("com.microsoft::FastGelu")
def fast_gelu(op: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(_plus(x, bias), approximate="tanh")


@lowering("com.microsoft::GemmFastGelu")
def linear_fast_gelu(op: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(op, op.MatMul(x, w), bias)


@lowering("com.microsoft::QuickGelu")
def quick_gelu(op: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * op.Sigmoid(x * alpha)


@lowering("com.microsoft::BiasSplitGelu")
def split_gelu(op: Builder, x: Tensor, bias: Tensor) -> Tensor:
    values, gate = shapes.split(op, x + bias, 2, -1)
    return values * op.Gelu(gate)


@lowering("com.microsoft::BiasAdd")
def bias_add(op: Builder, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@lowering("com.microsoft::GatedAdd")
def gated_add(op: Builder, x: Tensor, y: Tensor, gate: Tensor, projection: Tensor | None = None) -> Tensor:
    return x + y * (gate if projection is None else op.Sigmoid(op.MatMul(gate, projection)))


@lowering("com.microsoft::CausalConvWithState")
def convolution_with_state(
    op: Builder,
    *inputs: Tensor | None,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
) -> tuple[Tensor, ...]:
    x, w, *rest = inputs
    if x is None or w is None or ndim != 1 or channels_last:
        raise Unsupported("it is not over a sequence with the channels first; export the model from PyTorch")
    return causal_conv(op, x, w, *rest, activation=activation, dilation=dilation)


@lowering("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    op: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, rows_first: int) -> Tensor:
        order = [*range(1, x.rank - 1), 0, x.rank - 1] if rows_first else list(range(x.rank))
        return shapes.transpose(op, x, order[:-2] + order[-2:][::-1] if transposed else order)

    y = op.MatMul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _activated(op: Builder, x: Tensor, name: str, parameters: dict[str, float | None]) -> Tensor:
    if not name:
        return x
    if (schema := find_schema(name, op.opset)) is None:
        raise Unsupported(f"its activation {name!r} is not a standard operator")
    return op.emit(name, [x], {key: value for key, value in parameters.items() if key in schema.attributes})[0]


@lowering("com.microsoft::FusedGemm")
def fused_gemm(op: Builder, *inputs: Tensor | None, activation: str = "", **attributes: Any) -> Tensor:
    parameters = {key: attributes.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    return _activated(op, op.Gemm(*inputs, **attributes), activation, parameters)


@lowering("com.microsoft::FusedConv")
def fused_conv(
    op: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Tensor:
    y = _plus(op.Conv(x, w, bias, **attributes), skip)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    return _activated(op, y, activation, dict(zip(("alpha", "beta"), activation_params, strict=False)))


@lowering("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    op: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)
    return *op.emit("LayerNormalization", [total, scale, shift], {"epsilon": epsilon}, 3), total


@lowering("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    op: Builder, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)
    y, inverse = rms_norm(op, total, scale, epsilon=epsilon)
    return y, shapes.zeros_like(op, inverse), inverse, total


@lowering("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    op: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if position_ids is None:
        position_ids = shapes.positions(op, shapes.size(op, ids, 1))
    segment = None if segments is None or segment_ids is None else op.Gather(segments, segment_ids)
    total = _plus(op.Gather(words, ids), op.Gather(places, position_ids), segment)
    lengths = op.ReduceSum(ids * 0 if mask is None else op.cast(op.Equal(mask, 1), mask.dtype), [1], keepdims=0)
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total


def _padding_bias(op: Builder, mask: Tensor | None, key: Tensor, filter_value: float) -> Tensor | None:
    if mask is None:
        return None
    if mask.rank == 1:  # where each row ends, and then perhaps where it starts
        keys = op.cast(shapes.positions(op, shapes.size(op, key, 2)), mask.dtype)
        ends, starts = (op.Unsqueeze(t, [1]) for t in _ends_and_starts(op, mask, shapes.size(op, key, 0)))
        mask = (keys < ends) & (keys >= starts)
    elif mask.rank > 3:
        raise Unsupported("its mask has four axes")
    seen = op.Unsqueeze(op.cast(mask, BOOL), [1, 2] if mask.rank == 2 else [1])
    return op.Where(seen, op.constant(0, key.dtype), filter_value)


def _ends_and_starts(op: Builder, mask: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    both = op.Pad(mask, shapes.vector(op, 0, batch))
    return op.Slice(both, [0], batch), op.Slice(both, batch, 2 * batch)


@lowering("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    op: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_cache: Tensor | None,
    num_heads: int,
    outputs: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, ...]:
    if key is None or value is None or shared_cache or outputs > 3:
        raise Unsupported("it has packed inputs, a cache of fixed size or an output of scores; export it without")
    if bias is not None:
        if key.rank != 3:
            raise Unsupported("it has a bias, and keys that are split into heads already")
        widths = shapes.vector(op, *(shapes.size(op, x, 2) for x in (query, key, value)))
        query, key, value = map(_plus, (query, key, value), op.emit("Split", [bias, widths], outputs=3))
    q, k, v = (x if x.rank == 4 else split_heads(op, x, num_heads) for x in (query, key, value))
    if past_key is None or shapes.is_empty(past_key):
        past_key = past_value = None
    padding = _padding_bias(op, mask, k if past_key is None else op.Concat(past_key, k, axis=2), mask_filter_value)
    bias = attention_bias if padding is None else _plus(padding, attention_bias)
    y, k, v, _ = attention(op, q, k, v, bias, past_key, past_value, scale=scale or None, is_causal=unidirectional)
    return join_heads(op, y), k, v


@lowering("com.microsoft::Attention")
def projected_attention(
    op: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *shared_cache: Tensor | None,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = _plus(op.MatMul(x, w), bias)
    return _self_attention(op, projected, mask, past, attention_bias, *shared_cache, outputs=outputs, **attributes)


@lowering("com.microsoft::QAttention")
def quantized_attention(
    op: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = scaled_integer_matmul(op, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(op, projected, mask, past, None, outputs=outputs, **attributes)


def _self_attention(
    op: Builder,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *shared_cache: Tensor | None,
    outputs: int,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    if shared_cache or do_rotary or attributes.keys() - {"num_heads", "scale", "unidirectional", "mask_filter_value"}:
        raise Unsupported(
            "it has a cache of fixed size or rotary embeddings; train the model as it was before it was optimized"
        )
    if qkv_hidden_sizes:
        query, key, value = op.emit("Split", [projected, list(qkv_hidden_sizes)], {"axis": 2}, 3)
    else:
        query, key, value = shapes.split(op, projected, 3, 2)
    cache = [] if past is None or shapes.is_empty(past) else [op.Gather(past, 0), op.Gather(past, 1)]
    y, *present = multi_head_attention(
        op, query, key, value, None, mask, attention_bias, *cache, outputs=3, **attributes
    )
    return (y,) if outputs == 1 else (y, op.Concat(*(op.Unsqueeze(half, [0]) for half in present), axis=0))


@lowering("com.microsoft::RotaryEmbedding")
def rotary(
    op: Builder,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    if scale != 1 or is_packed_batching:
        raise Unsupported("it is scaled, or its batch is packed")
    if position_ids.rank < 2:  # only the first position is given
        position_ids = op.Unsqueeze(position_ids + shapes.positions(op, shapes.size(op, x, -2)), [0])
    width, half = x.dims[-1], cos.dims[1]
    if not num_heads and isinstance(width, int) and isinstance(half, int):
        num_heads = width // (2 * half)
    settings = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(op, x, cos, sin, position_ids, **settings)
