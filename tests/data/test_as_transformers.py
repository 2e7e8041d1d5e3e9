"""The first batch is transformers' own, for every tokenizer and image processor that can be had."""

import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import ortclip
from tests.data.small import convolutional, model_for, read
from tests.data.test_images import PICTURE, folder

pytestmark = pytest.mark.slow

TEXTS = [" Héllo,  wörld!\n", "a", "The tide at Brest is 7.25 m high; 漢字 and 🌊 too. " * 2, "calm sea"]
PUBLISHED = """
    Xenova/all-MiniLM-L6-v2 HuggingFaceTB/SmolLM2-135M-Instruct distilbert/distilgpt2 google-t5/t5-small
    google-bert/bert-base-cased FacebookAI/roberta-base sentence-transformers/all-mpnet-base-v2
"""


def assert_tokens_are_theirs(tokenizer, place):
    model = model_for(tokenizer, place, decoder=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    for sides in ([TEXTS], [TEXTS, TEXTS[::-1]]):
        expected = tokenizer(*sides, padding=True, truncation=True, max_length=21)
        data = dict(zip("ab", sides, strict=False)) | {"label": [0, 1, 0, 1]}
        batch = read(model, data, text=list("ab")[: len(sides)], max_length=21)[0]
        assert {name: batch[name].tolist() for name in expected} == dict(expected)


@pytest.mark.parametrize("name", PUBLISHED.split())
def test_published_tokenizers(name, tmp_path):
    assert_tokens_are_theirs(transformers.AutoTokenizer.from_pretrained(name), tmp_path)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-cased", "google-t5/t5-small"])
def test_words_are_aligned_as_by_published_tokenizers(name, tmp_path):
    model, words = (
        model_for(transformers.AutoTokenizer.from_pretrained(name), tmp_path, decoder=False),
        TEXTS[2].split(),
    )
    expected = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)(words, is_split_into_words=True)
    batch = read(model, {"tokens": [words], "tags": [["B-X"] + ["O"] * (len(words) - 1)]})[0]
    assert batch["input_ids"][0].tolist() == expected.input_ids
    assert np.flatnonzero(batch["word_starts"]).tolist() == [
        expected.word_to_tokens(x).start for x in range(len(words))
    ]


def test_every_class_of_tokenizer(tmp_path, record_property):
    """Each gets a vocabulary of letters. One that transformers cannot itself build, save and use is left out."""
    letters = sorted({*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "▁", "<unk>", "[UNK]", "<s>", "</s>"})
    compared = []
    for name in sorted(filter(None, set(TOKENIZER_MAPPING_NAMES.values()))):
        for vocab in ({x: i for i, x in enumerate(letters)}, [(x, -1.0) for x in letters], None):
            try:
                getattr(transformers, name)(**({"vocab": vocab} if vocab else {})).save_pretrained(tmp_path / name)
                tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
                assert all(tokenizer(TEXTS, add_special_tokens=False).input_ids) and tokenizer(TEXTS, TEXTS)
                assert len(set(tokenizer(TEXTS[2]).input_ids)) > 8
            except Exception:
                continue
            assert_tokens_are_theirs(tokenizer, tmp_path / name)
            compared.append(name)
            break
    record_property("tokenizers", len(compared))
    assert len(compared) > 30


def test_every_class_of_image_processor(tmp_path, record_property):
    """One that gives an image another shape than 3 planes of a fixed size is refused."""
    names = {backends.get("pil") for backends in IMAGE_PROCESSOR_MAPPING_NAMES.values()}
    model, photos = convolutional(tmp_path / "m.onnx", "batch, 3, height, width"), folder(tmp_path)
    compared, refused = [], []
    for name in sorted(filter(None, names)):
        try:
            getattr(transformers, name)().save_pretrained(tmp_path)
            processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
            upright = PICTURE.transpose(Image.Transpose.ROTATE_90)
            expected, other = (np.asarray(processor(x)["pixel_values"][0]) for x in (PICTURE, upright))
        except Exception:
            continue
        if expected.shape == other.shape and expected.shape[:-2] == (3,):
            np.testing.assert_allclose(read(model, photos)[0]["pixels"][0], expected, atol=1e-6, err_msg=name)
            compared.append(name)
        else:
            with pytest.raises(ortclip.Error, match="image settings"):
                read(model, photos)
            refused.append(name)
    record_property("image processors", f"{len(compared)} equal, {len(refused)} refused")
    assert len(compared) > 30


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_published_image_processors(name, tmp_path):
    from huggingface_hub import snapshot_download

    snapshot_download(name, allow_patterns="*config.json", local_dir=tmp_path)
    expected = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(PICTURE).pixel_values[0]
    pixels = read(convolutional(tmp_path / "m.onnx", "batch, 3, height, width"), folder(tmp_path))[0]["pixels"]
    np.testing.assert_array_equal(pixels[0], expected)
