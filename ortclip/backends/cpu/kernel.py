"""What the regions of all CPU kernels share, and the one step that puts the kernels into a graph."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.fusion.regions import Kind, Region, stand_in
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.editor import Editor, redirect


@dataclass(eq=False, kw_only=True)
class Kernel(Region, ABC):
    kind: Kind = Kind.TEMPLATE
    # Results that the body lacks. They are placeholders, which a later region may have among its inputs.
    extras: Sequence[ir.Value] = ()

    @property
    def operator(self) -> str:
        """Its name in src/."""
        return type(self).__name__

    @abstractmethod
    def operands(self, edit: Editor) -> Sequence[object]:
        """The custom operator's inputs. A list of integers among them is a table of settings."""


def install(edit: Editor, kernels: Iterable[Kernel]) -> None:
    """Puts each kernel in place of its region."""

    @functools.cache  # layers share their settings, and the runtime's time to load grows faster than their number
    def table(*numbers: int) -> ir.Value:
        return edit.initializer("fused/settings", ir.tensor(np.array(numbers, np.int64)))

    operands = {}
    for kernel in kernels:  # all before the first substitution, while each body still reads its region's inputs
        with edit.before(kernel.nodes[-1]):
            operands[kernel] = [table(*x) if isinstance(x, list) else x for x in kernel.operands(edit)]
    successors: dict[ir.Value, ir.Value] = {}
    for kernel, given in operands.items():
        node = stand_in(edit, kernel, kernel.operator, given, len(kernel.extras))
        successors.update(zip((*kernel.outputs, *kernel.extras), node.outputs, strict=True))
    for old, new in successors.items():  # one kernel may read what another has replaced
        new.type = new.type or old.type
        redirect(old.uses(), new)
    remove_dead_nodes(edit.graph)
