"""Convolutions, MaxPool and BatchNorm as generated kernels, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortclip
from ortclip.backends.gpu.fuse import planned
from tests.backends.gpu.test_kernels import assert_same, gradients_of, tensors
from tests.support import normal, parse, relative_error

pytestmark = pytest.mark.usefixtures("cuda")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def through(nodes, function, image, arrays, *, any_size=False, **options):
    """The gradients of the weights, and of a gain in front that shows the input's."""
    arrays, x = {"gain": 1 + normal(*image[1:], seed=7, scale=0.1), **arrays}, normal(*image)
    if any_size:
        arrays["gain"] = arrays["gain"][(slice(None), *[slice(1)] * (len(image) - 2))]
    w = tensors(arrays)
    y = function(torch.tensor(x).double() * w["gain"], w)
    sizes = ", ".join(["batch", str(image[1]), *("def"[: len(image) - 2] if any_size else map(str, image[2:]))])
    graph = f"g (float[{sizes}] x) => (float[{', '.join('?' * y.ndim)}] y) {{ h = Mul(x, gain)  {nodes} }}"
    model, labels = parse(graph, **arrays), normal(*y.shape, seed=1)
    actual = gradients_of(model, {"x": x, "labels": labels}, loss="mse", **options)
    return model, actual, F.mse_loss(y, torch.tensor(labels).double()), w


def window(rank, stride=1, dilation=1, padding=0, **_):
    strides, dilations, pads = (np.broadcast_to(x, rank).tolist() for x in (stride, dilation, padding))
    return f"strides={strides}, dilations={dilations}, pads={pads * 2}"


def left_to_runtime(model, **options):
    primitives, regions, _ = planned(
        ortclip.transform(model, loss="mse", train="*", **options).model, carries_state=True
    )
    needed = {node for region in regions for x in region.inputs if (node := x.producer())}
    return {node.op_type for node in needed} & {"Conv", "ConvTranspose", "MaxPool", "ScatterElements"}, primitives


CONVOLUTIONS = [
    ((2, 3, 9, 8), (6, 3, 3, 3), {"stride": 2, "padding": 1}),
    ((2, 4, 7, 6), (4, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 4}),
    slow((3, 5, 19, 17), (70, 5, 3, 5), {"stride": (2, 1), "padding": (1, 2)}),
    slow((2, 16, 6, 6), (24, 16, 1, 1), {}),
    slow((2, 8, 7, 6), (5, 8, 1, 1), {"stride": 2}),
    slow((2, 8, 4, 4), (5, 8, 1, 1), {"padding": 1}),
    slow((2, 3, 9, 8), (5, 3, 4, 4), {"stride": 4}),
    slow((2, 8, 3, 3), (5, 8, 3, 3), {}),
    slow((2, 1, 12, 12), (6, 1, 5, 5), {"padding": 2}),
    slow((2, 6, 40), (4, 3, 3), {"dilation": 3, "groups": 2}),
    slow((2, 2, 41), (4, 2, 4), {"dilation": 2, "stride": 4, "padding": 5}),
    slow((2, 1, 200), (3, 1, 70), {"stride": 9}),
    slow((20, 4, 9, 9), (8, 1, 3, 3), {"padding": 1, "groups": 4}),
    slow((6, 8, 20, 20), (8, 8, 3, 3), {"padding": 1}),
    slow((2, 2, 5, 6, 7), (3, 2, 2, 3, 2), {"stride": (2, 2, 3), "padding": (0, 1, 1)}),
]


@pytest.mark.parametrize(("image", "kernel", "settings"), CONVOLUTIONS)
@pytest.mark.parametrize("any_size", [False, slow(True)])
def test_a_convolution(image, kernel, settings, any_size):
    rank, arrays = len(image) - 2, {"w": normal(*kernel, scale=0.2), "b": normal(kernel[0], seed=2)}
    node = f"y = Conv<{window(rank, **settings)}, group={settings.get('groups', 1)}>(h, w, b)"
    conv = getattr(F, f"conv{rank}d")
    model, *results = through(node, lambda x, w: conv(x, w["w"], w["b"], **settings), image, arrays, any_size=any_size)
    assert_same(*results)
    assert any_size or not left_to_runtime(model)[0]


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        slow((2, 6, 5, 4), (6, 3, 2, 2), {"stride": 2}),
        slow((2, 6, 5, 4), (6, 2, 4, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
        slow((2, 4, 9), (4, 1, 2), {"stride": 5, "dilation": 2, "groups": 4}),
    ],
)
def test_a_transposed_convolution(image, kernel, settings):
    rank, group = len(image) - 2, settings.get("groups", 1)
    arrays = {"w": normal(*kernel, scale=0.2), "b": normal(kernel[1] * group, seed=2)}
    extra = f"group={group}, output_padding={[settings.get('output_padding', 0)] * rank}"
    node, conv = (
        f"y = ConvTranspose<{window(rank, **settings)}, {extra}>(h, w, b)",
        getattr(F, f"conv_transpose{rank}d"),
    )
    model, *results = through(node, lambda x, w: conv(x, w["w"], w["b"], **settings), image, arrays)
    assert_same(*results)
    assert not left_to_runtime(model)[0]


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((2, 3, 9, 8), 3, {"stride": 2, "padding": 1}),
        slow((2, 3, 7, 7), 2, {"stride": 2}),
        slow((2, 3, 8, 7), 3, {"stride": 2, "ceil_mode": True}),
        slow((2, 3, 6, 6), 5, {"stride": 1, "padding": 2}),
        slow((2, 3, 20), 3, {"stride": 4, "padding": 1, "dilation": 2}),
    ],
)
def test_max_pool_gives_a_tie_to_its_first_element(image, kernel, settings):
    """Most values are clipped to the same number, which a second gain then tells apart again."""
    rank, arrays = len(image) - 2, {"second": np.ones(image[1:], np.float32)}
    attributes = f"{window(rank, **settings)}, kernel_shape={[kernel] * rank}, ceil_mode={int('ceil_mode' in settings)}"
    nodes = f"""top = Constant<value_float=-0.5>()  low = Min(h, top)  tied = Mul(low, second)
        y = MaxPool<{attributes}>(tied)"""

    def pool(x, w):
        return getattr(F, f"max_pool{rank}d")(x.clamp(max=-0.5) * w["second"], kernel, **settings)

    model, *results = through(nodes, pool, image, arrays)
    assert_same(*results)
    assert not left_to_runtime(model)[0]


