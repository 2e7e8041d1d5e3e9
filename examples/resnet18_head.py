"""Gives an ImageNet ResNet-18 a new head, and fine-tunes it with the last stage on handwritten digits.

Needs torch, huggingface_hub and scikit-learn, for the export and the data only.
Usage: python examples/resnet18_head.py [FOLDER]
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits
from torch import nn

import ortclip

SIZE, ROWS, EPOCHS = 64, 32, 2
folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
original, tuned = folder / "resnet18.onnx", folder / "resnet18.tuned.onnx"


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


# The same as timm.create_model("resnet18.a1_in1k", pretrained=True), which would need torchvision too.
layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
for stage, width in enumerate((64, 128, 256, 512), 1):
    layers[f"layer{stage}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
model = nn.Sequential(layers).eval()
model.load_state_dict(safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
example, sizes = (torch.zeros(2, 3, SIZE, SIZE),), [{0: "batch"}]
# optimize=False keeps BatchNorm apart from the convolutions.
torch.onnx.export(model, example, original, input_names=["image"], dynamic_shapes=sizes, optimize=False, verbose=False)

digits, random = load_digits(), np.random.default_rng(0)
gray = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
images = ((nn.functional.interpolate(gray, SIZE, mode="bilinear") - 0.45) / 0.225).expand(-1, 3, -1, -1).numpy()
held_out, training = np.split(random.permutation(len(images)), [357])


def accuracy(path):
    """Of a model's file on the held-out digits, without ortclip."""
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"image": images[held_out]})
    return (logits.argmax(1) == digits.target[held_out]).mean()


step = ortclip.transform(
    original,
    loss="cross_entropy",
    head=ortclip.Head(10),
    train=["layer4.*"],
    optimizer=ortclip.AdamW(lr=1e-3),
    schedule=ortclip.Schedule("cosine", total=EPOCHS * len(training) // ROWS),
)
print(*step.notes, sep="\n")
step.export(tuned)
print(f"Held-out accuracy before: {accuracy(tuned):.3f}")
trainer = ortclip.Trainer(step)
for _ in range(EPOCHS):
    for rows in random.permutation(training).reshape(-1, ROWS):
        trainer.step({"image": images[rows], "labels": digits.target[rows]})
trainer.export(tuned)
print(f"Held-out accuracy after: {accuracy(tuned):.3f}")
