"""Rewrites a step for what one provider lacks or gets silently wrong."""

from collections.abc import Callable

import onnx_ir as ir

from ortclip.targets.rounding import round_explicitly

TARGETS: dict[str, Callable[[ir.Model], None]] = {"cpu": round_explicitly}
