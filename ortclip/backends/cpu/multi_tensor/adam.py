"""Recognises the three sweeps of Adam and LAMB, for which adam.c has loops of its own.

Step by step, they take 1.6 to 1.9 times as long on one core. A sweep that differs in any way runs step by step.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ortclip.backends.cpu.multi_tensor.terms import Scope, Store, Term

# A role, or an operator with its operands. With "Add?" the second operand may be missing, and its factor is then 0.
# "Same" names a part that must be one and the same term wherever it stands.
_Pattern: TypeAlias = "str | tuple[_Pattern, ...]"

# In the order of adam.h.
_TENSORS = ("w", "g", "m", "v", "next_w", "next_m", "next_v")
_NUMBERS = (
    *("gradient_factor", "l2", "beta1", "m_gain", "beta2", "v_gain"),
    *("m_correction", "root_correction", "eps", "weight_decay", "lr", "ratio"),
)
_MISSING = -1


def _direction(m: _Pattern, v: _Pattern) -> _Pattern:
    root = ("Add", ("Mul", ("Sqrt", v), "root_correction"), "eps")
    return ("Add?", ("Div", ("Mul", m, "m_correction"), root), ("Mul", "weight_decay", "w"))


_G = ("Same", "gradient", ("Add?", ("Mul", "g", "gradient_factor"), ("Mul", "l2", "w")))
_M = ("Add", ("Mul", "beta1", "m"), ("Mul", "m_gain", _G))
_V = ("Add", ("Mul", "beta2", "v"), ("Mul", ("Mul", "v_gain", _G), _G))
# For each loop: what it stores over which tensor, and what it sums.
_LOOPS: Sequence[tuple[Mapping[str, _Pattern], Sequence[_Pattern]]] = (
    ({"w": ("Sub", "w", ("Mul", "lr", _direction(_M, _V))), "v": _V, "m": _M}, ()),
    ({"v": _V, "m": _M}, (("ReduceSumSquare", "w"), ("ReduceSumSquare", _direction(_M, _V)))),
    ({"w": ("Sub", "w", ("Mul", "lr", ("Mul", _direction("m", "v"), "ratio")))}, ()),
)


def loop_for(targets: Mapping[Store, int], sums: Sequence[Term], known: Mapping[Term, int]) -> list[int]:
    """The loop's number, or 0 for none, and then the place of each role."""
    terms = [*(term for store in targets for term in (store.over, store.value)), *sums]
    for number, (stored, summed) in enumerate(_LOOPS, 1):
        roles: dict[str, Term] = {}
        patterns = [*(pattern for pair in stored.items() for pattern in pair), *summed]
        if (len(targets), len(sums)) != (len(stored), len(summed)) or not _match_all(patterns, terms, roles):
            continue
        roles.pop("gradient", None)
        tensors = [term for role, term in roles.items() if role in _TENSORS]
        if len(set(tensors)) == len(tensors) and all(term in known for term in roles.values()):
            places = {role: known[term] for role, term in roles.items()}
            places |= {f"next_{role}": place for role, place in zip(stored, targets.values(), strict=True)}
            return [number, *(places.get(role, _MISSING) for role in _TENSORS + _NUMBERS)]
    return [0, *(_MISSING for _ in _TENSORS + _NUMBERS)]


def _match_all(patterns: Sequence[_Pattern], terms: Sequence[Term], roles: dict[str, Term]) -> bool:
    return len(patterns) == len(terms) and all(_matches(*pair, roles) for pair in zip(patterns, terms, strict=True))


def _matches(pattern: _Pattern, term: Term, roles: dict[str, Term]) -> bool:
    match pattern:
        case str(role):
            return roles.setdefault(role, term) is term and (role in _TENSORS) == (term.scope == Scope.ELEMENT)
        case ("Add?", first, second):
            return _matches(("Add", first, second) if term.operation == "Add" else first, term, roles)
        case ("Same", str(name), inner):
            return roles.setdefault(name, term) is term and _matches(inner, term, roles)
        case (operation, *operands):
            return term.operation == operation and _match_all(operands, term.operands, roles)
    return False
