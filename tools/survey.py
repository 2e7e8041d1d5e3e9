"""Trains random small PyTorch modules beside their four exports, and counts how often each verdict falls.

python tools/survey.py [MODULES]
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.models.exporters import EXPORTERS
from tests.models.idioms import drawn
from tests.models.verdicts import exported, verdict


def main(modules: int) -> int:
    counts = {exporter: Counter[str]() for exporter in EXPORTERS}
    for recipe in map(drawn, range(modules)):
        for exporter, tally in counts.items():
            model = exported(recipe, exporter)
            found, notes = ("not exported", []) if model is None else verdict(recipe, exporter, model)
            tally[found] += 1
            if found in ("silently different", "refused"):
                print(found, exporter, *recipe, *notes, sep="; ", flush=True)
    for exporter, tally in counts.items():
        print(exporter, dict(tally.most_common()))
    return int(any(tally["silently different"] for tally in counts.values()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 300))
