"""The audit passes all that `transform` builds, and catches each fault that is planted in a step."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest

import ortclip
from ortclip.backends.registry import BACKENDS
from ortclip.transforms.pipeline import update_step
from tests.support import mlp, normal, parse

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


@dataclass(frozen=True)
class Lion(ortclip.Optimizer):
    beta: float = 0.9

    def stages(self):
        def sign_of_momentum(op, p, gradient):
            return op.Sign(p.store("m", p.scalar("beta") * p.slot("m") + gradient))

        def clip_each_tensor(op, p, gradient):
            return gradient * op.Min(1.0, 0.5 / (op.ReduceL2(gradient, keepdims=0) + 1e-6))

        return [clip_each_tensor, sign_of_momentum, lambda op, p, direction: p.weight - p.scalar("lr") * direction]


def failures(step):
    audit = ortclip.inspect(step).to_json()["audit"]
    return {finding["check"]: " ".join(finding["faults"]) for finding in audit if finding["status"] == "failed"}


def normalized():
    return parse(
        """net (float[batch, 4] x) => (float[batch, 4] y) {
            h = MatMul(x, w)
            y, m, v = BatchNormalization<training_mode=1>(h, gain, bias, mean, variance)
        }""",
        w=normal(4, 4),
        **{name: normal(4, seed=seed) ** 2 for seed, name in enumerate(("gain", "bias", "mean", "variance"))},
    )


OPTIONS = [
    {},
    {"optimizer": "sgd"},
    {"optimizer": ortclip.SGD(momentum=0.9, nesterov=True), "clip_value": 0.1},
    {"optimizer": ortclip.Adam(amsgrad=True, step_bounds=(0.1, 1e-3))},
    {"optimizer": ortclip.Lamb(ratio_bounds=(0, 1), weight_norm_bounds=(0, 1)), "report": ["trust_ratio", "grad_norm"]},
    {"optimizer": Lion()},
    {"optimizer": Lion(), "max_norm": None},
    {"max_norm": None, "loss_scale": None},
    {"loss_scale": 128, "clip_eps": 0, "freeze": ["b*", "w2"]},
    {"loss_scale": ortclip.DynamicLossScale(hysteresis=2), "accumulate": 3},
    {"norm_type": np.inf},
    {"recompute": 2, "precision": "fp16"},
    {"norm_type": 1, "accumulate": 2},
    {"groups": [ortclip.Group("w1", lr=0.1, amsgrad=True)], "no_decay": True, "schedule": {"warmup": 5}},
    {"precision": "bf16", "optimizer": "lamb"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option_passes(options):
    assert failures(ortclip.transform(mlp(), **options)) == {}


@pytest.mark.parametrize("target", BACKENDS)
def test_every_target_passes(target):
    model = parse(
        """net (float[8, 4] x) => (float[8, 3] y) <float ratio = {0.5}, bool training = {1}> {
            h, mask = Dropout(x, ratio, training)
            y = Gemm(h, w, b)
        }""",
        w=normal(4, 3),
        b=normal(3),
    )
    assert failures(ortclip.transform(model, precision="fp16", optimizer="lamb", accumulate=2, target=target)) == {}


def test_statistics_own_gradients_and_bare_updates_pass():
    assert failures(ortclip.transform(normalized(), accumulate=2)) == {}
    assert failures(ortclip.transform(ortclip.gradients(mlp()))) == {}
    assert failures(update_step({"w": normal(3), "scalar": normal()})) == {}


class Planted:
    """A step to plant faults in. The audit gets it without the labels of its nodes."""

    def __init__(self, **options):
        self.step = ortclip.transform(mlp(), **{"precision": "fp16"} | options)
        self.graph = self.step.model.graph

    def __getitem__(self, name):
        return ir.convenience.create_value_mapping(self.graph)[name]

    def add(self, operator, *inputs, graph=None, **attributes):
        graph = self.graph if graph is None else graph
        node = ir.node(operator, inputs, attributes)
        node.outputs[0].name = f"planted{len(graph)}"
        graph.append(node)
        return node.outputs[0]

    def number(self, value):
        return self.add("Constant", value=ir.tensor(np.float64(value)))

    def through_half(self, value, graph=None):
        return self.add("Cast", self.add("Cast", value, to=HALF, graph=graph), to=FLOAT, graph=graph)

    def update(self, parameter):
        """The call of the optimizer's function, and that function."""
        call = self[f"{parameter}.next"].producer()
        return call, self.step.model.functions[call.op_identifier()]

    def redirect(self, node, old, new):
        for index in [index for index, value in enumerate(node.inputs) if value is old]:
            node.replace_input_with(index, new)

    def quotient(self):
        """The nodes that compute max_norm / (norm + eps)."""
        division = self["clip/coefficient"].producer().inputs[1].producer()
        return division, division.inputs[1].producer()

    def failures(self):
        for graph in (self.graph, *(function.graph for function in self.step.model.functions.values())):
            graph.sort()
            for number, node in enumerate(graph):
                node.name = f"n{number}"
                node.metadata_props.clear()
        return failures(self.step)


def test_labels_do_not_matter():
    assert Planted(optimizer="lamb").failures() == {}


def test_norm_before_unscaling():
    step = Planted()
    true_norm = step["unscale/norm"]
    step.redirect(step.quotient()[1], true_norm, true_norm.producer().inputs[0])
    assert list(step.failures()) == ["unscale"]


