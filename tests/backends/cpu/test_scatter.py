import numpy as np
import pytest

from tests.backends.cpu.comparison import compare, with_gradients
from tests.support import normal


@pytest.mark.parametrize(
    ("node", "w", "indices"),
    [
        ("Gather(w, i)", (7, 33), (4, 50)),
        ("Gather(w, i)", (7, 33), (0, 2)),
        ("Gather(w, i)", (7, 30011), (3,)),
        ("Gather<axis=1>(w, i)", (3, 7, 5), (9,)),
        ("Gather<axis=-1>(w, i)", (3, 7), (2, 9)),
        ("GatherElements<axis=1>(w, i)", (3, 7, 5), (3, 9, 5)),
        ("GatherElements<axis=1>(w, i)", (3, 7, 5), (2, 9, 4)),
    ],
)
def test_scatters_with_repeated_and_negative_indices(node, w, indices):
    arrays = {"w": normal(*w), "i": np.random.default_rng(0).integers(-7, 7, indices)}
    arrays["w"].flat[3] = np.nan
    compare(with_gradients(node, arrays), arrays, "ScatterAdd")
