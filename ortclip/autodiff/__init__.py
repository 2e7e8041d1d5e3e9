"""Reverse-mode differentiation into standard operators."""

from ortclip.autodiff import rules as rules  # importing them fills the registry
from ortclip.autodiff.lower import Lower
from ortclip.autodiff.reverse_mode import backward, differentiable_ancestors

__all__ = ["Lower", "backward", "differentiable_ancestors"]
