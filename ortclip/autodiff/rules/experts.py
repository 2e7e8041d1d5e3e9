"""The mixture of experts that onnxruntime-genai's builder writes as one node."""

from ortclip.autodiff.registry import lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor, Unsupported


def _every_expert(op: Builder, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    y = op.MatMul(x, shapes.swap_axes(op, weights))
    return y if bias is None else y + op.Unsqueeze(bias, [1])


@lowering("com.microsoft::MoE")
def mixture(
    op: Builder,
    x: Tensor,
    router_logits: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    *third_layer: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
) -> Tensor:
    """Every expert runs on every token: a copy of the chosen weights for each token would take far more memory."""
    is_gated = activation_type == "swiglu" and swiglu_fusion == 1
    if third_layer or use_sparse_mixer or not (is_gated or activation_type in ("relu", "silu", "identity")):
        raise Unsupported("its experts or its router are of a kind without a rule; export the model from PyTorch")
    hidden = _every_expert(op, shapes.as_matrix(op, x), up, up_bias)
    if is_gated:
        gate, linear = (op.Slice(hidden, [first], [2**63 - 1], [2], [2]) for first in (0, 1))
        if swiglu_limit is not None and swiglu_limit < float("inf"):
            gate, linear = op.Min(gate, swiglu_limit), op.Clip(linear, -swiglu_limit, swiglu_limit)
        hidden = gate * op.Sigmoid(activation_alpha * gate) * (linear + activation_beta)
    elif activation_type != "identity":
        hidden = op.Relu(hidden) if activation_type == "relu" else hidden * op.Sigmoid(hidden)

    _, chosen = op.emit("TopK", [router_logits, [k]], outputs=2)
    if normalize_routing_weights:
        shares = op.Softmax(op.GatherElements(router_logits, chosen, axis=1))
    else:
        shares = op.GatherElements(op.Softmax(router_logits), chosen, axis=1)
    shares = op.ScatterElements(shapes.zeros_like(op, router_logits), chosen, shares, axis=1)
    results = _every_expert(op, hidden, down, down_bias) * op.Unsqueeze(shapes.swap_axes(op, shares), [2])
    return shapes.reshape_like(op, op.ReduceSum(results, [0], keepdims=0), x)
