"""`costmodel collect`"""

from collections import Counter
from collections.abc import Iterable

from collectors.device import Device, Target
from collectors.errors import DeviceError, UserError
from collectors.job import Job, Report
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.selection import selected_tasks
from costmodel.latency import RUNTIMES
from costmodel.models.registry import load_model
from costmodel.programs import catalog
from costmodel.programs.custom import CustomTask
from costmodel.sampling import SAMPLINGS, SampledTask
from costmodel.tasks.operators import Task


def run(options: Options) -> None:
    out = options.dataset_output()
    shards = options.whole("shards", 1)
    shard = options.whole("shard")
    if shard >= shards:
        raise UserError(f"shard is {shard}, but must be below shards, which is {shards}")
    if options.choice("runtime", RUNTIMES) == "pytorch":
        from costmodel.cli.collect_pytorch import collect  # it loads torch

        report = collect(options, _targets(options)[0])
    else:
        listed = selected_tasks(options)
        settings = options.settings()
        targets = _targets(options)
        assignments = _assignments(options, listed, targets[0].device)[shard::shards]
        with progress_bars() as progress:
            report = Job(assignments, targets, out, settings, options.whole("repeats", 1), progress).run()
    print(f"{out}: {describe(report)}")
    if report.skipped:
        reasons = "\n".join(f"{task}: {why}" for task, why in report.skipped.items())
        raise DeviceError(f"{len(report.skipped)} tasks were skipped:\n{reasons}")


def _assignments(options: Options, listed: list[tuple[Task, str | None]], device: Device) -> list[SampledTask]:
    """One for each distinct task, under the first network that lists it."""
    sampling = options.choice("sampling", SAMPLINGS)
    seed = options.whole("seed")
    takes_all = sampling == "exhaustive" or options.raw("programs") == "all"
    programs = None if takes_all else options.whole("programs", 1)
    model = load_model(options.model(), device.kind) if sampling == "model" else None
    networks: dict[Task, str | None] = {}
    for task, network in listed:
        settled = catalog.on_device(task, device)
        networks[settled] = networks.get(settled) or network
    _require_distinct_names(networks)
    return [
        SampledTask(task=task, network=network, programs=programs, seed=seed, model=model)
        for task, network in networks.items()
    ]


def _require_distinct_names(tasks: Iterable[Task]) -> None:
    """Records know a user's kernel by its name, dtype and source, and not by what its `arguments` returns."""
    counts = Counter((task.name, task.dtype, task.kernel.version) for task in tasks if isinstance(task, CustomTask))
    for (name, _, _), count in counts.items():
        if count > 1:
            raise UserError(
                f"{count} tasks of one source are called {name}, so their records would be pooled; "
                "give them a size that tells them apart, as in task(n=8, case=2)"
            )


def describe(report: Report) -> str:
    rows = report.statuses.total()
    if not rows:
        return "no new records"
    outcomes = ", ".join(f"{count:,} {status}" for status, count in report.statuses.most_common())
    flagged = f"; {report.flagged:,} flagged" if report.flagged else ""
    return f"{rows:,} new records ({outcomes}{flagged}) in {report.wall_s:.1f} s, {rows / report.wall_s:,.0f} a second"


def _targets(options: Options) -> list[Target]:
    targets = list(dict.fromkeys(target for name in options.items("device") for target in find_targets(str(name))))
    if len({target.device.kind for target in targets}) != 1:
        raise UserError("one job collects on GPUs or on the CPU; run a job for each")
    return targets
