"""Records a second with a warm compile cache, and where the wall time goes."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import costmodel
from collectors.builder import Builder
from collectors.job import Job
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.programs import catalog
from costmodel.sampling import SampledTask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th task")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    device, names = target.device, pd.read_csv(Path(__file__).with_name("tasks.csv"))["task"]
    if device.kind == "cpu":
        names = names[names.str.startswith("conv2d-b1-")]
    assignments = [
        SampledTask(
            task=catalog.on_device(costmodel.task(name), device), programs=100 if device.kind == "cpu" else None
        )
        for name in names[:: options.every]
    ]
    with tempfile.TemporaryDirectory() as folder, progress_bars() as progress:
        Builder().build(
            {s for a in assignments for p in a.sample(device) for s in a.program(p, device).sources}, progress
        )
        report = Job(assignments, [target], Path(folder), progress=progress).run()
    rows = report.statuses.total()
    print(
        f"{device.name}: {rows:,} records of {len(assignments)} tasks "
        f"in {report.wall_s:.1f} s, {rows / report.wall_s:,.0f} a second"
    )
    print(f"{report.statuses['ok']:,} ok, {report.flagged:,} flagged")
    phases = dict(report.phase_s)
    phases["checks, evictions, probes, discarded replays"] = phases.pop("measuring") - report.kernel_s
    phases["other"] = report.wall_s - sum(report.phase_s.values())
    for phase, seconds in {"timed launches": report.kernel_s, **phases}.items():
        print(f"{seconds / report.wall_s:7.1%}  {phase}")


if __name__ == "__main__":
    main()
