"""Random numbers that are a function of a counter in the state.

MIGraphX takes Dropout for the identity and freezes other random operators, and a captured CUDA graph replays whatever
the host's generator said at capture. A counter that the step itself advances gives fresh numbers on both.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.editor import Editor
from ortclip.graph.replay import describe
from ortclip.graph.splice import inline_where, splice
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Tensor, Unsupported
from ortclip.graph.traits import draws_random_numbers

COUNTER = PREFIX + "random"
# The hash is polynomial arithmetic modulo a prime: MIGraphX has no bitwise operators. This one is small enough that
# every product is exact even where Mod goes through a double.
PRIME = 2**26 - 5


def draw_from_state(model: ir.Model) -> bool:
    """Returns whether the model gained the state input COUNTER, an int64 scalar. Kernels may have added it already."""
    inline_where(model, draws_random_numbers)
    graph, opset = model.graph, model.opset_imports[""]
    if not (nodes := [node for node in graph.all_nodes() if draws_random_numbers(node)]):
        return False
    known = next((value for value in graph.inputs if value.name == COUNTER), None)
    counter = known or ir.val(COUNTER, INT64, [])
    if known is None:
        graph.inputs.append(counter)
    for number, node in enumerate(nodes):
        try:
            if node.graph is not graph:
                raise Unsupported("it is inside a branch or a loop")
            splice(node, lambda op, *arguments, salt=number: _drawn(op, salt, *arguments), opset, counter)
        except Unsupported as error:
            raise Error(f"{describe(node)} cannot take its random numbers from the state: {error}.") from error
    if known is None:
        _advance(Editor(model), counter)
    return known is None


def _advance(edit: Editor, counter: ir.Value) -> None:
    """Adds 1 to the counter, on skipped steps too. The select only makes the write wait for the verdict, as all do."""
    with edit.before(None, COUNTER, "random"):
        following = edit.Add(counter, 1)
        following.type, following.shape = counter.type, counter.shape
        for verdict in [value for value in edit.graph.outputs if value.name == "skipped"]:
            following = edit.Where(verdict, following, following)
        edit.output(COUNTER + NEXT, following, counter)


def _drawn(op: Builder, salt: int, node: ir.Node, counter: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    if node.op_type == "Multinomial":
        raise Unsupported("only dropout and the uniform, normal and Bernoulli distributions can")
    setting, dtype = node.attributes.get_float, node.outputs[0].dtype or FLOAT
    like = inputs[0] if inputs else shapes.full(op, op.constant(list(node.attributes["shape"].value)), 0, FLOAT)
    first = uniform(op, counter, 2 * salt, like)
    if node.op_type == "Dropout":
        ratio = op.cast(inputs[2], FLOAT) * (0.5 if inputs[1] is None else op.cast(inputs[1], FLOAT))
        kept = first >= ratio
        return like * op.cast(op.cast(kept, FLOAT) / (1 - ratio), dtype), op.cast(kept, BOOL)
    if node.op_type == "Bernoulli":
        return [op.cast(first < op.cast(like, FLOAT), dtype)]
    if "Uniform" in node.op_type:
        return [op.cast(setting("low", 0.0) + first * (setting("high", 1.0) - setting("low", 0.0)), dtype)]
    radius, angle = op.Sqrt(-2 * op.Log(1 - first)), 2 * math.pi * uniform(op, counter, 2 * salt + 1, like)
    return [op.cast(setting("mean", 0.0) + setting("scale", 1.0) * radius * op.Cos(angle), dtype)]


def uniform(op: Builder, counter: Tensor, salt: int, like: Tensor) -> Tensor:
    """Float32 in [0, 1). Each row and each column gets two hashes, which leaves two rounds for the whole tensor."""
    powers = (pow(16807, 16 * salt + power, PRIME) for power in range(3, 19))

    def pair() -> Tensor:
        return op.constant([[next(powers)], [next(powers)]])

    def mixed(x: Tensor, key: Tensor) -> Tensor:
        return op.Mod(x * (x + key) + pair(), PRIME)

    split = max(like.rank - 1, 0)
    rows, columns = shapes.volume(op, like, 0, split), shapes.volume(op, like, split)
    places = mixed(op.Mod(shapes.positions(op, rows + columns) + pair(), PRIME), pair())
    hashes = mixed(mixed(places, op.Mod(counter, PRIME)), pair())
    a, b = (op.Transpose(op.Slice(hashes, [i, 0], shapes.vector(op, i + 1, rows))) for i in range(2))
    c, d = (op.Slice(hashes, shapes.vector(op, i, rows), [i + 1, 2**31 - 1]) for i in range(2))
    x = op.Mod(a * c + b, PRIME)
    digits = op.Mod(x * (x + d), PRIME) / 4  # 24 bits, which float32 holds exactly
    return shapes.reshape_like(op, op.cast(digits, FLOAT) * 2.0**-24, like)
