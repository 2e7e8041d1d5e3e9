"""Gradient rules and lowerings, a file per operator family. Each needs a case in tests/autodiff/cases."""

from ortclip.autodiff.rules import (
    activations,
    arithmetic,
    convolution,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    reductions,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "indexing",
    "layout",
    "normalization",
    "pooling",
    "products",
    "reductions",
]
