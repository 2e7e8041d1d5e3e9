"""Time and peak memory of one epoch of `ortclip train` on a Parquet file, and on one with ten times its rows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MODEL = Path(__file__).parent.parent / "graphs/digits_mlp.onnxtxt"
FEATURES, ROWS_AT_ONCE = 64, 50_000


def write_table(path: Path, rows: int) -> None:
    random, names = np.random.default_rng(0), [f"x{column}" for column in range(FEATURES)]
    schema = pa.schema([*((name, pa.float32()) for name in names), ("price", pa.float32())])
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, ROWS_AT_ONCE):
            x = random.random((FEATURES, min(ROWS_AT_ONCE, rows - start)), np.float32)
            writer.write_table(pa.table([*x, x[:8].sum(axis=0)], schema=schema))


def measure(table: Path) -> tuple[float, float]:
    """Seconds from start to end, and MiB."""
    command = ["train", MODEL, "--data", table, "--label", "price", "--validation", "0.1", "--epochs", "1"]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ortclip", *command, "-o", table.with_suffix(".onnx")])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=200_000)
    rows, results = parser.parse_args().rows, []
    with tempfile.TemporaryDirectory() as folder:
        for count in (rows, 10 * rows):
            write_table(table := Path(folder, f"{count}.parquet"), count)
            seconds, memory = measure(table)
            results.append((seconds, memory))
            print(
                f"{count:,} rows, {table.stat().st_size / 2**20:.0f} MiB: {seconds:.1f} s, {memory:.0f} MiB", flush=True
            )
    time_ratio, memory_ratio = np.divide(results[1], results[0])
    print(f"Ten times the rows: {time_ratio:.1f} times the time, {memory_ratio:.2f} times the memory.")


if __name__ == "__main__":
    main()
