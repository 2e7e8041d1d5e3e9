"""The values that fresh layers start from."""

import zlib

import numpy as np

from ortclip.files import Array


def linear_init(name: str, seed: int, shape: tuple[int, ...], fan_in: int) -> Array:
    """Uniform within 1/√fan_in, as PyTorch's Linear. The draw depends on the name and the seed alone."""
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return (2 * random.random(shape, np.float32) - 1) / np.float32(max(fan_in, 1) ** 0.5)
