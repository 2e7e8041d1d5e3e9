"""The options that say how a user's own files are read."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ortclip.errors import Error
from ortclip.files import PathLike, as_path
from ortclip.options import Options, option

# The columns that are found without an option.
USUAL_COLUMNS = {"label", "labels", "text", "messages", "conversations", "prompt", "input_ids", "audio"}
# The options that name what a model reads, and those that only images have.
COLUMN_OPTIONS = ("text", "messages", "audio", "image")
IMAGE_OPTIONS = ("image_size", "image_mean", "image_std")
# The names under which other trainers are told what counts in the loss.
LOSS_MASK = re.compile(r"(loss|labels?|completion|response|assistant(_tokens)?)_masks?|(loss|sample)_weights?")


@dataclass
class DataOptions(Options):
    label: str | None = option(None, "The column to predict. Default: label or labels.", section="Tables and texts")
    text: Sequence[str] = option((), "The column of text or of words. Give two for pairs, three for triplets.")
    messages: str | None = option(None, "The column of chats. Default: messages or conversations.")
    audio: str | None = option(None, "The column of clips: their paths or bytes. Default: audio.")
    image: str | None = option(None, "The column of images, likewise. Default: image.")
    features: Sequence[str] = option((), "A column of numbers. Default: all but the label.", flag="feature")
    classes: Sequence[str] = option((), "Each class, in order. Default: the labels, sorted.", flag="class")
    separator: str | None = option(None, "Between cells: a character, or tab. Default: detected.")
    decimal: str | None = option(None, "The decimal mark, if the numbers do not show it.", choices=(".", ","))
    encoding: str | None = option(None, "Default: UTF-8.")
    tokenizer: PathLike | None = option(None, "Its folder or hub name. Default: beside the model.")
    max_length: int | None = option(None, "In tokens. Default: the model's limit, up to 1024.", least=1)
    language: str | None = option(None, "Of Whisper's transcripts, such as de. Default: English.")
    image_size: int | None = option(None, "The side. Default: the model's own, or 224.", section="Images", least=1)
    image_mean: Sequence[float] | None = option(None, "R,G,B or one number. Default: the model's own, or ImageNet's.")
    image_std: Sequence[float] | None = option(None, "Likewise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tokenizer = self.tokenizer and as_path(self.tokenizer)
        if sum(bool(getattr(self, name)) for name in (*COLUMN_OPTIONS, "features")) > 1:
            raise Error("Give only one of text, messages, audio, image and features: each says what the model reads.")

    @property
    def columns(self) -> list[str]:
        """Those that the user named."""
        return [
            name for name in (*self.text, self.messages, self.audio, self.image, *self.features, self.label) if name
        ]


@contextmanager
def data_extra() -> Iterator[None]:
    """Around imports of the libraries that the core does without."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f'This needs {error.name}. In ortclip\'s folder, run: pip install ".[data]"') from error


def transformers() -> Any:
    """The library, which takes a second to load, and so only texts and images do."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    with data_extra():
        import transformers
    return transformers
