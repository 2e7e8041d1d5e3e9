"""What a stage sees of the parameter that it updates, and how a chain of stages becomes an ONNX function."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from ortclip.format.signature import NEXT
from ortclip.graph.builder import Builder
from ortclip.graph.functions import as_function
from ortclip.graph.tensor import BOOL, FLOAT, Tensor

# A function of the builder and of float64 scalars, looked up by name.
Formula: TypeAlias = Callable[[Builder, Callable[[str], Tensor]], Tensor]


class Parameter:
    """One parameter, as a stage sees it. Everything here is float32."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        self._formulas: dict[str, Formula] = {}
        self._scalars: dict[str, Tensor] = {}
        self._slots: dict[str, Tensor] = {}
        self._stored: dict[str, Tensor] = {}
        self._reported: dict[str, Tensor] = {}
        self.weight = op.input("weight", FLOAT, None)

    def scalar(self, name: str, formula: Formula | None = None) -> Tensor:
        """A hyperparameter, or "lr" after the schedule, or "t", the number of this update, from 1.

        With `formula(op, scalar)`, a number derived from those in float64, once per step rather than per parameter.
        """
        if name not in self._scalars:
            self._formulas[name] = formula or (lambda op, scalar: scalar(name))
            self._scalars[name] = self._op.input(name, FLOAT, ())
        return self._scalars[name]

    def slot(self, name: str) -> Tensor:
        """A tensor of the weight's shape that starts as zeros and lasts from step to step."""
        if name not in self._slots:
            self._slots[name] = self._op.input(name, FLOAT, None)
        return self._stored.get(name, self._slots[name])

    def store(self, name: str, value: Tensor) -> Tensor:
        """Sets a slot. A skipped step keeps the old value, with no help from the stage."""
        self.slot(name)
        self._stored[name] = value
        return value

    def report(self, name: str, value: Tensor) -> Tensor:
        """Offers a scalar as the step's output `name/<parameter>`. It is 0 when no update is applied."""
        self._reported[name] = value
        return value


# Stages are chained: the first takes the gradient, and the last returns the new weight.
Stage: TypeAlias = Callable[[Builder, Parameter, Tensor], Tensor]


@dataclass(frozen=True)
class UpdateRule:
    """A function (weight, gradient, apply, scalars and slots by name) -> (weight, stored slots, reports)."""

    function: ir.Function
    formulas: dict[str, Formula]
    slots: list[str]
    stored: list[str]
    reports: list[str]


def trace_rule(name: str, stages: Iterable[Stage], opset: int) -> UpdateRule:
    op = Builder(name, opset)
    parameter = Parameter(op)
    value, apply = op.input("gradient", FLOAT, None), op.input("apply", BOOL, ())
    for stage in stages:
        with op.scope(getattr(getattr(stage, "func", stage), "__name__", "stage")):
            value = stage(op, parameter, value)
    with op.scope("skip"):
        op.output("weight" + NEXT, op.Where(apply, value, parameter.weight))
        for slot, new in parameter._stored.items():
            op.output(slot + NEXT, op.Where(apply, new, parameter._slots[slot]))
    for report, scalar in parameter._reported.items():
        op.output(report, op.Where(apply, scalar, 0))
    lists = (list(names) for names in (parameter._slots, parameter._stored, parameter._reported))
    return UpdateRule(as_function(name, op), parameter._formulas, *lists)
