"""Lowers the canonical form to the few primitives that the scheduler knows."""
