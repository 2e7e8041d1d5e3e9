"""Random graphs, full of twins and repeats, with ways to disguise and to edit them."""

import copy

import numpy as np
from onnx import TensorProto, helper, numpy_helper

UNARY = ["Relu", "Tanh", "Neg", "LeakyRelu"]
BINARY = ["Add", "Mul", "Sub"]


def vector(name, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, ["rows", 4])


def random_model(random, size=30):
    """Some nodes are dead, some weights are equal, and some nodes are branches that capture outer values."""
    values, nodes, weights = ["x", "y"], [], []

    def pick():
        return random.choice(values[-3:] if random.random() < 0.7 else values)

    def branch(name):
        inner = helper.make_node(random.choice(BINARY), [pick(), pick()], [name])
        return helper.make_graph([inner], name, [], [vector(name)])

    for index in range(size):
        name, kind = f"v{index}", random.random()
        if kind < 0.45:
            operator = random.choice(UNARY)
            attributes = {"alpha": random.choice([0.1, 0.2])} if operator == "LeakyRelu" else {}
            node = helper.make_node(operator, [pick()], [name], **attributes)
        elif kind < 0.7:
            node = helper.make_node(random.choice(BINARY), [pick(), pick()], [name])
        elif kind < 0.95:
            weights.append(numpy_helper.from_array(np.full(4, random.randrange(3), np.float32), f"w{index}"))
            node = helper.make_node(random.choice(BINARY), [pick(), f"w{index}"], [name])
        else:
            node = helper.make_node("If", ["c"], [name], then_branch=branch(name + "t"), else_branch=branch(name + "e"))
        node.name = f"n{index}"
        nodes.append(node)
        values.append(name)
    inputs = [vector("x"), vector("y"), helper.make_tensor_value_info("c", TensorProto.BOOL, [])]
    outputs = [vector(name) for name in dict.fromkeys([values[-1], *random.sample(values[2:], 2)])]
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def graphs_of(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs_of(attribute.g)


def reads(node):
    inner = (n for a in node.attribute if a.HasField("g") for n in a.g.node)
    return {*node.input, *(name for n in inner for name in n.input)}


def disguised(model, random):
    """A copy with new names for everything, and its nodes and weights in another valid order."""
    model = copy.deepcopy(model)
    pending, order = [copy.deepcopy(node) for node in model.graph.node], []
    while pending:
        unmade = {name for node in pending for name in node.output}
        order.append(pending.pop(random.choice([i for i, node in enumerate(pending) if not reads(node) & unmade])))
    weights = [copy.deepcopy(weight) for weight in model.graph.initializer]
    random.shuffle(weights)
    for field, items in ((model.graph.node, order), (model.graph.initializer, weights)):
        del field[:]
        field.extend(items)
    # The new names are the old ones shuffled, which misleads whatever trusts a name.
    numbers, names = random.sample(range(200), 200), {}

    def renamed(name):
        return names.get(name) or names.setdefault(name, f"v{numbers.pop()}")

    for graph in graphs_of(model.graph):
        for node, number in zip(graph.node, random.sample(range(len(graph.node)), len(graph.node)), strict=True):
            node.name, node.input[:], node.output[:] = f"n{number}", map(renamed, node.input), map(renamed, node.output)
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = renamed(value.name)
    return model


def _plain(graph):
    return [(index, node) for index, node in enumerate(graph.node) if node.op_type != "If"]


def insert_node(graph, random):
    index, reader = random.choice(_plain(graph))
    operator = random.choice(UNARY[:3])
    source, reader.input[0] = reader.input[0], "inserted"
    graph.node.insert(index, helper.make_node(operator, [source], ["inserted"]))
    return "added", "node", operator


def remove_node(graph, random):
    outputs = {value.name for value in graph.output}
    index, node = random.choice([(i, n) for i, n in _plain(graph) if len(n.input) == 1 and n.output[0] not in outputs])
    for reader in (reader for inner in graphs_of(graph) for reader in inner.node):
        reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
    operator = node.op_type
    del graph.node[index]
    return "removed", "node", operator


def change_attribute(graph, random):
    random.choice([node for node in graph.node if node.op_type == "LeakyRelu"]).attribute[0].f = 0.5
    return "changed", "node", "LeakyRelu"


def change_operator(graph, random):
    nodes = [node for inner in graphs_of(graph) for node in inner.node if node.op_type in BINARY]
    random.choice(nodes).op_type = "Div"
    return "changed", "node", "Div"


def change_weight(graph, random):
    weight = random.choice(graph.initializer)
    weight.raw_data = (numpy_helper.to_array(weight) + 1).tobytes()
    return "changed", "weight", None


def rewire(graph, random):
    index, node = random.choice(_plain(graph))
    earlier = ["x", "y", *(other.output[0] for other in graph.node[:index])]
    node.input[0] = random.choice([name for name in earlier if name != node.input[0]])
    return "rewired", "node", node.op_type


EDITS = [insert_node, remove_node, change_attribute, change_operator, change_weight, rewire]


def layered_model(layers=6, seed=0):
    """Residual blocks, whose nodes and weights are named as PyTorch's exporter names them."""
    nodes, weights, numbers = [], [], np.random.default_rng(seed)

    def node(module, operator, *inputs):
        name = f"/{module.replace('.up', '/up').replace('.down', '/down')}/{operator}"
        nodes.append(helper.make_node(operator, inputs, [f"{name}_output"], name))
        return nodes[-1].output[0]

    def linear(module, x):
        for role, shape in (("weight", (4, 4)), ("bias", 4)):
            weights.append(
                numpy_helper.from_array(numbers.normal(0, 0.3, shape).astype(np.float32), f"{module}.{role}")
            )
        return node(module, "Add", node(module, "MatMul", x, f"{module}.weight"), f"{module}.bias")

    x = "x"
    for layer in (f"layer.{index}" for index in range(layers)):
        hidden = node(layer, "Tanh", linear(f"{layer}.up", x))
        x = node(layer, "Add", x, node(layer, "Mul", linear(f"{layer}.down", hidden), node(layer, "Sigmoid", x)))
    graph = helper.make_graph(nodes, "layered", [vector("x")], [vector(x)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
