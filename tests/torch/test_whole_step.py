import copy
import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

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


def test_weights_of_another_module_are_refused():
    module = nn.Linear(2, 2)
    before = copy.deepcopy(module.state_dict())
    for wrong, message in (({"other": rows(2)}, "no parameter or buffer 'other'"), ({"weight": rows(2)}, "shape")):
        with pytest.raises(ortclip.Error, match=message):
            ortclip.torch.copy_weights({name: x.numpy() for name, x in ({"bias": rows(2)} | wrong).items()}, module)
    torch.testing.assert_close(module.state_dict(), before)


def test_importing_the_package_imports_no_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, ortclip.torch; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("version", ["2.14.0a0+git1", "2.14.1+cu130", "3.0.0"])
def test_a_pytorch_that_the_tracer_cannot_follow_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    layer, x = nn.Linear(4, 2), rows(3, 4)
    with pytest.raises(ortclip.Error, match=r"torch<2\.14"):
        ortclip.torch.transform(layer, (x,), loss="mse")
    with pytest.warns(UserWarning, match=r"torch<2\.14"):
        ortclip.torch.ORTModule(layer)(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(2, 4))
