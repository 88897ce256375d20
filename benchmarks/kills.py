"""Kills a collection at random moments, and checks the dataset after every kill and at the end."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import costmodel
from collectors.schema import KEY
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.data.validation import validate
from costmodel.kernels import catalog

PROGRAMS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--longest", type=float, default=4.5, help="seconds that a job may live")
    options = parser.parse_args()
    moments, rows, worst_loss_s, fruitful = random.Random(0), 0, 0.0, 0
    device = find_targets()[0].device
    with tempfile.TemporaryDirectory() as folder, progress_bars() as progress:
        out, tasks = Path(folder, "data"), []
        out.mkdir()
        for kill in range(options.kills):
            # The list grows, so that every job has work left when it is killed.
            while len(tasks) * PROGRAMS < rows + 4000:
                tasks.append(catalog.on_device(costmodel.task(f"linear-{200 + len(tasks)}x256x320"), device))
            command = [
                sys.executable,
                "-m",
                "costmodel",
                "collect",
                f"task=[{','.join(map(str, tasks))}]",
                f"programs={PROGRAMS}",
                f"out={out}",
            ]
            started = time.time()
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                time.sleep(moments.uniform(0, options.longest))
                assert process.poll() is None, "the job ended by itself"
                process.kill()
                killed = time.time()
            shards = list(out.glob("*.parquet"))
            worst_loss_s = max(worst_loss_s, killed - max([started, *(shard.stat().st_mtime for shard in shards)]))
            records = pd.read_parquet(out, columns=list(KEY)) if shards else pd.DataFrame()
            assert len(records) >= rows and not records.duplicated().any(), f"kill {kill} harmed the dataset"
            fruitful, rows = fruitful + (len(records) > rows), len(records)
            progress("Kills", kill + 1, options.kills)
        subprocess.run(command, check=True)
        findings, statuses = validate(out), pd.read_parquet(out, columns=["status"])["status"]
    expected = sum(min(PROGRAMS, len(catalog.space(task, device))) for task in tasks)
    assert not findings.faults and findings.rows == expected and set(statuses) == {"ok"}, findings
    print(f"{options.kills} kills, {fruitful} of them after the job had stored rows. The folder opened after each.")
    print(
        f"In the end {findings.rows:,} of {expected:,} rows, no duplicates. "
        f"At most {worst_loss_s:.1f} s passed between a job's start or last shard and its kill."
    )


if __name__ == "__main__":
    main()
