"""The releases of PyTorch whose graphs ortclip is tested to read. pyproject.toml states the same range."""

import torch

OLDEST, FIRST_UNTESTED = "2.13", "2.15"
# Before, all of the gradient at a tie went to the first operand of clamp, fmax and fmin.
SPLITS_TIES = torch.__version__ >= "2.14.dev0"


def why_unsupported() -> str | None:
    if f"{OLDEST}.dev0" <= torch.__version__ < f"{FIRST_UNTESTED}.dev0":
        return None
    wanted = f"torch>={OLDEST},<{FIRST_UNTESTED}"
    return f"ortclip has not been tested on PyTorch {torch.__version__}. Install '{wanted}'."
