"""Mixed precision."""

from ortclip.precision.autocast import PRECISIONS, Autocast, own_precision

__all__ = ["PRECISIONS", "Autocast", "own_precision"]
