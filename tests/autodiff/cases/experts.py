"""test_rules.py also holds these formulas to the runtime's kernel."""

import torch
import torch.nn.functional as F

from tests.autodiff.case import Case


def swiglu(hidden):
    gate, linear = hidden[::2].clamp(max=2), hidden[1::2].clamp(-2, 2)
    return gate * torch.sigmoid(1.5 * gate) * (linear + 1)


def experts(settings, activation, k, normalized, width=3):
    def reference(x, router, up, up_bias, down, down_bias):
        rows = []
        for token, logits in zip(x.flatten(0, 1), router, strict=True):
            shares, chosen = logits.softmax(0).topk(k)
            results = [down[e] @ activation(up[e] @ token + up_bias[e]) + down_bias[e] for e in chosen]
            rows.append(shares @ torch.stack(results) / (shares.sum() if normalized else 1))
        return torch.stack(rows).view_as(x)

    inputs = {"x": (2, 3, 4), "r": (6, 5), "up": (5, width, 4), "b": (5, width), "down": (5, 4, 3), "c": (5, 4)}
    settings += f", k={k}, normalize_routing_weights={int(normalized)}"
    return Case(f"y = com.microsoft.MoE<{settings}>({', '.join(inputs)})", inputs, reference)


GATED = 'activation_type="swiglu", swiglu_fusion=1, swiglu_limit=2.0, activation_alpha=1.5, activation_beta=1.0'
CASES = [
    experts(GATED, swiglu, 2, True, width=6),
    experts('activation_type="silu"', F.silu, 2, False),
    experts('activation_type="relu"', F.relu, 1, False),
]
