import collections
import copy
import dataclasses
import inspect

import onnx
import pytest
import torch
from torch import nn

import ortclip
from ortclip.torch import DebugOptions, LogLevel, ORTModule
from tests.torch.twins import Function, Twins, gradients, rows

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    label: str


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    return Twins(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))


def test_runs_in_the_runtime_and_a_second_graph_serves_any_shape(mlp):
    for shape in ((5, 2, 4), (2, 9, 4), (7, 7, 4), (3, 8, 4)):
        assert mlp.agree(rows(*shape)).grad_fn.name() == "ORTFunctionBackward"
    assert mlp.exports == 2
    mlp.agree(rows(4, 3, 5).permute(2, 1, 0))


def test_reads_the_parameters_where_they_lie(mlp):
    mlp.agree(rows(5, 2, 4))
    exports = mlp.exports
    for module in mlp:
        module.get_submodule("0").weight.data.mul_(2)
        module.get_submodule("2").weight.data = rows(3, 8)
    mlp.agree(rows(5, 2, 4))
    assert mlp.exports == exports
    for module in mlp:
        module.get_submodule("2").weight.data = rows(8, 3).T
    mlp.agree(rows(5, 2, 4))


def test_an_empty_batch_and_an_argument_that_is_resized_later():
    twins, x = Twins(nn.Linear(4, 2)), rows(3, 4)
    twins.agree(x)
    twins.agree(x.resize_(50, 4).normal_())
    twins.agree(rows(0, 4))


def test_two_forward_passes_before_a_backward_and_a_retained_graph(mlp):
    for module in mlp:
        module.zero_grad()
        first, second = module(rows(5, 2, 4)), module(rows(3, 6, 4))
        second.mul_(3)
        loss = first.square().sum() + second.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
    torch.testing.assert_close(gradients(mlp.ours), gradients(mlp.plain))


def test_refuses_a_backward_pass_that_would_be_wrong(mlp):
    with pytest.raises(ortclip.Error, match="create_graph"):
        torch.autograd.grad(mlp.ours(rows(5, 2, 4)).sum(), list(mlp.ours.parameters()), create_graph=True)
    x = rows(5, 2, 4)
    loss = mlp.ours(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_nested_arguments_results_and_gradients_of_inputs():
    def forward(self, batch, *, scale, extra=None):
        hidden = self.layer(batch["pair"].first.relu_()) * scale + batch["more"][0]
        batch["hidden"] = hidden
        return {"a": [hidden, hidden.argmax(1), hidden > 0], "b": Result(hidden.sum(), "sum"), "same": extra, "n": None}

    found, extra = [], rows(2)
    for module in Twins(Function(forward)):
        x, y = rows(3, 4).requires_grad_(), rows(4).requires_grad_()
        batch = {"pair": Pair(x * 2, "text"), "more": [y]}
        result = module(batch, scale=1.5, extra=extra)
        (result["a"][0].square().sum() + result["b"].value).backward()
        assert (result["b"].label, result["n"]) == ("sum", None)
        assert result["same"] is extra
        assert batch["hidden"] is result["a"][0]
        found.append((result["a"], result["b"].value, batch["pair"].first, x.grad, y.grad, gradients(module)))
    torch.testing.assert_close(*found)


def test_tied_frozen_and_unused_parameters():
    def forward(self, x):
        hidden = self.tied(self.frozen(self.layer(x)).tanh())
        return hidden, self.head(hidden)

    module = Function(forward, **{name: nn.Linear(4, 4) for name in ("tied", "frozen", "head", "unused")})
    module.tied.weight = module.layer.weight
    module.frozen.requires_grad_(False)
    twins = Twins(module)
    twins.agree(rows(3, 4))
    for module in twins:
        module.zero_grad()
        module(rows(3, 4))[0].sum().backward()
    assert twins.ours.head.weight.grad is None
    torch.testing.assert_close(gradients(twins.ours), gradients(twins.plain))
    for module in twins:
        module.frozen.requires_grad_(True)
    twins.agree(rows(3, 4))


def test_batch_norm_and_dropout_in_train_and_eval():
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 3, 3, stride=2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout(0.3))
    twins = Twins(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)))
    for shape in ((4, 2, 9, 9), (3, 2, 12, 7), (5, 2, 8, 11)):
        for module in twins:
            module.train()
        twins.agree(rows(*shape))
        for module in twins:
            module.eval()
        with torch.inference_mode():
            twins.agree(rows(*shape))
    assert twins.exports == 4
    assert twins.ours.state_dict()["1.num_batches_tracked"] == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_what_pytorch_narrows(dtype):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            exact = self.exact(x)
        return self.layer(x), exact

    twins = Twins(Function(forward, exact=nn.Linear(4, 4)))
    with torch.autocast("cpu", dtype):
        narrow, exact = twins.agree(rows(3, 5, 4), tolerance=0.05)
    assert narrow.dtype == dtype
    torch.testing.assert_close(exact, twins.plain.exact(rows(3, 5, 4)))


