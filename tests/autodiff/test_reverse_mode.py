import numpy as np
import onnx
import pytest
import torch

import ortclip
from ortclip.autodiff import backward
from ortclip.graph.io import load_model
from ortclip.graph.replay import Replay
from tests.autodiff.case import Case, ints
from tests.autodiff.cases import CASES
from tests.autodiff.harness import differentiated, finished, parsed, replayed, run, session_of
from tests.graph.programs import Program

LOOP = """[steps] y = Loop(n, , x) <body = again (int64 i, bool go, float[2] s) => (bool on, float[2] t) {
    on = Identity(go)  t = Mul(s, w) }>"""


def refusal(text, sources=None, opset=20):
    with pytest.raises(ortclip.Error) as caught:
        differentiated(parsed(text, opset), sources)
    return str(caught.value)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_match_pytorch(seed):
    program = Program(seed)
    op, results = program.op, program.values[len(program.inputs) :]
    seeds = {y: op.Cos(y) for y, _ in results}
    got = run(finished(op, backward(op, seeds, [x for x, _ in program.inputs])), program.feeds)
    loss = sum(value.sin().sum() for _, value in results)
    wanted = torch.autograd.grad(loss, [value for _, value in program.inputs], materialize_grads=True)
    for a, b in zip(got, wanted, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4 * max(1, b.abs().max()))


def test_one_error_names_every_obstacle_as_the_user_knows_it():
    message = refusal("""g (float[2] x, bool c) => (float[2] y) {
        [first] a = my.Odd(x)
        [fine] b = Relu(a)
        [second] d = my.Odd(b)
        [fused] e = com.microsoft.QuickGelu<strange=1>(d)
        y = If(c) <then_branch = t () => (float[2] r) { [inner] r = my.Other(e) },
                   else_branch = f () => (float[2] s) { [third] s = my.Odd(e) }>
    }""")
    assert "my::Odd: it has no gradient rule. Nodes: 'first', 'second', 'third'" in message
    assert "my::Other: it has no gradient rule. Nodes: 'inner'" in message
    assert "com.microsoft::QuickGelu: its attribute strange=1 is not supported. Nodes: 'fused'" in message
    assert "fine" not in message


def test_an_obstacle_in_a_loop_is_named():
    text = LOOP.replace("t = Mul(s, w)", "[odd] t = my.Odd(s, w)")
    message = refusal(f"g (float[2] x, float[2] w, int64 n) => (float[2] y) {{ {text} }}", ["w"])
    assert "my::Odd: it has no gradient rule. Nodes: 'odd'" in message


def test_a_loop_that_reads_the_sequence_it_carries_is_refused():
    assert "Loop: it carries a sequence" in refusal("""g (float[2] x, int64 n) => (y) { none = SequenceEmpty()
        all = Loop(n, , none) <body = b (int64 i, bool go, s) => (on, t) {
            on = Identity(go)  t = SequenceInsert(s, x, i) }>
        y = ConcatFromSequence<axis=0>(all) }""")


def test_dropout_in_a_loop_is_not_drawn_again():
    text = LOOP.replace("[2]", "[200]").replace("t = Mul(s, w)", "d = Dropout(s, ratio, go)  t = Mul(d, w)")
    model = parsed(f"""g (float[200] x, float[200] w, int64 n) => (y) <float ratio = {{0.25}}> {{ {text} }}""")
    ones = np.ones(200, np.float32)
    y, dx, dw = run(differentiated(model), {"x": ones, "w": ones, "n": np.array(3), "dy/0": ones})
    assert 40 < np.count_nonzero(y) < 130
    np.testing.assert_allclose([dx, dw], [y, 3 * y], rtol=1e-6)


def test_a_loop_before_the_parameters_is_no_obstacle():
    model = parsed(f"g (float[2] x, float[2] w, int64 n, float[2] v) => (z) {{ {LOOP} \n z = Mul(y, v) }}")
    ones = np.ones(2, np.float32)
    feeds = {"x": ones, "w": np.float32([2, 3]), "n": np.array(3), "v": ones, "dy/0": ones}
    assert run(differentiated(model, ["v"]), feeds)[1].tolist() == [8, 27]


