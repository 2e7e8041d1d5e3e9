import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cpu.comparison import SPECIAL, compare, declared, opened, operators, seeded, with_gradients
from tests.support import normal, parse


def pool(attributes, x):
    sizes = ",".join("?" * x.ndim)
    return parse(
        f"g ({declared({'x': x})}) => (float[{sizes}] y, int64[{sizes}] i) {{ y, i = MaxPool<{attributes}>(x) }}"
    )


@st.composite
def pools(draw):
    kernel = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    strides = [draw(st.integers(1, 4)) for _ in kernel]
    pads = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    sizes = [max(1, size - before) + draw(st.integers(0, 6)) for size, before in zip(kernel, pads, strict=False)]
    attributes = f"kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode={draw(st.integers(0, 1))}"
    return attributes, (draw(st.integers(1, 3)), draw(st.integers(1, 3)), *sizes)


@seeded
@given(pools())
def test_maxima_and_their_places_with_ties_and_special_values(case):
    attributes, shape = case
    x = np.random.default_rng(0).choice(SPECIAL, shape)
    compare(pool(attributes, x), {"x": x}, "MaxPoolWithIndices", rtol=0, atol=0)


def test_the_gradient_of_a_pool_large_enough_for_threads():
    arrays = {"w": np.maximum(normal(5, 23, 31, 33), 0)}
    node = "MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(w)"
    compare(with_gradients(node, arrays), arrays, "MaxPoolWithIndices")


@pytest.mark.parametrize("other", ["dilations=[2, 1]", "storage_order=1", 'auto_pad="SAME_LOWER"'])
def test_other_forms_stay_with_the_runtime(other):
    assert operators(opened(pool(f"kernel_shape=[2, 2], {other}", normal(1, 2, 5, 5)))) == ["MaxPool"]


def test_an_image_smaller_than_the_window_is_refused():
    x = normal(1, 2, 5, 2)
    with pytest.raises(Exception, match="smaller than its pool's window"):
        opened(pool("kernel_shape=[3, 3]", x)).run({"x": x})
