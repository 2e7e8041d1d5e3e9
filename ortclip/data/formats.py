"""The kinds of data. Each tells whether a table is of its kind, and reads it."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from ortclip.data import tags, targets, texts
from ortclip.data.chats import encoded_chats
from ortclip.data.examples import Examples
from ortclip.data.features import Features, choose_columns
from ortclip.data.images import Images
from ortclip.data.labels import Task, task_of_tokens
from ortclip.data.media import Folder
from ortclip.data.numbers import Numbers, holds_lists
from ortclip.data.options import IMAGE_OPTIONS, data_extra
from ortclip.data.request import Request
from ortclip.data.sentence_transformers import prompts_of
from ortclip.data.tables import Table
from ortclip.data.tokenizer import length_limit, token_input
from ortclip.data.tokens import Encoded, Tokens
from ortclip.errors import Error, listing

_GENERATION = Task("causal_lm", kind="text")


class Format(ABC):
    # The columns that other trainers would learn from, and so must not go unread.
    refused: Sequence[re.Pattern[str]] = ()
    remedy = ""

    def __init__(self, request: Request, table: Table) -> None:
        self.request, self.table, self.model, self.reading = request, table, request.model, request.reading
        self.predicts = request.purpose == "predict"
        named = self.reading.label or request.arrays.get(self.model.labels)
        self.label = table.named(named) if named else table.find(self.model.labels) or table.find("label")

    @abstractmethod
    def fits(self) -> bool: ...

    @abstractmethod
    def read(self) -> Examples: ...

    def needed_label(self) -> str:
        if self.label is None:
            raise self.table.lacking("needs --label, to name the column that is to be predicted")
        return self.label

    def labelled(self, examples: Examples, numbers: Numbers | None = None) -> Examples:
        label = None if self.predicts else self.needed_label()
        return targets.labelled(examples, self.request, self.table, label, numbers)

    def tokens(self, pieces: Iterable[Sequence[Encoded]], members: int = 1) -> Tokens:
        continues = self.request.task is not None and self.request.task.loss == "causal_lm"
        model = replace(self.model, is_decoder=True) if continues else self.model
        return Tokens(pieces, model, self.request.tokenizer, self.request.limit, members=members)


class Sound(Format):
    def fits(self) -> bool:
        has_usual = isinstance(self.table, Folder) or (self.table.find("audio") and not self.reading.features)
        return bool(self.reading.audio or (self.model.takes_sound and has_usual))

    def read(self) -> Examples:
        with data_extra():
            from ortclip.data.sound import Clips
        clips = Clips(self.table, self.reading.audio or "audio", self.model)
        clips = clips if self.request.task is None else clips.held_out()
        is_open = not (self.request.task or self.model.loss or self.reading.classes or isinstance(self.table, Folder))
        is_ctc = "ctc" in (self.model.loss, self.request.task and self.request.task.kind)
        if is_ctc or (is_open and self.model.kind == "ctc" and self.model.takes_head):
            return targets.transcribed(clips, self.request, self.table, None if self.predicts else self.needed_label())
        return self.labelled(clips)


class Pictures(Format):
    def fits(self) -> bool:
        if self.reading.image or isinstance(self.table, Folder):
            return True
        has_usual = self.model.takes_images and not self.reading.features and self.table.find("image")
        return bool(has_usual) and not holds_lists(next(self.table.column("image")))

    def read(self) -> Examples:
        self.request.used.update(IMAGE_OPTIONS)
        return self.labelled(Images(self.table, self.reading.image or "image", self.model, self.reading))


class NumberTable(Format):
    def fits(self) -> bool:
        tokens = None if self.reading.features else token_input(self.model)
        return tokens is None or not (self.reading.text or self.reading.messages or tokens == "input_ids")

    def read(self) -> Examples:
        request, table, model, reading = self.request, self.table, self.model, self.reading
        if reading.text or reading.messages:
            raise Error(f"holds text, but none of the model's inputs {listing(model.inputs)} takes tokens.")
        if model.takes_sound and not (reading.features or request.arrays or any(map(table.find, model.inputs))):
            raise table.lacking("needs --audio, to name the column of clips")
        label = [] if self.predicts else [self.needed_label()]
        request.columns = request.columns or choose_columns(table, model, reading.features, self.label, request.arrays)
        names = list(dict.fromkeys(itertools.chain(*request.columns.values(), label)))
        numbers = Numbers(table, names, reading.decimal)
        return self.labelled(Features(table, request.columns, model, numbers), numbers)


class ReadyTokens(Format):
    @property
    def name(self) -> str:
        return self.table.find(self.request.arrays.get("input_ids", "input_ids")) or ""

    def fits(self) -> bool:
        return bool(self.name) and not (self.reading.text or self.reading.messages)

    def read(self) -> Examples:
        request, table, model, reading = self.request, self.table, self.model, self.reading
        request.used.add("max_length")
        limit = length_limit(model, reading.max_length, None)
        tokenizer = request.tokenizer if reading.tokenizer or model.beside.file("tokenizer.json") else None
        continues = self.label is None and model.is_decoder
        label = None if self.predicts or model.has_encoder else self.name if continues else self.needed_label()
        label = label if label and holds_lists(next(table.column(label))) else None
        tokens = Tokens(texts.ready_tokens(table, self.name, label, limit, model.inputs), model, tokenizer, limit)
        if label is None:
            return self.labelled(tokens)
        classes = reading.classes or table.classes.get(label, ())
        request.task = request.task or (
            _GENERATION if continues else task_of_tokens(tokens.largest_label, model, classes)
        )
        return tokens


class Chats(Format):
    refused = (re.compile("labels?|weights?|chosen|rejected|documents|chat_template_kwargs|functions"),)

    @property
    def names(self) -> list[str]:
        usual = (["messages"], ["conversations"], ["prompt"] if self.predicts else ["prompt", "completion"])
        found = (names for names in usual if not self.reading.text and all(map(self.table.find, names)))
        return [self.reading.messages] if self.reading.messages else next(found, [])

    def fits(self) -> bool:
        return bool(self.names) and (self.request.task or _GENERATION).kind == "text"

    def read(self) -> Examples:
        request = self.request
        if self.model.has_encoder:
            raise Error("holds chats, which are for decoders. Name a source with --text, and a target with --label.")
        request.task = replace(_GENERATION, notes=["The loss is on the assistant's turns only."])
        return self.tokens(encoded_chats(self.table, self.names, request.tokenizer, request.limit, self.predicts))


class OfTexts(Format):
    @cached_property
    def names(self) -> Sequence[str]:
        """The columns that the model reads. The only line above a column of texts may well be the first of them."""
        table, label = self.table, self.label
        if label in [table.named(name) for name in self.reading.text]:
            raise Error(f"cannot have {label!r} both as the label and as the text.")
        may_have_words = table.find("tokens") and not (self.reading.text or table.find("text"))
        has_words = may_have_words and (table.find("ner_tags") or tags.holds_names(next(table.column("tokens"))))
        words = ["tokens"] if has_words else []
        usual = (self.reading.text, ["text"], words, ["anchor", "positive", "negative"], ["anchor", "positive"])
        others = [name for name in table.columns if name != label and (table.columns[1:] or " " not in name)]
        if names := next((x for x in usual if x and all(map(table.find, x))), others if len(others) == 1 else None):
            return names
        raise table.lacking("needs --text, to name the column that the model reads")


class TaggedWords(OfTexts):
    @property
    def tagged(self) -> str | None:
        return self.label or self.table.find("ner_tags") or self.table.find("tags")

    def fits(self) -> bool:
        if task := self.request.task:
            return task.kind == "tags"
        if len(self.names) > 1 or self.model.has_encoder:
            return False
        has_entities = self.tagged is not None and tags.holds_entities(next(self.table.column(self.tagged)))
        return has_entities or tags.holds_names(next(self.table.column(self.names[0])))

    def read(self) -> Examples:
        request, table = self.request, self.table
        if len(self.names) > 1:
            raise Error("has several texts, but the model tags the words of one.")
        label = None if self.predicts else self.tagged or self.needed_label()
        if label is not None:
            pieces = partial(tags.flattened, table, label, None)
            request.task = request.task or tags.task_of_tags(pieces, self.model, self.reading, table.classes.get(label))
        return self.tokens(tags.encoded_words(table, self.names[0], label, request))


class Embedded(OfTexts):
    """Texts that are each embedded alone: pairs that match, with any hard negatives, or pairs with a score."""

    remedy = "Give each hard negative as a further --text, or a score as --label with --loss cosent. "

    def fits(self) -> bool:
        if self.request.task is not None:
            return self.request.task.kind == "embeddings"
        is_open = self.model.loss is None and self.model.gives_features and self.label is None
        # Beside a pair, another column may be a label that was not named.
        is_evident = len(self.names) > 2 or len(self.names) == len(self.table.columns) == 2
        return self.model.loss in ("contrastive", "cosent") or (is_open and is_evident)

    def read(self) -> Examples:
        request, names, (usual, query, document) = self.request, self.names, prompts_of(self.model.beside)
        loss = self.model.loss or ("cosent" if self.label else "contrastive")
        if not self.predicts and (len(names) < 2 or (loss == "cosent" and len(names) > 2)):
            hint = "" if self.model.loss else " The model gives embeddings: for labels of one text, train it first."
            raise Error(f"needs a pair of texts for the loss {loss!r}. Give --text twice.{hint}")
        request.task = replace(request.task or Task(kind="embeddings"), loss=loss)
        is_search = loss == "contrastive" and len(names) > 1
        prompts = [query, *[document] * (len(names) - 1)] if is_search else [usual] * len(names)
        tokens = self.tokens(
            texts.encoded_apart(self.table, names, request.tokenizer, request.limit, prompts), len(names)
        )
        self.refused = [re.compile(r"labels?|scores?|(hard_)?neg(ative)?s?(_?\d+)?")]
        return self.labelled(tokens) if loss == "cosent" else tokens


class Continued(OfTexts):
    def fits(self) -> bool:
        is_unlabelled = self.label is None or self.request.purpose != "train"
        return self.model.loss == "causal_lm" or (self.model.is_decoder and is_unlabelled)

    def read(self) -> Examples:
        request = self.request
        if len(self.names) != 1:
            raise Error("has two texts for a language model. Join them, or call them prompt and completion.")
        request.task = _GENERATION
        encode = texts.prompts if self.predicts else texts.continued_texts
        return self.tokens(encode(self.table, self.names[0], request.tokenizer, request.limit))


class Texts(OfTexts):
    """One text or a pair, with any kind of label."""

    def fits(self) -> bool:
        return True

    def read(self) -> Examples:
        request, prompt = self.request, prompts_of(self.model.beside)[0]
        if len(self.names) > 2:
            raise Error(f"has {len(self.names)} texts for a label, which takes one or a pair. Join the others.")
        if not (self.predicts or self.label) and len(self.names) == 2:
            raise self.table.lacking("needs --label, or for pairs that match --loss contrastive")
        pieces = texts.encoded_texts(self.table, self.names, request.tokenizer, request.limit, prompt)
        examples = self.labelled(self.tokens(pieces))
        if len(self.names) == 2 and self.model.gives_features and request.task and request.task.is_amount:
            examples.notes.append("The model reads each pair as one text. To train its embeddings, give --loss cosent.")
        return examples
