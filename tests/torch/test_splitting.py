"""What no graph can hold runs in PyTorch, the rest in ONNX Runtime, and the user is told once."""

import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ortclip
from ortclip.torch import ORTModule
from tests.torch.twins import Function, Twins, gradients, node_names, rows


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * 1, x.argmax(-1)

    @staticmethod
    def backward(ctx, dy, _):
        return -ctx.factor * dy * ctx.saved_tensors[0], None


class ThroughNumPy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().numpy() ** 2))
    backward = staticmethod(lambda ctx, dy: 3 * dy)


def around(function, **attributes):
    """With a layer on each side."""
    return Function(lambda self, x: self.last(function(self, self.layer(x))), last=nn.Linear(4, 2), **attributes)


def checks_a_distribution(self, x):
    """Other tests call torch.compile, which turns the checks off by default for the whole process."""
    return torch.distributions.Normal(x, 2.0, validate_args=True).log_prob(x * x)


def hooks_a_tensor(self, x):
    x.register_hook(torch.neg)
    return x


def clamps_a_weight(self, x):
    self.last.weight.data.clamp_(-0.1, 0.1)
    return x


def packs(self, x):
    lengths = torch.arange(len(x)) % 3 + 1
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.cell(packed)[0], batch_first=True)[0]


def aligns(self, x):
    lengths = torch.full((len(x),), 3), torch.arange(len(x)) % 2 + 1
    labels = torch.tensor([1, 3]).expand(len(x), 2)
    return x * F.ctc_loss(x.log_softmax(2).transpose(0, 1), labels, *lengths)


def causal(self, x):
    return self.encoder(x, mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


def with_a_backward_hook():
    module = around(lambda self, x: self.middle(x), middle=nn.Linear(4, 4))
    module.middle.register_full_backward_hook(lambda layer, dx, dy: (dx[0] * 2,))
    return module


def differentiates(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.layer(x).tanh().sum(), x, create_graph=True)[0]


def catches(self, x):
    try:
        return x * torch.linalg.cholesky(x[:1, :1, :1] - self.layer.bias[0])
    except RuntimeError:
        return x


def routes(self, x):
    result = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        if (chosen := x.argmax(-1) % 2 == number).any():
            result[chosen] = expert(x[chosen])
    return result


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), 1)


def ids(x):
    return (x.detach().abs() * 3).long().clamp(max=8).flatten(1)


# Each with what its warning says.
QUICK = {
    "function": (lambda: around(lambda self, x: Reverse.apply(x, 0.5)[0]), "Reverse: it is an autograd Function"),
    "branch": (lambda: around(lambda self, x: x if len(x) * x[0, 0, 0] > 0.5 else x.sin()), r"test_splitting.py:\d+"),
    "tensor_hook": (lambda: around(hooks_a_tensor), "hook"),
}
SLOW = {
    "function_in_numpy": (lambda: around(lambda self, x: ThroughNumPy.apply(x)), "ThroughNumPy|Python code"),
    "backward_hook": (with_a_backward_hook, "backwards? hook"),
    "number": (lambda: around(lambda self, x: x[:, : int(x.abs().max() > 1) + 1] / x.std().item()), ""),
    "loop": (lambda: around(lambda self, x: sum(x.sin() for _ in range(int(x.abs().sum())))), "values in a tensor"),
    "packed": (lambda: around(packs, cell=nn.LSTM(4, 4)), "Python code"),
    "ctc": (lambda: around(aligns), "ctc_loss"),
    "bag": (lambda: around(lambda self, x: x + self.bag(ids(x))[:, None], bag=nn.EmbeddingBag(9, 4)), "embedding_bag"),
    "sparse": (lambda: around(lambda self, x: x + self.e(ids(x)[:, :3]), e=nn.Embedding(9, 4, sparse=True)), "sparse"),
    "max_norm": (
        lambda: around(lambda self, x: x + self.e(ids(x)[:, :3]), e=nn.Embedding(9, 4, max_norm=1.0)),
        "in place",
    ),
    "fake_quantization": (
        lambda: around(lambda self, x: self.q(x), q=quantization.FakeQuantize()),
        "Python code|quant",
    ),
    "fused_observer": (
        lambda: around(lambda self, x: self.q(x), q=quantization.FusedMovingAvgObsFakeQuantize()),
        "Python code|moving_avg",
    ),
    "causal_encoder": (lambda: around(causal, encoder=encoder()), "branch"),
    "distribution": (lambda: around(checks_a_distribution), "distributions.Normal"),
    "cumulative_statistics": (lambda: around(lambda self, x: self.n(x), n=nn.BatchNorm1d(3, momentum=None)), ""),
    "layer_drop": (lambda: around(lambda self, x: x * random.random()), "random.random"),
    "changed_weight": (lambda: around(clamps_a_weight), "in place"),
    "reentrant": (lambda: around(lambda self, x: checkpoint(self.layer, x, use_reentrant=True)), ""),
    "inverse": (lambda: around(lambda self, x: torch.linalg.inv(x @ x.mT + torch.eye(3)) @ x), "linalg_inv"),
    "list": (lambda: around(lambda self, x: x * torch.tensor(x[0, 0].tolist())), ""),
    "experts": (lambda: around(routes, experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(2))), "branch"),
    "stop_in_cond": (
        lambda: around(lambda self, x: torch.cond(x.sum() > 0, lambda y: y * y.detach(), torch.cos, (x,))),
        "inside torch.cond",
    ),
    "resized_bytes": (
        lambda: around(lambda self, x: x + F.interpolate(x[None].abs().byte(), (7, 9), mode="bilinear").float().sum()),
        "bytes of an image",
    ),
    "inner_gradient": (lambda: around(differentiates), "gradient"),
}


