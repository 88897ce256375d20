"""`costmodel collect`"""

from collectors.device import Target
from collectors.errors import DeviceError, UserError
from collectors.job import Job, Report
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.selection import selected_tasks
from costmodel.models.registry import load_model
from costmodel.programs import catalog
from costmodel.sampling import SAMPLINGS, SampledTask
from costmodel.tasks.operators import Task


def run(options: Options) -> None:
    listed, out, settings = selected_tasks(options), options.path("out"), options.settings()
    sampling, seed = options.choice("sampling", SAMPLINGS), options.whole("seed")
    programs = None if sampling == "exhaustive" or options.raw("programs") == "all" else options.whole("programs", 1)
    shards, shard = options.whole("shards", 1), options.whole("shard")
    if shard >= shards:
        raise UserError(f"shard is {shard}, but must be below shards, which is {shards}")
    targets = _targets(options)
    device = targets[0].device
    model = load_model(options.model(), device.kind) if sampling == "model" else None
    networks: dict[Task, str | None] = {}
    for task, network in listed:
        settled = catalog.on_device(task, device)
        networks[settled] = networks.get(settled) or network
    assignments = [
        SampledTask(task=task, network=network, programs=programs, seed=seed, model=model)
        for task, network in networks.items()
    ]
    with progress_bars() as progress:
        report = Job(assignments[shard::shards], targets, out, settings, options.whole("repeats", 1), progress).run()
    print(f"{out}: {describe(report)}")
    if report.skipped:
        raise DeviceError(
            f"{len(report.skipped)} tasks were skipped:\n"
            + "\n".join(f"{t}: {why}" for t, why in report.skipped.items())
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
