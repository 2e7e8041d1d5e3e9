"""The patterns that kernels stand in for. Each is matched here, once, for every backend."""
