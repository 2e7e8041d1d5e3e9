"""Float64, in which the translations would keep numbers and statistics as float32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ortclip.torch.internals import OpOverload, pytree, schema_of
from ortclip.torch.operators.formulas import formula

aten = torch.ops.aten

_AS_TENSOR = aten.scalar_tensor.default
_EXACT = (_AS_TENSOR, aten.pow.Tensor_Scalar)
# Their translations take no tensor for a number. So they round it to float32, unless that cannot come near it.
_ROUNDING = {
    *(aten.addmm, aten.addmv, aten.addbmm, aten.addcmul, aten.addcdiv, aten.lerp),
    *(aten.linalg_vector_norm, aten.constant_pad_nd, aten.scatter),
}


def keep_float64_numbers(graph: fx.Graph) -> None:
    """Where a float64 operator is given a number, it gets a tensor. Its translation would round that to float32."""
    for node in graph.nodes:
        values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        like = next((x for x in values if isinstance(x, Tensor) and x.dtype == torch.float64), None)
        if like is None or not isinstance(node.target, OpOverload) or node.target in _EXACT:
            continue
        reads_tensors = any(isinstance(x.meta.get("val"), Tensor) for x in node.all_input_nodes)
        tolerance = torch.finfo(torch.float32).eps if node.target.overloadpacket in _ROUNDING else 0
        for index, formal in enumerate(schema_of(node.target).arguments):
            given = node.args[index] if index < len(node.args) else node.kwargs.get(formal.name)
            if formal.name == "dtype" and formal.kwarg_only and not reads_tensors:
                node.update_kwarg("dtype", like.dtype)  # a translation's default is float32, whatever PyTorch's is
            elif "float" not in str(formal.type) and _is_long(given, tolerance):
                with graph.inserting_before(node):
                    tensor = graph.call_function(_AS_TENSOR, (given,), {"dtype": torch.float64})
                tensor.meta["val"] = like.new_empty(())
                node.update_arg(index, tensor) if index < len(node.args) else node.update_kwarg(formal.name, tensor)


def _is_long(x: Any, tolerance: float) -> bool:
    if isinstance(x, fx.Node):
        return isinstance(x.meta.get("val"), torch.SymFloat)
    with np.errstate(over="ignore"):
        return isinstance(x, float) and abs(float(np.float32(x)) - x) > tolerance * abs(x)


@formula(aten.native_layer_norm.default)
def layer_norm_with_statistics(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """ONNX's statistics are float32."""
    if x.dtype != torch.float64:
        return NotImplemented
    axes = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(axes, keepdim=True))
    factor = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    y = centred * factor if weight is None else centred * factor * weight
    return y if bias is None else y + bias, mean, factor


@formula(aten.layer_norm.default)
def layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    return layer_norm_with_statistics(x, shape, weight, bias, eps)[0] if x.dtype == torch.float64 else NotImplemented
