"""What the regions of all CPU kernels share, and the one step that puts the kernels into a graph."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.fusion.regions import Region, stand_in
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.editor import Editor, redirect

# RANK in kernel.h.
MOST_AXES = 8


@dataclass(eq=False, kw_only=True)
class Kernel(Region):
    """A subclass has the name of its custom operator in src/."""

    # The integers that the operator takes as its first input, if it has such a table.
    settings: list[int] | None = None

    def operands(self, edit: Editor) -> Sequence[object]:
        """The custom operator's inputs. A list of integers among them is a table."""
        return self.inputs if self.settings is None else [self.settings, *self.inputs]


def install(edit: Editor, kernels: Iterable[Region]) -> None:
    """Puts each kernel in place of its region."""

    @functools.cache  # layers share their settings, and the runtime's time to load grows faster than their number
    def table(*numbers: int) -> ir.Value:
        return edit.initializer("fused/settings", ir.tensor(np.array(numbers, np.int64)))

    operands = {}
    for kernel in kernels:  # all before the first substitution, while each body still reads its region's inputs
        assert isinstance(kernel, Kernel)
        with edit.before(kernel.nodes[-1]):
            operands[kernel] = [table(*x) if isinstance(x, list) else x for x in kernel.operands(edit)]
    successors: dict[ir.Value, ir.Value] = {}
    for kernel, given in operands.items():
        node = stand_in(edit, kernel, kernel.kernel, given, len(kernel.extras))
        successors.update(zip((*kernel.outputs, *kernel.extras), node.outputs, strict=True))
    for old, new in successors.items():  # one kernel may read what another has replaced
        new.type = new.type or old.type
        redirect(old.uses(), new)
    remove_dead_nodes(edit.graph)
    edit.graph.sort()
