"""Runs in an environment with TensorFlow. Exports recurrent models, each with a batch and Keras's own gradients."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx

LAYERS = {
    "gru": lambda: [keras.layers.GRU(5)],
    "gru_reset_before": lambda: [keras.layers.GRU(5, reset_after=False, return_sequences=True), keras.layers.GRU(4)],
    "masked_bidirectional_gru": lambda: [keras.layers.Masking(), keras.layers.Bidirectional(keras.layers.GRU(5))],
    "lstm": lambda: [keras.layers.LSTM(5)],
    "simple_rnn": lambda: [keras.layers.SimpleRNN(5, go_backwards=True)],
}

folder, random = Path(sys.argv[1]), np.random.default_rng(0)
x, labels = random.standard_normal((4, 6, 3), np.float32), random.integers(3, size=4)
x[0, 4:] = x[2, 1:] = 0
for name, layers in LAYERS.items():
    model = keras.Sequential([keras.Input((None, 3)), *layers(), keras.layers.Dense(3, activation="softmax")])
    model.set_weights([0.5 * random.standard_normal(w.shape, np.float32) for w in model.get_weights()])
    signature = [tf.TensorSpec((None, None, 3), name="x")]
    tf2onnx.convert.from_function(tf.function(model), signature, output_path=folder / f"{name}.onnx")
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy()(labels, model(x))
    gradients = tape.gradient(loss, model.trainable_variables)
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        variable.assign_sub(0.5 * gradient)
    norm = tf.linalg.global_norm(gradients)
    np.savez(folder / f"{name}.npz", x=x, labels=labels, loss=loss, norm=norm, after=model(x))