def test_quantized_integers_do_not_hide_a_path():
    assert "QLinearMatMul: it computes on quantized integers" in refusal("""
        g (float[1, 2] x, uint8[2, 2] w) => (float[1, 2] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            p = QLinearMatMul(q, scale, zero, w, scale, zero, scale, zero)
            f = Cast<to=1>(p)
            y = Add(f, x) }""")


def test_a_recurrent_activation_without_an_agreed_default_is_refused():
    assert "needs a value in activation_alpha" in refusal("""g (float[3, 1, 2] x, float[1, 2, 2] w) => (y) {
        y = RNN<hidden_size=2, activations=["ThresholdedRelu"]>(x, w, w) }""")


def test_a_malformed_fused_node_is_an_error():
    assert "do not fit" in refusal("g (float[2] x) => (float[2] y) { y = com.microsoft.BiasAdd(x) }")


@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3, 1), (1, 1)])
def test_a_dynamic_size_may_turn_out_to_be_one(rows):
    model = differentiated(parsed("g (float[n, 2] a, float[m, 2] b) => (y) { y = Mul(a, b) }"))
    a, b = np.full((rows[0], 2), 2, np.float32), np.full((rows[1], 2), 5, np.float32)
    _, da, db = run(model, {"a": a, "b": b, "dy/0": np.ones((max(rows), 2), np.float32)})
    np.testing.assert_array_equal(da, np.full_like(a, 5 * max(rows) / rows[0]), strict=True)
    np.testing.assert_array_equal(db, np.full_like(b, 2 * max(rows) / rows[1]), strict=True)


@pytest.mark.parametrize("shape", [(4, 1, 3), (2, 4, 3), (1, 1, 3)])
def test_the_rank_may_be_unknown(shape):
    model = parsed("""g (float[a, b, 3] x, float[3, 2] w, float[2] c) => (y) {
        s = Squeeze(x)  p = MatMul(s, w)  q = Add(p, c)  r = Mul(q, p)  y = ReduceMean<keepdims=0>(r) }""")
    generator = torch.Generator().manual_seed(0)
    x, w, c = inputs = [torch.randn(s, generator=generator, requires_grad=True) for s in (shape, (3, 2), (2,))]
    wanted = torch.autograd.grad(((x.squeeze() @ w + c) * (x.squeeze() @ w)).mean(), inputs)
    feeds = {name: t.detach().numpy() for name, t in zip("xwc", inputs, strict=True)}
    for a, b in zip(run(differentiated(model), feeds | {"dy/0": np.ones((), np.float32)})[1:], wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, strict=False)


@pytest.mark.parametrize("node", ["Gather(x, i)", "GatherND(x, i)"])
def test_repeated_indices_lose_nothing_on_two_threads(node):
    model = parsed(f"g (float[4, 64] x, int64[n, 1] i) => (y) {{ r = {node}  y = ReduceSum<keepdims=0>(r) }}")
    session, indices = session_of(differentiated(model)), np.arange(40_000)[:, None] % 2
    for _ in range(3):
        _, dx = session.run(None, {"x": np.ones((4, 64), np.float32), "i": indices, "dy/0": np.ones((), np.float32)})
        np.testing.assert_array_equal(dx, np.repeat([[20_000], [20_000], [0], [0]], 64, 1))


@pytest.mark.parametrize("noise", ["d = Dropout(x, p, c)", "u = RandomUniformLike(x)  d = Mul(u, x)"])
@pytest.mark.parametrize("in_branch", [False, True])
def test_the_backward_pass_sees_the_random_numbers_of_the_forward_pass(noise, in_branch):
    branches = f"then_branch = t () => (d) {{ {noise} }}, else_branch = f () => (e) {{ e = Neg(x) }}"
    body = f"y = If(c) <{branches}>" if in_branch else f"{noise}  y = Identity(d)"
    model = differentiated(parsed(f"g (float[n] x, bool c) => (y) <float p = {{0.5}}> {{ {body} }}"))
    ones = np.ones(200, np.float32)
    y, dx = run(model, {"x": ones, "c": np.array(True), "dy/0": ones})
    assert y.std() > 0.1
    np.testing.assert_array_equal(dx, y)


