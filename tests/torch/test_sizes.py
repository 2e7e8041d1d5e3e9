"""What is right at the size that was exported, and could be wrong at another."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortclip
import ortclip.torch
from tests.torch.twins import Function, Twins, rows

ARITHMETIC = {
    "rounded_up": lambda n: -(-n // 8) * 8,
    "negative_divisor": lambda n: n // -3 + n % -3,
    "truncated": lambda n: torch.sym_int(n * 0.7),
    "ceiling": lambda n: math.ceil(n * 0.3),
    "rounded": lambda n: round(n / 2),
    "root": lambda n: torch.sym_sqrt(n) + torch.sym_max(n * 0.5, 7) ** -0.5,
}


def scaled_by(formula):
    return Function(lambda self, x: self.layer(x) * formula(x.shape[0]))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_a_size_is_pythons(name):
    twins = Twins(scaled_by(ARITHMETIC[name]))
    for size in (24, 2, 5, 7, 50, 90, 100):
        twins.agree(rows(size, 4), tolerance=1e-3)
    assert twins.exports == 2


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_whole_step_has_the_same_arithmetic(name):
    module = scaled_by(ARITHMETIC[name])
    trainer = ortclip.Trainer(ortclip.torch.transform(module, rows(24, 4), loss="mse"), "cpu")
    for size in (5, 50, 90):
        (found,) = trainer.predict({"input_0": rows(size, 4).numpy()}).values()
        np.testing.assert_allclose(found, module(rows(size, 4)).detach(), rtol=1e-5, atol=1e-4)


def spectrogram(x):
    return torch.stft(x, 8, 3, window=torch.ones(8), return_complex=True).abs()


ALONG_A_LENGTH = {
    "nearest": lambda y: F.interpolate(y, size=64),
    "nearest_in_a_plane": lambda y: F.interpolate(y[None], size=(5, 21)),
    "nearest_by_a_scale": lambda y: F.interpolate(y, scale_factor=0.7),
    "doubled": lambda y: F.interpolate(y[None], scale_factor=2),
    "centred": lambda y: F.interpolate(y, scale_factor=0.7, mode="nearest-exact"),
    "linear": lambda y: F.interpolate(y, scale_factor=2.1, mode="linear"),
    "bicubic": lambda y: F.interpolate(y[None], scale_factor=(1, 0.7), mode="bicubic"),
    "fractional_range": lambda y: y.mean() * torch.arange(0, 1, 1 / y.shape[2]),
    "range_to_a_fraction": lambda y: y.mean() * torch.arange(0, y.shape[2] / 10, 0.1),
    "falling_range": lambda y: y.mean() * torch.arange(y.shape[2], 3, -2),
    "whole_range_of_floats": lambda y: y.mean() * torch.arange(y.shape[2], -3, -1.0, dtype=torch.int64),
    "rolled_by_half": lambda y: y.roll(y.shape[2] // 2, 2),
    "pooled": lambda y: F.max_pool1d(y, 3, 2, 1, ceil_mode=True),
    "spectrogram": lambda y: spectrogram(y[0]).flatten(1) * torch.arange(5 * spectrogram(y[0]).shape[2]).cos(),
    "counted": lambda y: y.sum() / y.numel(),
}


@pytest.mark.parametrize("name", ALONG_A_LENGTH)
def test_at_the_lengths_where_rounding_decides(name):
    twins = Twins(Function(lambda self, x: ALONG_A_LENGTH[name](self.layer(x).mT)))
    for length in (20, 11, 14, 25, 28, 30, 35, 90):
        twins.agree(rows(2, length, 4), tolerance=2e-4)
    assert twins.exports <= 3


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 1.1), ("nearest", 2.1), ("linear", 1.1)])
def test_a_scale_that_rounds_to_a_whole_factor_stays_in_pytorch(mode, scale):
    module = Function(lambda self, x: F.interpolate(self.layer(x).mT, scale_factor=scale, mode=mode))
    twins = Twins(module, fallback=True)
    twins.agree(rows(2, 20, 4))
    with pytest.warns(UserWarning, match="own kernels differ"):
        twins.agree(rows(2, 5, 4))


OF_PICKED_ROWS = {
    "mean": lambda y: y.mean(0),
    "deviation": lambda y: y.std(0),
    "corrected_variance": lambda y: y.var(0, correction=3),
    "squared_error": lambda y: F.mse_loss(y, y * 0),
    "huber": lambda y: F.huber_loss(y, y * 0),
    "any": lambda y: (y > 0).any(0),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", OF_PICKED_ROWS)
def test_a_mask_that_picks_few_rows_or_none(name):
    twins = Twins(Function(lambda self, x, mask: OF_PICKED_ROWS[name](self.layer(x)[mask])))
    for count in (5, 0, 2, 6):
        twins.agree(rows(6, 4), torch.arange(6) < count, nan=True)


def test_the_maximum_of_no_rows_raises_pytorchs_error():
    twins = Twins(Function(lambda self, x, mask: self.layer(x)[mask].max()))
    twins.agree(rows(6, 4), torch.arange(6) < 3)
    with pytest.raises(RuntimeError, match="Expected reduction dim"):
        twins.ours(rows(6, 4), torch.arange(6) < 0)


OF_INTEGERS = {
    "sums": lambda k: (k.sum(), k.sum(1), k.sum((0, 1), True), k.sum(0, dtype=k.dtype)),
    "products": lambda k: k.prod(0),
    "inverted_mask": lambda k: 1.0 - (k > 0).to(k.dtype),
    "masks": lambda k: (torch.where(k > 0, k > 2, k < -2), (k > 0).masked_fill(k > 2, False)),
    "fixed_power": lambda k: k**7,
    "powers": lambda k: (k ** (k & 7), 3 ** (k & 63)),
    "negative_powers": lambda k: (k % 3 - 1) ** (k % 5 - 2),
    "scatter_into_a_number": lambda k: k[0, 0].scatter(0, k[0, 0] * 0, k[0, 1]),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integers_keep_every_digit_and_wrap_round(name, dtype):
    twins = Twins(Function(lambda self, k: OF_INTEGERS[name](k)))
    for limit in (4, 2**14, torch.iinfo(dtype).max):
        k = torch.randint(-limit, limit, (5, 9), dtype=dtype, generator=torch.Generator().manual_seed(0))
        twins.agree(k, tolerance=0)


def test_code_that_pads_to_a_multiple_is_traced_for_all_sizes_only_once_a_second_one_comes():
    twins = Twins(Function(lambda self, x: F.pad(self.layer(x), (0, 0, 0, -x.shape[2] % 4)).cumsum(2)))
    for batch, height, exports in ((2, 5, 1), (3, 5, 2), (2, 6, 3), (2, 11, 3)):
        twins.agree(rows(batch, 3, height, 4))
        assert twins.exports == exports