@pytest.mark.parametrize(
    ("make", "message"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, case in (QUICK | SLOW).items()],
)
def test_a_module_is_split(make, message):
    twins = Twins(make(), fallback=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (rows(4, 3, 4), -3 * rows(4, 3, 4), rows(5, 3, 4)):
            assert "ORTFunctionBackward" in node_names(tree_leaves(twins.agree(x, tolerance=1e-4)))
    lines = [line for w in caught if "ORTModule" in str(w.message) for line in str(w.message).splitlines()[1:]]
    assert len(set(lines)) == len(lines)
    assert re.search(message, "\n".join(lines))


@pytest.mark.slow
def test_an_error_that_the_module_catches():
    twins = Twins(around(catches), fallback=True)
    with pytest.warns(UserWarning, match="cholesky|LinAlgError"):
        for sign in (1, -1):
            twins.agree(sign * rows(4, 3, 4))


def test_without_fallback_it_is_refused():
    module = around(clamps_a_weight)
    before = module.last.weight.clone()
    with pytest.raises(ortclip.Error, match=r"fallback=False.*in place"):
        ORTModule(module, fallback=False)(rows(3, 4))
    assert torch.equal(module.last.weight, before)


def test_a_gradient_penalty():
    twins = Twins(around(lambda self, x: x.tanh()), fallback=True)
    with pytest.warns(UserWarning, match="create_graph"):
        for module in twins:
            x = rows(3, 4).requires_grad_()
            torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()
    torch.testing.assert_close(gradients(twins.ours), gradients(twins.plain))


@pytest.mark.slow
def test_a_lazy_module_is_initialised_by_its_first_call():
    wrapped = ORTModule(nn.Sequential(nn.LazyLinear(2)))
    torch.testing.assert_close(wrapped(rows(3, 4)), second := wrapped(rows(3, 4)))
    assert second.grad_fn.name() == "ORTFunctionBackward"


@pytest.mark.parametrize(
    "function",
    [
        lambda self, ids: F.embedding(ids, self.layer.weight),
        lambda self, ids: F.cross_entropy(self.layer.weight[:2], ids),
        pytest.param(lambda self, ids: self.layer.bias.gather(0, ids), marks=pytest.mark.slow),
    ],
    ids=["token", "label", "gather"],
)
def test_an_index_that_pytorch_refuses(function):
    twins = Twins(Function(function))
    twins.agree(torch.tensor([1, 2]))
    for index in (-1, 4):
        with pytest.raises((IndexError, RuntimeError), match=r"range|bounds"):
            twins.ours(torch.tensor([1, index]))
    assert twins.agree(torch.tensor([3, 0])).grad_fn.name() == "ORTFunctionBackward"
