"""State that changes without an assignment to an attribute must not leave a stale export in use."""

import array
import collections
import contextvars
import functools
import itertools
import multiprocessing
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortclip.torch import ORTModule
from tests.torch.twins import UNCOMPARED, Function, Twins, rows


class Settings(dict):
    gain = 1.0


def default_argument():
    def read(held=[1.0]):  # noqa: B006
        return held[0]

    return read, lambda gain: read.__defaults__[0].__setitem__(0, gain)


def attribute_of_a_function():
    def read():
        return read.gain

    read.gain = 1.0
    return read, functools.partial(setattr, read, "gain")


def method_of_a_class():
    class Base:
        def read(self):
            return 1.0

    class Derived(Base):
        pass

    x = Derived()
    return lambda: x.read(), lambda gain: setattr(Base if gain == 2 else Derived, "read", lambda self: gain)


def through(make, read, write):
    def case():
        x = make()
        return lambda: read(x), functools.partial(write, x)

    return case


def behind(wrap, read):
    def case():
        wrapped = wrap(x := Settings(gain=1.0))
        return lambda: read(wrapped), lambda gain: x.update(gain=gain)

    return case


def first(x, gain):
    x[0] = gain


SEEN = {
    "default_argument": default_argument,
    "attribute_of_a_function": attribute_of_a_function,
    "method_of_a_class": method_of_a_class,
    "attribute_of_a_dict": through(Settings, lambda x: x.gain, lambda x, gain: setattr(x, "gain", gain)),
    "key": through(lambda: {1.0: True}, lambda x: next(iter(x)), lambda x, gain: x.update({gain: x.popitem()[1]})),
    "order": through(
        lambda: collections.OrderedDict.fromkeys([3.0, 2.0, 1.0]), lambda x: list(x)[-1], lambda x, k: x.move_to_end(k)
    ),
    "tuple_of_tensors": through(lambda: (torch.ones(1), 2), lambda x: x[0], lambda x, gain: x[0].numpy().fill(gain)),
    "weak_reference": behind(weakref.ref, lambda x: x()["gain"]),
    "read_only_view": behind(types.MappingProxyType, lambda x: x["gain"]),
    "iterator": through(lambda: itertools.count(1), next, lambda x, gain: None),
    "attribute_of_a_tensor": through(
        lambda: torch.ones(1), lambda x: getattr(x, "gain", 1.0), lambda x, gain: setattr(x, "gain", gain)
    ),
}
UNSEEN = {
    "objects": through(lambda: np.array([1.0, "text"], object), lambda x: x[0], first),
    "array": through(lambda: array.array("d", [1]), lambda x: x[0], first),
    "shared_value": through(
        lambda: multiprocessing.Value("d", 1), lambda x: x.value, lambda x, gain: setattr(x, "value", gain)
    ),
}


def follow(case, fallback):
    read, write = case()
    ours, x = ORTModule(Function(lambda self, x: self.layer(x) * read()), UNCOMPARED, fallback=fallback), rows(3, 4)
    for gain in (1.0, 2.0, 3.0):
        torch.testing.assert_close(ours(x), ours.layer(x) * gain)
        write(min(gain + 1, 3.0))


@pytest.mark.parametrize("name", SEEN)
def test_a_change_is_seen(name):
    follow(SEEN[name], fallback=False)


@pytest.mark.parametrize("name", UNSEEN)
def test_code_that_reads_what_cannot_be_watched_stays_in_pytorch(name):
    with pytest.warns(UserWarning, match="The Python code of Function"):
        follow(UNSEEN[name], fallback=True)


@pytest.mark.filterwarnings("ignore:ORTModule leaves")
def test_a_context_variable():
    """Dynamo traces it from PyTorch 2.14 on."""
    gain = contextvars.ContextVar("gain", default=1.0)
    follow(lambda: (lambda: gain.get(), gain.set), fallback=True)


DRAWS = {
    "own_generator": lambda self: self.generator.uniform(1, 2),
    "sample": lambda self: random.sample(range(100), 1)[0],
    "numpy": lambda self: torch.from_numpy(np.random.rand(4)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_pythons_random_numbers_are_drawn_anew(name):
    module = Function(lambda self, x: self.layer(x) * DRAWS[name](self), generator=random.Random(0))
    found = []
    with pytest.warns(UserWarning, match="graph breaks"):
        for twin in Twins(module, fallback=True):
            random.seed(0)
            np.random.seed(0)
            found.append([twin(rows(3, 4)) for _ in range(3)])
    torch.testing.assert_close(*found)


def test_an_iterator_that_forward_leaves_alone_does_no_harm():
    twins = Twins(Function(lambda self, x: self.layer(x), batches=iter([1, 2])))
    twins.agree(rows(3, 4))
    assert list(twins.ours.batches) == [1, 2]


def test_the_sign_of_a_zero():
    twins = Twins(Function(lambda self, x, zero: self.layer(x).copysign(torch.tensor(zero))))
    for zero in (0.0, -0.0):
        twins.agree(rows(3, 4), zero)


def test_a_state_that_is_kept_as_a_tuple_costs_no_exports():
    def forward(self, x):
        y, state = self.lstm(x, self.state)
        self.state = tuple(part.detach() for part in state)
        return y

    twins = Twins(Function(forward, lstm=nn.LSTM(4, 3), state=(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3))))
    for length in (3, 5, 4, 6):
        twins.agree(rows(length, 2, 4))
    assert twins.exports == 2


@pytest.mark.filterwarnings("ignore:ORTModule leaves", "ignore:Dynamo detected")
@pytest.mark.parametrize("cached", [functools.cache, functools.lru_cache])
def test_a_functions_cache_keeps_nothing_of_the_trace(cached):
    ramp = cached(lambda count: torch.arange(count) * 1.0)
    twins = Twins(Function(lambda self, x: self.layer(x) * ramp(4)), fallback=True)
    twins.agree(rows(3, 4))
    assert type(ramp(4)) is torch.Tensor


def test_a_tensor_that_overrides_an_operator():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            y = super().__torch_function__(func, types, args, kwargs)
            return y * 2 if func is F.linear else y

    twins = Twins(nn.Linear(4, 2), fallback=True)
    twins.agree(rows(3, 4))
    with pytest.warns(UserWarning, match="computes in its own way"):
        twins.agree(rows(3, 4).as_subclass(Doubling))


def test_a_hook_on_all_modules():
    twins = Twins(nn.Sequential(nn.Linear(4, 2), nn.Tanh()))
    twins.agree(rows(3, 4))
    with nn.modules.module.register_module_forward_hook(lambda layer, _, y: y * 2 if type(layer) is nn.Linear else y):
        twins.agree(rows(3, 4))
    twins.agree(rows(3, 4))


def test_another_default_type():
    twins, x = Twins(Function(lambda self, x: self.layer(x) * torch.ones(4) / 3)), rows(3, 4)
    twins.agree(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert twins.agree(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
