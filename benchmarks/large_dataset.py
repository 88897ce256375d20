"""Time and peak memory of the readers on a dataset of TenSet's size, which is made up and then deleted."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from collectors.shards import new_name, write_shard
from costmodel.cli.display import progress_bars
from costmodel.data.reading import scan

TEMPLATE_TASK = "conv2d-b1-14x14x256-o256-f3s1"
RUNS = 3  # raw timings of each row
NETWORKS = 100
TRAINING_ROWS = 200_000
READ_ONE_TASK = "import sys, costmodel; assert len(costmodel.read(sys.argv[1], task=sys.argv[2]))"


def generate(folder: Path, rows: int, tasks_per_shard: int) -> int:
    """Copies of one recorded task's rows, under other task names and with random times."""
    template = pa.concat_tables(scan("h100", tasks=[TEMPLATE_TASK]))
    random = np.random.default_rng(0)
    count = -(-rows // len(template))

    def task_rows(index: int) -> pa.Table:
        typical_us = random.lognormal(3, 1, (len(template), 1))
        runs = np.sort(typical_us * random.uniform(1, 1.02, (len(template), RUNS))).astype(np.float32)
        columns = {
            "task": pa.repeat(task_name(index), len(template)),
            "network": pa.repeat(f"network-{index % NETWORKS}", len(template)),
            "origin": pa.repeat("generated", len(template)),
            "latency_us": pa.array(runs[:, RUNS // 2]),
            "runs_us": pa.FixedSizeListArray.from_arrays(runs.ravel(), RUNS).cast(template["runs_us"].type),
        }
        return pa.table([columns.get(name, template[name]) for name in template.column_names], template.schema)

    with progress_bars() as progress:
        for first in range(0, count, tasks_per_shard):
            table = pa.concat_tables(map(task_rows, range(first, min(count, first + tasks_per_shard))))
            write_shard(folder / new_name(task_name(first) if tasks_per_shard == 1 else None), [table], level=1)
            progress("Generating", first + tasks_per_shard, count)
    return count * len(template)


def task_name(index: int) -> str:
    return f"linear-{index + 1}x1024x1024"


def report(label: str, *arguments: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{label} failed"
    print(f"{label}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument(
        "--tasks-per-shard", type=int, default=150, help="1 is how a job leaves a dataset, before compaction"
    )
    parser.add_argument("--readers-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        rows = generate(data, options.rows, options.tasks_per_shard)
        sizes = [shard.stat().st_size for shard in data.iterdir()]
        print(f"{rows:,} rows in {len(sizes):,} shards, {sum(sizes) / 1e9:.2f} GB", flush=True)
        report("summary", "-m", "costmodel", "dataset", "summary", f"dataset={data}")
        report("one task", "-c", READ_ONE_TASK, str(data), task_name(0))
        if not options.readers_only:
            report("validate", "-m", "costmodel", "dataset", "validate", f"dataset={data}")
            limit = f"max_rows={TRAINING_ROWS}"
            training = [f"dataset={data}", "model=mlp", "model.epochs=1", limit, f"out={folder}/model"]
            report(f"train, {limit}", "-m", "costmodel", "train", *training)


if __name__ == "__main__":
    main()
