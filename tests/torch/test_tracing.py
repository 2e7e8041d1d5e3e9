"""Whatever a trace bakes in or an exporter drops must come out right."""

import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortclip.torch import DebugOptions, ORTModule
from ortclip.torch.operators import translations
from tests.torch.twins import Function, Twins, rows

TEMPERATURE = 1.0


def test_a_size_that_python_reads():
    twins = Twins(Function(lambda self, x: self.layer(x) * (2 if x.shape[0] > 4 else 3) / int(x.shape[1])))
    for shape, exports in (((3, 2), 1), ((4, 2), 2), ((5, 2), 3), ((9, 2), 3), ((3, 3), 4), ((2, 2), 4)):
        twins.agree(rows(*shape, 4))
        assert twins.exports == exports


def test_a_size_of_one_and_broadcasting():
    twins = Twins(Function(lambda self, x, y: (self.layer(x) + self.layer(y)).squeeze()))
    for first, second in ((3, 3), (3, 1), (1, 1), (5, 5)):
        twins.agree(rows(first, 4), rows(second, 4))


def test_python_values_that_change(monkeypatch):
    offsets = [0.0]

    def forward(self, x, gain=1):
        return self.layer(x) * self.config.scale * gain / TEMPERATURE + offsets[0] + self.table

    twins = Twins(Function(forward, config=types.SimpleNamespace(scale=1.0), table=rows(4)))
    twins.agree(rows(3, 4))
    for module in twins:
        module.table = torch.ones(4)
    twins.agree(rows(3, 4))
    assert twins.exports == 1
    for module in twins:
        module.config.scale = 2.0
    twins.agree(rows(3, 4))
    monkeypatch.setitem(globals(), "TEMPERATURE", 5.0)
    twins.agree(rows(3, 4))
    offsets[0] = 1.0
    twins.agree(rows(3, 4))
    twins.agree(rows(3, 4), gain=3)
    twins.agree(rows(3, 4))
    assert twins.exports == 5


def test_class_attributes_and_imported_settings_that_a_helper_method_reads():
    settings = types.ModuleType("settings")
    settings.GAIN = settings.steps = 1

    class Layer(nn.Linear):
        offset = 0

        def forward(self, x):
            return self.finish(super().forward(x))

        def finish(self, y):
            return y * settings.GAIN + self.offset

        def log(self):
            return settings.steps

    twins = Twins(Layer(4, 4))
    for owner, name in ((settings, "steps"), (settings, "GAIN"), (settings, "steps"), (Layer, "offset")):
        setattr(owner, name, getattr(owner, name) + 1)
        twins.agree(rows(3, 4))
    assert twins.exports == 3


