"""ONNX forms of PyTorch's operators: the exporter's, and ours where those are slow or wrong in training."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20
from onnxscript.function_libs.torch_lib import ops
from onnxscript.function_libs.torch_lib.registration import default_registry

from ortclip.graph.builder import OPSET
from ortclip.graph.traits import STOP
from ortclip.torch import internals
from ortclip.torch.operators import numbers, recurrent
from ortclip.torch.operators.attention import attention, attention_with_noise

op: Any = opset20
aten = torch.ops.aten


def _node(operator: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int) -> list[Any]:
    """For what onnxscript's opsets cannot say."""
    domain, _, name = operator.rpartition("::")
    results = [internals.SymbolicTensor(op) for _ in range(outputs)]
    settings = ir.convenience.convert_attributes(attributes)
    node = ir.Node(domain, name, inputs, settings, outputs=results, version=1 if domain else OPSET)
    internals.record_onnx_node(node)
    return results


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """One Gemm that reads the weight where it lies. The usual MatMul transposes it, and its gradient, every step."""
    if len(weight.shape) == 1:
        return op.MatMul(input, weight) if bias is None else op.Add(op.MatMul(input, weight), bias)
    if len(input.shape) == 2:
        return op.Gemm(input, weight, bias, transB=1)
    rows = op.Gemm(op.Flatten(input, axis=len(input.shape) - 1), weight, bias, transB=1)
    return op.Reshape(rows, op.Concat(op.Shape(input, end=-1), op.Shape(weight, end=1), axis=0), allowzero=1)


def detach(x: Any) -> Any:
    return _node(STOP, [x], {}, 1)[0]


def item(x: Any) -> Any:
    """A Python number has no gradient."""
    if not x.dtype.is_floating_point():
        return ops.core.aten__local_scalar_dense(x)
    return numbers.as_number(op.Cast(op.Squeeze(detach(x)), to=ir.DataType.DOUBLE))


def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    """In training, with the new running statistics. The usual translation is that of inference."""
    settings = {"epsilon": eps, "momentum": 1.0 - momentum, "training_mode": 1}
    y, *statistics = _node("BatchNormalization", (x, weight, bias, mean, variance), settings, 3)
    axes = [0, *range(2, len(x.shape))]
    centred = op.Sub(x, op.ReduceMean(x, axes))
    biased = op.ReduceMean(op.Mul(centred, centred), axes, keepdims=0)
    spread = op.Add(biased, op.Constant(value=ir.tensor(eps, x.dtype)))
    return y, op.ReduceMean(x, axes, keepdims=0), op.Reciprocal(op.Sqrt(spread)), *statistics


def batch_norm_in_inference(x: Any, *others: Any) -> Any:
    """On the CPU, PyTorch returns no statistics."""
    y, *_ = ops.core.aten__native_batch_norm_no_training(x, *others)
    return y, *(op.Constant(value=ir.tensor(np.empty(0, np.float32))) for _ in range(2))


def masked_select(x: Any, mask: Any) -> Any:
    x, mask = (op.Reshape(op.Expand(a, op.Shape(b)), [-1]) for a, b in ((x, mask), (mask, x)))
    return op.Gather(x, op.Squeeze(op.NonZero(mask), [0]))


def repeated_indices(repeats: Any, output_size: Any = None) -> Any:
    return ops.core.aten_repeat_interleave_Tensor(repeats)


def determinant(x: Any) -> Any:
    """The factors and the pivots are for PyTorch's backward pass alone."""
    return op.Det(x), op.Identity(x), op.Cast(op.ReduceMax(x, [-1], keepdims=0), to=ir.DataType.INT32)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: linear,
    aten.scaled_dot_product_attention.default: attention,
    attention_with_noise: attention,
    aten.detach.default: detach,
    aten._local_scalar_dense.default: item,
    aten._linalg_det.default: determinant,
    aten.grid_sampler_3d.default: ops.core.aten_grid_sampler,
    aten.masked_select.default: masked_select,
    aten.repeat_interleave.Tensor: repeated_indices,
    aten.reshape.default: ops.core.aten_view,  # in which a size of 0 is 0
    aten._native_batch_norm_legit_functional.default: batch_norm,
    aten._native_batch_norm_legit_no_training.default: batch_norm_in_inference,
    **numbers.TRANSLATIONS,
    **recurrent.TRANSLATIONS,
}


class _Registry:
    """As the exporter's, which takes seconds to prepare a thousand translations where a module needs twenty."""

    opset_version = OPSET

    def __init__(self) -> None:
        own = sorted(internals.own_translations(), key=lambda entry: -entry.opset_introduced)
        self._of_pytorch = [entry for entry in own if entry.opset_introduced <= OPSET]

    def get_decomps(self, target: Any) -> Sequence[Any]:
        """The first that fits is used."""
        found: list[Any] = [entry for entry in self._of_pytorch if entry.fx_target is target]
        if target in TRANSLATIONS:
            found.insert(0, SimpleNamespace(onnx_function=TRANSLATIONS[target], is_complex=False))
        if target is aten.sym_size.int:  # the tracer counts axes from the front, so a pair's own does not matter
            found.append(SimpleNamespace(onnx_function=ops.core.aten_sym_size, is_complex=True))
        name = target.name() if hasattr(target, "namespace") else f"{target.__module__}::{target.__name__}"
        if name in default_registry:
            found += [SimpleNamespace(onnx_function=f, is_complex=False) for f in default_registry[name].overloads]
            found += [SimpleNamespace(onnx_function=f, is_complex=True) for f in default_registry[name].complex]
        return found


registry: Callable[[], Any] = functools.cache(_Registry)
