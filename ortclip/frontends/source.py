"""A model, with what is known about how to train it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortclip.files import Array
from ortclip.format.signature import slot_key


@dataclass
class Source:
    # The graph that the step is built from, and that `export` fills with the trained weights.
    model: ir.Model
    # Initializers that do not train unless they are asked for by their exact name, with the reason.
    constants: dict[str, str] = field(default_factory=dict)
    # For a graph with its own backward pass, the output that holds each parameter's gradient.
    gradients: dict[str, str] = field(default_factory=dict)
    # Options that the source brings. They replace the defaults, never what the user gave.
    defaults: dict[str, Any] = field(default_factory=dict)
    # State that the source brings, such as moments, by key. Keys that the step lacks are ignored.
    state: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Initializers that bear a parameter's name, but hold what an exporter made of it.
    folded: list[str] = field(default_factory=list)
    # Fresh parameters, of adapters or a head. They train whether or not `train` matches them.
    added: list[str] = field(default_factory=list)
    # If set, the reason why no other parameter trains unless `train` matches it.
    frozen_by_default: str | None = None
    # Single parameters that do not train unless `train` matches them, with the reason.
    frozen: dict[str, str] = field(default_factory=dict)
    # Where its own backward pass starts, if the graph's format says so. Such a seed needs no proof.
    seed: str | None = None
    # The same model and loss without that backward pass, if it can be cut off. Export and evaluation use it.
    forward: "Source | None" = None
    # Whether running variances follow the biased variance, as in ONNX Runtime, rather than PyTorch's.
    biased_variance: bool = False

    def resumed(self, fresh: Mapping[str, Array]) -> dict[str, Array]:
        """What a step with the state `fresh` takes over. Adam's first moment is no use to an optimizer without `v`."""
        fits = {key: x for key, x in self.state.items() if key in fresh and x.shape == fresh[key].shape}
        m, v = slot_key("m", ""), slot_key("v", "")
        return {key: x for key, x in fits.items() if not key.startswith(m) or v + key.removeprefix(m) in fits}
