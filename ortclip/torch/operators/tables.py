"""Evenly spaced numbers. In float32, the translations find other last bits than PyTorch, or another count."""

import math
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ortclip.torch.internals import decomposition_table, unset_fake_temporarily
from ortclip.torch.operators.formulas import Untranslatable, formula

aten = torch.ops.aten


@formula(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default, takes_operator=True)
def _tabulated(operator: Any, *args: Any, **options: Any) -> Any:
    """PyTorch's own result as a constant, where the trace has fixed every argument."""
    args = tuple(int(x) if isinstance(x, torch.SymInt) and is_concrete_int(x) else x for x in args)
    kinds, is_range = set(map(type, args)), operator.overloadpacket is aten.arange
    if is_range and kinds <= {int, torch.SymInt}:
        return NotImplemented
    if not kinds <= {int, float}:
        return _counted(*args, **options) if is_range else NotImplemented
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        table = operator(*args, **options)
    return aten.lift_fresh_copy.default(table)


def _counted(*args: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    """A fractional range that depends on a size."""
    is_whole = all(isinstance(x, int | torch.SymInt) or (isinstance(x, float) and x.is_integer()) for x in args)
    if dtype is not None and not dtype.is_floating_point and not is_whole:
        raise Untranslatable("ONNX would round its steps to other integers")
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    places = torch.arange(math.ceil((end - start) / step), device=device).double()
    return (places * step + start).to(dtype or torch.get_default_dtype())


@formula(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _between_tensors(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        raise Untranslatable("ONNX would round its steps to other integers")
    return decomposition_table[aten.linspace.Tensor_Tensor](*args, dtype=dtype, **options)
