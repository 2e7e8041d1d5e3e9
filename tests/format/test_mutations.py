"""A damaged file gives a result or an ortclip.Error, never a crash or a hang."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses fork and resource limits")]


@pytest.mark.parametrize(("kind", "count"), [("model", 300), ("step", 200), ("state", 100), ("data", 100)])
def test_damaged_files(kind, count, tmp_path, record_property):
    command = [sys.executable, "-m", "tests.format.mutations", tmp_path, kind, "0", str(count)]
    outcomes = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    record_property("outcomes", counts := Counter(outcomes.values()))
    assert not {seed: text for seed, text in outcomes.items() if text not in ("result", "refused")}
    assert counts["result"] and counts["refused"]
