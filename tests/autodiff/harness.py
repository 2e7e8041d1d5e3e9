"""Differentiates and runs a model the way the pipeline does."""

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ortclip.autodiff import Lower, backward
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.io import load_model, to_proto
from ortclip.graph.opset import modernized
from ortclip.graph.replay import Replay

NEWEST_OPSET_OF_THE_RUNTIME = 28
# How the runtime says that it cannot load or run a model.
REFUSALS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException)


def replayed(kind, graph, opset):
    op = Builder(opset=opset)
    inputs = {value: op.input(value.name, value.dtype, declared_dims(value)) for value in graph.inputs}
    return op, list(inputs.values()), kind(op, dict(inputs)).inline(graph)


def finished(op, results):
    for index, tensor in enumerate(results):
        op.output(f"result/{index}", op.Identity(tensor))
    remove_dead_nodes(op.graph)
    op.graph.opset_imports.update({node.domain: 1 for node in op.graph.all_nodes() if node.domain})
    return to_proto(ir.Model(op.graph, ir_version=10, functions=list(op.functions.values())))


def lowered(model):
    source = modernized(load_model(model))
    op, _, outputs = replayed(Lower, source.graph, source.opset_imports[""])
    return finished(op, outputs)


def differentiated(model, sources=None):
    """A model with the extra inputs `dy/*`, whose outputs are the given model's and then its inputs' gradients."""
    source = modernized(load_model(model))
    opset = source.opset_imports[""]
    first, _, outputs = replayed(Lower, source.graph, opset)
    finished(first, outputs)
    op, inputs, outputs = replayed(Replay, first.graph, opset)  # as the precision pass does
    seeds = {y: op.input(f"dy/{i}", y.dtype, y.known_dims) for i, y in enumerate(outputs) if y.is_float}
    wanted = [x for x in inputs if (x.is_float if sources is None else x.name in sources)]
    return finished(op, [*outputs, *backward(op, seeds, wanted)])


def session_of(proto):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(proto.SerializeToString(), options)


def run(proto, feeds):
    return session_of(proto).run(None, feeds)


def parsed(text, opset=20):
    domains = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1, "my": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> {text}")
