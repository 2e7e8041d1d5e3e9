import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cpu.comparison import compare, opened, seeded, with_gradients
from tests.support import normal, parse


@st.composite
def convolutions(draw):
    rank, groups, transposed = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3])), draw(st.booleans())

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, strides, dilations, pads = per_axis(1, 3), per_axis(1, 3), per_axis(1, 2), per_axis(0, 2, 2 * rank)
    batch, inputs, outputs = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 3, 17])),
        draw(st.sampled_from([1, 9, 35])),
    )
    attributes = f"group={groups}, strides={strides}, dilations={dilations}, pads={pads}"
    if transposed:
        attributes += f", output_padding={[draw(st.integers(0, stride - 1)) for stride in strides]}"
    w = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    arrays = {
        "x": normal(batch, groups * inputs, *per_axis(5, 8)),
        "w": normal(*w, *kernel, seed=1, scale=0.1),
        "b": normal(groups * outputs, seed=2),
    }
    return f"{'ConvTranspose' if transposed else 'Conv'}<{attributes}>(x, w, b)", arrays


@seeded
@given(convolutions())
def test_convolutions_and_their_gradients(case):
    compare(with_gradients(*case), case[1], "Convolution")


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(1, 1, 1), (1, 1, 2), (1, 3, 2), (2, 4, 1), (4, 2, 3)])
def test_depthwise_convolutions_large_enough_for_threads_and_long_sums(operator, inputs, outputs, stride):
    w = (19 * outputs, inputs) if operator == "Conv" else (19 * inputs, outputs)
    arrays = {
        "x": normal(11, 19 * inputs, 37, 34),
        "w": normal(*w, 3, 5, seed=1, scale=0.1),
        "b": normal(19 * outputs, seed=2),
    }
    node = f"{operator}<group=19, strides=[{stride}, {stride}], pads=[1, 2, 0, 2]>(x, w, b)"
    assert not {"Conv", "ConvTranspose"} & set(compare(with_gradients(node, arrays), arrays, "Convolution"))


def test_a_convolution_large_enough_for_threads_and_blocks():
    arrays = {"x": normal(5, 37, 19, 21), "w": normal(41, 37, 3, 3, seed=1, scale=0.05)}
    compare(with_gradients("Conv<pads=[1, 1, 1, 1]>(x, w)", arrays), arrays, "Convolution")


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_convolution_passes_on_inf_and_nan_and_takes_an_empty_batch(rows, groups):
    x = normal(rows, 2, 9, 9)
    x[:1, 0, 0, 0], x[1:, 1, 5, 5] = np.inf, np.nan
    w, image = normal(6, 2 // groups, 2, 2), "float[?, ?, ?, ?]"
    model = parse(f"g ({image} x, float{list(w.shape)} w) => ({image} y) {{ y = Conv<group={groups}>(x, w) }}")
    compare(model, {"x": x, "w": w}, "Convolution")
    fused = opened(model)
    for wrong in (normal(1, 3, 9, 9), normal(1, 2, 1, 9)):
        with pytest.raises(Exception, match="ortclip: an input"):
            fused.runtime.run(None, {"x": wrong, "w": w}, fused.run_options)
