"""Which kernels the CPU has, and in which order their regions are looked for."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.cpu.convolution import find_convolutions
from ortclip.backends.cpu.elementwise import find_chains
from ortclip.backends.cpu.kernel import Kernel, install
from ortclip.backends.cpu.likelihood import find_likelihoods
from ortclip.backends.cpu.many_tensors import find_many_tensors
from ortclip.backends.cpu.products import find_products
from ortclip.backends.cpu.scalars import find_scalars
from ortclip.backends.cpu.scatter import find_scatters
from ortclip.backends.cpu.sizes import settle_sizes
from ortclip.fusion.plan import Finder, plan
from ortclip.graph.editor import Editor
from ortclip.graph.flow import remove_dead_nodes
from ortclip.graph.functions import DOMAIN


def fuse(model: ir.Model, *, kernels: bool) -> bool:
    """Leaves the model without functions: a call becomes a kernel or is inlined. Returns whether it needs kernels."""
    regions = plan(model.graph, [partial(find_many_tensors, functions=model.functions)]) if kernels else []
    if regions:
        install(Editor(model), regions)
        model.graph.sort()
    passes.InlinePass()(model)
    model.functions.clear()
    return bool(regions)


def fuse_passes(model: ir.Model, threads: int) -> bool:
    """Puts CPU kernels into the forward and backward passes of a model without functions. Returns whether it did."""
    edit = Editor(model)
    settle_sizes(edit)
    remove_dead_nodes(model.graph)
    # Each round is planned on what the last has left: a reader that is gone no longer keeps a value stored.
    rounds: Sequence[Sequence[Finder[Kernel]]] = [
        [find_convolutions, partial(find_products, threads=threads), find_likelihoods, find_scatters],
        [find_chains],
        [find_scalars],
    ]
    for finders in rounds:
        install(edit, plan(model.graph, finders))
    model.graph.sort()
    return any(node.domain == DOMAIN for node in model.graph)
