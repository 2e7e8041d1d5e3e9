"""Teaches a published text recogniser a style that it reads badly: hollow letters that lean backwards, struck through.

The model is PaddleOCR's PP-OCRv4, as the package rapidocr_onnxruntime ships it.
Needs: pip install pillow, and pip install --no-deps rapidocr_onnxruntime. Usage: python examples/ocr_ctc.py [STEPS]
"""

import importlib.metadata
import itertools
import re
import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFont

import ortclip

HEIGHT, WIDTH, LONGEST, ROWS = 48, 160, 8, 8
FONT = ImageFont.load_default(30)
random = np.random.default_rng(0)


def drawn(word):
    picture = Image.new("L", (WIDTH, HEIGHT), 255)
    pen = ImageDraw.Draw(picture)
    pen.text(random.integers(4, 10, 2).tolist(), word, 255, FONT, stroke_width=1, stroke_fill=0)
    pen.line([0, random.integers(20, 32), WIDTH, random.integers(20, 32)], 0, 2)
    leaning = picture.transform(picture.size, Image.AFFINE, (1, -0.6, 12, 0, 1, 0), Image.BILINEAR, fillcolor=255)
    return np.tile(np.asarray(leaning, np.float32) / 127.5 - 1, (3, 1, 1))


def alphabet_of(model):
    """The blank comes first, and the space last."""
    listed = onnxruntime.InferenceSession(model).get_modelmeta().custom_metadata_map["character"]
    return ["", *listed.splitlines(), " "]


def share_read_rightly(model, pictures, words):
    """By a model's file, without ortclip."""
    [scores], alphabet = onnxruntime.InferenceSession(model).run(None, {"x": pictures}), alphabet_of(model)
    read = ["".join(alphabet[index] for index, _ in itertools.groupby(row)) for row in scores.argmax(-1)]
    return np.mean(np.equal(read, words))


def main(steps=30):
    package = importlib.metadata.distribution("rapidocr_onnxruntime")
    model = package.locate_file("rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
    alphabet = alphabet_of(model)
    words = random.permutation(sorted(set(re.findall(rf"\b[a-z]{{4,{LONGEST}}}\b", " ".join(topics.values())))))
    held_out, training = words[:100], words[100:]

    trainer = ortclip.Trainer(ortclip.transform(model, loss="ctc", optimizer=ortclip.AdamW(lr=1e-4)))
    for step in range(steps):
        chosen = random.choice(training, ROWS)
        labels = [[*map(alphabet.index, word), *[-100] * (LONGEST - len(word))] for word in chosen]
        report = trainer.step({"x": np.stack([*map(drawn, chosen)]), "labels": np.array(labels)})
        print(f"step {step}: loss {report.loss:.3f}", file=sys.stderr)

    pictures = np.stack([*map(drawn, held_out)])
    with tempfile.TemporaryDirectory() as folder:
        trainer.export(tuned := f"{folder}/tuned.onnx")
        return [share_read_rightly(file, pictures, held_out) for file in (model, tuned)]


if __name__ == "__main__":
    print("Held-out lines read rightly: {:.0%} before, {:.0%} after".format(*main(*map(int, sys.argv[1:]))))
