"""Images become the pixels that the model's own preprocessing gives."""

import json

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from PIL import Image

import ortclip
from tests.data.small import convolutional, read

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(31, 45, 3), dtype=np.uint8))


def folder(root, **images):
    for name, image in {"a": PICTURE, "b": PICTURE, **images}.items():
        (root / "photos" / name).mkdir(parents=True)
        image.save(root / "photos" / name / "1.png", exif=image.getexif())
    return root / "photos"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 8, "width": 8}}),
        ("ConvNext", {"size": {"shortest_edge": 8}, "crop_pct": 0.7}),
        ("CLIP", {"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}}),
        ("ViT", {"size": {"height": 8, "width": 8}, "do_normalize": False, "do_rescale": False}),
    ],
)
@pytest.mark.parametrize("shape", ["batch, 3, height, width", "batch, 8, 8, 3"])
def test_the_pixels_are_those_of_transformers(kind, settings, shape, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    pixels = read(convolutional(tmp_path / "m.onnx", shape), folder(tmp_path))[0]["pixels"][0]
    expected = processor(PICTURE, return_tensors="np").pixel_values[0]
    assert_allclose(pixels, expected.transpose(1, 2, 0) if shape.endswith(", 3") else expected, atol=1e-5)


def test_the_settings_of_timm_and_those_of_the_user(tmp_path):
    timm = {"input_size": [3, 8, 8], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm}))
    model, photos = convolutional(tmp_path / "m.onnx"), folder(tmp_path)
    middle = np.asarray(PICTURE.resize((14, 10), Image.Resampling.BICUBIC))[1:9, 3:11].transpose(2, 0, 1) / 255
    assert_allclose(read(model, photos)[0]["pixels"][0], (middle - 0.5) / 0.25, atol=1e-5)
    assert_allclose(read(model, photos, image_mean=0, image_std=1)[0]["pixels"][0], middle, atol=1e-6)


def test_rotation_depth_and_stray_files(tmp_path):
    sideways, gray = PICTURE.transpose(Image.Transpose.ROTATE_90), PICTURE.convert("L")
    sideways.getexif()[0x0112] = 6
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    photos = folder(tmp_path, b=sideways, c=gray, d=deep, e=PICTURE.convert("RGBA"))
    for stray in ("a/Thumbs.db", "a/._1.png", "notes.txt", "__MACOSX/a/1.png", ".cache/1.png", "empty/.DS_Store"):
        (photos / stray).parent.mkdir(parents=True, exist_ok=True)
        (photos / stray).write_text("stray")
    (photos / "a/loop").symlink_to(photos)
    batch, task, notes = read(convolutional(tmp_path / "m.onnx"), photos)
    assert (task.classes, task.head) == (list("abcde"), 5)
    assert_allclose(batch["pixels"][[1, 3, 4]], batch["pixels"][[0, 2, 0]])
    assert "'a/Thumbs.db', 'notes.txt'" in notes


def test_what_cannot_be_read_is_refused_before_training(tmp_path):
    model, photos = convolutional(tmp_path / "m.onnx"), folder(tmp_path)
    PICTURE.save(cut := photos / "a/2.jpg")
    cut.write_bytes(cut.read_bytes()[:-300])
    with pytest.raises(ortclip.Error, match=r"2.jpg: is not a whole image"):
        read(model, photos)
    cut.write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(ortclip.Error, match=r"2.jpg: has more than 67,108,864 pixels"):
        read(model, photos)
    (tmp_path / "all").mkdir()
    photos.rename(tmp_path / "all/train")
    with pytest.raises(ortclip.Error, match="holds 'train', not classes"):
        read(model, tmp_path / "all")
