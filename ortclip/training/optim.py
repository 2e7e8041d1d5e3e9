"""`onnxruntime.training.optim`: optimizers for PyTorch."""

import enum
from typing import Any, TypeVar

from ortclip.errors import Error
from ortclip.optim.optimizers import Adam, AdamW, Optimizer
from ortclip.torch.optimizers import GraphOptimizer, Parameters, recipe_of

__all__ = ["AdamWMode", "FP16_Optimizer", "FusedAdam"]

_T = TypeVar("_T")


class AdamWMode(enum.IntEnum):
    ADAM_L2_REGULARIZATION = 0
    ADAMW_TRANSFORMERS = 1
    ADAMW_TORCH = 2


class FusedAdam(GraphOptimizer):
    """By default the AdamW of early transformers, which corrects the step's size, and decays after the update."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        if adam_w_mode not in list(AdamWMode):
            raise Error(f"adam_w_mode must be one of AdamWMode, not {adam_w_mode!r}.")
        settings = {"bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"adam_w_mode": int(adam_w_mode), "set_grad_none": set_grad_none, "amsgrad": False, "maximize": False}
        super().__init__(params, None, None, lr=lr, **settings, **own)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none or self.defaults["set_grad_none"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The old package counts steps in the group."""
        counts = {key: group.get("step", 0) for group in state_dict["param_groups"] for key in group["params"]}
        state = {key: {"step": counts[key]} | slots for key, slots in state_dict["state"].items()}
        super().load_state_dict(state_dict | {"state": state})

    def _recipe(self, group: dict[str, Any]) -> Optimizer:
        settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
        late = group["adam_w_mode"] == AdamWMode.ADAMW_TRANSFORMERS
        settings["bias_correction"] = ("step_size" if late else "moments") if group["bias_correction"] else "none"
        if group["adam_w_mode"] == AdamWMode.ADAM_L2_REGULARIZATION:
            return recipe_of(Adam, **settings)
        return recipe_of(AdamW, **settings, decay_order="after" if late else "before")


def FP16_Optimizer(optimizer: _T, **options: Any) -> _T:
    """Returns the optimizer. So did the original, after making those of Apex, DeepSpeed and Megatron faster on CUDA."""
    return optimizer
