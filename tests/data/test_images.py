"""Images become the pixels that the model's own preprocessing gives."""

import json

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from PIL import Image

import ortclip
from tests.data.small import convolutional, read, reader_for, watched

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


def test_a_column_of_paths_or_bytes(tmp_path):
    model, photos = convolutional(tmp_path / "m.onnx"), folder(tmp_path, b=PICTURE.convert("L"))
    (listed := photos / "list.csv").write_text("file,label\nb/1.png,dog\na\\1.png,cat\n")
    stored = {"image": [(photos / name / "1.png").read_bytes() for name in "ba"], "label": ["dog", "cat"]}
    expected = read(model, photos)[0]["pixels"][::-1]
    for batch, task, _ in (read(model, listed, image="file"), read(model, stored)):
        assert_allclose(batch["pixels"], expected)
        assert (task.classes, batch["labels"].tolist()) == (["cat", "dog"], [1, 0])
    (photos / "a/1.png").write_text("damaged")
    with pytest.raises(ortclip.Error, match=r"list.csv: row 2 of the column 'file' .* is not a whole image"):
        read(model, listed, image="file")


SMALL = {"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}}


@pytest.mark.parametrize("kind", ["MobileViT", "PoolFormer", "Levit"])
def test_processors_with_steps_of_their_own(kind, tmp_path):
    (processor := getattr(transformers, f"{kind}ImageProcessorPil")(**SMALL)).save_pretrained(tmp_path)
    assert_allclose(
        read(convolutional(tmp_path / "m.onnx"), folder(tmp_path))[0]["pixels"][0], processor(PICTURE).pixel_values[0]
    )


def test_timms_older_layout_has_the_settings_at_the_top(tmp_path):
    timm = {"input_size": [3, 8, 8], "crop_pct": 1, "crop_mode": "squash", "mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", **timm}))
    squashed = np.asarray(PICTURE.resize((8, 8), Image.Resampling.BILINEAR)).transpose(2, 0, 1) / 255
    assert_allclose(
        read(convolutional(tmp_path / "m.onnx"), folder(tmp_path))[0]["pixels"][0], 4 * squashed - 2, atol=1e-5
    )


def test_ink_on_a_clear_ground_and_twelve_bits_stay_visible(tmp_path):
    ink, deep = np.eye(8, dtype=np.uint8), np.random.default_rng(0).integers(100, 4096, (8, 8), np.uint16)
    black, white = (Image.fromarray(np.dstack([np.full((8, 8, 3), x, np.uint8), 255 * ink])) for x in (0, 255))
    photos = folder(tmp_path, a=black, b=white, c=Image.fromarray(deep))
    batch, _, notes = read(convolutional(tmp_path / "m.onnx"), photos, image_mean=0, image_std=1)
    assert_allclose(batch["pixels"][:, 0], [1 - ink, ink, deep / 65535], atol=1e-6)
    assert "Transparent images" in notes and "16 bits" in notes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/cat train/dog dev/cat dev/dog", "'dev', 'train', not classes"),
        ("training_set/cat test_set/cat", "not classes"),
        ("cat/train cat/test dog/train dog/test", "'test', 'train', not classes"),
        ("train test", "not classes"),
        ("images masks", "images and their masks"),
        ("img label", "images and their masks"),
        ("cat dog test", "'test', not classes"),
        ("car train", None),
        ("invalid valid", None),
        ("a b bullet_train c d e face_masks test_tube", None),
        ("with_mask without_mask", None),
    ],
)
def test_splits_and_masks_are_no_classes(folders, message, tmp_path):
    for name in folders.split():
        (tmp_path / "photos" / name).mkdir(parents=True)
        PICTURE.save(tmp_path / "photos" / name / "1.png")
    model = convolutional(tmp_path / "m.onnx")
    if message is None:
        assert read(model, tmp_path / "photos")[1].classes == folders.split()
    else:
        with pytest.raises(ortclip.Error, match=message):
            read(model, tmp_path / "photos")


def test_resuming_on_other_pictures_of_the_same_size_is_refused(tmp_path):
    model, photos, saved = convolutional(tmp_path / "m.onnx"), folder(tmp_path), tmp_path / "run.safetensors"
    PICTURE.save(photos / "a/2.bmp")
    watched(model, photos, checkpoint=saved)
    PICTURE.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(photos / "a/2.bmp")
    with pytest.raises(ortclip.Error, match="cannot be resumed: the checksum"):
        watched(model, photos, checkpoint=saved, steps=4, resume=True)


def test_a_run_of_an_earlier_release_knows_its_pictures(tmp_path):
    """The number is what commit e6553dd recorded for these files."""
    for name in "ab":
        (tmp_path / name).mkdir()
        PICTURE.save(tmp_path / name / "1.bmp")
    assert reader_for(convolutional(tmp_path / "m.onnx")).read(tmp_path).earlier_checksum == 3041475632
