"""New heads and low-rank adapters."""
