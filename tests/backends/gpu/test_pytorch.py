"""ORTModule and the optimizers on tensors that lie on a GPU, beside PyTorch there."""

import copy

import pytest
import torch

import ortclip.torch
from tests.backends.gpu.models import NAMES, inputs_of, module_of
from tests.support import relative_error
from tests.torch.twins import UNCOMPARED

pytestmark = pytest.mark.usefixtures("hardware")
DEVICE = "cuda"
SHAPES = [(300, 70), (5,), (), (64, 3, 3)]


@pytest.fixture(autouse=True)
def float32_is_exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def gradients(module, inputs, half=None):
    module.zero_grad()
    with torch.autocast(DEVICE, half, enabled=half is not None):
        module(*inputs).float().sin().mean().backward()
    return torch.cat([p.grad.flatten() for p in module.parameters()]).cpu()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("half", [None, torch.float16, torch.bfloat16])
def test_ortmodule_gives_pytorch_s_gradients(name, half):
    plain = module_of(name).to(DEVICE)
    ours = ortclip.torch.ORTModule(copy.deepcopy(plain), UNCOMPARED, fallback=False)
    for rows in (3, 5):
        inputs = [x.to(DEVICE) for x in inputs_of(name, rows).values()]
        exact = gradients(plain, inputs)
        limit = 1e-5 if half is None else 2 * relative_error(gradients(plain, inputs, half), exact)
        assert relative_error(gradients(ours, inputs, half), exact) < limit


def parameters(device, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in SHAPES]


def feed(parameters, step, *, in_place=True):
    """The third and the seventh step overflow."""
    torch.manual_seed(step)
    for parameter in parameters:
        gradient = (torch.randn(parameter.shape) * (torch.inf if step in (2, 6) else 1)).to(parameter)
        parameter.grad = parameter.grad.copy_(gradient) if in_place and parameter.grad is not None else gradient


@pytest.mark.filterwarnings("ignore:A step was skipped")
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("in_place", [True, False])
def test_an_optimizer_follows_pytorch_s_through_skips_and_a_schedule(name, in_place):
    ours, theirs = parameters(DEVICE), parameters(DEVICE)
    optimizer = getattr(ortclip.torch, name)(ours, weight_decay=0.1, max_norm=1.0)
    reference = getattr(torch.optim, name)(theirs, weight_decay=0.1)
    with torch.get_device_module(DEVICE).stream(torch.get_device_module(DEVICE).Stream()):
        for step in range(12):
            optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 0.1 / (1 + step)
            feed(ours, step, in_place=in_place)
            feed(theirs, step)
            optimizer.step()
            if (norm := torch.nn.utils.clip_grad_norm_(theirs, 1.0)).isfinite():
                reference.step()
            torch.testing.assert_close(ours, theirs)
            if step == 6:
                assert optimizer.state[ours[0]]["step"] == 5 and optimizer.report.skipped
    assert not in_place or all(update._graphs for update in optimizer._updates.values())
    assert optimizer.report.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lamb_with_a_loss_scale_equals_itself_on_the_cpu(dtype):
    results = []
    for device in (DEVICE, "cpu"):
        weights = parameters(device, dtype)
        optimizer = ortclip.torch.Lamb(weights, lr=0.01, max_norm=1.0, loss_scale="dynamic")
        for step in range(8):
            optimizer.zero_grad()
            optimizer.backward(sum(w.float().square().sum() for w in weights) * (1e38 if step == 3 else 1))
            optimizer.step()
        results.append(([w.detach().cpu() for w in weights], optimizer.loss_scale))
    torch.testing.assert_close(*results)