def test_a_module_in_16_bits():
    Twins(Function(lambda self, x: self.layer(x).tanh()).bfloat16()).agree(rows(3, 4).bfloat16(), tolerance=0.05)


def test_looks_like_the_module_it_wraps():
    module = Function(None, flag=1, norm=nn.BatchNorm1d(4))
    wrapped = ORTModule(module)
    outer, other = nn.ModuleDict({"inner": wrapped}), nn.ModuleDict({"inner": Function(None, norm=nn.BatchNorm1d(4))})
    assert isinstance(wrapped, ORTModule) and wrapped.module is module
    assert list(wrapped.state_dict()) == list(module.state_dict())
    assert list(dict(outer.named_parameters())) == list(dict(other.named_parameters()))
    other["inner"].layer.weight.data.fill_(7)
    outer.load_state_dict(other.state_dict())
    assert (module.layer.weight == 7).all()
    outer.eval().double()
    wrapped.flag = 2
    assert (module.training, wrapped.training, module.flag, module.layer.bias.dtype) == (False, False, 2, torch.float64)
    assert list(inspect.signature(ORTModule(nn.Linear(1, 1)).forward).parameters) == ["input"]
    twin = copy.deepcopy(wrapped)
    assert isinstance(twin, ORTModule) and twin.layer.weight is not module.layer.weight


def test_debug_options_save_the_graphs_and_say_why_it_exports(tmp_path, capsys):
    module = ORTModule(nn.Linear(4, 2), DebugOptions(LogLevel.INFO, True, "net", tmp_path))
    module(rows(3, 4))
    assert "Exporting Linear" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"net_{graph}_training.onnx" for graph in ("backward", "forward", "torch_exported")
    ]
    backward = onnx.load(tmp_path / "net_backward_training.onnx")
    onnx.checker.check_model(backward, full_check=True)
    assert [output.name for output in backward.graph.output] == ["weight_grad", "bias_grad"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ORTModule("model.onnx"), "not a str"),
        (lambda: ORTModule(nn.ReLU(), {"save_onnx": True}), "debug_options"),
        (lambda: DebugOptions(save_onnx=True), "onnx_prefix"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ortclip.Error, match=message):
        make()


def test_a_bad_call_raises_what_pytorch_raises_and_spoils_no_later_one():
    wrapped = ORTModule(nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        wrapped(rows(3, 5))
    with pytest.raises(TypeError, match="not generator"):
        wrapped(x for x in ())
    assert wrapped(rows(3, 4)).grad_fn.name() == "ORTFunctionBackward"


def test_methods_that_call_the_module_run_in_the_runtime_and_overrides_are_called():
    class Stepping(nn.Linear):
        def training_step(self, x):
            return self(x), self.forward(x)

        def train(self, mode=True):
            self.modes.append(mode)
            return super().train(mode)

        def eval(self):
            self.modes.append("eval")
            return super().eval()

    module = Stepping(4, 2)
    module.modes, wrapped = [], ORTModule(module)
    assert wrapped.eval().train() is wrapped and module.modes == ["eval", False, True]
    assert [y.grad_fn.name() for y in wrapped.training_step(rows(3, 4))] == ["ORTFunctionBackward"] * 2
    assert [y.grad_fn.name() for y in module.training_step(rows(3, 4))] == ["AddmmBackward0"] * 2


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        twins = Twins(Function(lambda self, x: self.norm(self.layer(x)), norm=nn.BatchNorm1d(4), spare=nn.Linear(1, 1)))
        parallel, buckets = nn.parallel.DistributedDataParallel(twins.ours, find_unused_parameters=True), []

        def doubled(state, bucket):
            buckets.append(bucket.index())
            future = torch.futures.Future()
            future.set_result(bucket.buffer() * 2)
            return future

        parallel.register_comm_hook(None, doubled)
        for module, factor in ((parallel, 1), (twins.plain, 2)):
            for size in (3, 5):
                module.zero_grad()
                (module(rows(size, 4)).tanh().sum() * factor).backward()
        assert len(buckets) == 2
        torch.testing.assert_close(gradients(twins.ours), gradients(twins.plain))
    finally:
        torch.distributed.destroy_process_group()
