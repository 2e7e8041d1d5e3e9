"""Whole steps against PyTorch. Two float32 runs drift apart, so every step starts from PyTorch's state."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ortclip
from tests.support import export_torch, normal, parse, relative_error


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def features(*shape):
    return lambda rows, length: ({"x": torch.randn(rows, *shape)}, torch.randint(4, (rows,)))


def tokens(per_token):
    def batch(rows, length):
        ids = torch.randint(1, 50, (rows, length))
        mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
        labels = ids.roll(-1, 1).masked_fill(mask == 0, -100) if per_token else torch.randint(4, (rows,))
        return {"input_ids": ids, "attention_mask": mask}, labels

    return batch


def mlp():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 4)), features(10)


def cnn():
    first = nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 8, 3, stride=2, groups=2), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*first, *second), features(3, 12, 12)


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=16, num_labels=4, **sizes, **no_dropout)
    return Logits(transformers.BertForSequenceClassification(config)), tokens(per_token=False)


def gpt2():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4, use_cache=False, **no_dropout
    )
    return Logits(transformers.GPT2LMHeadModel(config)), tokens(per_token=True)


def follow(step, module, make_batch, tmp_path, fused, labels_as=lambda labels: labels):
    from safetensors.numpy import save_file

    torch.set_num_threads(2)
    parameters = dict(module.named_parameters())
    aliases = dict(module.named_parameters(remove_duplicate=False))
    assert {id(aliases[name]) for name in step.parameters} == set(map(id, parameters.values()))
    assert len(step.parameters) == len(parameters)
    parameters = {name: aliases[name] for name in step.parameters}
    buffers = {name: buffer for name, buffer in module.named_buffers() if "running" in name}
    trainer, optimizer = ortclip.Trainer(step, "cpu", threads=2, fused=fused), torch.optim.AdamW(parameters.values())
    for index in range(50):
        # With m at 0, the step leaves a tenth of its clipped gradient there.
        state = trainer.state() | {name: t.detach().numpy() for name, t in (parameters | buffers).items()}
        save_file(state | {f"ortclip/m/{name}": 0 * state[name] for name in parameters}, tmp_path / "state.safetensors")
        trainer.load(tmp_path / "state.safetensors")
        inputs, labels = make_batch(2 + index % 5, 3 + index % 7)
        report = trainer.step({name: x.numpy() for name, x in (inputs | {"labels": labels_as(labels)}).items()})

        optimizer.zero_grad()
        loss = F.cross_entropy(module(*inputs.values()).flatten(0, -2), labels.flatten())
        loss.backward()
        norm = nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()

        assert report.updated
        assert report.loss == pytest.approx(loss.item(), rel=1e-4)
        assert report.grad_norm == pytest.approx(norm.item(), rel=1e-4)
        state = trainer.state()
        for name, parameter in parameters.items():
            # A key's bias has a true gradient of 0, so both sides hold only rounding noise there.
            error = np.linalg.norm(state[f"ortclip/m/{name}"] / 0.1 - parameter.grad.numpy())
            assert error <= (1e-7 if name.endswith("key.bias") else 1e-4 * parameter.grad.norm().item()), (index, name)
        for name, buffer in buffers.items():
            assert relative_error(state[name], buffer) < 1e-5


@pytest.mark.parametrize("architecture", [mlp, cnn, bert, gpt2])
def test_fifty_steps(architecture, fused, tmp_path):
    torch.manual_seed(0)
    module, make_batch = architecture()
    example = make_batch(3, 5)[0]
    axes = {name: {0: "batch", 1: "length"} if name != "x" else {0: "batch"} for name in example}
    model = export_torch(module.train(), example, axes)
    follow(ortclip.transform(model, loss="cross_entropy"), module, make_batch, tmp_path, fused)


def test_fifty_steps_of_a_graph_with_its_own_gradients(fused, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(10, 8, bias=False), nn.Tanh(), nn.Linear(8, 4))
    graph = """by_hand (float[n, 10] x, float[n, 4] labels)
            => (float loss, float[8, 10] "0.weight.grad", float[4, 8] "2.weight_grad", float[4] "2.bias_grad") {
        z = Gemm<transB=1>(x, "0.weight")
        h = Tanh(z)
        logits = Gemm<transB=1>(h, "2.weight", "2.bias")
        log_p = LogSoftmax(logits)
        picked = Mul(log_p, labels)
        summed = ReduceSum<keepdims=0>(picked)
        rows = ReduceSum<keepdims=0>(labels)
        mean = Div(summed, rows)
        loss = Neg(mean)

        start = Constant<value_float=1.0>()
        per_row = Div(start, rows)
        p = Exp(log_p)
        error = Sub(p, labels)
        d_logits = Mul(error, per_row)
        "2.bias_grad" = ReduceSum<keepdims=0>(d_logits, first)
        "2.weight_grad" = Gemm<transA=1>(d_logits, h)
        dh = MatMul(d_logits, "2.weight")
        square = Mul(h, h)
        slope = Sub(one, square)
        dz = Mul(dh, slope)
        "0.weight.grad" = Gemm<transA=1>(dz, x)
    }"""
    weights = {name: p.detach().numpy().copy() for name, p in module.named_parameters()}
    step = ortclip.transform(parse(graph, one=np.float32(1), first=np.array([0]), **weights))
    assert "The loss scale enters the backward pass at 'start'." in step.notes
    follow(step, module, features(10), tmp_path, fused, lambda labels: F.one_hot(labels, 4).float())


def test_a_free_run_stays_with_pytorch(fused):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))
    step = ortclip.transform(export_torch(module, {"x": torch.zeros(2, 10)}), max_norm=0.3)
    trainer, optimizer = ortclip.Trainer(step, "cpu", threads=2, fused=fused), torch.optim.AdamW(module.parameters())
    for index in range(50):
        x = normal(8, 10, seed=index)
        trainer.step({"x": x, "labels": x[:, :4].argmax(1)})
        optimizer.zero_grad()
        F.cross_entropy(module(torch.tensor(x)), torch.tensor(x[:, :4].argmax(1))).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.3)
        optimizer.step()
    for name, parameter in module.named_parameters():
        assert relative_error(trainer.weights()[name], parameter.detach()) < 1e-5
