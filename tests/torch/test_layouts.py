"""Strides, views and shared memory, which a graph does not have."""

import pytest
import torch

from tests.torch.twins import Function, Twins, rows

LAYOUTS = [lambda: rows(4, 4), lambda: rows(4, 4).T, lambda: rows(4, 8)[:, ::2], lambda: rows(4, 5)[:, :4]]


@pytest.mark.filterwarnings("ignore:ORTModule leaves")
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * (2 if x.is_contiguous() else 3),
        lambda x: x * (2 if x.stride(0) > 6 else 3),
        lambda x: x.as_strided((2, 4), (3, 1)),
        lambda x: x.contiguous().mul_(2),
        lambda x: x.reshape(-1).mul_(2).view(4, 4),
    ],
)
def test_code_that_can_tell_how_an_argument_lies_in_memory(read):
    twins = Twins(Function(lambda self, x: self.layer(read(x))), fallback=True)
    for make in (*LAYOUTS, lambda: rows(4, 9)[:, :4]):
        given = [make(), make()]
        torch.testing.assert_close(*((module(x), x) for module, x in zip(twins, given, strict=True)))


def test_slices_of_any_size_share_the_second_export():
    twins = Twins(Function(lambda self, x: self.layer(x.relu_() * (2 if x.is_contiguous() else 3))))
    for shape in ((2, 5), (3, 9), (7, 4)):
        twins.agree(rows(*shape, 4)[:, :-1])
    assert twins.exports == 2


def test_arguments_that_come_to_share_memory():
    twins = Twins(Function(lambda self, x, y: self.layer(x.mul_(2)) + y), fallback=True)

    def agree(second):
        torch.testing.assert_close(*(module((x := rows(6, 4))[:3], second(x)) for module in twins))

    agree(lambda x: x[3:])
    with pytest.warns(UserWarning, match="changes '0' in place, which shares memory with '1'"):
        agree(lambda x: x[1:4])


def test_a_view_that_forward_keeps_still_writes_to_its_buffer():
    def forward(self, x):
        if self.head is None:
            self.head = self.cache[:2]
        else:
            self.head += x[0, :2]
        return self.layer(x) * self.cache

    module = Function(forward, head=None)
    module.register_buffer("cache", torch.ones(4))
    twins = Twins(module, fallback=True)
    twins.agree(rows(3, 4))
    with pytest.warns(UserWarning, match="shares memory with 'cache'"):
        twins.agree(rows(3, 4))


def test_results_share_memory_as_in_pytorch():
    def forward(self, x):
        y = self.layer(x)
        return y, y[1:, ::2], y.detach(), x[1:], self.layer.weight.T, self.layer.bias.detach()

    twins = Twins(Function(forward))
    for size in (3, 5, 6):
        x = rows(size + 1, 4)[1:]
        y, part, stopped, tail, turned, bias = twins.agree(x)
        views = (part, y[1:, ::2]), (stopped, y), (tail, x[1:]), (turned, twins.ours.layer.weight.T)
        assert all(a.is_set_to(b) for a, b in (*views, (bias, twins.ours.layer.bias)))
    assert twins.exports == 2


def test_a_view_keeps_its_gradient_beside_a_detached_base():
    Twins(Function(lambda self, x: ((y := self.layer(x)).detach(), y[:, 0], y))).agree(rows(3, 4))
