import copy
import functools
import random
import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortclip
import ortclip.torch
from tests.support import infer
from tests.torch.twins import Function, rows


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(6, 4, padding_idx=0), nn.BatchNorm1d(4)
        self.frozen, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 6, bias=False)
        self.head.weight = self.table.weight
        self.temperature, self.offset = nn.Parameter(torch.tensor(1.5)), nn.Buffer(rows(4))

    def forward(self, ids, x):
        hidden = self.norm(self.frozen(self.table(ids) + x)) + self.offset
        return {"logits": self.head(hidden * hidden.detach().sigmoid()) / self.temperature}


def test_a_step_trains_as_the_module_does_and_its_weights_go_back(tmp_path):
    module, reference = Net(), Net()
    step = ortclip.torch.transform(
        module, (torch.tensor([1, 2]), rows(2, 4)), loss="cross_entropy", optimizer=ortclip.SGD(lr=0.1), max_norm=None
    )
    assert sorted(step.parameters) == ["norm.bias", "norm.weight", "table.weight", "temperature"]
    step.save(tmp_path / "step.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "step.onnx").graph.node} == {"", "ortclip"}
    trainer, optimizer = ortclip.Trainer(tmp_path / "step.onnx"), torch.optim.SGD(reference.parameters(), lr=0.1)
    for size in (5, 6, 4):
        ids, x = torch.arange(size), rows(size, 4)
        report = trainer.step({"ids": ids.numpy(), "x": x.numpy(), "labels": ids.flip(0).numpy()})
        optimizer.zero_grad()
        (loss := F.cross_entropy(reference(ids, x)["logits"], ids.flip(0))).backward()
        optimizer.step()
        assert report.loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(module.state_dict(), Net().state_dict(), atol=0, rtol=0)

    trainer.save(tmp_path / "run.safetensors")
    reference.norm.num_batches_tracked.zero_()
    for source in (trainer, tmp_path / "run.safetensors"):
        ortclip.torch.copy_weights(source, module := Net())
        torch.testing.assert_close(module.state_dict(), reference.state_dict())
    trainer.export(tmp_path / "tuned.onnx")
    exported = infer(tmp_path / "tuned.onnx", ids=ids.numpy(), x=x.numpy())["logits"]
    torch.testing.assert_close(torch.tensor(exported), reference.eval()(ids, x)["logits"])


def test_a_step_checks_the_sizes_that_its_trace_assumed():
    module = Function(lambda self, x: self.layer(x) * (2 if len(x[0]) == 4 and x.shape[0] > 4 else 3))
    step = ortclip.torch.transform(module, rows(3, 4), loss="mse")
    assert any("<= 4" in note for note in step.notes) and not any("cannot show" in note for note in step.notes)
    trainer = ortclip.Trainer(step)
    with pytest.raises(ortclip.Error, match=r"traced for .*shape\[0\] <= 4"):
        trainer.step({"input_0": rows(5, 4).numpy(), "labels": rows(5, 4).numpy()})
    report = trainer.step({"input_0": rows(4, 4).numpy(), "labels": rows(4, 4).numpy()})
    assert report.loss == pytest.approx(F.mse_loss(module(rows(4, 4)), rows(4, 4)).item())


def test_a_step_has_pytorchs_numbers_at_the_edges():
    module, x = (
        Function(lambda self, x: F.logsigmoid(self.layer(x)) + self.layer(x).max(1, True).values),
        300 * rows(3, 4),
    )
    step = ortclip.torch.transform(module, rows(3, 4), loss="l1", max_norm=None)
    report = ortclip.Trainer(step).step({"input_0": x.numpy(), "labels": 0 * x.numpy()})
    (loss := module(x).abs().mean()).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()])
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


FIXING_THE_BATCH = {
    "len": lambda self, x: self.layer(x).square().sum() / len(x),
    "float": lambda self, x: self.layer(x).square().sum() / float(x.shape[0]),
    "contrastive": lambda self, x: F.cross_entropy(self.layer(x) @ x.T, torch.arange(len(x))),
    "loop": lambda self, x: sum(self.layer(x[i]).square().sum() for i in range(x.shape[0])),
    "length": lambda self, x: self.layer(x.unflatten(1, (-1, 4))).square().sum() / len(x[0]) / len(x),
}


@pytest.mark.parametrize(("name", "traced"), [*((name, 4) for name in FIXING_THE_BATCH), ("len", 1)])
def test_a_size_that_the_trace_fixed_is_fixed_in_the_step(name, traced):
    module = Function(FIXING_THE_BATCH[name])
    trainer, x = ortclip.Trainer(ortclip.torch.transform(module, rows(traced, 4))), 2 * rows(traced, 4)
    with pytest.raises(ortclip.Error, match="input_0"):
        trainer.step({"input_0": rows(6, 4).numpy()})
    assert trainer.step({"input_0": x.numpy()}).loss == pytest.approx(module(x).item(), rel=1e-5)