def test_reported_norm_before_unscaling():
    step = Planted(max_norm=None)
    step["grad_norm"].producer().replace_input_with(0, step["unscale/norm"].producer().inputs[0])
    assert step.failures() == {"unscale": "grad_norm depends on the loss scale"}


def test_gradients_that_are_never_unscaled_or_never_scaled():
    step = Planted()
    step["unscale/gradient_factor"].producer().replace_input_with(1, step.number(1))
    assert list(step.failures()) == ["unscale"]
    step = Planted()
    step["loss_scale/seed"].producer().replace_input_with(0, step.add("Cast", step.number(1), to=FLOAT))
    assert "not proportional" in step.failures()["unscale"]


def test_adam_in_float16():
    step = Planted()
    _, function = step.update("w1")
    write = next(value for value in function.outputs if value.name == "v.next").producer()
    write.replace_input_with(1, step.through_half(write.inputs[1], function.graph))
    assert list(step.failures()) == ["float32"]


def test_moments_stored_in_float16():
    step = Planted()
    step["ortclip/m/w2"].dtype = HALF
    assert "'ortclip/m/w2' is stored in float16" in step.failures()["float32"]


def test_clip_by_the_last_tensor_alone():
    step = Planted()
    last = step.add("ReduceL2", step.add("Cast", step["backward/b2/gradient"], to=ir.DataType.DOUBLE), keepdims=0)
    divisor = step["unscale/norm"].producer().inputs[1]
    step.redirect(step.quotient()[1], step["unscale/norm"], step.add("Div", last, divisor))
    found = step.failures()
    assert list(found) == ["clip"]
    assert "leaves out the gradient of 'w1', 'b1', 'w2'" in found["clip"]


def test_clip_without_an_epsilon():
    step = Planted()
    step.quotient()[0].replace_input_with(1, step["unscale/norm"])
    assert "without an epsilon" in step.failures()["clip"]


def test_clip_in_a_branch():
    step = Planted()
    coefficient, one = step["clip/coefficient"], step.number(1)
    reader = step["unscale/gradient_factor"].producer()

    def branch(value):
        node = ir.node("Identity", [value])
        return ir.Graph([], node.outputs, nodes=[node])

    large = step.add("Greater", step["unscale/norm"], one)
    step.redirect(reader, coefficient, step.add("If", large, then_branch=branch(coefficient), else_branch=branch(one)))
    assert "branches" in step.failures()["clip"]


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_max_norm_that_is_ignored(optimizer):
    step = Planted(optimizer=optimizer, max_norm=2)
    step.quotient()[0].replace_input_with(0, step.number(1))
    assert "max_norm has no effect" in step.failures()["clip"]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "lamb"])
def test_an_update_that_the_clip_misses(optimizer):
    step = Planted(optimizer=optimizer)
    unclipped = step.add("Reciprocal", step["ortclip/loss_scale"])
    step.redirect(step.update("b1")[0], step["optimizer/gradient_factor"], unclipped)
    found = step.failures()
    assert list(found) == ["clip_reach"]
    assert "'b1'" in found["clip_reach"] and "'w1'" not in found["clip_reach"]


def test_lambs_norm_from_the_float16_weight():
    step = Planted(optimizer="lamb")
    _, function = step.update("w1")
    weight = function.inputs[0]
    widening = next(use.node for use in weight.uses() if use.node.op_type == "Cast")
    widening.replace_input_with(0, step.add("Cast", weight, to=HALF, graph=function.graph))
    assert list(step.failures()) == ["update_norms"]


def test_a_gradient_that_the_norm_counts_twice():
    step = Planted()
    gradient = step["backward/b1/gradient"]
    square = next(use.node for use in gradient.uses() if use.node.op_type == "SumOfSquares")
    square.replace_input_with(0, step.add("Concat", gradient, gradient, axis=0))
    assert "'b1' more than once" in step.failures()["norm"]


def test_a_gradient_that_the_norm_and_so_the_skip_leave_out():
    step = Planted()
    square = next(use.node for use in step["backward/b1/gradient"].uses() if use.node.op_type == "SumOfSquares")
    square.replace_input_with(0, step["backward/b2/gradient"])
    found = step.failures()
    assert "leaves out the gradient of 'b1'" in found["norm"]
    assert "backward/b1/gradient" in found["skip"]


def test_an_update_with_another_gradient():
    step = Planted()
    step.redirect(step.update("b1")[0], step["backward/b1/gradient"], step["backward/b2/gradient"])
    assert step.failures() == {"gradients": "the update of 'b1' reads the gradients of 'b2'"}


@pytest.mark.parametrize("key", ["w2", "ortclip/updates", "ortclip/loss_scale/clean_updates"])
def test_a_write_without_a_guard(key):
    step = Planted()
    write = step[f"{key}.next"].producer()
    if key == "w2":
        step.redirect(write, step["updated"], step.add("Constant", value=ir.tensor(np.array(True))))
    else:
        write.replace_input_with(0, step.add("Constant", value=ir.tensor(np.array(True))))
        write.replace_input_with(2, step[key])
    found = step.failures()
    assert list(found) == ["skip"]
    assert repr(key) in found["skip"]


def test_a_guard_that_is_the_wrong_way_round():
    step = Planted()
    step.redirect(step.update("w1")[0], step["updated"], step["skipped"])
    assert list(step.failures()) == ["skip"]
