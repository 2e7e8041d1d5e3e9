"""Models from scikit-learn's converter, and in the style of the Keras converter."""

import warnings

import numpy as np
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import ortclip
from tests.models.following import exported, follow_freely, interface
from tests.support import infer, normal, parse

X = normal(64, 5)


def barely_fitted(estimator, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return estimator.fit(X, y)


def train(model, labels, **options):
    step = ortclip.transform(model, optimizer=ortclip.Adam(lr=0.05), **options)
    trainer = ortclip.Trainer(step, "cpu")
    return step, trainer, [trainer.step({"X": X, "labels": labels}).loss for _ in range(60)]


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2], ["ant", "bee", "cat"], [3, 7]])
def test_a_scikit_learn_classifier(classes, zipmap, tmp_path):
    positions = X[:, : len(classes)].argmax(1)
    y, mlp = np.array(classes)[positions], MLPClassifier((8,), max_iter=2, random_state=0)
    estimator = barely_fitted(make_pipeline(StandardScaler(), mlp), y)
    model = to_onnx(estimator, X, options={id(mlp): {"zipmap": zipmap}})

    step, trainer, losses = train(model, positions)

    assert losses[0] == pytest.approx(log_loss(y, estimator.predict_proba(X)), rel=1e-4)
    assert len(step.parameters) == 4
    assert any("Labels are positions" in note for note in step.notes) == (classes[0] != 0)
    assert trainer.evaluate([{"X": X, "labels": positions}]).loss < 0.1
    tuned = exported(trainer, tmp_path)
    assert interface(tuned) == interface(model)
    assert (infer(tuned, X=X)[model.graph.output[0].name] == y).mean() > 0.95


def test_a_scikit_learn_regressor(tmp_path):
    y = X[:, 0] - 2 * X[:, 1]
    estimator = barely_fitted(MLPRegressor(hidden_layer_sizes=(8,), max_iter=2, random_state=0), y)
    _, trainer, losses = train(to_onnx(estimator, X), y[:, None])
    assert losses[0] == pytest.approx(np.mean((estimator.predict(X) - y) ** 2), rel=1e-4)
    assert np.mean((infer(exported(trainer, tmp_path), X=X)["variable"].ravel() - y) ** 2) < 0.05 * losses[0]


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv2d(2, 3, 3), nn.Linear(12, 3), nn.Linear(3, 3)
        self.norm, self.mean, self.scale = nn.BatchNorm2d(3).eval(), torch.randn(2), 1 + torch.rand(2)
        for layer in (self.conv, self.hidden, self.head):
            nn.init.zeros_(layer.bias)  # as Keras does

    def forward(self, image):
        x = self.norm(self.conv(((image - self.mean) * self.scale).permute(0, 3, 1, 2))).relu()
        return self.head(self.hidden(x.permute(0, 2, 3, 1).flatten(1)).tanh())


def test_a_keras_style_model():
    """Channels last, MatMul plus Add, a final Softmax, and one tensor for all that were equal."""
    torch.manual_seed(0)
    module = ChannelsLast()
    arrays = {
        "model/normalization/sub/y:0": module.mean.reshape(1, 1, 1, 2),
        "ConstantFolding/model/normalization/truediv_recip:0": module.scale.reshape(1, 1, 1, 2),
        "model/conv2d/Conv2D/ReadVariableOp:0": module.conv.weight,
        "model/dense/MatMul/ReadVariableOp:0": module.hidden.weight.T,
        "model/dense_1/MatMul/ReadVariableOp:0": module.head.weight.T,
        "model/dense_1/BiasAdd/ReadVariableOp:0": torch.zeros(3),
        "model/batch_normalization/ReadVariableOp:0": torch.ones(3),
        "const_fold_opt__9": torch.tensor([-1, 12]),
    }
    mean, scale, kernel, hidden, head, zeros, ones, shape = (f'"{name}"' for name in arrays)
    model = parse(
        f"""model (float[unk__1, 4, 4, 2] image) => (float[unk__2, 3] dense_1) {{
            centred = Sub(image, {mean})
            scaled = Mul(centred, {scale})
            first = Transpose<perm=[0, 3, 1, 2]>(scaled)
            convolved = Conv(first, {kernel}, {zeros})
            normalized = BatchNormalization(convolved, {ones}, {zeros}, {zeros}, {ones})
            active = Relu(normalized)
            last = Transpose<perm=[0, 2, 3, 1]>(active)
            flat = Reshape(last, {shape})
            product = MatMul(flat, {hidden})
            dense = Add(product, {zeros})
            squashed = Tanh(dense)
            product_1 = MatMul(squashed, {head})
            logits = Add(product_1, {zeros})
            dense_1 = Softmax(logits)
        }}""",
        opset=15,
        **{name: array.detach().numpy() for name, array in arrays.items()},
    )
    model.producer_name = "tf2onnx"
    step, _ = follow_freely(module, model, lambda rows: {"image": torch.randn(rows, 4, 4, 2)})
    assert len(step.parameters) == len(list(module.parameters()))
