"""PyTorch's own ways to watch or change each operator. To all of them, a graph in the runtime is invisible."""

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext


def active_transform() -> str | None:
    """What the present call runs under, in words."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._is_tracing() or torch.fx._symbolic_trace._is_fx_tracing_flag:
        return "a tracer"
    if torch._C._len_torch_dispatch_stack() or (torch._C._len_torch_function_stack() and _has_function_mode()):
        return "a mode that watches each operator"
    return None


def _has_function_mode() -> bool:
    """The default device is one too, and the trace sees what that does."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(type(mode) is not DeviceContext for mode in modes)
