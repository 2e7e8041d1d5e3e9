"""The canonical form of a step, from which every backend starts."""
