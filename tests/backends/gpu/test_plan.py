"""What the planner makes of a step. No kernel runs here."""

import itertools
import math
import random

import numpy as np
import onnx_ir as ir
import pytest

import ortclip
from ortclip.backends.gpu.codegen import launches_of
from ortclip.backends.gpu.fuse import planned
from ortclip.backends.gpu.schedule.indexing import flattened, unflattened, whole
from ortclip.backends.gpu.schedule.loops import Algebra, Kind, Lane, Shape
from ortclip.fusion.canonical.trace import atoms_of
from ortclip.graph.dims import product, symbol
from ortclip.transforms.pipeline import update_step
from tests.backends.gpu.models import exported, module_of, old_attention, small
from tests.support import mlp, normal, parse


def plan_of(model, **options):
    return planned(ortclip.transform(model, **{"loss": "cross_entropy", **options}).model, carries_state=True)[:2]


def assert_scores_are_never_stored(model, **options):
    _, regions = plan_of(model, precision="fp16", **options)
    tensors = [x for region in regions for x in (*region.read, *region.written)]
    assert not [x for x in tensors if str(atoms_of(x.dims)).count("length") > 1]
    tiled = [loop for region in regions for loop in region.loops if loop.shape is Shape.TILES]
    matmuls = [sum(x.op in ("matmul", "contract") for x in loop.expressions()) for loop in tiled]
    assert sorted(matmuls) == [2, 3, 4]  # FlashAttention's: forward, the queries' gradient, the keys' and values'
    return tiled


@pytest.mark.parametrize(
    ("name", "exporter", "attention"),
    [
        ("bert", "torchscript-training", "eager"),
        ("llama", "torchscript-training", "eager"),
        pytest.param("bert", "torchscript-training", "sdpa", marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in itertools.product(["bert", "llama"], ["dynamo", "dynamo-opset-23"], ["eager", "sdpa"])
        ),
    ],
)
def test_attention_is_found_in_every_spelling(name, exporter, attention):
    opset = {"opset_version": 23} if exporter.endswith("23") else {}
    module = module_of(name, dropout=0 if opset else 0.1, attn_implementation=attention)
    model = exported(name, module, exporter.removesuffix("-opset-23"), **opset)
    assert not opset or attention == "eager" or any(node.op_type == "Attention" for node in model.graph.node)
    assert all(loop.spans for loop in assert_scores_are_never_stored(model))


def test_attention_whose_softmax_is_from_before_opset_13():
    assert_scores_are_never_stored(old_attention(), loss="mse")


def test_the_attention_operator_with_grouped_heads_and_a_cap():
    graph = """g (float[batch, length, 8] x) => (float[batch, length, 8] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=5.0>(q, k, v)
    }"""
    model = parse(graph, 23, wq=normal(8, 8), wk=normal(8, 4, seed=1), wv=normal(8, 4, seed=2))
    assert_scores_are_never_stored(model, loss="mse")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": ortclip.Adam(amsgrad=True, weight_decay=0.1), "clip_value": 1.0, "report": "grad_norm"},
        {"optimizer": ortclip.Adam(step_bounds=(0.1, 1e-3)), "accumulate": 3, "schedule": {"warmup": 2}},
        {"optimizer": ortclip.Lamb(ratio_bounds=(0, 10), weight_norm_bounds=(0, 5)), "no_decay": True},
        {"optimizer": ortclip.SGD(lr=0.1, momentum=0.9, nesterov=True), "max_norm": None},
    ],
)
def test_any_update_is_a_few_launches_that_write_last_and_in_place(options):
    weights = {f"w{i}": normal(*shape) for i, shape in enumerate([(3, 5), (7,), (200, 160), (16,)] * 10)}
    step = update_step(weights, **options)
    _, regions, _ = planned(step.model, carries_state=True)
    assert sum(len(launches_of(region)) for region in regions) <= (6 if "Lamb" in repr(options) else 4)
    (last,) = [region for region in regions if region.overwrites]
    assert last.kind is Kind.MANY
    assert {x.name for x in last.overwrites.values()} == {key for key, x in step.state.items() if x.size > 1}


def test_the_update_writes_the_16_bit_weights():
    primitives, regions = plan_of(mlp(), precision="bf16")
    assert sorted(primitives.mirrors.values()) == ["w1", "w2"]
    (last,) = [region for region in regions if region.overwrites]
    assert {f"{key}.next" for key in primitives.mirrors} <= {y.name for y in last.outputs}


@pytest.mark.slow
def test_layers_share_their_kernels():
    def kernels(layers):
        regions = plan_of(small("bert", num_hidden_layers=layers, dropout=0.1)[1])[1]
        return len({next(ways).kernel for region in regions for ways in launches_of(region)})

    assert kernels(3) == kernels(5)


def test_planning_changes_nothing():
    model = ortclip.transform(mlp()).model
    before = [(node, *node.inputs, *node.outputs) for node in model.graph]
    planned(model, carries_state=True)
    assert [(node, *node.inputs, *node.outputs) for node in model.graph] == before


def evaluated(x, row, sizes):
    """In the expression's own integer types, which wrap round as a GPU's do."""
    a, b = (*(evaluated(arg, row, sizes) for arg in x.args), 1, 1)[:2]
    leaves = {"variable": row, "size": sizes.get(x.detail), "constant": x.detail, "Cast": a}
    results = {"Add": a + b, "Mul": a * b, "quotient": a // (b or 1), "remainder": a % (b or 1)}
    return int(np.array((leaves | results)[x.op]).astype(x.dtype.numpy()))


@pytest.mark.parametrize("seed", range(40))
def test_positions_pass_through_reshapes_and_transposes_as_in_numpy(seed):
    chance = random.Random(seed)
    sizes = {"a": chance.choice([1, 3, 70001]), "b": chance.choice([2, 5, 40009])}
    factors = [symbol("a"), symbol("b"), *chance.choices([1, 2, 3, 4, 6], k=3)]
    total = math.prod(sizes.values()) * math.prod(factors[2:])
    index, rows = whole(Lane.ROW, product(factors)), [0, total - 1, *(chance.randrange(total) for _ in range(5))]
    expected = np.array(rows)
    for _ in range(3):
        chance.shuffle(factors)
        cuts = [0, *sorted(chance.sample(range(1, 5), 2)), 5]
        dims, order = tuple(product(factors[a:b]) for a, b in itertools.pairwise(cuts)), chance.sample(range(3), 3)
        position = unflattened(index, dims)
        index = flattened([position[axis] for axis in order], tuple(dims[axis] for axis in order))
        shape = np.array([evaluated(Algebra().size(dim, ir.DataType.INT64), 0, sizes) for dim in dims])
        expected = np.ravel_multi_index(np.array(np.unravel_index(expected, shape))[order], shape[order])
    offset = Algebra().number(index, product(factors))
    assert [evaluated(offset, row, sizes) for row in rows] == expected.tolist()


def test_a_value_may_be_two_outputs():
    """As in ORTModule's forward pass, where a result is also kept for the backward pass."""
    graph = "g (float[n] x) => (float[n] y, float[n] kept) { kept = Relu(x)  y = Identity(kept) }"
    primitives, regions, _ = planned(ir.from_proto(parse(graph)), carries_state=False)
    assert regions and [y.name for y in primitives.model.graph.outputs] == ["y", "kept"]
