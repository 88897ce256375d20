"""Records a second with a warm compile cache, and where the wall time goes."""

import argparse
import tempfile
from pathlib import Path

from kernel_sample import KernelSample
from suite import add_task_options, chosen_tasks

import costmodel
from collectors.builder import Builder
from collectors.device import Device
from collectors.job import Job, Report
from collectors.platforms import platform_of
from collectors.program import Source
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.programs import catalog
from costmodel.sampling import SampledTask

HOST_TASKS = "conv2d-b1-"
HOST_PROGRAMS = 100


def sources_of(assignment: SampledTask, device: Device) -> set[Source]:
    return {source for program in assignment.sample(device) for source in assignment.program(program, device).sources}


def show(report: Report, tasks: int, device: Device) -> None:
    rows = report.statuses.total()
    rate = rows / report.wall_s
    print(f"{device.name}: {rows:,} records of {tasks} tasks in {report.wall_s:.1f} s, {rate:,.0f} a second")
    print(f"{report.statuses['ok']:,} ok, {report.flagged:,} flagged")
    phases = dict(report.phase_s)
    phases["checks, evictions, probes, discarded replays"] = phases.pop("measuring") - report.kernel_s
    phases["other"] = report.wall_s - sum(report.phase_s.values())
    for phase, seconds in {"timed launches": report.kernel_s, **phases}.items():
        print(f"{seconds / report.wall_s:7.1%}  {phase}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_task_options(parser)
    parser.add_argument("--programs", type=int, help=f"default: {HOST_PROGRAMS} a task on a CPU, all on a GPU")
    parser.add_argument("--kernel-share", type=float, default=1, help="on a GPU, compile only this share of kernels")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    device = target.device
    on_host = platform_of(device).is_host
    names = chosen_tasks(options, HOST_TASKS if on_host else "")
    tasks = [catalog.on_device(costmodel.task(name), device) for name in names]
    if on_host:
        assignments = [SampledTask(task=task, programs=options.programs or HOST_PROGRAMS) for task in tasks]
    else:
        share = options.kernel_share
        assignments = [KernelSample(task=task, programs=options.programs, kernel_share=share) for task in tasks]
    with tempfile.TemporaryDirectory() as folder, progress_bars() as progress:
        Builder().build(set().union(*(sources_of(assignment, device) for assignment in assignments)), progress)
        report = Job(assignments, [target], Path(folder), progress=progress).run()
    show(report, len(tasks), device)


if __name__ == "__main__":
    main()
