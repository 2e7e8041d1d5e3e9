"""An encoder and its decoder in separate files, as Optimum writes them, joined into one model."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.frontends.caches import SWITCH
from ortclip.frontends.repair import evidence
from ortclip.graph.extract import keep_only
from ortclip.graph.io import FILES, ModelLike, files_of, load_model

# Under this key of the `meta` of a joined model's nodes and values: the file that it comes from, and its name there.
HOME = "ortclip.home"
PART_NAMES = ("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx")
# What Optimum appends to the names of a merged decoder's weights.
MERGED_SUFFIX = re.compile(r"_merged_\d+$")


class Parts(NamedTuple):
    """The files of an encoder-decoder model. It has `decoder` or `merged`, or both."""

    encoder: Path
    decoder: Path | None
    cached: Path | None
    merged: Path | None


def parts_in(folder: object) -> Parts | None:
    """The files at the top of a folder or under onnx/. None for anything but such a folder."""
    if not isinstance(folder, str | os.PathLike):
        return None
    for place in (Path(folder), Path(folder, "onnx")):
        encoder, decoder, cached, merged = (
            place / name if os.path.isfile(place / name) else None for name in PART_NAMES
        )
        if encoder and (decoder or merged):
            return Parts(encoder, decoder, cached, merged)
    return None


def load_whole(given: ModelLike) -> ir.Model:
    """Like `load_model`, but the folder of an encoder and a decoder gives one model, from both's tokens to `logits`."""
    if (parts := parts_in(given)) is None:
        return load_model(given)
    path = parts.decoder or parts.merged
    assert path is not None
    encoder, decoder = _load_part(parts.encoder), _load_part(path)
    if encoder.opset_imports.get("") != decoder.opset_imports.get(""):
        raise Error(f"{path}: has another opset than {parts.encoder.name}. Export both with the same one.")
    _take_first_pass(decoder.graph)
    _name_apart(encoder.graph, decoder.graph)
    _tie_equal_weights(encoder, decoder)
    _connect(encoder.graph, decoder.graph, path)
    decoder.opset_imports.update(encoder.opset_imports)
    decoder.functions.update(encoder.functions)
    decoder.graph.metadata_props.clear()  # the exporter's records know only the decoder
    decoder.producer_name = encoder.producer_name  # merging hides the exporter
    decoder.meta[FILES] = [*files_of(encoder), *files_of(decoder)]
    outputs = decoder.graph.outputs
    keep_only(decoder, [next((value for value in outputs if value.name == "logits"), outputs[0])])
    decoder.graph.inputs[:] = [value for value in decoder.graph.inputs if value.uses()]
    return decoder


def digest(array: Array) -> tuple[object, ...]:
    """What the copies of a weight have in common, whatever their names."""
    return array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array).ravel().view(np.uint8).data).digest()


def _members(graph: ir.Graph) -> list[ir.Node | ir.Value]:
    graphs, nodes = (graph, *graph.subgraphs()), list(graph.all_nodes())
    given = (value for one in graphs for value in (*one.inputs, *one.initializers.values()))
    return [*dict.fromkeys(given), *nodes, *(value for node in nodes for value in node.outputs if value.name)]


def _load_part(path: Path) -> ir.Model:
    model = load_model(path)
    for member in _members(model.graph):
        member.meta[HOME] = path.name, member.name
        if isinstance(member, ir.Value) and member.producer() and not member.is_graph_output():
            member.shape = None  # the two files may mean different sizes by one symbol
    return model


def _take_first_pass(graph: ir.Graph) -> None:
    """Of a merged decoder's two branches, only the one without a cache stays."""
    for switch in [node for node in graph if node.op_type == "If" and getattr(node.inputs[0], "name", "") == SWITCH]:
        branch = switch.attributes["else_branch"].as_graph()
        results = list(branch.outputs)
        branch.outputs.clear()
        for old, new in zip(switch.outputs, results, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        _move(branch, graph, switch)
    for name, value in list(graph.initializers.items()):
        if MERGED_SUFFIX.sub("", name) not in graph.initializers:
            value.name = MERGED_SUFFIX.sub("", name)


def _move(source: ir.Graph, target: ir.Graph, before: ir.Node) -> None:
    nodes = list(source)
    source.remove(nodes)
    target.insert_before(before, nodes)
    for name in list(source.initializers):
        target.register_initializer(source.initializers.pop(name))


def _name_apart(encoder: ir.Graph, decoder: ir.Graph) -> None:
    """The encoder was exported by itself, so its names lack the scope that they have in the whole module."""
    for value in decoder.inputs:
        if value.name in ("input_ids", "attention_mask"):
            value.name = f"decoder_{value.name}"
    is_nested = any((node.name or "").startswith("/model/decoder/") for node in decoder)
    scope = "model.encoder." if is_nested else "encoder."
    of_decoder = {member.name for member in _members(decoder)}
    taken = of_decoder | {member.name for member in _members(encoder)}
    for member in _members(encoder):
        name = member.name or ""
        if member in encoder.inputs and name not in encoder.initializers:
            continue
        if name.startswith("/") and not name.startswith(("/encoder/", "/model/")):
            name = f"/{scope.replace('.', '/')}{name[1:]}"
        elif "." in name and not evidence.is_generated(name) and not name.startswith(("encoder.", "model.", "/")):
            name = scope + name
        while name in (of_decoder if name == member.name else taken):
            name += "0"  # a name that the exporter made up must still look like one
        taken.add(name)
        member.name = name


def _tie_equal_weights(encoder: ir.Model, decoder: ir.Model) -> None:
    """Uniform tensors are equal by initialisation. Transposed copies are left to the repair."""
    weights = [value for value in evidence.float_initializers(decoder).values() if not evidence.is_uniform(value)]
    held = {digest(evidence.elements(value)): value for value in weights}
    for name, value in evidence.float_initializers(encoder).items():
        if not value.is_graph_input() and (twin := held.get(digest(evidence.elements(value)))) is not None:
            value.replace_all_uses_with(twin)
            del encoder.graph.initializers[name]


def _connect(encoder: ir.Graph, decoder: ir.Graph, path: Path) -> None:
    """Moves the encoder into the decoder's graph."""
    first, states = list(encoder.inputs), encoder.outputs[0]
    states = next((value for value in encoder.outputs if value.meta[HOME][1] == "last_hidden_state"), states)
    inputs = {value.name or "": value for value in decoder.inputs}
    if lacking := {"decoder_input_ids", "encoder_hidden_states"} - inputs.keys():
        problem = f"has no input {min(lacking).removeprefix('decoder_')!r}, so it cannot be joined to its encoder"
        raise Error(f"{path}: {problem}. Choose one file with --model-file.")
    given = {value.name or "": value for value in first}
    given |= {f"encoder_{name}": value for name, value in given.items()} | {"encoder_hidden_states": states}
    for name in inputs.keys() & given.keys():
        inputs.pop(name).replace_all_uses_with(given[name])
    encoder.inputs.clear()
    encoder.outputs.clear()
    states.shape = None
    decoder.inputs[:] = [*first, *inputs.values()]
    _move(encoder, decoder, decoder[0])
    for value in (*inputs.values(), *decoder.outputs):
        is_sequence = (value.name or "").startswith("decoder_") or value.name == "logits"
        if is_sequence and value.shape and first[0].shape and len(value.shape) > 1:
            length = value.shape[1] if isinstance(value.shape[1], int) else "decoder_sequence_length"
            value.shape = ir.Shape([first[0].shape[0], length, *value.shape[2:]])
