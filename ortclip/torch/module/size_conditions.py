"""For which input sizes a trace holds. PyTorch records a condition whenever traced code looks at a size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

Shapes = Sequence[Sequence[int]]
# A value for each sympy symbol.
Bindings = Mapping[Any, int]


class Sizes:
    """`inputs` are the stand-ins that were traced. Read them after the export, whose later passes add conditions."""

    def __init__(self, inputs: Iterable[torch.Tensor], program: torch.export.ExportedProgram) -> None:
        dims: list[Any] = [dim for tensor in inputs for dim in tensor.shape]
        environment = next((dim.node.shape_env for dim in dims if isinstance(dim, torch.SymInt)), None)
        # Each size as it was first named, and what the trace then found it to equal.
        self._symbols = [dim.node._expr if isinstance(dim, torch.SymInt) else None for dim in dims]
        self._equals = [dim.node.expr if isinstance(dim, torch.SymInt) else dim for dim in dims]
        self._conditions: list[Any] = []
        self._ranges: dict[Any, Any] = {}
        if environment is not None:
            deferred = (check for checks in environment.deferred_runtime_asserts.values() for check in checks)
            found = dict.fromkeys(check.expr for check in (*environment.guards, *deferred))
            self._conditions = [condition for condition in found if condition.free_symbols <= set(self._symbols)]
            self._ranges = {s: environment.var_to_range[s] for s in self._symbols if s in environment.var_to_range}
        values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        sizes: list[Any] = [dim for value in values if isinstance(value, torch.Tensor) for dim in value.shape]
        self._by_name = {str(dim.node): dim.node.expr for dim in sizes if isinstance(dim, torch.SymInt)}

    def bind(self, shapes: Shapes) -> Bindings | None:
        """The value of each symbol for inputs of these shapes, or None if the trace does not hold for them."""
        sizes = [size for shape in shapes for size in shape]
        bindings = {symbol: size for symbol, size in zip(self._symbols, sizes, strict=True) if symbol is not None}
        fits = all(evaluate(equal, bindings) == size for equal, size in zip(self._equals, sizes, strict=True))
        return bindings if fits and not self._broken(bindings) else None

    def formula(self, name: str | None) -> Any:
        """The size that the ONNX graph calls `name`, in terms of the inputs' sizes. None if it depends on data."""
        found = self._by_name.get(name or "")
        return found if found is not None and found.free_symbols <= set(self._symbols) else None

    def limits(self, shapes: Shapes) -> list[str]:
        """The conditions that some other size would break, beyond those that the graph's input shapes state."""
        example = self.bind(shapes) or {}
        free = {equal for equal in self._equals if equal in example}
        broken: dict[str, None] = {}
        for symbol in sorted(free, key=str):
            for size in (2, 3, example[symbol] + 1, 2 * example[symbol], 10_007):
                changed = {**example, symbol: size}
                pairs = zip(self._symbols, self._equals, strict=True)
                broken |= dict.fromkeys(self._broken({s: evaluate(e, changed) for s, e in pairs if s is not None}))
        return list(broken)

    def _broken(self, bindings: Bindings) -> list[str]:
        ranges = self._ranges.items()
        outside = [f"{r.lower} <= {s} <= {r.upper}" for s, r in ranges if not r.lower <= bindings[s] <= r.upper]
        # Outside its ranges a condition may divide by zero.
        return outside or [str(condition) for condition in self._conditions if not _holds(condition, bindings)]


def evaluate(formula: Any, bindings: Bindings) -> int:
    return formula if isinstance(formula, int) else int(_substituted(formula, bindings))


def _holds(condition: Any, bindings: Bindings) -> bool:
    try:
        return bool(_substituted(condition, bindings))
    except ZeroDivisionError:
        return False


def _substituted(formula: Any, bindings: Bindings) -> Any:
    return formula.xreplace({symbol: sympy.Integer(bindings[symbol]) for symbol in formula.free_symbols})