def test_nested_local_functions_are_differentiated():
    model = parsed("""g (float[2] x) => (float[2] y) { y = my.Outer<slope=0.25>(x) }
        <domain: "my", opset_import: ["": 14, "my": 1]>
        Outer<slope>(a) => (b) { c = my.Inner<alpha: float = @slope>(a)  b = Mul(c, a) }
        <domain: "my", opset_import: ["": 14]>
        Inner<alpha>(a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }""", 14)  # fmt: skip
    y, dx = run(differentiated(model), {"x": np.float32([3, -4]), "dy/0": np.ones(2, np.float32)})
    assert (y.tolist(), dx.tolist()) == ([9, 4], [6, -2])


def test_float64_keeps_its_digits():
    model = parsed("g (double[n] x) => (y) { a = Sigmoid(x)  b = Mul(a, x)  y = ReduceMean<keepdims=0>(b) }")
    x = torch.tensor([0.1, -0.7, 1.3], dtype=torch.float64, requires_grad=True)
    _, dx = run(differentiated(model), {"x": x.detach().numpy(), "dy/0": np.ones(())})
    np.testing.assert_allclose(dx, torch.autograd.grad((x.sigmoid() * x).mean(), x)[0], rtol=1e-13)


def test_a_long_signal_is_resized_in_little_memory():
    case = Case('y = Resize<mode="linear">(x, , , s)', {"x": (1, 1, 200_000), "s": ints(1, 1, 400_000)})
    model, feeds = case.model(dynamic=True)
    dy = np.random.default_rng(0).standard_normal((1, 1, 400_000), np.float32)
    x = torch.tensor(feeds["x"], requires_grad=True)
    [wanted] = torch.autograd.grad(torch.nn.functional.interpolate(x, 400_000, mode="linear"), x, torch.tensor(dy))
    np.testing.assert_allclose(run(differentiated(model), feeds | {"dy/0": dy})[1], wanted, atol=1e-5)


NARROWED = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Reshape", "Transpose", "Slice", "Split", "Concat", "Relu"}


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
@pytest.mark.parametrize("operator", sorted(NARROWED))
def test_rules_of_narrowed_operators_are_valid_in_16_bits(operator, dtype):
    cases = [case for case in CASES if case.body.replace("<", "(").split("(")[0].endswith(f"= {operator}")]
    assert cases
    for case in [case for case in cases if case.opset == 20]:
        lowered = differentiated(case.model(dynamic=True)[0], sources=())
        for value in lowered.graph.input:
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                value.type.tensor_type.elem_type = dtype
        op, inputs, outputs = replayed(Replay, load_model(lowered).graph, 22)
        gradients = backward(op, {y: y for y in outputs}, [x for x in inputs if x.is_float])
        assert {dx.dtype for dx in gradients} == {dtype}
        onnx.checker.check_model(finished(op, gradients), full_check=True)


@pytest.mark.usefixtures("own_rules")
class TestOwnRules:
    MODEL = "g (float[2] x) => (float[2] y) { [soft] y = HardSwish(x) }"

    def test_a_rule_replaces_a_lowering(self):
        ortclip.gradient("HardSwish")(lambda op, dy, y, x: dy * 7)
        ones = np.ones(2, np.float32)
        assert run(differentiated(parsed(self.MODEL)), {"x": ones, "dy/0": ones})[1].tolist() == [7, 7]

    @pytest.mark.parametrize(
        ("rule", "complaint"),
        [
            (lambda op, dy, y, x: None, "input 0 has no gradient"),
            (lambda op, dy, y, x: 1.0, "its rule gave 1.0"),
            (lambda op, dy, y, x: dy > 0, "its rule gave"),
            (lambda op, dy, y, x: op.ReduceSum(dy), "should have the shape"),
            (lambda op, dy: dy, "do not fit"),
        ],
    )
    def test_a_faulty_rule_is_named(self, rule, complaint):
        ortclip.gradient("HardSwish")(rule)
        message = refusal(self.MODEL)
        assert complaint in message
        assert "'soft'" in message

    def test_the_decorator_needs_a_name(self):
        with pytest.raises(ortclip.Error, match="names of operators"):
            ortclip.gradient(lambda op, dy, y, x: dy)