@pytest.mark.parametrize("convolves", [True, slow(False)])
def test_batch_norm_in_one_pass_keeps_a_small_variance_beside_a_large_mean(convolves):
    """A sum of squares less the squared sum would lose all its digits here."""
    image = (5, 3, 13, 11) if convolves else (3, 2, 110, 110)
    channels = image[1]
    arrays = {"scale": normal(channels, seed=3), "shift": normal(channels, seed=4)}
    arrays |= {"w": np.eye(channels, dtype=np.float32)[..., None, None]} if convolves else {}
    nodes = f"""offset = Constant<value_float=3000.0>()  c = {"Conv(h, w)" if convolves else "Identity(h)"}
        far = Add(c, offset)  y, m, v = BatchNormalization<training_mode=1>(far, scale, shift, mean, variance)"""
    statistics = "mean = Constant<value_floats={0}>()  variance = Constant<value_floats={0}>()".format([1.0] * channels)

    def normalised(x, w):
        return F.batch_norm(F.conv2d(x, w["w"]) if convolves else x, None, None, w["scale"], w["shift"], True)

    model, (loss, gradients), expected, w = through(statistics + nodes, normalised, image, arrays)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert max(relative_error(gradients[name], x.grad) for name, x in w.items()) < 2e-3  # 3000 has steps of 2.4e-4
    assert any(call.attributes.get("centred") for call in left_to_runtime(model)[1].trace.calls)


def test_the_squared_distances_of_no_rows_sum_to_zero():
    graph = """g (float[n, 20, 3] x, bool[n] chosen) => (float y) <int64[2] axes = {0, 1}> {
        h = Mul(x, gain)  rows = Compress<axis=0>(h, chosen)  mean = ReduceMean(rows, axes)  centred = Sub(rows, mean)
        squares = Mul(centred, centred)  spread = ReduceSum(squares, axes)  y = ReduceSum<keepdims=0>(spread)
    }"""
    batch = {"x": normal(2, 20, 3), "chosen": np.zeros(2, bool)}
    assert gradients_of(parse(graph, gain=normal(3)), batch, loss="y")[0] == 0


@pytest.mark.parametrize(("precision", "half"), [("bf16", ml_dtypes.bfloat16), slow("fp16", np.float16)])
def test_a_16_bit_convolution_rounds_its_operands_and_its_result(precision, half):
    arrays, x = {"w": normal(8, 8, 3, 3)}, normal(2, 8, 5, 5, seed=1)
    graph = "g (float[n, 8, 5, 5] x) => (float y) { c = Conv(x, w)  y = ReduceSum<keepdims=0>(c) }"

    def rounded(a):
        return torch.tensor(np.asarray(a).astype(half).astype(np.float64))

    model, expected = parse(graph, **arrays), rounded(F.conv2d(rounded(x), rounded(arrays["w"]))).sum().item()
    assert gradients_of(model, {"x": x}, loss="y", precision=precision)[0] == pytest.approx(expected, rel=1e-6)
    on_cpu = ortclip.Trainer(ortclip.transform(model, loss="y", precision=precision), "cpu")
    assert on_cpu.step({"x": x}).loss == pytest.approx(expected, rel=1e-6)
    matmuls = [call for call in left_to_runtime(model, precision=precision)[1].trace.calls if "Gemm" in call.operator]
    assert {call.inputs[0].dtype.numpy() for call in matmuls} == {np.dtype(half)}


@pytest.mark.parametrize("kept", ["Relu", "exact"])
def test_a_relu_is_not_rounded_where_float32_is_asked_for(kept):
    """One convolution takes it in 16 bits, but the other reader is meant to see all its digits."""
    reader = "Conv(r, one)" if kept == "exact" else "Neg(r)"
    graph = f"""g (float[n, 1, 1, 1] x) => (float y) {{
        h = Mul(x, gain)  r = Relu(h)  c = Conv(r, zero)  [exact] d = {reader}
        both = Add(c, d)  y = ReduceL1<keepdims=0>(both)
    }}"""
    one = np.ones((1, 1, 1, 1), np.float32)
    model = parse(graph, gain=one, zero=0 * one, **({"one": one} if kept == "exact" else {}))
    loss, _ = gradients_of(model, {"x": 1.001 * one}, loss="y", precision="bf16", keep_fp32=kept)
    assert loss == pytest.approx(1.001, rel=1e-6)
