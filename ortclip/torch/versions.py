"""The releases of PyTorch whose graphs ortclip is tested to read. pyproject.toml states the same range."""

import torch

OLDEST, FIRST_UNTESTED = "2.13", "2.15"


def why_unsupported() -> str | None:
    if f"{OLDEST}.dev0" <= torch.__version__ < f"{FIRST_UNTESTED}.dev0":
        return None
    wanted = f"torch>={OLDEST},<{FIRST_UNTESTED}"
    return f"ortclip has not been tested on PyTorch {torch.__version__}. Install '{wanted}'."