def checks_a_number(self, x):
    torch._check((x < 0).sum().item() == 0)
    return self.layer(x).square().mean()


def checks_a_tensor(self, x):
    torch._assert_async((x >= 0).all())
    return self.layer(x).square().mean()


def checks_an_activation(self, x):
    torch._check((self.layer(x) * 0 + x < 0).sum().item() == 0)
    return self.layer(x).square().mean()


def takes_a_maximum(self, x):
    return self.layer(x)[x[:, 0] > 0].max()


@pytest.mark.parametrize("function", [checks_a_number, checks_a_tensor, checks_an_activation, takes_a_maximum])
def test_a_check_on_values_still_raises(function):
    x, ours = rows(3, 4).abs(), ortclip.torch.ORTModule(Function(function), fallback=False)
    trainer = ortclip.Trainer(ortclip.torch.transform(Function(function), x))
    torch.testing.assert_close(ours(x), expected := Function(function)(x))
    with pytest.raises(RuntimeError):
        ours(-x)
    with pytest.raises(ortclip.Error, match="values that are fit for"):
        trainer.step({"input_0": -x.numpy()})
    assert trainer.step({"input_0": x.numpy()}).loss == pytest.approx(expected.item(), rel=1e-5)


WITH_NAN = {
    "max": lambda x: x.max()[None],
    "amin": lambda x: x.amin(1),
    "max_along": lambda x: torch.cat(x.max(1)),
    "argmin": lambda x: x.argmin(1).float(),
    "pool": lambda x: F.max_pool2d(x[None, None], 2),
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(2, dim=0).values,
    "sign": torch.sign,
    "mean_of_nothing": lambda x: x[x[:, 0] > 9].mean(0),
    "deviation_of_nothing": lambda x: x[x[:, 0] > 9].std(0),
    "error_of_nothing": lambda x: F.mse_loss(y := x[x > 9], 2 * y)[None],
    "ignored_labels": lambda x: F.cross_entropy(x[2:], torch.where(x[2:, 0] > 9, 0, -100))[None],
}


@pytest.mark.parametrize("name", WITH_NAN)
def test_a_step_has_pytorchs_result_where_onnx_has_another(name):
    module, x = Function(lambda self, x: (self.layer(x), WITH_NAN[name](x))), rows(4, 4)
    trainer = ortclip.Trainer(ortclip.torch.transform(module, x, loss=ortclip.Loss("mse", output="output_0")))
    x[1, 2] = torch.nan
    for given in (x, rows(6, 4) * 20):
        found = trainer.predict({"input_0": given.numpy()})["output_1"]
        torch.testing.assert_close(torch.from_numpy(found), module(given)[1], equal_nan=True)


def test_every_way_to_stop_a_gradient_holds_in_a_step():
    def forward(self, x):
        hidden = self.layer(x)
        with torch.no_grad():
            target = self.layer(hidden)
        return (hidden * hidden.data * target + hidden.detach().sin() * hidden).mean()

    module = Function(forward)
    report = ortclip.Trainer(ortclip.torch.transform(module, rows(3, 4))).step({"input_0": rows(5, 4).numpy()})
    module(rows(5, 4)).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()])
    assert report.grad_norm == pytest.approx(norm.item(), rel=1e-5)


ALONG_A_LENGTH = {
    "lstm": lambda: Function(lambda self, x: self.cell(x)[0], cell=nn.LSTM(4, 4, 2, batch_first=True)),
    "gru": lambda: Function(lambda self, x: self.cell(x)[0], cell=nn.GRU(4, 4, bidirectional=True)),
    "pool": lambda: Function(lambda self, x: F.max_pool1d(self.layer(x).mT, 2)),
    "resize": lambda: Function(lambda self, x: F.interpolate(self.layer(x).mT, scale_factor=2.0, mode="linear")),
    "checkpoint": lambda: Function(lambda self, x: checkpoint(self.layer, x, use_reentrant=False)),
    "encoder": lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONG_A_LENGTH)
