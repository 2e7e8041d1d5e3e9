"""Scaled dot-product attention, with its dropout."""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20

op: Any = opset20


def attention_with_noise(*, noise: torch.Tensor, value: torch.Tensor, dropout_p: float, **others: Any) -> torch.Tensor:
    """In PyTorch, for a dropout whose mask has been drawn already."""
    if (mask := others["attn_mask"]) is not None and mask.dtype == torch.bool:
        others["attn_mask"] = torch.zeros_like(mask, dtype=value.dtype).where(mask, -math.inf)
    weights: torch.Tensor = torch.ops.aten._scaled_dot_product_attention_math(value=value, **others)[1]
    if others["enable_gqa"]:
        value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
    return (weights * noise) @ value


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    noise: Any = None,
) -> Any:
    """The usual translation never applies its dropout."""

    def number(x: float) -> Any:
        return op.Constant(value=ir.tensor(x, query.dtype))

    def positions(x: Any) -> Any:
        return op.Range(0, op.Squeeze(op.Shape(x, start=-2, end=-1)), 1)

    ranks, scores_shape = len(key.shape), ir.Shape([*query.shape[:-1], key.shape[-2]])
    same_batch = enable_gqa or list(query.shape[:-2]) == list(key.shape[:-2])
    if is_causal:
        attn_mask = op.GreaterOrEqual(op.Unsqueeze(positions(query), [1]), positions(key))
    if enable_gqa:
        key, value = (_repeated(x, query) for x in (key, value))
    if scale is None:
        factor = op.Reciprocal(op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype)))
    scaled = op.Mul(query, factor if scale is None else number(scale))
    scores = op.MatMul(scaled, op.Transpose(key, perm=[*range(ranks - 2), ranks - 1, ranks - 2]))
    if attn_mask is not None:
        if is_causal or attn_mask.dtype == ir.DataType.BOOL:
            attn_mask = op.Where(attn_mask, number(0.0), number(-math.inf))
        # A query that may attend to nothing gives zeros, as in PyTorch, and not NaN.
        attn_mask = op.Cast(attn_mask, to=query.dtype)
        sees = op.Greater(op.ReduceMax(attn_mask, [-1], keepdims=1), number(-math.inf))
        scores = op.Add(scores, op.Where(sees, attn_mask, number(0.0)))
    weights = op.Softmax(scores, axis=-1)
    if noise is not None:
        weights = op.Mul(weights, noise)
    elif dropout_p:
        weights, _ = op.Dropout(weights, op.Constant(value_float=dropout_p), op.Constant(value=ir.tensor(True)))
        weights.dtype, weights.shape = query.dtype, scores_shape if same_batch else None
    result = op.MatMul(weights, value)
    return result if attn_mask is None else op.Mul(result, op.Cast(sees, to=query.dtype))


def _repeated(x: Any, query: Any) -> Any:
    """Each head of `x` as often as it takes to match the query's."""
    shared, heads = (op.Squeeze(op.Shape(y, start=-3, end=-2)) for y in (x, query))
    return op.Gather(x, op.Div(op.Mul(op.Range(0, heads, 1), shared), heads), axis=-3)
