"""A model, with what is known about how to train it."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortclip.files import Array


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
    # Fresh parameters, of adapters or a head. They train whether or not `train` matches them.
    added: list[str] = field(default_factory=list)
    # If set, the reason why no other parameter trains unless `train` matches it.
    frozen_by_default: str | None = None
