"""Every variant of Adam and LAMB, stated once in float64 from the published formulas."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Reference:
    w: np.ndarray
    lr: float
    betas: tuple = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    l2: float = 0.0
    amsgrad: bool = False
    grad_averaging: bool = True
    bias_correction: str = "moments"
    decay_order: str = "before"
    step_bounds: tuple | None = None
    trust_ratio: bool = False
    ratio_bounds: tuple = (0, np.inf)
    weight_norm_bounds: tuple = (0, np.inf)
    m: float = 0.0
    v: float = 0.0
    v_max: float = 0.0
    t: int = 0

    def step(self, g):
        (beta1, beta2), w = self.betas, np.asarray(self.w, np.float64)
        self.t += 1
        g = g + self.l2 * w
        self.m = beta1 * self.m + (1 - beta1 if self.grad_averaging else 1) * g
        self.v = beta2 * self.v + (1 - beta2) * g * g
        self.v_max = np.maximum(self.v_max, self.v)
        v, c1, c2 = self.v_max if self.amsgrad else self.v, 1 - beta1**self.t, 1 - beta2**self.t
        rate = self.lr * {
            "moments": 1 / c1 / (np.sqrt(v / c2) + self.eps),
            "step_size": np.sqrt(c2) / c1 / (np.sqrt(v) + self.eps),
            "none": 1 / (np.sqrt(v) + self.eps),
        }[self.bias_correction]  # fmt: skip
        if self.step_bounds:
            final, gamma = self.step_bounds
            rate = np.clip(rate, final * (1 - 1 / (gamma * self.t + 1)), final * (1 + 1 / (gamma * self.t)))
        u = rate / self.lr * self.m + (self.weight_decay * w if self.decay_order == "before" else 0)
        w_norm, u_norm = np.clip(np.linalg.norm(w), *self.weight_norm_bounds), np.linalg.norm(u)
        ratio = np.clip(w_norm / u_norm, *self.ratio_bounds) if self.trust_ratio and w_norm and u_norm else 1
        self.w = (w - self.lr * ratio * u) * (1 - self.lr * self.weight_decay if self.decay_order == "after" else 1)
        return ratio
