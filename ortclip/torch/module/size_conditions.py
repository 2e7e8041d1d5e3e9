"""For which input sizes a trace holds. PyTorch records a condition whenever traced code looks at a size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

Shapes = Sequence[Sequence[int]]
# A value for each sympy symbol.
Bindings = Mapping[Any, int]


class Values(dict[Any, int]):
    """Of formulas of the inputs' sizes, each worked out when it is first asked for."""

    def __init__(self, bindings: Bindings) -> None:
        super().__init__()
        self._bindings = bindings

    def __missing__(self, formula: Any) -> int:
        return self.setdefault(formula, _evaluate(formula, self._bindings))


class Sizes:
    """`shapes` are those of the stand-ins that were traced, perhaps with their strides."""

    def __init__(self, shapes: Iterable[Sequence[Any]]) -> None:
        dims = [dim for shape in shapes for dim in shape]
        environment = next((dim.node.shape_env for dim in dims if isinstance(dim, torch.SymInt)), None)
        # Each size as it was first named, and what the trace then found it to equal.
        self._symbols = [dim.node._expr if isinstance(dim, torch.SymInt) else None for dim in dims]
        self.equals = list(map(formula_of, dims))
        self._conditions: list[Any] = []
        self._ranges: dict[Any, Any] = {}
        if environment is not None:
            deferred = (check for checks in environment.deferred_runtime_asserts.values() for check in checks)
            found = dict.fromkeys(check.expr for check in (*environment.guards, *deferred))
            self._conditions = [condition for condition in found if condition.free_symbols <= set(self._symbols)]
            self._ranges = {s: environment.var_to_range[s] for s in self._symbols if s in environment.var_to_range}

    def bind(self, shapes: Shapes) -> Values | None:
        """None if the trace does not hold for inputs of these shapes."""
        sizes = [size for shape in shapes for size in shape]
        bindings = {symbol: size for symbol, size in zip(self._symbols, sizes, strict=True) if symbol is not None}
        holds = (
            all(limits.lower <= bindings[symbol] <= limits.upper for symbol, limits in self._ranges.items())
            and all(_evaluate(equal, bindings) == size for equal, size in zip(self.equals, sizes, strict=True))
            and all(_holds(condition, bindings) for condition in self._conditions)
        )
        return Values(bindings) if holds else None

    def conditions(self) -> list[Any]:
        """Those that the inputs' declared shapes do not state, in the symbols of `equals`."""
        named = {s: sympy.sympify(equal) for s, equal in zip(self._symbols, self.equals, strict=True) if s is not None}
        found = (condition.xreplace(named) for condition in self._conditions)
        return [condition for condition in dict.fromkeys(found) if condition.free_symbols]


def formula_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def example_of(size: Any) -> int:
    """Its value in the call that was traced. Unlike int(), this does not tie the trace to that value."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def _evaluate(formula: Any, bindings: Bindings) -> int:
    return formula if isinstance(formula, int) else int(_substituted(formula, bindings))


def _holds(condition: Any, bindings: Bindings) -> bool:
    try:
        return bool(_substituted(condition, bindings))
    except ZeroDivisionError:
        return False


def _substituted(formula: Any, bindings: Bindings) -> Any:
    return formula.xreplace({symbol: sympy.Integer(bindings[symbol]) for symbol in formula.free_symbols})
