"""Collects tasks that the shipped records of this device lack, taking each operator and dtype in turn."""

import argparse
import itertools
import random
from collections import defaultdict
from pathlib import Path

import pandas as pd
from kernel_sample import KernelSample

import costmodel
from collectors.device import Device
from collectors.job import Job
from collectors.targets import find_targets
from costmodel.backends.registry import backend_of
from costmodel.cli.collect import describe
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.reading import SHIPPED
from costmodel.shipped import shipped
from costmodel.tasks.operators import Operator

MAX_TASK_BYTES = 256 << 20
FULL_SAMPLE_FLOPS = 1e10  # a larger task gets fewer programs in proportion, so that all take about as long
FULL_SAMPLE_BYTES = 32 << 20
MIN_SAMPLE_SHARE = 0.15


def recorded_tasks(device: Device) -> set[tuple[str, str]]:
    rows = costmodel.read(list(SHIPPED), columns=["device", "task", "dtype"])
    return set(rows.loc[rows["device"] == device.name, ["task", "dtype"]].drop_duplicates().itertuples(index=False))


def missing_tasks(networks: dict[str, str], dtypes: list[str], device: Device, max_flops: float) -> list[Operator]:
    """One of each operator and dtype, then another of each, and so on. Those with the fewest recorded tasks lead."""
    recorded = recorded_tasks(device)
    missing = defaultdict(list)
    recorded_counts: dict[tuple[str, str], int] = defaultdict(int)
    for name, dtype in itertools.product(networks, dtypes):
        kind = name.partition("-")[0], dtype
        if (name, dtype) in recorded:
            recorded_counts[kind] += 1
        else:
            missing[kind].append(name)
    queues = []
    for kind in sorted(missing, key=lambda kind: recorded_counts[kind]):
        random.Random(str(kind)).shuffle(missing[kind])
        tasks = [costmodel.task(name, kind[1]) for name in missing[kind]]
        queues.append([task for task in tasks if task.flops <= max_flops and sum(task.tensor_bytes) <= MAX_TASK_BYTES])
    return [task for turn in itertools.zip_longest(*queues) for task in turn if task]


def sample_size(task: Operator, programs: int) -> int:
    share = min(1, FULL_SAMPLE_FLOPS / max(1, task.flops), FULL_SAMPLE_BYTES / sum(task.tensor_bytes))
    return max(1, int(programs * max(share, MIN_SAMPLE_SHARE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tasks", nargs="+", help="names, in place of those of datasets/gpu-tasks.csv")
    parser.add_argument("--operators", default="", help="a regular expression that a task's name must start with")
    parser.add_argument("--dtypes", nargs="+", help="by default all of the device's")
    parser.add_argument("--programs", type=int, default=400, help="of each family, for a small task")
    parser.add_argument("--kernel-share", type=float, default=0.1, help="of each large family's kernels")
    parser.add_argument("--whole-families", nargs="+", default=(), help="to which --kernel-share does not apply")
    parser.add_argument("--largest-gflop", type=float, default=10)
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    listed = pd.read_csv(shipped("datasets") / "gpu-tasks.csv", keep_default_na=False)
    listed = listed[listed["task"].str.match(options.operators)]
    networks = dict.fromkeys(options.tasks, "") if options.tasks else dict(listed[["task", "network"]].to_numpy())
    dtypes = options.dtypes or backend_of(target.device).dtypes
    assignments = [
        KernelSample(
            task=task,
            network=networks[task.name] or None,
            programs=sample_size(task, options.programs),
            kernel_share=options.kernel_share,
            whole_families=tuple(options.whole_families),
        )
        for task in missing_tasks(networks, dtypes, target.device, 1e9 * options.largest_gflop)
    ]
    with progress_bars() as progress:
        report = Job(assignments, [target], options.out, progress=progress, limit_s=options.seconds).run()
    print(describe(report))
    print("Seconds by phase:", ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in report.phase_s.items()))
    if report.statuses:
        rows = costmodel.read(options.out, columns=["task", "dtype", "status"])
        rows["operator"] = rows["task"].str.partition("-")[0]
        rows["failed"] = rows["status"] != "ok"
        counts = rows.groupby(["operator", "dtype"]).agg(
            tasks=("task", "nunique"), records=("task", "size"), failed=("failed", "sum")
        )
        show_table(counts.reset_index(), f"In {options.out}")


if __name__ == "__main__":
    main()