def test_a_step_takes_other_lengths(name):
    module, x = ALONG_A_LENGTH[name](), rows(5, 9, 4)
    step = ortclip.torch.transform(module, rows(3, 6, 4), loss="mse")
    (found,) = ortclip.Trainer(step).predict({step.signature.batch[0]: x.numpy()}).values()
    torch.testing.assert_close(torch.from_numpy(found), module(x))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: -dy)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: Reversed.apply(y), "autograd.Function 'Reversed'"),
        (lambda y: (y.register_hook(torch.neg), y)[1], "hook"),
        (lambda y: y if y.sum() > 0 else -y, "values in a tensor"),
        (lambda y: y * random.random(), "random numbers"),
    ],
)
def test_what_a_step_would_lose_is_refused(function, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.torch.transform(Function(lambda self, x: function(self.layer(x))), rows(3, 4), loss="mse")


def counts(self, x):
    self.steps += 1
    return self.layer(x) * self.steps


def averages(self, x):
    self.mean = (self.mean + x.mean(0)) / 2
    return self.layer(x - self.mean)


def freezes(self, x):
    y = self.layer.requires_grad_(False)(x)
    return self.layer.requires_grad_(True)(y)


def after(prepare, forward=lambda self, x: self.layer(x)):
    prepare(module := Function(forward))
    return module


LOST_STATE = {
    "counter": (lambda: Function(counts, steps=0), "assigns to 'steps'"),
    "buffer": (lambda: Function(averages, mean=nn.Buffer(rows(4))), "assigns to 'mean'"),
    "attribute": (lambda: Function(averages, mean=rows(4)), "assigns to 'mean'"),
    "freezing": (lambda: Function(freezes), "freezes"),
    "generator": (lambda: Function(lambda self, x: self.layer(x) * self.own.random(), own=random.Random()), "random"),
    "parameter_hook": (lambda: after(lambda m: m.layer.bias.register_hook(torch.neg)), "hook on 'layer.bias'"),
    "module_hook": (lambda: after(lambda m: m.layer.register_backward_hook(print)), "hook on 'layer'"),
    "view_of_a_weight": (
        lambda: after(lambda m: setattr(m, "view", m.layer.weight.detach().T), lambda m, x: m.layer(x) @ m.view),
        "'view', a constant that shares",
    ),
}


@pytest.mark.parametrize("name", LOST_STATE)
def test_state_that_a_step_would_lose_is_refused(name):
    make, message = LOST_STATE[name]
    with pytest.raises(ortclip.Error, match=message):
        ortclip.torch.transform(make(), rows(3, 4), loss="mse")


def test_a_functions_cache_keeps_nothing_of_the_export():
    noise = functools.cache(torch.randn)
    module, x = Function(lambda self, x: (self.layer(x) * noise(4)).square().mean()), rows(3, 4)
    with pytest.raises(ortclip.Error, match="Call the module once"):
        ortclip.torch.transform(module, x)
    expected = module(x).item()
    report = ortclip.Trainer(ortclip.torch.transform(module, x)).step({"input_0": x.numpy()})
    assert report.loss == pytest.approx(expected, rel=1e-5)


def test_a_parameter_that_comes_from_a_list_or_a_closure_trains():
    module = Function(lambda self, x: (x @ self.held[0] + bias).square().mean())
    module.held, bias, x = [module.layer.weight], module.layer.bias, rows(3, 4)
    step = ortclip.torch.transform(module, x, optimizer=ortclip.SGD(lr=0.1), max_norm=None)
    (trainer := ortclip.Trainer(step)).step({"input_0": x.numpy()})
    module(x).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    ortclip.torch.copy_weights(trainer, trained := Function(None))
    torch.testing.assert_close(trained.state_dict(), module.state_dict())


def with_batch_norm():
    module = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten())
    module[2].running_var.fill_(4)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: Function(lambda self, x: self.layer(x) * (1 + self.w), w=nn.Parameter(rows(4))), with_batch_norm]
)
def test_a_folded_value_is_not_copied_into_its_parameter(make, tmp_path):
    module = make().eval()
    before = copy.deepcopy(module.state_dict())
    torch.onnx.export(module, (rows(3, 4),), tmp_path / "model.onnx")
    trainer = ortclip.Trainer(step := ortclip.transform(tmp_path / "model.onnx", loss="mse"))
    trainer.save(tmp_path / "run.safetensors")
    for source in (step, trainer, tmp_path / "run.safetensors"):
        with pytest.raises(ortclip.Error, match="folded"):
            ortclip.torch.copy_weights(source, module)
    torch.testing.assert_close(module.state_dict(), before)


def test_weights_of_another_module_are_refused():
    module = nn.Linear(2, 2)
    before = copy.deepcopy(module.state_dict())
    for wrong, message in (({"other": rows(2)}, "no parameter or buffer 'other'"), ({"weight": rows(2)}, "shape")):
        with pytest.raises(ortclip.Error, match=message):
            ortclip.torch.copy_weights({name: x.numpy() for name, x in ({"bias": rows(2)} | wrong).items()}, module)
    torch.testing.assert_close(module.state_dict(), before)


def test_importing_the_package_imports_no_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, ortclip.torch; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("version", ["2.12.1", "2.15.0a0+git1", "2.15.1+cu130", "3.0.0"])
def test_a_pytorch_that_is_untested_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    layer, x = nn.Linear(4, 2), rows(3, 4)
    with pytest.raises(ortclip.Error, match=r"torch>=2\.13,<2\.15"):
        ortclip.torch.transform(layer, (x,), loss="mse")
    with pytest.warns(UserWarning, match=r"torch>=2\.13,<2\.15"):
        ortclip.torch.ORTModule(layer)(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(2, 4))
