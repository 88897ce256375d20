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
from collectors.shards import list_shards
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.data.validation import validate
from costmodel.programs import catalog

PROGRAMS = 400
ROWS_AHEAD = 2000  # the task list grows, so that every job has work left when it is killed
EARLY_S = 3  # most kills fall within this of the start: on imports, resuming, or the first programs
LATE_S = 7  # the others fall within this of the job's first shard
LATE_SHARE = 0.2


def kill_once(command: list[str], out: Path, moments: random.Random) -> float | None:
    """For a late kill, returns the seconds of work that no shard holds."""
    late = moments.random() < LATE_SHARE
    shards_before = len(list_shards(out))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while late and len(list_shards(out)) == shards_before and process.poll() is None:
            time.sleep(0.1)
        time.sleep(moments.uniform(0, LATE_S if late else EARLY_S))
        assert process.poll() is None, "the job ended by itself"
        process.kill()
        killed = time.time()
    return killed - max(shard.stat().st_mtime for shard in list_shards(out)) if late else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills = parser.parse_args().kills
    moments = random.Random(0)
    device = find_targets()[0].device
    tasks = []
    losses_s = []
    rows = 0
    expected = 0  # rows, once all the tasks are done
    with tempfile.TemporaryDirectory() as folder, progress_bars() as progress:
        out = Path(folder)
        for kill in range(kills):
            while expected < rows + ROWS_AHEAD:
                tasks.append(catalog.on_device(costmodel.task(f"linear-{200 + len(tasks)}x400x600"), device))
                expected += min(PROGRAMS, len(catalog.space(tasks[-1], device)))
            options = [f"task=[{','.join(map(str, tasks))}]", f"programs={PROGRAMS}", f"out={out}"]
            command = [sys.executable, "-m", "costmodel", "collect", *options]
            if (loss_s := kill_once(command, out, moments)) is not None:
                losses_s.append(loss_s)
            records = pd.read_parquet(out, columns=list(KEY)) if list_shards(out) else pd.DataFrame()
            assert len(records) >= rows and not records.duplicated().any(), f"kill {kill} harmed the dataset"
            rows = len(records)
            progress("Kills", kill + 1, kills)
        subprocess.run(command, check=True)
        findings = validate(out)
        statuses = pd.read_parquet(out, columns=["status"])["status"]
    assert not findings.faults and findings.rows == expected and set(statuses) == {"ok"}, findings
    print(f"{kills} kills, and the folder opened after each. In the end: all {expected:,} rows, and no duplicates.")
    if losses_s:
        print(f"The {len(losses_s)} kills after a job's first shard lost at most {max(losses_s):.1f} s of work.")


if __name__ == "__main__":
    main()
