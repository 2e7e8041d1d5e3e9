"""Turns a function's terms into a program for multi_tensor.c: sweeps over memory, with sums between them.

No tensor is kept from one sweep to the next but the outputs, so a later sweep computes again what it needs. An output
may lie in the memory of an input. It is written in the first sweep after which nothing reads that input.
"""

from collections.abc import Mapping, Sequence

from ortclip.backends.cpu import scalars
from ortclip.backends.cpu.elementwise import OPERATIONS
from ortclip.backends.cpu.multi_tensor import adam
from ortclip.backends.cpu.multi_tensor.terms import SIZE, SUMS, Scope, Store, Term, applied, in_order
from ortclip.fusion.regions import Declined
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT

# As in multi_tensor.c. A step names the tensors first, and from these places on the spare blocks and the numbers.
_SPARES, _NUMBERS, _END = 32, 64, 192
_MOST_SUMS = _MOST_SWEEPS = 8
_STEPS = (*OPERATIONS, *SUMS)


def compiled(
    shared: Sequence[Term], tensors: Sequence[Term], stores: Sequence[Store], results: Sequence[Term]
) -> list[int]:
    """`shared` and `tensors` are the kernel's operands. Its outputs are the stores, and then the scalar results."""
    # Another input than the one replaced must be read in time, like any operand.
    stores = [
        Store(applied("Identity", s.value), s.over) if s.value in tensors and s.value is not s.over else s
        for s in stores
    ]
    plan = _Plan(stores, results)
    numbers = {term: place for place, term in enumerate((*shared, SIZE))}
    places = {term: place for place, term in enumerate(tensors)}
    table = []
    for sweep in range(plan.sweeps):
        formulas = scalars.Program(len(numbers))
        for term in plan.formulas(sweep):
            numbers[term] = _formula(formulas, term, numbers)
        targets = {store: len(tensors) + index for index, store in enumerate(stores) if plan.when[store] == sweep}
        known = places | {term: _NUMBERS + place for term, place in numbers.items()}
        steps, sums = _steps(plan.work(sweep), known, targets), plan.sums(sweep)
        numbers |= {term: len(numbers) + index for index, term in enumerate(sums)}
        places |= {store.value: place for store, place in targets.items()}
        table += [len(formulas.table) // 5, len(steps) // 5, len(sums), *adam.loop_for(targets, sums, known)]
        table += formulas.table + steps
        if len(sums) > _MOST_SUMS:
            raise Declined(f"it takes more than {_MOST_SUMS} sums at once")
    if len(tensors) + len(stores) > _SPARES or _NUMBERS + len(numbers) > _END or plan.sweeps > _MOST_SWEEPS:
        raise Declined("it has too many tensors, numbers or passes")
    return [len(shared), len(tensors), len(stores), len(results), plan.sweeps, *(numbers[y] for y in results), *table]


class _Plan:
    """Which sweep does what."""

    def __init__(self, stores: Sequence[Store], results: Sequence[Term]) -> None:
        # The first sweep in which each term is known.
        self._first: dict[Term, int] = {}
        for term in in_order([*(store.value for store in stores), *results]):
            self._first[term] = max((self._first[x] for x in term.operands), default=0) + (term.operation in SUMS)
        self.sweeps = max(self._first.values()) + 1
        self.when = {store: self._first[store.value] for store in stores}
        while early := self._written_too_early():
            self.when |= early

    def _written_too_early(self) -> dict[Store, int]:
        work = [self.work(sweep) for sweep in range(self.sweeps)]
        return {s: n for s, when in self.when.items() for n in range(when + 1, self.sweeps) if s.over in work[n]}

    def formulas(self, sweep: int) -> list[Term]:
        own = (term for term, first in self._first.items() if first == sweep and term.scope == Scope.TENSOR)
        return [term for term in own if term.operation not in SUMS and term is not SIZE]

    def sums(self, sweep: int) -> list[Term]:
        return [term for term, first in self._first.items() if first == sweep + 1 and term.operation in SUMS]

    def work(self, sweep: int) -> list[Term]:
        """What the sweep reads or computes for each element, and then its sums."""
        stored = {store.value for store, when in self.when.items() if when < sweep}
        sums = self.sums(sweep)
        roots = [*(term.operands[0] for term in sums), *(s.value for s, when in self.when.items() if when == sweep)]
        needed = in_order(roots, lambda term: term.scope != Scope.ELEMENT or term in stored)
        return [term for term in needed if term.scope == Scope.ELEMENT] + sums


def _formula(program: scalars.Program, term: Term, numbers: Mapping[Term, int]) -> int:
    types = [operand.dtype for operand in term.operands]
    is_real_power = term.operation == "Pow" and {FLOAT, DOUBLE}.issuperset(types)
    if not (is_real_power or scalars.can_compute(term.operation, term.dtype, types)):
        raise Declined(f"it applies {term.operation} to numbers of a type that the kernel lacks")
    return program.apply(term.operation, term.dtype, *(numbers[operand] for operand in term.operands))


def _steps(work: Sequence[Term], known: Mapping[Term, int], targets: Mapping[Store, int]) -> list[int]:
    """Each step is (operation, y, a, b, c). A result goes straight to its output once the input there has been read."""
    places, computed = dict(known), [term for term in work if term not in known]
    last_read = {operand: index for index, term in enumerate(computed) for operand in term.operands}
    pending, spares, sums, steps = dict(targets), list(range(_SPARES, _NUMBERS)), 0, []

    def step(operation: str, y: int, *operands: Term) -> None:
        a, b, c = (places[x] for x in (*operands, operands[0], operands[0])[:3])
        steps.extend([_STEPS.index(operation), y, a, b, c])

    for index, term in enumerate(computed):
        operation = "Identity" if term.operation == "Cast" and term.operands[0].dtype == BOOL else term.operation
        if operation not in _STEPS or not (operation in SUMS or term.dtype in (FLOAT, BOOL)):
            raise Declined(f"it applies {operation} to elements of a type that the kernel lacks")
        unread = {x for x in term.operands if last_read[x] == index} - {store.value for store in pending}
        spares += sorted(places[x] for x in unread if _SPARES <= places[x] < _NUMBERS)
        ready = [store for store in pending if store.value is term and last_read.get(store.over, 0) <= index]
        if operation in SUMS:
            places[term], sums = sums, sums + 1
        elif ready:
            places[term] = pending.pop(ready[0])
        elif spares:
            places[term] = spares.pop()
        else:
            raise Declined("it keeps too many values at once")
        step(operation, places[term], *term.operands)
    for store, place in pending.items():
        step("Identity", place, store.value)
    return steps
