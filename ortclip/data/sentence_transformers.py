"""How sentence-transformers serves a model: its pooling and its prompts. transformers does not read those files."""

from ortclip.data.model_files import ModelFiles

# The sum divided by the root of the length points where the mean does.
_POOLINGS = {"cls": "first", "lasttoken": "last", "mean": "mean", "mean_sqrt_len": "mean"}


def pooling_of(files: ModelFiles) -> str | None:
    """`mean`, `first`, `last`, or else the name of what the model has instead. None if it does not say."""
    if not (config := files.settings("1_Pooling/config.json")):
        return None
    flags = [key.removeprefix("pooling_mode_") for key, x in config.items() if x is True and "_mode_" in key]
    modes = config.get("pooling_mode") or [mode.removesuffix("_tokens").removesuffix("_token") for mode in flags]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if "Dense" in str(files.settings("modules.json", list)):
        return f"{mode}, with a Dense layer"
    if config.get("include_prompt") is False and any(prompts_of(files)):
        return f"{mode}, without the prompt"
    return _POOLINGS.get(mode.removesuffix("_tokens"), mode)


def prompts_of(files: ModelFiles) -> tuple[str, str, str]:
    """What goes before any text, before a query, and before a document."""
    config = files.settings("config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    usual = prompts.get(config.get("default_prompt_name")) or ""
    document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), usual)
    return usual, prompts.get("query") or usual, document
