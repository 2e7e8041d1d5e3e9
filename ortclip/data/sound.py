"""Clips as the model takes them. libsndfile decodes, soxr resamples, and transformers extracts the features."""

import copy
import io
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import soundfile
import soxr

from ortclip.data.examples import Batch, ModelSpec
from ortclip.data.media import Media, Source
from ortclip.data.options import transformers
from ortclip.data.tables import Table
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array

# One frame of most models, and what a step's memory allows, which grows with the square of the length.
_LEAST_SECONDS, _MOST_SECONDS = 0.025, 60
# Over all channels, before resampling.
_MOST_SAMPLES = 2**26
# libsndfile reads what is there of a file that was cut off, and only logs it. A stream's header has a made-up size.
_SIZES = re.compile(r"(?:data|SSND) : (\d{1,9}) \(should be (\d+)")
_MP3_TAGS = (b"TAG", b"APE", b"LYRICS", b"\0")


class Clips(Media):
    batch_size = 8

    def __init__(self, table: Table, name: str, model: ModelSpec) -> None:
        self._extractor = extractor = _feature_extractor(model)
        self._rate, self._key = extractor.sampling_rate, extractor.model_input_names[0]
        floats = [own for own, x in model.inputs.items() if x.dtype.kind == "f" and "mask" not in own]
        if self._key not in floats and len(floats) != 1:
            raise Error(f"holds sound, but none of the model's inputs {listing(model.inputs)} is {self._key!r}.")
        self._wanted = model.inputs[self._key if self._key in floats else floats[0]]
        self._width = dims[0] if len(dims := self._wanted.row_dims) == 1 and isinstance(dims[0], int) else None
        self._longest = self._width or _kept_samples(extractor)
        self.needs_float32 = len(dims) == 1  # a waveform, in which quiet sounds ride on loud ones
        super().__init__(table, name)
        samples = np.array(self.checked(lambda source: len(self._samples(source)), extractor.to_json_string()))
        seconds = samples / self._rate
        self.notes.append(
            f"{len(self):,} clips of {seconds.min():.1f} to {seconds.max():.1f} s become one channel at "
            f"{self._rate:,} Hz, for {type(extractor).__name__}."
        )
        self.lengths = None if self._longest else samples
        # How many outputs the model gives for each clip, if its settings tell.
        self.frames = _frames(samples, model.beside.settings("config.json"))
        self.counts_frames = self.frames is not None and "attention_mask" in model.inputs
        if self.lengths is not None and "attention_mask" not in model.inputs:
            self.notes.append("The model has no attention_mask, so it hears the silence that pads a batch in training.")

    def held_out(self) -> Self:
        """Without padding, as a clip is served."""
        held = copy.copy(self)
        held.is_unpadded = True
        return held

    def inputs(self, rows: Array) -> Batch:
        clips = (self.again(row, self._samples) for row in rows)
        features = [np.asarray(self._extractor(clip, sampling_rate=self._rate)[self._key][0]) for clip in clips]
        lengths = np.array([len(x) for x in features])
        mask = np.arange(self._width or lengths.max()) < lengths[:, None]
        padded = np.full(mask.shape + features[0].shape[1:], self._extractor.padding_value, self._wanted.dtype)
        padded[mask] = np.concatenate(features)
        counts = {} if self.frames is None else {"frame_counts": self.frames[rows]}
        return {self._wanted.name: padded, "attention_mask": mask, **counts}

    def _samples(self, source: Source) -> Array:
        most = self._longest / self._rate if self._longest else _MOST_SECONDS
        try:
            with source.open("rb") if isinstance(source, Path) else source as raw, soundfile.SoundFile(raw) as file:
                if not _LEAST_SECONDS <= (seconds := file.frames / file.samplerate) <= most:
                    raise Error(f"lasts {seconds:,.3f} s, and the model takes {_LEAST_SECONDS} to {most:g} s.")
                if file.frames * file.channels > _MOST_SAMPLES:
                    raise Error(f"has more than {_MOST_SAMPLES:,} samples. Save it at a lower rate, or in one channel.")
                samples: Array = file.read(dtype="float32", always_2d=True).mean(axis=1)
                if not _is_whole(file, raw, len(samples)):
                    raise Error("is cut off, or states another length than it has. Convert it to WAV, or remove it.")
        except OSError as error:
            raise Error(f"cannot be read: {error.strerror}.") from error
        except soundfile.LibsndfileError as error:
            raise Error(f"is no whole WAV, FLAC, MP3 or Ogg ({error.error_string}). Convert or remove it.") from error
        if not np.isfinite(samples).all():
            raise Error("holds samples that are no numbers. Remove it.")
        return (
            samples
            if file.samplerate == self._rate
            else np.asarray(soxr.resample(samples, file.samplerate, self._rate))
        )


def _is_whole(file: Any, raw: io.BufferedIOBase, frames: int) -> bool:
    """The length of an MP3 without a header is an estimate, and libsndfile stops there."""
    used, rest = raw.tell(), raw.read() if file.format == "MP3" else b""
    goes_on = not rest.startswith(_MP3_TAGS) and len(rest) * frames / used > 0.15 * file.samplerate
    is_short = any(int(found) < 0.99 * int(stated) for stated, found in _SIZES.findall(file.extra_info))
    return not (goes_on or is_short or frames < 0.9 * file.frames or "lacks an end-of-stream" in file.extra_info)


def _feature_extractor(model: ModelSpec) -> Any:
    if not (path := model.beside.file("preprocessor_config.json") or model.beside.file("processor_config.json")):
        raise Error("holds sound, which needs the model's preprocessor_config.json. Put it beside the model.")
    loader = transformers().AutoFeatureExtractor
    try:
        return loader.from_pretrained(path.parent, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # it raises many kinds
        raise Error(f"holds sound, but {path} gives no feature extractor ({first_line(error)}).") from error


def _kept_samples(extractor: Any) -> int | None:
    """Whisper's, CLAP's and AST's extractors cut a longer clip without a word. AST's counts frames of 10 ms."""
    frames = getattr(extractor, "max_length", 0) if hasattr(extractor, "num_mel_bins") else 0
    usual = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    return usual or frames * extractor.sampling_rate // 100 or None


def _frames(samples: Array, config: dict[str, Any]) -> Array | None:
    if "conv_kernel" not in config or config.get("add_adapter"):
        return None
    for kernel, stride in zip(config["conv_kernel"], config["conv_stride"], strict=True):
        samples = (samples - kernel) // stride + 1
    return samples
