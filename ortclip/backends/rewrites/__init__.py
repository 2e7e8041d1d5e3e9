"""Rewrites a step for what one provider lacks or gets silently wrong."""

from ortclip.backends.rewrites.adapt import TARGETS, adapt, adapt_step

__all__ = ["TARGETS", "adapt", "adapt_step"]
