"""A recurrent layer's gradient runs the cell again, to keep its gates. That run can give the layer's outputs too."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.rules.recurrent import REPLAYED_BY
from ortclip.fusion.patterns.nodes import is_a, is_float32, operands_of
from ortclip.graph.dataflow import ancestors, is_read, reads, remove_dead_nodes
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import INT64

_END = 2**63 - 1


def without_replayed_layers(model: ir.Model) -> ir.Model:
    """A copy, if it has any."""
    if not any(REPLAYED_BY in node.metadata_props for node in model.graph):
        return model
    edit = Editor(model := model.clone())
    scans = {node.name: node for node in model.graph if is_a(node, "Scan")}
    for layer in [node for node in model.graph if REPLAYED_BY in node.metadata_props and is_float32(node.inputs[0])]:
        names = layer.metadata_props[REPLAYED_BY].split("\n")
        replays = [scans[name] for name in names if name in scans]
        # With `recompute`, a replay waits for the backward pass.
        if len(replays) == len(names) and layer not in ancestors(x for scan in replays for x in reads(scan)):
            with edit.before(layer):
                for old, new in zip(layer.outputs, _outputs(edit, layer, replays), strict=False):
                    if is_read(old):
                        edit.substitute(old, new)
    remove_dead_nodes(model.graph)
    model.graph.sort()
    return model


def _outputs(edit: Editor, layer: ir.Node, replays: Sequence[ir.Node]) -> list[ir.Value]:
    """A replay gives the last states, and then the hidden state before each step."""
    states, per_direction = 2 if layer.op_type == "LSTM" else 1, []
    for scan in replays:
        is_reversed = scan.attributes["scan_output_directions"].as_ints()[0]
        last, before = [edit.Unsqueeze(y, [0]) for y in scan.outputs[:states]], scan.outputs[states]
        every = edit.Concat(*((last[0], before) if is_reversed else (before, last[0])), axis=0)
        after = edit.Slice(every, *(([0], [-1]) if is_reversed else ([1], [_END])))
        per_direction.append([edit.Unsqueeze(after, [1]), *last])
    y, *finals = (
        parts[0] if len(parts) == 1 else edit.Concat(*parts, axis=int(not index))
        for index, parts in enumerate(zip(*per_direction, strict=True))
    )
    if (given := (*layer.inputs, None, None)[4]) is None:
        return [y, *finals]
    steps, zero = edit.Gather(edit.Shape(operands_of(layer)[0]), 0), np.float32(0)
    lengths, end = edit.Unsqueeze(edit.Cast(given, to=int(INT64)), [1]), edit.Add(steps, 1)
    # Like the layer, the lookup fails on a length that is negative or too great.
    lengths = edit.Gather(edit.Range(0, end, 1), edit.Where(edit.Less(lengths, 0), end, lengths))
    running = edit.Less(edit.Unsqueeze(edit.Range(0, steps, 1), [1, 2, 3]), lengths)
    return [edit.Where(running, y, zero), *(edit.Where(edit.Greater(lengths, 0), x, zero) for x in finals)]
