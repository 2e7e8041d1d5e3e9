"""The options that say how a user's own files are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypedDict

from ortclip import validate
from ortclip.errors import Error
from ortclip.files import PathLike, as_path


class ReadingOptions(TypedDict, total=False):
    """docs/data.md describes each."""

    label: str | None
    text: str | Sequence[str] | None
    messages: str | None
    features: Sequence[str] | None
    classes: Sequence[str] | None
    separator: str | None
    decimal: str | None
    encoding: str | None
    tokenizer: PathLike | None
    max_length: int | None
    image_size: int | None
    image_mean: Sequence[float] | None
    image_std: Sequence[float] | None


@dataclass
class DataOptions:
    label: str | None = None
    text: Sequence[str] = ()
    messages: str | None = None
    features: Sequence[str] = ()
    classes: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    tokenizer: PathLike | None = None
    max_length: int | None = None
    image_size: int | None = None
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in ("text", "features", "classes"):
            setattr(self, name, validate.strings(name, getattr(self, name)))
        for name, value in vars(self).items():
            if value is not None and name in ("label", "messages", "separator", "encoding"):
                validate.instance(name, value, str)
            if value is not None and name in ("max_length", "image_size"):
                validate.integer(name, value, least=1)
            if value is not None and name in ("image_mean", "image_std"):
                numbers = value if isinstance(value, list | tuple) else [value]
                setattr(self, name, [validate.number(name, number) for number in numbers])
        validate.choice("decimal", self.decimal or ".", (".", ","))
        self.tokenizer = self.tokenizer and as_path(self.tokenizer)
        if len(self.text) > 2:
            raise Error(f"text takes one column or a pair, not {len(self.text)}. Join the others to one of them.")
        if sum(map(bool, (self.text, self.messages, self.features))) > 1:
            raise Error("Give only one of text, messages and features: each says what the model reads.")

    @property
    def columns(self) -> list[str]:
        """Those that the user named."""
        return [name for name in (*self.text, self.messages, *self.features, self.label) if name]


@contextmanager
def data_extra() -> Iterator[None]:
    """Around imports of the libraries that the core does without."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f'This needs {error.name}. In ortclip\'s folder, run: pip install ".[data]"') from error
