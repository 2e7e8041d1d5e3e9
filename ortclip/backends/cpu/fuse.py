"""Which kernels the CPU has, and in which order their regions are looked for."""

from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.backend import inline
from ortclip.backends.cpu.convolution import find_convolutions
from ortclip.backends.cpu.cross_entropy import find_likelihoods
from ortclip.backends.cpu.dropout import find_masks
from ortclip.backends.cpu.elementwise import find_chains
from ortclip.backends.cpu.flash_attention import find_attention, scores_in, unstored_in
from ortclip.backends.cpu.idle_nodes import settle_sizes
from ortclip.backends.cpu.kernel import Kernel, install
from ortclip.backends.cpu.linear_loss import find_classifiers, heads_in
from ortclip.backends.cpu.matmul import find_matmuls
from ortclip.backends.cpu.max_pool import find_max_pools
from ortclip.backends.cpu.multi_tensor.kernel import bodies_in, find_multi_tensors
from ortclip.backends.cpu.recurrent_cell import find_recurrences
from ortclip.backends.cpu.replayed_layers import drop_replayed_layers
from ortclip.backends.cpu.scalars import find_scalars
from ortclip.backends.cpu.scatter import find_scatters
from ortclip.backends.cpu.sizes import spare_shapes
from ortclip.fusion.bodies import loops_in
from ortclip.fusion.plan import Finder, plan
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.editor import Editor
from ortclip.graph.functions import DOMAIN


def fuse(model: ir.Model, *, kernels: bool) -> bool:
    """Inlines all functions but, with `kernels`, those that `fuse_passes` can replace. Returns whether any stay."""
    kept = bodies_in(model) if kernels else {}
    passes.InlinePass(lambda function: function.identifier() not in kept)(model)
    for key in model.functions.keys() - kept.keys():
        del model.functions[key]
    model.graph.sort()
    return bool(kept)


def fuse_passes(model: ir.Model, threads: int) -> bool:
    """Puts the kernels into a model that `fuse` has seen, and leaves it without functions. Returns whether it did."""
    edit = Editor(model)
    settle_sizes(edit)
    reordered = drop_replayed_layers(edit)
    remove_dead_nodes(model.graph)
    if reordered:
        model.graph.sort()
    _fuse_attention(edit, threads)
    _fuse_classifiers(edit, threads)
    _fuse_products_and_chains(edit, model.graph, threads)
    # Late, because replacing one input of a node costs time in proportion to all of them.
    install(edit, plan(model.graph, [partial(find_multi_tensors, bodies=bodies_in(model))]))
    model.graph.sort()
    install(edit, plan(model.graph, [find_scalars]))
    inline(model)  # a call inside a subgraph has no region
    return any(node.domain == DOMAIN for node in model.graph.all_nodes())


def _fuse_products_and_chains(edit: Editor, graph: ir.Graph, threads: int) -> None:
    """Each round is planned on what the last has left: a reader that is gone no longer keeps a value stored."""
    templates: list[Finder[Kernel]] = [
        find_convolutions,
        partial(find_matmuls, threads=threads),
        find_likelihoods,
        find_max_pools,
        find_scatters,
        find_masks,
        partial(find_recurrences, threads=threads),
    ]
    install(edit, plan(graph, templates))
    install(edit, plan(graph, [find_chains]))
    for loop in list(loops_in(graph)):
        _fuse_products_and_chains(edit, loop.attributes["body"].as_graph(), threads)


def _fuse_attention(edit: Editor, threads: int) -> None:
    if found := scores_in(edit.graph):
        spare_shapes(edit, unstored_in(found))
        install(edit, plan(edit.graph, [partial(find_attention, attentions=found, threads=threads)]))
        edit.graph.sort()


def _fuse_classifiers(edit: Editor, threads: int) -> None:
    if found := heads_in(edit.graph):
        spare_shapes(edit, dict.fromkeys(value for head in found for value in head.unstored))
        install(edit, plan(edit.graph, [partial(find_classifiers, heads=found, threads=threads)]))
        edit.graph.sort()
