"""A model's tokenizer, which is transformers', and what the model's settings add to it."""

import re
from collections.abc import Mapping
from typing import Any

from ortclip.data.examples import DECODER_INPUT, ModelSpec
from ortclip.data.model_files import find_settings
from ortclip.data.options import DataOptions, transformers
from ortclip.errors import Error, first_line

# A model may allow far more, but a step's memory grows with the square of the length.
USUAL_LENGTH = 1024
_LENGTH_SETTINGS = (
    "model_max_length",
    "max_position_embeddings",
    "n_positions",
    "context_length",
    "max_target_positions",
)
# The model types that count positions from after the id of their padding token.
_LIKE_ROBERTA = re.compile("roberta|camembert|data2vec-text|esm|ibert|layoutlmv3|lilt|longformer|luke|mpnet|xmod")


def load_tokenizer(model: ModelSpec, reading: DataOptions) -> Any:
    files = model.beside if reading.tokenizer is None else find_settings(reading.tokenizer)
    path, loader = files.file("tokenizer.json") or files.file("tokenizer_config.json"), transformers().AutoTokenizer
    try:
        options = {"trust_remote_code": False, "local_files_only": True}
        tokenizer = None if path is None else loader.from_pretrained(path.parent, **options)
    except Exception as error:  # it raises many kinds
        if files.file("tokenizer.json"):
            raise Error(f"needs the tokenizer {path}, which does not load ({first_line(error)}).") from error
        tokenizer = None
    # Without its vocabulary, transformers makes a tokenizer that knows no word.
    if tokenizer is None or (tokenizer.vocab_files_names and len(tokenizer) < len(tokenizer.added_tokens_decoder) + 3):
        raise Error("needs a tokenizer, and no tokenizer.json lies beside the model. Name its folder with --tokenizer.")
    if model.beside.settings("sentence_bert_config.json").get("do_lower_case") and tokenizer.is_fast:
        from tokenizers import normalizers

        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def token_input(model: ModelSpec) -> str | None:
    whole = [name for name, x in model.inputs.items() if x.dtype.kind in "iu" and len(x.dims or (0, 0)) > 1]
    others = [name for name in whole if name not in ("attention_mask", "token_type_ids", "position_ids", DECODER_INPUT)]
    return "input_ids" if "input_ids" in whole else others[0] if others else None


def fixed_length(model: ModelSpec) -> int | None:
    dims = model.inputs[name].row_dims if (name := token_input(model)) else []
    return dims[-1] if dims and isinstance(dims[-1], int) else None


def first_position(config: Mapping[str, Any]) -> int:
    return int(config.get("pad_token_id", 1) or 0) + 1 if _LIKE_ROBERTA.search(str(config.get("model_type"))) else 0


def length_limit(model: ModelSpec, asked: int | None, of_tokenizer: float | None) -> int:
    genai, config = model.beside.settings("genai_config.json").get("model"), model.beside.settings("config.json")
    stated = [table.get(name) for table in (config, genai) if isinstance(table, dict) for name in _LENGTH_SETTINGS]
    positions = [int(float(str(x))) - first_position(config) for x in stated if re.fullmatch(r"[1-9]\d*(\.0)?", str(x))]
    most = int(min(filter(None, (fixed_length(model), of_tokenizer, 2**31, *positions))))
    if asked is not None and asked > most:
        raise Error(f"max_length is {asked:,}, but the model takes {most:,} tokens at most.")
    return asked or min(most, model.beside.settings("sentence_bert_config.json").get("max_seq_length") or USUAL_LENGTH)
