"""Ten steps on the generated kernels, beside PyTorch."""

import copy
import itertools

import numpy as np
import pytest
import torch

import ortclip
from tests.backends.gpu.models import NAMES, inputs_of, small
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("cuda")
STEPS, SCALE = 10, 1024.0
SLOW_BUT_FOR_THE_MLP = [pytest.param(name, marks=[] if name == "mlp" else pytest.mark.slow) for name in NAMES]
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def batches_for(name, module):
    torch.manual_seed(1)
    for number in range(STEPS):
        inputs = inputs_of(name, rows=2 + number % 2, length=5 + number % 3)
        logits = copy.deepcopy(module)(*inputs.values())
        yield inputs, torch.randint(logits.shape[-1], logits.shape[:-1])


def in_pytorch(module, batches, half=None, path=()):
    """The loss and the norm of each step, and Adam's first moment, which is an average of all their gradients.

    `path` has the weights that each step starts from. Without one it runs freely, and returns its own.
    """
    module, curve, own_path = copy.deepcopy(module), [], []
    optimizer = torch.optim.AdamW(module.parameters())
    scaler = torch.amp.GradScaler("cpu", SCALE)
    for (inputs, labels), weights in itertools.zip_longest(batches, path):
        module.load_state_dict(weights or {}, strict=False)
        own_path.append({name: p.detach().clone() for name, p in module.named_parameters()})
        with torch.autocast("cpu", half, enabled=half is not None):
            loss = torch.nn.functional.cross_entropy(module(*inputs.values()).flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0).item()))
        scaler.step(optimizer)
        scaler.update()
    moments = {name: optimizer.state[p]["exp_avg"].numpy() for name, p in module.named_parameters()}
    return np.array(curve), moments, module, own_path


def in_ortclip(model, batches, precision, path=(), provider="cuda"):
    optimizer = ortclip.AdamW(lr=1e-3, weight_decay=0.01)
    step = ortclip.transform(model, loss="cross_entropy", optimizer=optimizer, precision=precision, loss_scale=SCALE)
    trainer = ortclip.Trainer(step, provider, fused=True)
    reports = []
    for (inputs, labels), weights in itertools.zip_longest(batches, path):
        trainer.set_weights({name: x.numpy() for name, x in (weights or {}).items()})
        reports.append(trainer.step({name: x.numpy() for name, x in (inputs | {"labels": labels}).items()}))
    state = trainer.state()
    moments = {name: state[f"ortclip/m/{name}"] for name in step.parameters}
    return np.array([(report.loss, report.grad_norm) for report in reports]), moments, state


def joined(moments):
    return np.concatenate([moments[name].ravel() for name in sorted(moments)])


@pytest.mark.parametrize("name", SLOW_BUT_FOR_THE_MLP)
def test_float32_is_within_1e_4(name):
    module, model = small(name)
    batches = list(batches_for(name, module))
    (curve, moments, state), expected = in_ortclip(model, batches, "fp32"), in_pytorch(module, batches)
    np.testing.assert_allclose(curve, expected[0], rtol=1e-4)
    assert relative_error(joined(moments), joined(expected[1])) < 1e-4
    kept = {key: x.numpy() for key, x in expected[2].state_dict().items() if key in state}
    assert (
        kept.keys() >= moments.keys() and relative_error(joined({key: state[key] for key in kept}), joined(kept)) < 1e-4
    )


def errors(name, precision):
    """Our distances from PyTorch in float32 and under autocast, and that between those two.

    All three take each step from the same weights. Running freely, one ReLU that flips would decide the comparison.
    """
    module, model = small(name)
    batches = list(batches_for(name, module))
    _, exact, _, path = in_pytorch(module, batches)
    ours = joined(in_ortclip(model, batches, precision, path)[1])
    exact, theirs = joined(exact), joined(in_pytorch(module, batches, HALVES[precision], path)[1])
    return relative_error(ours, exact), relative_error(ours, theirs), relative_error(theirs, exact)


@pytest.mark.parametrize("name", SLOW_BUT_FOR_THE_MLP)
def test_float16_is_within_pytorch_s_own_error(name, record_property):
    from_float32, from_autocast, theirs = errors(name, "fp16")
    record_property("errors", (from_float32, from_autocast, theirs))
    assert from_float32 > 0 and from_autocast <= theirs


@pytest.mark.slow
def test_attention_in_bfloat16_is_about_as_exact_as_pytorch_s():
    """Equally good roundings scatter by a tenth in so small a model."""
    ours, _, theirs = errors("llama", "bf16")
    assert 0 < ours <= 1.25 * theirs
