"""Training and inference behaviour of the operators that have both."""

import onnx_ir as ir


def normalizes_by_batch(node: ir.Node) -> bool:
    return node.op_type == "BatchNormalization" and not node.domain and bool(node.attributes.get_int("training_mode"))


def switch_to_inference(model: ir.Model) -> None:
    """Turns dropout off, and makes batch normalisation use its running statistics."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if node.op_type == "Dropout" and not node.domain and len(node.inputs) > 2:
                node.resize_inputs(2)
            elif normalizes_by_batch(node):
                del node.attributes["training_mode"]
                for updated, running in zip(node.outputs[1:], node.inputs[3:], strict=False):
                    if running is not None and (updated.uses() or updated.is_graph_output()):
                        _pass_through(node, running, updated)
                node.resize_outputs(1)


def _pass_through(node: ir.Node, source: ir.Value, output: ir.Value) -> None:
    copy = ir.node("Identity", [source])
    node.append(copy)
    result = copy.outputs[0]
    result.name, result.type, result.shape = output.name, output.type, output.shape
    output.replace_all_uses_with(result, replace_graph_outputs=True)
