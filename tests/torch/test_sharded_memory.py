"""The peak of each rank over a whole `ortclip train`, on a model whose activations are negligible."""

import json
import sys

import numpy as np
import onnx
import pytest

from tests.support import normal, parse
from tests.torch.test_distributed import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in /proc")]

WIDTH, LAYERS = 1536, 24
PROGRAM = """
import sys, torch.distributed as dist
from pathlib import Path
from ortclip.cli import main
rank, size, accumulate, epochs = sys.argv[1:]
dist.init_process_group("gloo", f"file://{Path.cwd()}/meeting{epochs}", rank=int(rank), world_size=int(size))
def peak(name):
    data = f"--data {name}.npz --validation 0.5 --batch-size 4 --epochs {epochs} --accumulate {accumulate}"
    sys.argv[1:] = f"train {name}.onnx {data} --keep-best --resume -o {name}.tuned.onnx".split()
    try:
        main()
    except SystemExit as end:
        assert not end.code
    return int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) << 10
Path(f"{rank}.json").write_text(str(-peak("small") + peak("large")))
"""


def write(folder, name, width):
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    weights = {f"w{n}": normal(width, width, seed=n, scale=width**-0.5) for n in range(LAYERS)}
    model = parse(f"g (float[batch, {width}] h0) => (float[batch, {width}] h{LAYERS}) {{ {layers} }}", **weights)
    onnx.save(model, folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", h0=normal(16, width), labels=np.arange(16) % 8)


def peaks(folder, size, *arguments):
    commands = [[sys.executable, "-c", PROGRAM, *map(str, (rank, size, *arguments))] for rank in range(size)]
    run_ranks(commands, folder, RANK="0", WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")  # as under torchrun
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize(("size", "accumulate"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_a_rank_holds_only_its_share_from_start_to_export(tmp_path, size, accumulate, record_property):
    """The second run resumes the first."""
    write(tmp_path, "small", 8)
    write(tmp_path, "large", WIDTH)
    ratios = np.array([peaks(tmp_path, size, accumulate, epochs) for epochs in (1, 2)]) / (4 * LAYERS * WIDTH**2)
    record_property("ratios", ratios.round(2).tolist())
    assert ratios.max() <= 2.5 + (2 if accumulate == 1 else 3) / size, ratios