@pytest.mark.parametrize("size", [4, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_numpy_array_that_changes_in_place(size):
    def forward(self, x):
        return self.layer(x) * torch.from_numpy(self.gains[-4:]) + float(self.gains[0])

    twins = Twins(Function(forward, gains=np.ones(size, np.float32)))
    for index in (-1, 0, 1):
        twins.agree(rows(3, 4))
        for module in twins:
            module.gains[index] += 2


@pytest.mark.slow
def test_an_attribute_far_down():
    def forward(self, x):
        return self.layer(x) * self.a.b.c.d.e.gain

    last = types.SimpleNamespace(gain=1.0)
    twins = Twins(
        Function(forward, a=functools.reduce(lambda x, name: types.SimpleNamespace(**{name: x}), "edcb", last))
    )
    twins.agree(rows(3, 4))
    for module in twins:
        module.a.b.c.d.e.gain = 3.0
    twins.agree(rows(3, 4))


def test_an_attribute_costs_exports_only_once_it_is_read():
    def forward(self, x, late=False):
        return self.layer(x) * (len(self.losses) + vars(self)["steps"] if late else 1)

    twins = Twins(Function(forward, steps=0, losses=[]))
    for step, exports in enumerate((1, 1, 1, 1, 2, 3)):
        twins.agree(rows(3, 4), late=step > 3)
        assert twins.exports == exports
        for module in twins:
            module.steps += 1
            module.losses.append(rows(step))


def test_what_forward_and_its_hooks_assign():
    def forward(self, x):
        hidden = self.layer(x)
        self.penalty = hidden.square().mean()
        self.average = 0.5 * self.average + hidden.detach().mean(0)
        self.total.add_(hidden.detach().sum())
        return hidden + self.average

    module, seen = Function(forward, average=nn.Buffer(torch.zeros(4)), total=nn.Buffer(torch.zeros(()))), {}
    module.layer.register_forward_hook(lambda layer, inputs, output: seen.update(hidden=output))
    twins = Twins(module)
    for size in (3, 5, 6):
        twins.agree(rows(size, 4))
        twins.ours(rows(size, 4))
        hidden = seen["hidden"]
        twins.plain(rows(size, 4))
        torch.testing.assert_close((hidden, twins.ours.penalty), (seen["hidden"], twins.plain.penalty))
        torch.testing.assert_close(*(torch.autograd.grad(m.penalty, m.layer.weight) for m in twins))


def test_a_hook_that_comes_and_goes_after_the_export():
    twins = Twins(Function(lambda self, x: self.layer(x)))
    twins.agree(rows(3, 4))
    handles = [module.layer.register_forward_hook(lambda layer, inputs, y: y.sin()) for module in twins]
    twins.agree(rows(3, 4))
    for handle in handles:
        handle.remove()
    twins.agree(rows(3, 4))
    assert twins.exports == 2


def test_every_way_to_stop_a_gradient():
    def forward(self, x, ids):
        hidden = self.layer(x)
        with torch.no_grad():
            target = self.teacher(hidden) @ self.layer.weight.T
        straight_through = hidden + (hidden.round() - hidden).detach()
        return hidden * hidden.data * hidden.sum().item(), hidden * target, straight_through, self.table(ids), target

    module = Function(forward, teacher=nn.Linear(4, 4), table=nn.Embedding(5, 3, padding_idx=2))
    Twins(module).agree(rows(3, 4), torch.tensor([[2, 1], [0, 2]]))


def test_a_transposed_matrix_times_a_vector():
    Twins(Function(lambda self, x: self.layer.weight.T @ x)).agree(rows(4))


def test_losses_that_onnx_lacks():
    def forward(self, x, labels, shares):
        logits, weight = self.layer(x), torch.tensor([1.0, 2, 3, 4])
        smoothed = F.cross_entropy(logits, labels, weight, label_smoothing=0.2)
        return smoothed, F.cross_entropy(logits, shares, weight, label_smoothing=0.1), F.cross_entropy(logits, labels)

    Twins(Function(forward)).agree(rows(3, 4), torch.tensor([3, -100, 0]), rows(3, 4).softmax(1))


def test_attention_with_dropout_masks_and_shared_heads():
    def forward(self, x, mask):
        q = self.layer(x)
        masked = F.scaled_dot_product_attention(q, q, x, mask, dropout_p=0.4)
        causal = F.scaled_dot_product_attention(q, q[:, :2], x[:, :2], is_causal=True, scale=0.3, enable_gqa=True)
        return masked, causal, q * torch.randn_like(q)

    mask = rows(5, 5) > 0
    mask[1] = False
    Twins(Function(forward)).agree(rows(2, 4, 5, 4), mask)


def test_checkpointing_inside_and_around():
    def forward(self, x):
        return checkpoint(lambda x: F.dropout(self.layer(x), 0.5).sin(), x, use_reentrant=False)

    found = []
    for module in (ORTModule(Function(forward)), Function(forward)):
        torch.manual_seed(0)
        checkpoint(lambda x, module=module: module(x).square(), rows(6, 4), use_reentrant=False).sum().backward()
        found.append(module.layer.weight.grad)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [("Relu", "its result is off"), ("Identity", "the gradient of .* is off")],
)
def test_a_wrong_translation_is_caught(monkeypatch, wrong, message):
    # Adding round(0) changes no value, and no gradient either unless round is mistranslated.
    def forward(self, x):
        hidden = F.dropout(self.layer(x), 0.5)
        return hidden.round() if wrong == "Relu" else hidden + (hidden - hidden.detach()).round()

    monkeypatch.setitem(
        translations.TRANSLATIONS, torch.ops.aten.round.default, lambda x: getattr(translations.op, wrong)(x)
    )
    twins = Twins(Function(forward), DebugOptions(), fallback=True)
    with pytest.warns(UserWarning, match=f"aten.round: in ONNX Runtime {message}"):
        twins.agree(rows(3, 4))
