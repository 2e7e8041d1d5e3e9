"""Rewrites a step for what one provider lacks or gets silently wrong."""
